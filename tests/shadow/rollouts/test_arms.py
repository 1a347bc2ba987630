"""Arms and their intervals, against hand-worked values and known truths. The populations are simulated."""

import numpy as np
import pytest
from pytest import approx
from scipy import stats
from xxhash import xxh3_64_intdigest

from harness.ramp_worlds import MARGIN, PER_USER_GUARDRAILS, Crowd, ramp
from longplay.schemas.columns import id_hashes
from longplay.schemas.rollout import salt_of
from longplay.shadow.rollouts.arms import compare_arms
from longplay.shadow.rollouts.buckets import buckets_of

USERS = id_hashes(f"user-{n}" for n in range(200_000))[:, 0]


def test_buckets_are_even_and_those_of_two_salts_are_unrelated():
    first, second = buckets_of(USERS, "a"), buckets_of(USERS, "b")
    assert stats.chisquare(np.bincount(first, minlength=10_000)).pvalue > 0.001
    assert stats.chi2_contingency(np.histogram2d(first, second, 20)[0]).pvalue > 0.001


def test_a_users_bucket_never_changes():
    """Worked out with plain integers, from the two hashes."""
    mixed = 2423769669306024206 ^ 0x9555E8555C62DCFD  # of "u7", and of "hello"
    for _ in range(2):
        mixed = (mixed ^ mixed >> 32) * 0x9E3779B97F4A7C15 % 2**64
    assert buckets_of(id_hashes(["u7"])[:, 0], "hello").tolist() == [(mixed >> 16) % 10_000]


def test_a_new_salt_shuffles_buckets_that_never_change():
    """Worked out with plain integers, from the hashes of "u7" and of the salt."""

    def mixed(word):
        for _ in range(2):
            word = (word ^ word >> 32) * 0x9E3779B97F4A7C15 % 2**64
        return word

    key = xxh3_64_intdigest(b"fixed-hello")
    shuffle = sorted(range(10_000), key=lambda bucket: mixed(bucket ^ key))
    fixed = (mixed(2423769669306024206) >> 16) % 10_000
    assert buckets_of(id_hashes(["u7"])[:, 0], salt_of("hello")).tolist() == [shuffle[fixed]]


def test_the_shuffles_of_two_salts_are_unrelated_and_keep_a_buckets_users_together():
    first, second = buckets_of(USERS, salt_of("a")), buckets_of(USERS, salt_of("b"))
    assert stats.chisquare(np.bincount(first, minlength=10_000)).pvalue > 0.001
    pairs = np.unique([first, second], axis=1)
    assert pairs.shape == (2, 10_000)
    assert stats.chi2_contingency(np.histogram2d(*pairs, 20)[0]).pvalue > 0.001


def test_with_one_impression_a_bucket_an_arms_interval_is_students():
    earned = np.random.default_rng(0).normal(5, np.repeat([2, 1], 5000))
    found = compare_arms(earned, np.ones(10_000), 0.5, 0.05).treatment
    expected = stats.ttest_1samp(earned[:5000], 0).confidence_interval(0.95)
    assert (found.lower, found.upper) == approx(tuple(expected), abs=1e-4)


def test_the_ends_of_the_lifts_interval_are_where_the_test_of_that_lift_turns():
    earned = np.random.default_rng(1).normal(np.repeat([1.2, 1], 5000), 3)
    found, new, old = compare_arms(earned, np.ones(10_000), 0.5, 0.05), earned[:5000], earned[5000:]
    assert found.relative == approx(new.mean() / old.mean() - 1)
    for lift in found.lower, found.upper:
        assert stats.ttest_ind(new, (1 + lift) * old, equal_var=False).pvalue == approx(0.05, abs=0.005)


def test_more_impressions_of_the_same_users_make_it_no_surer():
    rates = np.random.default_rng(2).beta(1, 2, 10_000)
    few, many = (compare_arms(count * rates, np.full(10_000, count), 0.05, 0.05) for count in (1.0, 1000.0))
    assert (many.lower, many.upper) == approx((few.lower, few.upper))


def test_a_small_arm_that_has_met_no_rare_event_is_not_surely_worse():
    earned = np.zeros(10_000)
    earned[100::200] = 1  # half an event was due in the first hundred
    found = compare_arms(earned, np.ones(10_000), 0.01, 0.05)
    assert found.relative == -1
    assert found.upper > 0


def test_an_arm_that_has_lost_most_of_its_users_and_met_no_rare_event_is_not_surely_worse():
    counts = np.ones(10_000)
    counts[30:5000] = 0
    earned = np.zeros(10_000)
    earned[5000::50] = 1  # 0.6 events were due among the thirty
    assert compare_arms(earned, counts, 0.5, 0.05).upper > 0


def test_with_too_few_users_or_nothing_earned_there_are_no_bounds():
    counts = np.ones(10_000)
    assert compare_arms(counts, counts, 0.0009, 0.05).lower is None
    assert compare_arms(0 * counts, counts, 0.5, 0.05).relative is None
    counts[:100] = 0
    found = compare_arms(counts, counts, 0.01, 0.05)
    assert (found.treatment.mean, found.relative, found.control.mean) == (None, None, 1)


@pytest.mark.long
def test_of_500_ramps_of_equal_policies_at_most_5_percent_roll_back():
    assert sum(ramp(seed, Crowd(5000, 3000), days=14).state == "rolled_back" for seed in range(500)) <= 25


@pytest.mark.long
def test_a_policy_that_breaks_a_guardrail_by_twice_its_margin_does_not_reach_everyone():
    lifts = {"saved_lift": 0.2, "streamed_lift": -2 * MARGIN}
    assert sum(ramp(seed, Crowd(20_000, 12_000), days=14, **lifts).state == "done" for seed in range(60)) <= 3


@pytest.mark.long
def test_on_5000_users_the_same_settings_pass_a_better_policy_and_stop_one_that_people_come_back_to_less():
    def done(**effects):
        world = {"history_days": 28, "watches_input": False, "saved_lift": 0.2, "streamed_lift": 0.05} | effects
        return sum(ramp(seed, Crowd(5000, 20_000), **world).state == "done" for seed in range(20))

    assert done(settings=PER_USER_GUARDRAILS) >= 16
    assert done(settings=PER_USER_GUARDRAILS, days_lost=0.1) <= 1
    assert done(days_lost=0.1) >= 16, "or the guardrails are not what stops it"


@pytest.mark.slow
def test_a_better_policy_reaches_everyone_and_a_much_worse_one_is_rolled_back():
    crowd = Crowd(200_000, 60_000)
    better, worse = ramp(0, crowd, saved_lift=0.2, streamed_lift=0.1), ramp(0, crowd, streamed_lift=-0.5)
    assert (better.state, worse.state) == ("done", "rolled_back")
    assert better.days > 4 * (1 + 4 / 24), "each of four steps is held a day, and then its results close"
    assert worse.highest_share < 0.5
