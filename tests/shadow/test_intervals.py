"""The intervals: their kernels against the plain formula, and their promise against a known truth."""

import numpy as np
import pytest
from pytest import approx

from harness.known_truth import EQUAL, UNEQUAL, watch
from longplay.schemas.packing import encode
from longplay.shadow.intervals import lower_bounds
from longplay.shadow.values import WeightedBatch
from longplay.shadow.verdicts import Verdicts

ALPHA = 0.01


def plain_lower(terms, centred=False):
    stakes = 0.9 / 2 ** np.arange(16)
    earlier_means = np.append(0, np.cumsum(terms)[:-1] / np.arange(1, len(terms)))
    steps = np.outer(stakes, terms - np.clip(earlier_means, 0, 1) * centred)
    penalties = (steps - np.log1p(steps)).sum(axis=1)
    return np.max(terms.sum() - (penalties + np.log(32 / ALPHA)) / stakes) / len(terms)


def simulated(impressions, rows=slice(None)):
    """Two policies that agree half of the time, weights in the hundreds, and a metric that is often 0 or 1."""
    random = np.random.default_rng(0)
    logging, a, b = random.dirichlet(np.ones(4), (3, impressions))
    b[::2] = a[::2]
    chosen = (random.random((impressions, 1)) > logging.cumsum(axis=1)).sum(axis=1)
    propensity, metric = logging[np.arange(impressions), chosen], random.normal(0.4, 0.6, impressions).clip(0, 1)
    first = 4 * np.arange(len(metric[rows]) + 1)
    return WeightedBatch.of(
        [a[rows].ravel(), b[rows].ravel()], first, chosen[rows], propensity[rows], metric[None, rows]
    )


def evaluated(*parts):
    verdicts = Verdicts.empty(["a", "b"], ["m"])
    for part in parts:
        verdicts.add(part)
    return verdicts


@pytest.mark.parametrize("impressions", [1, 50, 30_000])
def test_the_kernels_give_the_plain_formula(impressions):
    weighted = simulated(impressions)
    verdicts, (a, b), (r,) = evaluated(weighted), weighted.weights, weighted.metrics
    values = plain_lower(a * r, centred=True), plain_lower(a * (1 - r), centred=True)
    assert lower_bounds(verdicts.values.sides[0, 0], ALPHA) == approx(values, rel=1e-9)
    lifts = plain_lower((b - 1) * r), plain_lower((b - 1) * (1 - r))
    assert lower_bounds(verdicts.over_logged[1, 0], ALPHA) == approx(lifts, rel=1e-9)
    least, distance = np.minimum(a, b), abs(np.subtract(*weighted.probabilities)).reshape(-1, 4).sum(axis=1) / 2
    between = [plain_lower((x - least) * r + (y - least) * (1 - r) - distance) for x, y in ((a, b), (b, a))]
    assert lower_bounds(verdicts.between[0, 0], ALPHA) == approx(between, rel=1e-9)


def test_no_bit_depends_on_the_batch_size():
    parts = [simulated(3000, slice(start, start + 37)) for start in range(0, 3000, 37)]
    assert encode(evaluated(*parts)) == encode(evaluated(simulated(3000)))


def test_the_smallest_propensity_allowed_leaves_every_number_finite():
    size, probabilities = 500, np.full(1000, 0.5)
    first, chosen, metric = 2 * np.arange(size + 1), np.zeros(size, int), np.arange(size)[None] % 2.0
    verdicts = evaluated(
        WeightedBatch.of([probabilities, np.tile([1.0, 0], size)], first, chosen, np.full(size, 1e-100), metric)
    )
    for each in verdicts.comparisons(ALPHA):
        assert (each.verdict, -1 <= each.lower <= each.lift <= each.upper <= 1) == ("unreliable", True)


@pytest.mark.slow
def test_in_a_thousand_watched_runs_at_most_5_percent_miss_or_name_a_winner_among_equals():
    worlds = list(EQUAL.values())
    runs = [watch(worlds[seed % len(worlds)], 5000, looks=12, seed=seed) for seed in range(1000)]
    value_missed, lift_missed, wrong_verdict, plain_missed = np.mean([run[:4] for run in runs], axis=0)
    assert max(value_missed, lift_missed, wrong_verdict) <= 0.05
    assert plain_missed > 0.3  # so these runs can tell a good interval from a bad one


@pytest.mark.parametrize("name", UNEQUAL)
def test_a_real_lift_is_found_and_bounded(name):
    runs = [watch(UNEQUAL[name], 40_000, looks=10, seed=seed) for seed in range(10)]
    assert all(run.found_at and not (run.value_missed or run.lift_missed) for run in runs)


def test_rounded_propensities_never_make_a_policy_better_than_itself():
    assert not watch(EQUAL["equal, 1/3 logged as 0.33"], 300_000, looks=20, seed=0).wrong_verdict
