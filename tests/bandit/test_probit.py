"""The Bayesian probit model, against river's checks and against numerical integration."""

import numpy as np
import pytest
from pytest import approx
from river import checks
from scipy.stats import norm

from longplay.bandit.crosses import vector
from longplay.bandit.hashed import HashedRegressor
from longplay.bandit.probit import BayesianProbit
from longplay.bandit.terms import TERMS


@pytest.mark.slow
def test_it_passes_rivers_checks():
    assert len(list(checks.yield_checks(BayesianProbit(bits=12)))) > 20
    checks.check_estimator(BayesianProbit(bits=12))


@pytest.mark.parametrize("bits", [4, 18])
def test_each_update_matches_the_moments_of_the_true_posterior(bits):
    model, grid = BayesianProbit(bits, prior_variance=2.0), np.linspace(-10, 10, 20_001)
    for n, label in enumerate([True, False, False, True]):
        x = {"context.hour": "night", "context.y": -0.7, "id": str(n % 2), "tempo": 1.5 + n}
        features = np.bincount(*vector(HashedRegressor.features(x), 0, 0, bits), minlength=2**bits + TERMS)
        means, variances = model.save().copy()
        score, noise = features @ means, 1 + features**2 @ variances
        assert model.predict_proba_one(x)[True] == approx(
            norm.cdf(score / np.sqrt(noise)), abs=1e-9 if bits > 4 else 0.1
        )
        model.learn_one(x, label)
        for slot in np.flatnonzero(features):
            weight = means[slot] + np.sqrt(variances[slot]) * grid
            others = np.sqrt(noise - features[slot] ** 2 * variances[slot])
            likelihood = norm.cdf((2 * label - 1) * (score + features[slot] * (weight - means[slot])) / others)
            mean = np.average(weight, weights=norm.pdf(grid) * likelihood)
            variance = np.average((weight - mean) ** 2, weights=norm.pdf(grid) * likelihood)
            assert model.save()[:, slot] == approx([mean, variance], abs=1e-8)


def test_it_is_surer_of_what_it_has_seen_more_of():
    model = BayesianProbit()
    for n in range(400):
        model.learn_one({"id": "known"}, n % 2)
    spreads = [model.freeze().belief(HashedRegressor.features({"id": item}))[1][0] for item in ("known", "new")]
    assert spreads[0] < 0.2 < spreads[1] == approx(np.sqrt(0.5))
