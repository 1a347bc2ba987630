"""The steps that fit a river model to features that may be absent, text or negative.

Snapshots and checkpoints hold pickles of these classes, so their names are part of the stored format.
"""

import copy
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from river import base, compose, linear_model, naive_bayes, optim, preprocessing

from longplay.bandit.river_predictions import final_step, predict_reward
from longplay.schemas.errors import suggest

log = logging.getLogger(__name__)

_WARN_AFTER = 300
"""A selected feature that so many impressions lack is reported. That is more than a model learns in its trial."""
_MAX_ZEROS_PER_NAME = 32
_MAX_ZEROS = 256
_CATEGORICAL = str, bool


def one_hot(row: dict[Any, Any]) -> dict[Any, Any]:
    """Returns the row with each text value as a column of its own, whose value is 1."""
    encoded: dict[Any, Any] = {}
    for name, value in row.items():
        if isinstance(value, str):
            encoded[f"{name}_{value}"] = 1.0
        else:
            encoded[name] = value
    return encoded


class OneHot(base.Transformer):
    """A one-hot encoder that writes 0 for the first categories that it saw, where they are absent.

    Without the zeros a column would always be 1, and a tree could not split on it.
    """

    most_zeros = _MAX_ZEROS  # for the pickles of release 0.2

    def __init__(self, most_zeros: int = _MAX_ZEROS) -> None:
        self.most_zeros = most_zeros
        self._zeros: dict[Any, float] = {}
        self._counts: dict[Any, int] = {}

    def learn_one(self, x: dict[Any, Any]) -> None:
        if len(self._zeros) >= self.most_zeros:
            return
        for name, value in x.items():
            column = f"{name}_{value}" if isinstance(value, str) else name
            is_new = isinstance(value, _CATEGORICAL) and column not in self._zeros
            if is_new and len(self._zeros) < self.most_zeros and self._counts.get(name, 0) < _MAX_ZEROS_PER_NAME:
                self._zeros[column] = 0.0
                self._counts[name] = self._counts.get(name, 0) + 1

    def transform_one(self, x: dict[Any, Any]) -> dict[Any, Any]:
        return self._zeros | one_hot(x)


class OnNumbers(base.Transformer):
    """A step that scales only numbers. A scaler would fail on text, and make 0 of a flag that is always true."""

    def __init__(self, scaler: Any) -> None:
        self.scaler = scaler

    def learn_one(self, x: dict[Any, Any]) -> None:
        self.scaler.learn_one(_numbers(x))

    def transform_one(self, x: dict[Any, Any]) -> dict[Any, Any]:
        return x | dict(self.scaler.transform_one(_numbers(x)))


def _numbers(row: dict[Any, Any]) -> dict[Any, Any]:
    return {name: value for name, value in row.items() if not isinstance(value, _CATEGORICAL)}


class SplitSigns(base.Transformer):
    """A step for the models that take features for counts. A negative value counts for a feature of its own."""

    def transform_one(self, x: dict[Any, Any]) -> dict[Any, Any]:
        return {f"-{name}" if value < 0 else name: abs(value) for name, value in x.items()}


class SelectPresent(compose.Select):
    """A `Select` that allows a feature to be absent, as any of an event's may be. River's own raises an error."""

    learned = 0
    seen: frozenset[Any] = frozenset()

    def learn_one(self, x: dict[Any, Any]) -> None:
        self.learned += 1
        self.seen = self.seen | (self.keys & x.keys())
        if self.learned != _WARN_AFTER:
            return
        missing = min(map(str, self.keys - self.seen), default=None)
        if missing:
            log.warning(
                "Select names %s, which none of %d impressions had. %s", missing, _WARN_AFTER, suggest(missing, x)
            )

    def transform_one(self, x: dict[Any, Any]) -> dict[Any, Any]:
        return {name: x[name] for name in sorted(self.keys, key=str) if name in x or not is_feature_name(str(name))}


