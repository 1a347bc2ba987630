"""The protocol of a policy's model, and the adapters for river's regressors, classifiers and bandits."""

import inspect
import random
from collections.abc import Sequence
from typing import Any, Literal, Protocol

import numpy as np
from river import base

from longplay.bandit.hashed import HashedRegressor
from longplay.bandit.pickles import pickle_signed, unpickle_signed
from longplay.bandit.probit import BayesianProbit
from longplay.bandit.river_predictions import final_step
from longplay.bandit.scorers import LinearScorer, NamedScorer, PickledScorer, Scorer, river_features
from longplay.bandit.terms import TERMS, NamedTerms
from longplay.bandit.trees import BoostedTrees
from longplay.features.batch import FeatureBatch
from longplay.features.named import read_named
from longplay.schemas.columns import Array, Floats, Objects
from longplay.schemas.errors import SettingsError, suggest
from longplay.schemas.setting_types import SettingsTable, import_name

DEFAULT_MODEL = "hashed"
BUILT_IN = {DEFAULT_MODEL: HashedRegressor, "probit": BayesianProbit, "xgboost": BoostedTrees}
"""The state of a built-in model is plain arrays. Any other model's is pickled, and so needs a signing key."""
_BITS = 18

FeatureForm = Literal["hashed", "named"]


class OnlineModel(Protocol):
    """A model of one reward, which learns from one impression after another, and can be frozen or saved."""

    def learn(self, shown: Any, rewards: Floats) -> None:
        """Takes one step for each impression, in order.

        `shown` is a `FeatureBatch` of the shown candidates alone, or a column of packed `NamedImpression`s.
        """

    def freeze(self) -> Scorer: ...

    def save(self) -> Array:
        """Returns all that is needed to resume exactly, the optimiser's state included."""

    def load(self, saved: Array) -> None: ...


class RiverModel:
    """A stock river estimator. Its features are the hashed slots, so its memory is bounded."""

    def __init__(self, estimator: Any, key: bytes) -> None:
        from longplay.bandit.river_steps import SplitSigns, counts_features

        self._estimator = SplitSigns() | estimator if counts_features(estimator) else estimator
        self._key = key
        self._random = random.Random(0)

    def learn(self, shown: FeatureBatch, rewards: Floats) -> None:
        classifies = isinstance(final_step(self._estimator), base.Classifier)
        for impression, reward in enumerate(rewards.tolist()):
            # A classifier gets the label True with the reward as its probability, and so learns the reward's mean.
            target = self._random.random() < reward if classifies else reward
            self._estimator.learn_one(river_features(shown, impression, impression, _BITS), target)

    def freeze(self) -> Scorer:
        from river import linear_model, optim  # takes a second, which users of the default model are spared

        estimator = self._estimator
        logistic = type(estimator) is linear_model.LogisticRegression and type(estimator.loss) is optim.losses.Log
        linear = type(estimator) is linear_model.LinearRegression and estimator.loss.mean_func(2.0) == 2
        if logistic or linear:
            learned = estimator.weights
            weights = np.zeros(2**_BITS + TERMS)
            weights[np.fromiter(learned, np.int64, len(learned))] = np.fromiter(learned.values(), float, len(learned))
            crosses, terms = np.split(weights, [2**_BITS])
            return LinearScorer(weights=crosses, intercept=float(estimator.intercept), logistic=logistic, terms=terms)
        return PickledScorer(signed=pickle_signed(estimator, self._key), bits=_BITS)

    def save(self) -> Array:
        return pickle_signed((self._estimator, self._random), self._key)

    def load(self, saved: Array) -> None:
        self._estimator, self._random = unpickle_signed(saved, self._key)


