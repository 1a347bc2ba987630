"""Trains one policy, cuts its snapshots, and decides when each takes effect."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct

from longplay.bandit.exploration import Rule
from longplay.bandit.items import ItemTable
from longplay.bandit.models import build_model
from longplay.bandit.snapshot import Snapshot, in_order_of_effect
from longplay.features.hashing import FeatureBatch
from longplay.features.scaler import Scaler
from longplay.schemas.columns import Array, Floats, Objects
from longplay.schemas.errors import LongplayError
from longplay.schemas.setting_types import SettingsTable
from longplay.schemas.times import Duration, period_end

LearnFrom = Literal["impressions", "streams"]


class PolicyDefinition(Struct, frozen=True):
    reward: str | None
    """None for a policy that learns nothing."""
    model: str | None
    """None for one that needs no model."""
    params: SettingsTable
    rule: Rule
    learn_from: LearnFrom = "impressions"
    snapshot_every: Duration | None = None


class Schedule(NamedTuple):
    every_ms: int
    lag_ms: int
    """From a snapshot's cut to the moment when it could really be serving."""


class PolicyState(Struct):
    scaler: Scaler
    serving: Snapshot
    model: Array | None = None
    items: ItemTable | None = None
    cut_ms: int | None = None
    """When the next snapshot is cut. None while nothing new has been learned."""
    waiting: list[Snapshot] = []


class Policy:
    def __init__(
        self, name: str, definition: PolicyDefinition, schedule: Schedule, key: bytes, state: PolicyState | None = None
    ) -> None:
        self.name, self.definition, self._key = name, definition, key
        self._every_ms, self._lag_ms = definition.snapshot_every or schedule.every_ms, schedule.lag_ms
        items = ItemTable.empty() if "items" in definition.rule.explore.needs else None
        self._state = state or PolicyState(Scaler.empty(), Snapshot.unlearned(name, definition.rule), items=items)
        self._state.waiting = in_order_of_effect(self._state.waiting)
        self._place = f"[policies.{name}]"
        self._model = build_model(definition.model, definition.params, key, self._place) if definition.model else None
        if self._model is not None and self._state.model is not None:
            self._model.load(self._state.model)

    def advance(self, time_ms: int, cut: list[Snapshot] | None = None) -> int:
        """Cut and activate the snapshots that are due by `time_ms`. Returns the next time at which one may be.

        The time must not go back.
        """
        state = self._state
        if state.cut_ms is not None and state.cut_ms <= time_ms:
            state.waiting = in_order_of_effect([*state.waiting, self._snapshot(state.cut_ms)])
            state.cut_ms = None
            if cut is not None:
                cut.append(state.waiting[-1])
        while state.waiting and state.waiting[0].effective_ms <= time_ms:
            state.serving = state.waiting.pop(0)
        cut_ms = period_end(time_ms, self._every_ms)
        if state.cut_ms is not None:
            cut_ms = state.cut_ms = min(state.cut_ms, cut_ms)  # snapshot_every may have been shortened
        return min(cut_ms, state.waiting[0].effective_ms) if state.waiting else cut_ms

    def probabilities(self, batch: FeatureBatch, own_scores: Objects | None = None) -> Floats:
        """The probability of every candidate under the snapshot in effect."""
        with self._named_errors():
            return self._state.serving.probabilities(batch, own_scores, self._key)

    def learn(self, shown: FeatureBatch, rewards: Floats, time_ms: int, weights: Floats | None = None) -> None:
        """Learn from impressions of the period that holds `time_ms`. `weights` are 1 / (K × propensity).

        Only EXP3 uses them: one weight of a thousand would throw a model far off.
        """
        state = self._state
        if self._model is not None:
            with self._named_errors():
                self._model.learn(state.scaler.learn_and_scale(shown), rewards)
        if state.items:
            # On its own traffic no weight of EXP3 is above 1/ε. On another policy's, that is the cap.
            most = 1 / getattr(self.definition.rule.explore, "epsilon", 1)
            state.items.learn(shown, rewards, np.ones(len(rewards)) if weights is None else np.minimum(weights, most))
        if state.cut_ms is None:
            state.cut_ms = period_end(time_ms, self._every_ms)

    def save(self) -> PolicyState:
        self._state.model = None if self._model is None else self._model.save()
        return self._state

    def _snapshot(self, cut_ms: int) -> Snapshot:
        state = self._state
        number = (state.waiting[-1] if state.waiting else state.serving).number + 1
        snapshot = Snapshot(self.name, self.definition.rule, number, cut_ms, cut_ms + self._lag_ms)
        if self._model is not None:
            with self._named_errors():
                snapshot.scaler, snapshot.scorer = state.scaler.copy(), self._model.freeze()
        snapshot.items = state.items.freeze() if state.items else None
        return snapshot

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
