"""A model of one reward. It is trained once and scored once, however many policies and estimates use it."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Literal

import numpy as np
from msgspec import Struct, field

from longplay.bandit.models import FeatureForm, NamedRiverModel, build_model
from longplay.bandit.probit import BayesianProbit
from longplay.bandit.scorers import NamedScorer, Scorer
from longplay.bandit.terms import FIRST_POSITION, Inputs, SeenInputs
from longplay.bandit.trees import BoostedTrees
from longplay.features.batch import FeatureBatch
from longplay.features.offers import Offers
from longplay.features.scaler import Scaler
from longplay.schemas.columns import Array, Floats, Ints, Objects
from longplay.schemas.errors import LongplayError
from longplay.schemas.setting_types import SettingsTable
from longplay.schemas.times import HOUR_MS

LearnFrom = Literal["impressions", "streams"]

WARM_UP = 1000
"""A policy ranks by its base score alone until its model has learned from so many impressions."""
_Ageing = BayesianProbit | BoostedTrees
"""The models that would not follow a change unless they were told how time passes."""


class ModelDefinition(Struct, frozen=True):
    """Everything that decides what a model learns. Policies may share a model whose definition they have in common."""

    reward: str
    model: str
    params: SettingsTable
    learn_from: LearnFrom
    features: FeatureForm = "hashed"
    history: bool = True
    base_score: str | None = None


class FrozenModel(Struct):
    """A model as it was at one moment."""

    scaler: Scaler
    scorer: Scorer
    inputs: Inputs | None = None
    """A snapshot of formats 1 and 2 has none. It crosses the position of each slot, as a category of the context."""

    @property
    def scores_each_slot(self) -> bool:
        """Whether a candidate's score depends on the slot, or on which other candidates are left."""
        return self.inputs is None or (isinstance(self.scorer, NamedScorer) and self.scorer.is_bandit)

    def prepared(self, batch: FeatureBatch) -> FeatureBatch:
        """Returns the batch as the scorer reads it."""
        if self.inputs is None:
            return self.scaler.scale(batch.with_positions()._replace(position=None))
        return self.scaler.scale(self.inputs.for_scoring(batch))

    def prepares_as(self, other: "FrozenModel") -> bool:
        """Returns whether both read a batch alike, as models of different rewards do that saw the same impressions."""
        if self.inputs is None or other.inputs is None:
            return False
        return self.inputs.are_same_as(other.inputs) and self.scaler.scales_as(other.scaler)


class Predictions:
    """The predictions of frozen models for the candidates of one batch. Each model is scored on first use."""

    def __init__(self, batch: FeatureBatch, key: bytes, named: Objects | None = None) -> None:
        self.batch = batch
        self._key = key
        self._named = named
        self._scores: dict[int, Floats] = {}
        self._last_prepared: tuple[FrozenModel, FeatureBatch] | None = None
        self.offers: Offers | None = None
        """This says what each slot was offered. Without it, each row of the batch is a decision of one slot."""

    @classmethod
    def of_offers(cls, offers: Offers, key: bytes) -> "Predictions":
        predictions = cls(offers.batch, key, offers.named)
        predictions.offers = offers
        return predictions

    def on_offer(self, values: Floats) -> Floats:
        """Takes a value for each candidate of the batch, and returns one for each that some slot was offered."""
        candidates = self.offers.offered.candidates if self.offers else None
        return values if candidates is None else values[candidates]

    def of(self, model: FrozenModel) -> Floats:
        if id(model) not in self._scores:
            batch = self._prepared(model)
            if isinstance(model.scorer, NamedScorer):
                self._scores[id(model)] = model.scorer.score(batch, self._key, self._named, model.inputs)
            else:
                self._scores[id(model)] = model.scorer.score(batch, self._key)
        return self._scores[id(model)]

    def _prepared(self, model: FrozenModel) -> FeatureBatch:
        if self._last_prepared is None or not model.prepares_as(self._last_prepared[0]):
            self._last_prepared = model, model.prepared(self.batch)
        return self._last_prepared[1]


class ModelState(Struct):
    scaler: Scaler = field(default_factory=Scaler.empty)
    saved: Array | None = None
    has_learned: bool = False
    seen: SeenInputs | None = None
    """Formats 1 and 2 have none."""
    impressions: int = 0
    hour: int | None = None
    """The hour of the last impression, for a model that ages."""


