"""A model of one reward. It is trained once and scored once, however many policies and estimates use it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import numpy as np
from msgspec import Struct, field

from longplay.bandit.models import FeatureForm, build_model
from longplay.bandit.scorers import NamedScorer, Scorer
from longplay.features.batch import FeatureBatch
from longplay.features.scaler import Scaler
from longplay.schemas.columns import Array, Floats, Objects
from longplay.schemas.errors import LongplayError
from longplay.schemas.setting_types import SettingsTable

LearnFrom = Literal["impressions", "streams"]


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


class Predictions:
    """The predictions of frozen models for the candidates of one batch. Each model is scored on first use."""

    def __init__(self, batch: FeatureBatch, key: bytes, named: Objects | None = None) -> None:
        self.batch = batch
        self._key = key
        self._named = named
        self._scores: dict[int, Floats] = {}

    def of(self, model: FrozenModel) -> Floats:
        if id(model) not in self._scores:
            if isinstance(model.scorer, NamedScorer):
                self._scores[id(model)] = model.scorer.score(self.batch, self._key, self._named)
            else:
                self._scores[id(model)] = model.scorer.score(model.scaler.scale(self.batch.with_positions()), self._key)
        return self._scores[id(model)]


class ModelState(Struct):
    scaler: Scaler = field(default_factory=Scaler.empty)
    saved: Array | None = None
    has_learned: bool = False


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

    @property
    def has_learned(self) -> bool:
        return self._state.has_learned

    def learn(self, shown: FeatureBatch, rewards: Floats, named: Objects | None = None) -> None:
        """Learns from each impression in turn.

        A model on named features skips the impressions that were read before a policy asked for their names.
        """
        with named_errors(self._policy, self.definition.model):
            if self.definition.features == "hashed":
                self._model.learn(self._state.scaler.learn_and_scale(shown.with_positions()), rewards)
            else:
                if named is None:
                    return
                rows = np.flatnonzero(named)
                if not len(rows):
                    return
                self._model.learn(named[rows], rewards[rows])
        self._state.has_learned = True
        self._frozen = None

    def freeze(self) -> FrozenModel:
        """Returns the same object until it learns again, so that the snapshots of several policies share it."""
        if self._frozen is None:
            with named_errors(self._policy, self.definition.model):
                self._frozen = FrozenModel(scaler=self._state.scaler.copy(), scorer=self._model.freeze())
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
