"""A policy: a model that learns a reward, its snapshots, and a way to explore."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from longplay.bandit.exploration import Exploration, Uniform, probabilities
from longplay.bandit.features import FeatureBatch
from longplay.bandit.models import build_model
from longplay.bandit.scaler import Scaler
from longplay.bandit.scorers import Scorer
from longplay.schemas.columns import Array, Floats, Objects
from longplay.schemas.errors import LongplayError
from longplay.schemas.tables import Table
from longplay.schemas.times import period_end


class PolicyDefinition(Struct, frozen=True):
    reward: str | None
    """None for a policy that learns nothing."""
    model: str
    params: Table
    explore: Exploration
    floor: float


class Schedule(NamedTuple):
    every_ms: int
    lag_ms: int
    """From a snapshot's cut to the moment when it could really be serving."""


class Snapshot(Struct):
    """What was learned from the impressions shown before `cut_ms`."""

    cut_ms: int
    effective_ms: int
    scaler: Scaler
    scorer: Scorer


class PolicyState(Struct):
    scaler: Scaler
    model: Array | None = None
    cut_ms: int | None = None
    """When the next snapshot is cut. None while nothing new has been learned."""
    waiting: list[Snapshot] = []
    serving: Snapshot | None = None


class Policy:
    def __init__(
        self, name: str, definition: PolicyDefinition, schedule: Schedule, key: bytes, state: PolicyState | None = None
    ) -> None:
        self.definition, self._schedule, self._key = definition, schedule, key
        self._place = f"[policies.{name}]"
        self._state = state or PolicyState(Scaler.empty())
        self._model = build_model(definition.model, definition.params, key, self._place)
        if self._state.model is not None:
            self._model.load(self._state.model)

    def advance(self, time_ms: int) -> int:
        """Cut and take up the snapshots that are due by `time_ms`. Returns the next time at which one may be."""
        state = self._state
        if state.cut_ms is not None and state.cut_ms <= time_ms:
            effective_ms = state.cut_ms + self._schedule.lag_ms
            state.waiting.append(Snapshot(state.cut_ms, effective_ms, state.scaler.copy(), self._model.freeze()))
            state.cut_ms = None
        while state.waiting and state.waiting[0].effective_ms <= time_ms:
            state.serving = state.waiting.pop(0)
        cut_ms = period_end(time_ms, self._schedule.every_ms) if state.cut_ms is None else state.cut_ms
        return min(cut_ms, state.waiting[0].effective_ms) if state.waiting else cut_ms

    def probabilities(self, batch: FeatureBatch, own_scores: Objects | None = None) -> Floats:
        """The chance of every candidate under the snapshot in effect. Before the first, all are alike."""
        snapshot = self._state.serving
        if snapshot is None:
            return probabilities(Uniform(), np.zeros(len(batch.start)), batch.first, 0)
        with self._named_errors():
            scores = snapshot.scorer.score(snapshot.scaler.scale(batch), self._key)
        return probabilities(self.definition.explore, scores, batch.first, self.definition.floor)

    def learn(self, shown: FeatureBatch, rewards: Floats, time_ms: int) -> None:
        """Learn from impressions of the period that holds `time_ms`.

        They are not weighted by their propensities: one weight of a thousand would throw a model far off.
        """
        with self._named_errors():
            self._model.learn(self._state.scaler.learn_and_scale(shown), rewards)
        if self._state.cut_ms is None:
            self._state.cut_ms = period_end(time_ms, self._schedule.every_ms)

    def save(self) -> PolicyState:
        self._state.model = self._model.save() if self.definition.reward else None
        return self._state

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except LongplayError:
            raise
        except Exception as error:
            raise LongplayError(
                f'{self._place} model "{self.definition.model}" failed with {error!r}. Its features are sparse and may'
                " be negative. Choose another model or other params, under a new name for the policy."
            ) from error
