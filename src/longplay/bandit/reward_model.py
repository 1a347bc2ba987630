"""A model of one reward. It is trained once and scored once, however many policies and estimates use it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from msgspec import Struct, field

from longplay.bandit.models import build_model
from longplay.bandit.scorers import Scorer
from longplay.features.hashing import FeatureBatch
from longplay.features.scaler import Scaler
from longplay.schemas.columns import Array, Floats
from longplay.schemas.errors import LongplayError
from longplay.schemas.setting_types import SettingsTable

LearnFrom = Literal["impressions", "streams"]


class ModelDefinition(Struct, frozen=True):
    reward: str
    model: str
    params: SettingsTable
    learn_from: LearnFrom


class FrozenModel(Struct):
    """A model as it was at one moment."""

    scaler: Scaler
    scorer: Scorer


class Predictions:
    """What frozen models predict for the candidates of one batch. Each model is scored when it is first asked for."""

    def __init__(self, batch: FeatureBatch, key: bytes) -> None:
        self.batch, self._key = batch, key
        self._scores: dict[int, Floats] = {}

    def of(self, model: FrozenModel) -> Floats:
        if id(model) not in self._scores:
            self._scores[id(model)] = model.scorer.score(model.scaler.scale(self.batch), self._key)
        return self._scores[id(model)]


class ModelState(Struct):
    scaler: Scaler = field(default_factory=Scaler.empty)
    saved: Array | None = None
    has_learned: bool = False


class RewardModel:
    """`policy` is one that uses it, and is named in errors. `key` signs what has to be pickled."""

    def __init__(self, definition: ModelDefinition, policy: str, key: bytes, state: ModelState) -> None:
        self.definition, self._policy, self._state = definition, policy, state
        self._model = build_model(definition.model, definition.params, key, f"[policies.{policy}]")
        self._frozen: FrozenModel | None = None
        if state.saved is not None:
            self._model.load(state.saved)

    @property
    def has_learned(self) -> bool:
        return self._state.has_learned

    def learn(self, shown: FeatureBatch, rewards: Floats) -> None:
        with named_errors(self._policy, self.definition.model):
            self._model.learn(self._state.scaler.learn_and_scale(shown), rewards)
        self._state.has_learned, self._frozen = True, None

    def freeze(self) -> FrozenModel:
        """Returns the same object until it learns again, so that the snapshots of several policies share it."""
        if self._frozen is None:
            with named_errors(self._policy, self.definition.model):
                self._frozen = FrozenModel(self._state.scaler.copy(), self._model.freeze())
        return self._frozen

    def save(self) -> ModelState:
        self._state.saved = self._model.save()
        return self._state


@contextmanager
def named_errors(policy: str, model: str | None) -> Iterator[None]:
    try:
        yield
    except LongplayError:
        raise
    except Exception as error:
        raise LongplayError(
            f'[policies.{policy}] model "{model}" failed with {error!r}. Its features are sparse and may be negative.'
            " Choose another model or other params, under a new name for the policy."
        ) from error