def is_feature_name(name: str) -> bool:
    return name in ("position", "base_score") or name.startswith(("user.", "item.", "dot.", "history."))


def counts_features(estimator: object) -> bool:
    return type(estimator) in (naive_bayes.MultinomialNB, naive_bayes.ComplementNB)


def adapted(estimator: Any) -> Any:
    """Returns a pipeline that takes named features to this model or pipeline."""
    if isinstance(estimator, compose.Pipeline):
        given = list(estimator.steps.values())
    else:
        given = [preprocessing.StandardScaler(), estimator]
    steps: list[Any] = []
    for step in given:
        _allow_absent(step)
        if isinstance(step, base.Transformer) and type(step).__name__.endswith("Scaler"):
            steps.append(OnNumbers(step))
            continue
        needs_numbers = not _works(step, "text") and _works(step, 1.0)
        if needs_numbers:
            steps.append(OneHot(most_zeros=0) if _learns_nothing_from_zeros(step) else OneHot())
        if counts_features(step):
            steps.append(SplitSigns())
        steps.append(step)
    return compose.Pipeline(*steps)


class SplitPipeline(NamedTuple):
    """A pipeline, as `model` on `zeros | encode(row)`. The context is then encoded once for all its candidates.

    `encode` takes each feature by itself, so it may be given a row in parts.
    """

    encode: Callable[[dict[Any, Any]], dict[Any, Any]]
    zeros: dict[Any, float]
    model: Any

    @classmethod
    def of(cls, pipeline: Any) -> "SplitPipeline":
        """Splits off the steps that `adapted` gives a model on its own. Any other pipeline stays whole."""
        *steps, model = pipeline.steps.values()
        kinds = [type(step.scaler if type(step) is OnNumbers else step) for step in steps]
        if kinds == [preprocessing.StandardScaler]:
            return cls(encode=steps[0].transform_one, zeros={}, model=model)
        if kinds != [preprocessing.StandardScaler, OneHot]:
            return cls(encode=lambda row: row, zeros={}, model=pipeline)
        scale = steps[0].transform_one
        return cls(
            encode=lambda row: one_hot(scale(row)), zeros={} if _is_linear(model) else steps[1]._zeros, model=model
        )


def _is_linear(model: object) -> bool:
    return type(model) in (linear_model.LogisticRegression, linear_model.LinearRegression)


def _learns_nothing_from_zeros(model: Any) -> bool:
    """A penalty or a momentum would move the weight of a feature that is 0, and a random initializer would draw it."""
    if not _is_linear(model) or model.l1 or model.l2:
        return False
    return type(model.optimizer) in (optim.SGD, optim.AdaGrad) and type(model.initializer) is optim.initializers.Zeros


def _allow_absent(step: Any) -> None:
    """Turns each `Select` in a step, however deeply nested, into a `SelectPresent`."""
    if type(step) is compose.Select:
        step.__class__ = SelectPresent
    inner_steps = getattr(step, "steps", None) or getattr(step, "transformers", None) or {}
    for inner in inner_steps.values():
        _allow_absent(inner)
    if inner_steps and hasattr(step, "_build_plan"):  # river holds on to the methods that its steps had
        step._build_plan()


def _works(step: Any, value: str | float) -> bool:
    """Returns whether a copy of the step can learn from, and be applied to, a feature with values like this one."""
    try:
        trial = copy.deepcopy(step)
        for n in range(8):
            row: dict[Any, Any] = {"item": value * (1 + n % 3), "user.trial": float(n)}
            target = bool(n % 2) if isinstance(final_step(trial), base.Classifier) else n % 2 / 2
            if trial._supervised:
                trial.learn_one(row, target)
            elif hasattr(trial, "learn_one"):  # since river 0.28, a step with no state has none
                trial.learn_one(row)
            if isinstance(final_step(trial), base.Classifier | base.Regressor):
                predict_reward(trial, row)
            else:
                trial.transform_one(row)
    except Exception:
        return False
    return True
