"""The compiled model, against river's checks, known truths and plain twins of its kernels."""

from collections import defaultdict

import numpy as np
import pytest
from pytest import approx
from river import checks
from scipy.special import expit

from longplay.bandit.additive import CROSS_GAIN, FIRST_TERM, Parameters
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


class Twin:
    """The model in plain numpy, with a weight for each name in place of a slot. It takes the crosses as they are."""

    def __init__(self, model):
        start = Parameters.within(model.save())
        self.coefficients = start.coefficients[:FIRST_TERM].copy()
        self.prior = start.prior[:FIRST_TERM].copy()
        self.covariance = np.diag(self.prior)
        self.weights = defaultdict(float)
        self.squares = defaultdict(float)
        self.exposures = []

    def learn(self, x, target):
        """Returns what it predicted before it learned."""
        crosses = river_features(HashedRegressor.features(x), 0, 0, 22)
        # Each part is a rate and some features, in the order of the gains.
        parts = [
            (0.5 / 2**0.5, {("hour", x["context.hour"]): 1, "x": x["context.x"]}),
            (0.5 / 3**0.5, {("genre", x["genre"]): 1, "length": x["length"]}),
            (0.5 / 3**0.5, {("range", np.floor(4 * x["length"])): 1}),
            (0.5, {("id", x["id"]): 1}),
            (0.5, crosses),
        ]
        sums = [sum(self.weights[name] * value for name, value in own.items()) for _, own in parts]
        exposure = np.log1p(self.squares["id", x["id"]])
        seen = np.array([*sums, 1, exposure - np.mean(self.exposures or [0])])
        self.exposures.append(exposure)
        predicted = expit(self.coefficients @ seen)
        error = predicted - target

        precision = np.linalg.inv(self.covariance) + predicted * (1 - predicted) * np.outer(seen, seen)
        self.covariance = np.linalg.inv(precision)
        self.coefficients -= error * self.covariance @ seen
        self.coefficients[:5] = self.coefficients[:5].clip(0.01, 10)
        drift = np.array([*[2e-7] * 5, 1e-5, 2e-7])
        self.covariance += np.diag(drift * (np.diag(self.covariance) < self.prior * (1 - 1e-13)))
        for rate, own in parts:
            for name, value in own.items():
                self.squares[name] += (error * value) ** 2
                self.weights[name] -= rate * error * value / np.sqrt(self.squares[name] + 0.3)
        return predicted


def drawn(count):
    random = np.random.default_rng(0)
    for _ in range(count):
        context, length = random.normal(size=2).astype(np.float32).tolist()
        x = {"context.hour": str(random.integers(3)), "context.x": context, "id": str(random.integers(9))}
        yield x | {"genre": str(random.integers(4)), "length": length}, random.random() < 0.2 + 0.5 * (length > 0)


def test_it_equals_its_plain_twin():
    model = HashedRegressor(bits=22)
    twin = Twin(model)
    for x, target in drawn(500):
        assert model.predict_one(x) == approx(twin.learn(x, target), abs=1e-5)
        model.learn_one(x, target)


@pytest.mark.parametrize("bits", [4, 18])  # with 16 slots, most features collide
def test_its_frozen_copy_predicts_what_it_does(bits):
    model = HashedRegressor(bits)
    for x, target in drawn(300):
        model.learn_one(x, target)
    frozen = model.freeze()
    for x, _ in drawn(20):
        assert frozen.score(model.features(x))[0] == approx(model.predict_one(x), abs=1e-6)


def test_it_finds_a_high_rate_for_crosses_that_matter_and_a_low_one_for_those_that_are_noise():
    random = np.random.default_rng(0)
    users, items = random.integers(0, 40, (2, 30_000))
    shown = FeatureBatch.of(
        [
            hash_features({"u": str(user)}) + hash_candidate(str(item), {})
            for user, item in zip(users, items, strict=True)
        ]
    )
    gains = []
    for log_odds in random.normal(size=(40, 40))[users, items], random.normal(size=40)[items]:
        model = HashedRegressor()
        model.learn(shown, (random.random(len(users)) < expit(log_odds)).astype(float))
        gains.append(Parameters.within(model.save()).coefficients[CROSS_GAIN])
    assert gains[0] > 5 * gains[1]


def test_it_learns_an_effect_that_rises_and_falls_with_a_number():
    random = np.random.default_rng(0)
    model = HashedRegressor()
    for tempo in random.normal(size=3000).tolist():
        model.learn_one({"tempo": tempo}, random.random() < (0.7 if abs(tempo) < 0.5 else 0.2))
    assert [model.predict_one({"tempo": tempo}) for tempo in (-1.1, 0.1, 1.1)] == approx([0.2, 0.7, 0.2], abs=0.1)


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
    assert predict(weights, 0, batch) == approx([weights[slots] @ values for slots, values in vectors])


def test_the_scaler_standardises_magnitudes_and_leaves_categories():
    values, scaler = np.random.default_rng(0).normal(2e5, 1e4, 300).astype(np.float32).astype(float), Scaler.empty()
    scaler.learn_and_scale(batch_of(*(({"n": value}, {}) for value in values.tolist())))
    scaled = scaler.scale(batch_of(({"kind": "x", "n": 210_000, "unseen": 9}, {}), ({"n": 1e20}, {}))).values
    assert sorted(scaled[:3]) == approx(sorted([1, (210_000 - values.mean()) / values.std(), 0]))
    assert scaled[3:] == approx([1, 6, 1])
