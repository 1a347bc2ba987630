"""The protocol of a policy's model, and an adapter for any river regressor or classifier."""

import inspect
import random
from typing import Any, Protocol

import numpy as np
from river import base

from longplay.bandit.hashed import HashedRegressor
from longplay.bandit.probit import BayesianProbit
from longplay.bandit.scorers import (
    LinearScorer,
    PickledScorer,
    Scorer,
    pickle_signed,
    river_features,
    unpickle_signed,
)
from longplay.bandit.trees import BoostedTrees
from longplay.features.hashing import FeatureBatch
from longplay.schemas.columns import Array, Floats
from longplay.schemas.errors import SettingsError, suggest
from longplay.schemas.setting_types import SettingsTable, import_name

DEFAULT_MODEL = "hashed"
BUILT_IN = {DEFAULT_MODEL: HashedRegressor, "probit": BayesianProbit, "xgboost": BoostedTrees}
"""Their state is plain arrays. Any other model's is pickled, and so needs a signing key."""
_BITS = 18


class OnlineModel(Protocol):
    def learn(self, shown: FeatureBatch, rewards: Floats) -> None:
        """Take one step for each impression, in order. Each has its shown candidate alone."""

    def freeze(self) -> Scorer: ...

    def save(self) -> Array:
        """Returns all that is needed to resume exactly, the optimiser's state included."""

    def load(self, saved: Array) -> None: ...


class RiverModel:
    """A stock river estimator. Its features are the hashed slots, so its memory is bounded."""

    def __init__(self, estimator: Any, key: bytes) -> None:
        self._estimator, self._key = estimator, key
        self._random = random.Random(0)

    def learn(self, shown: FeatureBatch, rewards: Floats) -> None:
        classifies = isinstance(self._estimator, base.Classifier)
        for impression, reward in enumerate(rewards.tolist()):
            # A classifier gets the label True with the reward as its probability, and so learns the reward's mean.
            target = self._random.random() < reward if classifies else reward
            self._estimator.learn_one(river_features(shown, impression, impression, _BITS), target)

    def freeze(self) -> Scorer:
        from river import linear_model, optim  # takes a second, which users of the default model are spared

        estimator = self._estimator
        logistic = type(estimator) is linear_model.LogisticRegression and type(estimator.loss) is optim.losses.Log
        if logistic or (type(estimator) is linear_model.LinearRegression and estimator.loss.mean_func(2.0) == 2):
            learned, weights = estimator.weights, np.zeros(2**_BITS)
            weights[list(learned)] = list(learned.values())
            return LinearScorer(weights, float(estimator.intercept), logistic)
        return PickledScorer(pickle_signed(estimator, self._key), _BITS)

    def save(self) -> Array:
        return pickle_signed((self._estimator, self._random), self._key)

    def load(self, saved: Array) -> None:
        self._estimator, self._random = unpickle_signed(saved, self._key)


def build_model(name: str, params: SettingsTable, key: bytes, place: str) -> OnlineModel:
    """Builds the model that the settings name. `key` signs what has to be pickled."""
    if name not in BUILT_IN and not {".", ":"} & set(name):
        raise SettingsError(
            f'{place} model is "{name}". Give the full name of a river model. {suggest(name, BUILT_IN)}'
        )
    estimator = _build(BUILT_IN.get(name) or import_name(name, f"{place} model"), params, place)
    if isinstance(estimator, HashedRegressor | BayesianProbit | BoostedTrees):
        return estimator
    if not isinstance(estimator, base.Regressor | base.Classifier):
        raise SettingsError(
            f'{place} model is "{name}", which is no river regressor or classifier. Name one, such as'
            ' "river.linear_model.LogisticRegression".'
        )
    return RiverModel(estimator, key)


def _build(kind: Any, params: SettingsTable, place: str) -> Any:
    """Call `kind`. A parameter that is a table with a "class" is built in the same way."""
    try:
        known = inspect.signature(kind).parameters
    except (TypeError, ValueError):
        known = inspect.Signature([inspect.Parameter("any", inspect.Parameter.VAR_KEYWORD)]).parameters
    arguments: SettingsTable = {"seed": 0} if "seed" in known else {}
    for name, value in params.items():
        if name not in known and all(parameter.kind != parameter.VAR_KEYWORD for parameter in known.values()):
            raise SettingsError(f'{place} params: {kind.__name__} takes no "{name}". {suggest(name, known)}')
        arguments[name] = _argument(value, place)
    try:
        return kind(**arguments)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise SettingsError(f"{place} model cannot be built from its params: {error}.") from None


def _argument(value: object, place: str) -> object:
    if isinstance(value, list):
        return [_argument(member, place) for member in value]
    if isinstance(value, dict) and "class" in value:
        params = {name: member for name, member in value.items() if name != "class"}
        return _build(import_name(str(value["class"]), f"{place} params class"), params, place)
    return value
