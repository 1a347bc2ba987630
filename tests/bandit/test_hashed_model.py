"""The compiled model, against river and against plain twins of its kernels."""

import numpy as np
import pytest
from pytest import approx
from river import checks, linear_model, optim

from longplay.bandit.crosses import predict, vector
from longplay.bandit.hashed import HashedRegressor
from longplay.bandit.scorers import river_features
from longplay.features.batch import FeatureBatch
from longplay.features.hashing import hash_candidate, hash_features
from longplay.features.scaler import Scaler
from longplay.schemas.columns import objects


def batch_of(*impressions):
    """Each is a context, and then its candidates' features."""
    return FeatureBatch.of(
        objects(
            [
                hash_features(context) + b"".join(hash_candidate(str(n), each) for n, each in enumerate(candidates))
                for context, *candidates in impressions
            ]
        )
    )


@pytest.mark.slow
def test_it_passes_rivers_checks():
    model = HashedRegressor(bits=12)
    assert len(list(checks.yield_checks(model))) > 20
    checks.check_estimator(model)


@pytest.mark.parametrize("bits", [4, 18])  # with 16 slots, most features collide
def test_it_equals_rivers_own_logistic_regression(bits):
    random, ours = np.random.default_rng(0), HashedRegressor(bits)
    theirs = linear_model.LogisticRegression(optim.AdaGrad(ours.learning_rate, ours.eps), intercept_lr=0)
    for _ in range(500):
        x = {"context.hour": str(random.integers(3)), "context.x": random.normal(), "id": str(random.integers(9))}
        x |= {"genre": str(random.integers(4)), "length": random.normal()}
        crossed, target = river_features(ours.features(x), 0, 0, bits), random.random() < 0.2 + 0.5 * (x["length"] > 0)
        assert ours.predict_one(x) == approx(theirs.predict_proba_one(crossed)[True], abs=1e-12)
        ours.learn_one(x, target)
        theirs.learn_one(crossed, target)


def test_the_vector_is_the_outer_product_of_context_and_candidate():
    batch = batch_of(({"a": 2, "b": 3}, {"a": 5}, {"a": 7}))
    (slots, values), (other_slots, _) = (vector(batch, 0, candidate, 24) for candidate in (0, 1))
    assert sorted(values) == approx(sorted(np.outer([1, 2, 3], [1, 1, 5]).ravel() / 3))
    assert len(set(slots)) == 9
    assert (slots == other_slots).tolist() == [True, False, True] * 3  # all but the id is shared


def test_scores_are_the_products_of_the_weights_with_the_vectors():
    batch = batch_of(({"a": 2, "t": ["x", "y"]}, {}, {"c": "z", "d": -1}), ({}, {}), ({"b": True}, {"c": 0.5}))
    weights = np.random.default_rng(0).normal(size=2**6)
    vectors = [vector(batch, impression, candidate, 6) for candidate, impression in enumerate([0, 0, 1, 2])]
    assert predict(weights, 0, False, batch) == approx([weights[slots] @ values for slots, values in vectors])


def test_the_scaler_standardises_magnitudes_and_leaves_categories():
    values, scaler = np.random.default_rng(0).normal(2e5, 1e4, 300).astype(np.float32).astype(float), Scaler.empty()
    scaler.learn_and_scale(batch_of(*(({"n": value}, {}) for value in values.tolist())))
    scaled = scaler.scale(batch_of(({"kind": "x", "n": 210_000, "unseen": 9}, {}), ({"n": 1e20}, {}))).values
    assert sorted(scaled[:3]) == approx(sorted([1, (210_000 - values.mean()) / values.std(), 0]))
    assert scaled[3:] == approx([1, 6, 1])
