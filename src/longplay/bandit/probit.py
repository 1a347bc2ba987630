"""A Bayesian model for Thompson sampling, as a compiled river estimator."""

from typing import Any

import numpy as np
from river import base

from longplay.bandit import posterior
from longplay.bandit.hashed import HashedRegressor
from longplay.bandit.scorers import ProbitScorer
from longplay.bandit.terms import TERMS
from longplay.features.batch import FeatureBatch
from longplay.schemas.columns import Array, Floats


class BayesianProbit(base.Classifier):
    """Probit regression with an independent Gaussian for each weight, updated by moment matching (Graepel et al.).

    Its features are the crosses and the terms of `HashedRegressor`.

    Parameters
    ----------
    bits
        The model has 2**bits weights.
    prior_variance
        The variance of each weight, before anything is learned. The noise has variance 1.
    half_life_days
        A weight that no impression touches halves in this time, and its variance grows back. So the model is never
        too sure to follow a change, and an item that is no longer shown is tried again.

    Examples
    --------
    >>> model = BayesianProbit()
    >>> for _ in range(50):
    ...     model.learn_one({"genre": "ambient"}, True)
    >>> model.predict_one({"genre": "ambient"})
    True
    """

    def __init__(self, bits: int = 18, prior_variance: float = 1.0, half_life_days: float = 30.0) -> None:
        if not (isinstance(bits, int) and 4 <= bits <= 24 and 1e-6 <= prior_variance <= 1e6):
            raise ValueError("bits must be from 4 to 24, and prior_variance from 1e-6 to 1e6")
        if not half_life_days > 0:
            raise ValueError("half_life_days must be above 0")
        self.bits = bits
        self.prior_variance = prior_variance
        self.half_life_days = half_life_days
        self._state = self._prior(2**bits + TERMS)

    def _prior(self, size: int) -> Floats:
        """Returns a row of means and a row of variances."""
        return np.repeat([[0.0], [float(self.prior_variance)]], size, axis=1)

    def learn_one(self, x: dict[Any, Any], y: Any) -> None:
        self.learn(HashedRegressor.features(x), np.array([bool(y)], float))

    def predict_proba_one(self, x: dict[Any, Any], **_: Any) -> dict[Any, float]:
        probability = float(ProbitScorer(self._state).score(HashedRegressor.features(x))[0])
        return {False: 1 - probability, True: probability}

    def learn(self, shown: FeatureBatch, rewards: Floats) -> None:
        posterior.learn(self._state, shown, rewards)

    def age(self, hours: int) -> None:
        posterior.drift(self._state, self.prior_variance, kept=0.5 ** (hours / 24 / self.half_life_days))

    def freeze(self) -> ProbitScorer:
        return ProbitScorer(self._state.copy())

    def save(self) -> Array:
        return self._state

    def load(self, saved: Array) -> None:
        self.bits = posterior.bits_of(saved)
        self._state = np.hstack([saved, self._prior(2**self.bits + TERMS - saved.shape[1])])
