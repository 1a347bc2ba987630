"""The steps that fit a river model to features that may be absent, text or negative.

Snapshots and checkpoints hold pickles of these classes, so their names are part of the stored format.
"""

import copy
import logging
from typing import Any

from river import base, compose, naive_bayes, preprocessing

from longplay.bandit.scorers import predict_reward
from longplay.schemas.errors import suggest

log = logging.getLogger(__name__)

_PATIENCE = 300
"""More than a model learns in its trial."""
_ZEROS_A_NAME = 32
_ZEROS = 256


def one_hot(row: dict[Any, Any]) -> dict[Any, Any]:
    pairs = ((f"{name}_{value}", 1.0) if isinstance(value, str) else (name, value) for name, value in row.items())
    return dict(pairs)


class OneHot(base.Transformer):
    """The first categories are 0 where they are absent. A tree cannot split on a column that is always 1."""

    def __init__(self) -> None:
        self._zeros: dict[Any, float] = {}
        self._counts: dict[Any, int] = {}

    def learn_one(self, x: dict[Any, Any]) -> None:
        for name, value in x.items():
            column = f"{name}_{value}" if isinstance(value, str) else name
            is_new = isinstance(value, str | bool) and column not in self._zeros
            if is_new and len(self._zeros) < _ZEROS and self._counts.get(name, 0) < _ZEROS_A_NAME:
                self._zeros[column], self._counts[name] = 0.0, self._counts.get(name, 0) + 1

    def transform_one(self, x: dict[Any, Any]) -> dict[Any, Any]:
        return self._zeros | one_hot(x)


class OnNumbers(base.Transformer):
    """Categories pass around the scaler, which would fail on text, and make 0 of a flag that is always true."""

    def __init__(self, scaler: Any) -> None:
        self.scaler = scaler

    def learn_one(self, x: dict[Any, Any]) -> None:
        self.scaler.learn_one(_numbers(x))

    def transform_one(self, x: dict[Any, Any]) -> dict[Any, Any]:
        return x | dict(self.scaler.transform_one(_numbers(x)))


def _numbers(row: dict[Any, Any]) -> dict[Any, Any]:
    return {name: value for name, value in row.items() if not isinstance(value, str | bool)}


class SplitSigns(base.Transformer):
    """For the models that take features for counts. A negative value counts for a feature of its own."""

    def transform_one(self, x: dict[Any, Any]) -> dict[Any, Any]:
        return {f"-{name}" if value < 0 else name: abs(value) for name, value in x.items()}


class SelectPresent(compose.Select):
    """River's raises for a feature that is absent, as any of an event's may be."""

    learned = 0
    seen: frozenset[Any] = frozenset()

    def learn_one(self, x: dict[Any, Any]) -> None:
        self.learned, self.seen = self.learned + 1, self.seen | (self.keys & x.keys())
        if self.learned == _PATIENCE and (missing := min(map(str, self.keys - self.seen), default=None)):
            log.warning(
                "Select names %s, which none of %d impressions had. %s", missing, _PATIENCE, suggest(missing, x)
            )

    def transform_one(self, x: dict[Any, Any]) -> dict[Any, Any]:
        return {name: x[name] for name in sorted(self.keys, key=str) if name in x or not is_feature_name(str(name))}


def is_feature_name(name: str) -> bool:
    return name == "position" or name.startswith(("user.", "item.", "dot."))


def counts_features(estimator: object) -> bool:
    return type(estimator) in (naive_bayes.MultinomialNB, naive_bayes.ComplementNB)


def adapted(estimator: Any) -> Any:
    """The pipeline that takes named features to this model or pipeline."""
    is_pipeline = isinstance(estimator, compose.Pipeline)
    steps: list[Any] = []
    for step in estimator.steps.values() if is_pipeline else (preprocessing.StandardScaler(), estimator):
        _allow_absent(step)
        if isinstance(step, base.Transformer) and type(step).__name__.endswith("Scaler"):
            steps.append(OnNumbers(step))
        else:
            needs_numbers = not _works(step, "text") and _works(step, 1.0)
            steps += [*[OneHot()] * needs_numbers, *[SplitSigns()] * counts_features(step), step]
    return compose.Pipeline(*steps)


def _allow_absent(step: Any) -> None:
    if type(step) is compose.Select:
        step.__class__ = SelectPresent
    for inner in (getattr(step, "steps", None) or getattr(step, "transformers", None) or {}).values():
        _allow_absent(inner)


def _works(step: Any, value: str | float) -> bool:
    try:
        trial = copy.deepcopy(step)
        for n in range(8):
            row: dict[Any, Any] = {"item": value * (1 + n % 3), "user.trial": float(n)}
            target = bool(n % 2) if isinstance(trial, base.Classifier) else n % 2 / 2
            trial.learn_one(row, *[target] * trial._supervised)
            if isinstance(trial, base.Classifier | base.Regressor):
                predict_reward(trial, row)
            else:
                trial.transform_one(row)
    except Exception:
        return False
    return True
