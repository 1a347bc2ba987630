"""A Bayesian model for Thompson sampling, as a compiled river estimator."""

from typing import Any

import numpy as np
from river import base

from longplay.bandit.crosses import learn_probit
from longplay.bandit.hashed import HashedRegressor
from longplay.bandit.scorers import ProbitScorer
from longplay.features.batch import FeatureBatch
from longplay.schemas.columns import Array, Floats


class BayesianProbit(base.Classifier):
    """Probit regression with an independent Gaussian for each weight, updated by moment matching (Graepel et al.).

    Its features are those of `HashedRegressor`.

    Parameters
    ----------
    bits
        The model has 2**bits weights.
    prior_variance
        The variance of each weight, before anything is learned. The noise has variance 1.

    Examples
    --------
    >>> model = BayesianProbit()
    >>> for _ in range(50):
    ...     model.learn_one({"genre": "ambient"}, True)
    >>> model.predict_one({"genre": "ambient"})
    True
    """

    def __init__(self, bits: int = 18, prior_variance: float = 1.0) -> None:
        if not (isinstance(bits, int) and 4 <= bits <= 24 and 1e-6 <= prior_variance <= 1e6):
            raise ValueError("bits must be from 4 to 24, and prior_variance from 1e-6 to 1e6")
        self.bits = bits
        self.prior_variance = prior_variance
        self._state = np.repeat([[0.0], [float(prior_variance)]], 2**bits, axis=1)  # the means and the variances

    def learn_one(self, x: dict[Any, Any], y: Any) -> None:
        self.learn(HashedRegressor.features(x), np.array([bool(y)], float))

    def predict_proba_one(self, x: dict[Any, Any], **_: Any) -> dict[Any, float]:
        probability = float(ProbitScorer(self._state).score(HashedRegressor.features(x))[0])
        return {False: 1 - probability, True: probability}

    def learn(self, shown: FeatureBatch, rewards: Floats) -> None:
        learn_probit(self._state[0], self._state[1], shown, rewards, self.bits)

    def freeze(self) -> ProbitScorer:
        return ProbitScorer(self._state.copy())

    def save(self) -> Array:
        return self._state

    def load(self, saved: Array) -> None:
        self._state = saved
        self.bits = saved.shape[1].bit_length() - 1