class NamedRiverModel:
    """A river model on named features. `model` is a `NamedEstimator` or a `NamedBandit`."""

    def __init__(self, model: Any, key: bytes) -> None:
        self._model = model
        self._key = key

    def learn(self, shown: Objects, rewards: Floats, added: Sequence[NamedTerms] = ()) -> None:
        for row, (text, reward) in enumerate(zip(shown, rewards.tolist(), strict=True)):
            self._model.learn(read_named(text), reward, added[row] if added else NamedTerms())

    def freeze(self) -> Scorer:
        from longplay.bandit.named_models import NamedBandit

        return NamedScorer(signed=self.save(), is_bandit=isinstance(self._model, NamedBandit))

    def save(self) -> Array:
        return pickle_signed(self._model, self._key)

    def load(self, saved: Array) -> None:
        self._model = unpickle_signed(saved, self._key)


def build_estimator(name: str, params: SettingsTable, place: str) -> Any:
    """Builds the estimator or bandit that the settings name, before it is adapted."""
    if name not in BUILT_IN and "." not in name and ":" not in name:
        raise SettingsError(
            f'{place} model is "{name}". Give the full name of a river model. {suggest(name, BUILT_IN)}'
        )
    estimator = _build(BUILT_IN.get(name) or import_name(name, f"{place} model"), params, place)
    predicts = isinstance(final_step(estimator), base.Regressor | base.Classifier)
    if not (is_built_in(estimator) or predicts or is_bandit(estimator)):
        raise SettingsError(
            f'{place} model is "{name}", which is no river regressor, classifier or bandit. Name one, such as'
            ' "river.linear_model.LogisticRegression".'
        )
    return estimator


def is_built_in(estimator: object) -> bool:
    return isinstance(estimator, HashedRegressor | BayesianProbit | BoostedTrees)


def is_bandit(estimator: object) -> bool:
    """Returns whether it is one of river's bandits. That goes by name, since importing them takes a second."""
    return any((kind.__module__, kind.__name__) == ("river.bandit.base", "Policy") for kind in type(estimator).__mro__)


def build_model(name: str, params: SettingsTable, features: FeatureForm, key: bytes, place: str) -> OnlineModel:
    """Builds the model that the settings name. `key` signs what has to be pickled."""
    estimator = build_estimator(name, params, place)
    if features == "named":
        from longplay.bandit.named_models import NamedBandit, NamedEstimator

        named = NamedBandit(estimator) if is_bandit(estimator) else NamedEstimator(estimator)
        return NamedRiverModel(named, key)
    model: OnlineModel = estimator if is_built_in(estimator) else RiverModel(estimator, key)
    return model


def _build(kind: Any, params: SettingsTable, place: str) -> Any:
    """Calls `kind` with `params`. A parameter that is a table with a "class" is built in the same way."""
    try:
        known = inspect.signature(kind).parameters
    except (TypeError, ValueError):  # it has no signature, and so is taken to accept any name
        known = inspect.Signature([inspect.Parameter("any", inspect.Parameter.VAR_KEYWORD)]).parameters
    arguments: SettingsTable = {"seed": 0} if "seed" in known else {}
    takes_any_name = any(parameter.kind == parameter.VAR_KEYWORD for parameter in known.values())
    for name, value in params.items():
        if name not in known and not takes_any_name:
            raise SettingsError(f'{place} params: {kind.__name__} takes no "{name}". {suggest(name, known)}')
        arguments[name] = _argument(value, place)
    for name, parameter in known.items():
        is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if is_named and parameter.default is parameter.empty and name not in arguments:
            raise SettingsError(f'{place} params: {kind.__name__} needs "{name}". Add it, as in params.{name} = ...')
    try:
        return kind(**arguments)
    except Exception as error:
        raise SettingsError(f"{place} model cannot be built from its params: {error}.") from None


def _argument(value: object, place: str) -> object:
    if isinstance(value, list):
        return [_argument(member, place) for member in value]
    if isinstance(value, dict) and "class" in value:
        params = {name: member for name, member in value.items() if name != "class"}
        return _build(import_name(str(value["class"]), f"{place} params class"), params, place)
    return value
