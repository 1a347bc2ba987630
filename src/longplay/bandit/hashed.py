"""The default model: a compiled river estimator."""

from numbers import Real
from typing import Any

import numpy as np
from river import base

from longplay.bandit import additive
from longplay.bandit.additive import FIRST_TERM, WEIGHT, Parameters
from longplay.bandit.scorers import LinearScorer
from longplay.features.batch import FeatureBatch
from longplay.features.hashing import hash_candidate, hash_features
from longplay.schemas.columns import Array, Floats, objects


class HashedRegressor(base.Regressor):
    """Logistic regression on hashed features and their context × candidate crosses, for targets in [0, 1].

    Main effects and crosses are trained by AdaGrad, at rates that it finds by itself: see `bandit.additive`.

    In river's interface, features whose names start with "context." are crossed with the others,
    and "id" is the candidate's id.

    Parameters
    ----------
    bits
        The model has 2**bits weights for crosses, and as many for main effects.
    learning_rate
        AdaGrad's step size at the start.
    eps
        It is added to the sum of squared gradients. It keeps the first steps of a rare feature small.

    Examples
    --------
    >>> model = HashedRegressor()
    >>> for _ in range(50):
    ...     model.learn_one({"context.hour": "night", "genre": "ambient"}, 1)
    ...     model.learn_one({"context.hour": "night", "genre": "metal"}, 0)
    >>> model.predict_one({"context.hour": "night", "genre": "ambient"}) > 0.9
    True
    """

    def __init__(self, bits: int = 18, learning_rate: float = 0.5, eps: float = 0.1) -> None:
        if not (isinstance(bits, int) and 4 <= bits <= 24 and 0 < learning_rate < 1e3 and 0 < eps < 1e9):
            raise ValueError("bits must be from 4 to 24, and learning_rate and eps above 0")
        self.bits = bits
        self.learning_rate = learning_rate
        self.eps = eps
        self._state = additive.unlearned_state(bits)

    def learn_one(self, x: dict[Any, Any], y: float) -> None:
        self.learn(self.features(x), np.array([min(max(y, 0), 1)], float))

    def predict_one(self, x: dict[Any, Any]) -> float:
        return additive.predict_one(Parameters.within(self._state), self.features(x), self.bits)

    @staticmethod
    def features(x: dict[Any, Any]) -> FeatureBatch:
        """Returns a river example as a batch of one."""
        context: dict[str, object] = {}
        candidate: dict[str, object] = {}
        for name, value in x.items():
            side = context if str(name).startswith("context.") else candidate
            is_number = isinstance(value, Real) and not isinstance(value, bool) and name != "id"
            side[str(name).removeprefix("context.")] = float(value) if is_number else value
        item = str(candidate.pop("id", ""))
        return FeatureBatch.of(objects([hash_features(context) + hash_candidate(item, candidate)]))

    def learn(self, shown: FeatureBatch, rewards: Floats) -> None:
        parameters = Parameters.within(self._state)
        additive.learn(parameters, shown, rewards, self.bits, float(self.learning_rate), float(self.eps))

    def freeze(self) -> LinearScorer:
        """Returns the weights in single precision, which halves what scoring has to fetch from memory."""
        parameters = Parameters.within(self._state)
        coefficients = parameters.coefficients
        crosses, main_effects = additive.with_gains(parameters)
        return LinearScorer(
            weights=crosses,
            intercept=additive.constant_of(parameters),
            logistic=True,
            main_effects=main_effects,
            terms=np.append(coefficients[FIRST_TERM:], parameters.positions[:, WEIGHT]),
        )

    def save(self) -> Array:
        return self._state

    def load(self, saved: Array) -> None:
        if saved.ndim == 2:  # releases up to 0.2 stored the crosses alone
            self._state = additive.state_of_crosses(saved)
        else:
            self._state = saved
        self.bits = len(Parameters.within(self._state).crosses).bit_length() - 1
