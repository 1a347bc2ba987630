"""CUPED, against least squares and known truths. The buckets are simulated."""

import numpy as np
import pytest
from pytest import approx

from longplay.shadow.rollouts.adjustment import expected_from
from longplay.shadow.rollouts.arms import compare_arms

ONES = np.ones(10_000)


def adjusted(past, earned, counts=ONES, share=0.5, **keywords):
    return compare_arms(earned, counts, share, 0.05, expected_from(past, earned, counts), **keywords)


def test_each_bucket_is_predicted_by_least_squares_on_the_others():
    random = np.random.default_rng(0)
    past = random.lognormal(size=(2, 40))
    earned = 5 + past[0] + 2 * past[1] + random.normal(size=40)
    design = np.column_stack([np.ones(40), *past])
    by_lstsq = np.array(
        [design[b] @ np.linalg.lstsq(np.delete(design, b, 0), np.delete(earned, b))[0] for b in range(40)]
    )
    assert expected_from(past, earned, np.ones(40)).earned == approx(by_lstsq / by_lstsq.mean())


def test_the_lift_and_its_interval_are_those_of_a_regression_on_the_arm_and_the_past():
    random = np.random.default_rng(1)
    past = random.normal(100, 20, 10_000)
    is_treated = np.arange(10_000) < 5000
    earned = past + random.normal(0, 5, 10_000) + 0.5 * is_treated
    design = np.column_stack([ONES, is_treated, past - past.mean()])
    (control, effect, _), [squares], *_ = np.linalg.lstsq(design, earned)
    error = np.sqrt(squares / 9997 * np.linalg.inv(design.T @ design)[1, 1])
    found = adjusted(past[None], earned)
    assert found.relative == approx(effect / control, abs=2e-5)
    assert (found.upper - found.lower) / 2 == approx(1.96 * error / control, rel=0.02)
    # The one-sided 95% bound lies 1.645 standard errors below.
    assert found.relative - adjusted(past[None], earned, lower_alpha=0.05).lower == approx(
        1.645 * error / control, rel=0.02
    )


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.05, 0.5])
def test_intervals_on_a_ratio_cover_the_true_lift_among_very_unequal_users_and_are_much_narrower(share):
    random = np.random.default_rng(2)
    activity = random.lognormal(1, 1.5, 10_000) * (random.random(10_000) < 0.4)
    rates = 0.7 * random.beta(2, 3, 10_000)
    lifts = np.where(np.arange(10_000) < share * 10_000, 1.1, 1)
    covered = 0
    narrowing = []
    for _ in range(300):
        order = random.permutation(10_000)
        shown_before, shown = random.poisson(10 * activity[order]), random.poisson(5 * activity[order])
        past = np.array([shown_before, random.binomial(shown_before, rates[order])], float)
        earned = random.binomial(shown, rates[order] * lifts).astype(float)
        found, plain = adjusted(past, earned, shown * 1.0, share), compare_arms(earned, shown * 1.0, share, 0.05)
        covered += found.lower <= 0.1 <= found.upper
        narrowing.append((found.upper - found.lower) / (plain.upper - plain.lower))
    assert covered >= 279, "95% of 300, less 1.6 standard deviations"
    assert np.median(narrowing) < 0.5


def test_a_past_that_says_nothing_is_not_used():
    random = np.random.default_rng(3)
    earned = random.poisson(3, 10_000).astype(float)
    one_user = np.zeros((1, 10_000))
    one_user[0, 7] = 50
    assert expected_from(np.zeros((3, 10_000)), earned, ONES) is None
    assert expected_from(one_user, earned, ONES) is None
    assert expected_from(earned[None], 0 * earned, ONES) is None


def test_an_arm_that_earns_nothing_has_lost_everything_whatever_its_past():
    past = np.random.default_rng(4).lognormal(size=10_000)
    found = adjusted(past[None], past * (np.arange(10_000) >= 500), share=0.05)
    assert (found.treatment.mean, found.relative) == (0, -1)