class RewardModel:
    """A model of one reward, with the scaler of its features.

    `policy` is one that uses it, and is named in errors. `key` signs what has to be pickled.
    """

    def __init__(self, definition: ModelDefinition, policy: str, key: bytes, state: ModelState) -> None:
        self.definition = definition
        self._policy = policy
        self._state = state
        self._model = build_model(definition.model, definition.params, definition.features, key, f"[policies.{policy}]")
        self._frozen: FrozenModel | None = None
        if state.saved is not None:
            self._model.load(state.saved)
        if state.seen is None:
            has_crosses = definition.features == "hashed" and not isinstance(self._model, BoostedTrees)
            state.seen = SeenInputs(has_slot_category=None if state.has_learned and has_crosses else False)
            if isinstance(self._model, BayesianProbit):
                # Its weights are independent, so it would take a term that is never below 0 for part of the constant.
                state.seen.centres = np.zeros((2, FIRST_POSITION))
        self._seen = state.seen

    @property
    def has_learned(self) -> bool:
        return self._state.has_learned

    @property
    def is_ready(self) -> bool:
        """Whether a policy should rank by it. A base score is better than a model that has seen next to nothing."""
        return self._state.impressions >= WARM_UP if self.definition.base_score else self.has_learned

    def learn(self, shown: FeatureBatch, rewards: Floats, named: Objects | None = None) -> None:
        """Learns from each impression in turn.

        A model on named features skips the impressions that were read before a policy asked for their names.
        """
        if self.definition.features == "named":
            if named is None or not named.any():
                return
            rows = np.flatnonzero(named)
            shown = shown.only(np.zeros_like(rows), rows)
            rewards = rewards[rows]
            named = named[rows]
        if self._seen.has_slot_category is None:
            self._seen.has_slot_category = shown.position is not None and shown.position.item(0) >= 0
        # The batch is cut wherever the model changes between two impressions, so that its size does not matter.
        has_history = self.definition.history and shown.history is not None
        new_names = sorted(self._seen.new_names(shown.history)) if has_history and shown.history else []
        hours = self._hours(shown)
        cuts = {0, len(rewards), *(row for row, _ in new_names), *(np.flatnonzero(np.diff(hours)) + 1).tolist()}
        for start, stop in pairwise(sorted(cuts)):
            for row, name in new_names:
                if row == start:
                    self._seen.add_name(name)
            if len(hours):
                self._age_to(hours.item(start))
            rows = np.arange(start, stop)
            part = shown if len(rows) == len(rewards) else shown.only(np.zeros_like(rows), rows)
            with named_errors(self._policy, self.definition.model):
                self._learn(part, rewards[start:stop], None if named is None else named[start:stop])
        self._seen.count_positions(shown.position)
        self._state.impressions += len(rewards)
        self._state.has_learned = True
        self._frozen = None

    def _learn(self, shown: FeatureBatch, rewards: Floats, named: Objects | None) -> None:
        inputs = self._inputs()
        prepared = inputs.for_learning(shown)
        if isinstance(self._model, NamedRiverModel):
            assert named is not None
            self._model.learn(named, rewards, [inputs.by_name(prepared, row) for row in range(len(named))])
        else:
            self._model.learn(self._state.scaler.learn_and_scale(prepared), rewards)

    def _inputs(self) -> Inputs:
        """Returns inputs that share the arrays of its state, and so can learn."""
        return Inputs(
            history=self.definition.history,
            base_score=self.definition.base_score,
            score_scaler=self._seen.score_scaler,
            names=self._seen.names,
            centres=self._seen.centres,
            has_slot_category=self._seen.has_slot_category is not False,
        )

    def _hours(self, shown: FeatureBatch) -> Ints:
        """Returns the hour of each impression, or nothing unless the model ages."""
        if shown.time_ms is None or not isinstance(self._model, _Ageing):
            return np.empty(0, np.int64)
        return shown.time_ms // HOUR_MS

    def _age_to(self, hour: int) -> None:
        """A gap counts as a day at most, so that an outage, or an old log before live traffic, wipes out nothing."""
        assert isinstance(self._model, _Ageing)
        last = self._state.hour
        if last is not None and hour > last:
            self._model.age(min(hour - last, 24))
        self._state.hour = hour

    def freeze(self) -> FrozenModel:
        """Returns the same object until it learns again, so that the snapshots of several policies share it."""
        if self._frozen is None:
            with named_errors(self._policy, self.definition.model):
                inputs = self._inputs().frozen(self._seen.top_position)
                self._frozen = FrozenModel(scaler=self._state.scaler.copy(), scorer=self._model.freeze(), inputs=inputs)
        return self._frozen

    def save(self) -> ModelState:
        self._state.saved = self._model.save()
        return self._state


@contextmanager
def named_errors(policy: str, model: str | None) -> Iterator[None]:
    """Turns any exception of a model into an error that names the policy and the model."""
    try:
        yield
    except LongplayError:
        raise
    except Exception as error:
        raise LongplayError(
            f'[policies.{policy}] model "{model}" failed with {error!r}. A feature may be absent or negative.'
            " Choose another model or other params, under a new name for the policy."
        ) from error
