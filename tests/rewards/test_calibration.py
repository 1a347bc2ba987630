"""The calibrated reward: by hand, against known rates, and through a regrouping."""

import numpy as np
import pytest
from pytest import approx

from harness.events import end, impression
from harness.goal_worlds import satisfaction
from harness.running import run
from longplay.rewards.calibration import CalibrationTable

DAY_MS = 86_400_000


def observe(table, users, relative, target, time_ms=0, half_life_ms=DAY_MS):
    users, relative, target, time_ms = (
        np.array(each) for each in np.broadcast_arrays(users, relative, target, time_ms)
    )
    return table.observe(users, np.zeros_like(users), time_ms, relative * 1.0, target * 1.0, half_life_ms)


def test_an_impression_is_looked_up_before_its_own_target_is_added():
    # The last: its band has 2 of 3, and its cell 1 of 1, which the prior of 10 events pulls to 2/3 × 11 / (2/3 + 10).
    found = observe(CalibrationTable.empty(3, 2), [0, 0, 1, 1, 1], [1, 1, 1, 0.1, 1], [1, 0, 1, 1, 0])
    assert found == approx([0, 1, 0.5, 0, 22 / 32])


def test_it_finds_the_rate_of_each_co_cluster_and_band_and_forgets_an_old_one():
    random, rates = np.random.default_rng(0), np.array([[0, 0.01, 0.08], [0.002, 0.03, 0.02]])
    users, bands = random.integers(2, size=600_000), random.integers(3, size=600_000)
    table, relative = CalibrationTable.empty(3, 2), np.array([0, 0.3, 3])
    observe(table, users, relative[bands], 1)
    found = observe(table, users, relative[bands], random.random(len(users)) < rates[users, bands], 30 * DAY_MS)
    for (user, band), rate in np.ndenumerate(rates):
        assert found[(users == user) & (bands == band)][-1] == approx(rate, rel=0.1, abs=3e-4)


def test_a_regrouping_keeps_what_has_not_changed_and_starts_the_rest_from_its_band():
    table, users = CalibrationTable.empty(3, 2), np.arange(40_000) % 2
    observe(table, users, 1, np.where(users, 0.1, 0.3))
    table.regroup(np.outer([1, 0, 0, 1], [1, 1]))
    assert observe(table, [0, 1, 2, -1], 1, np.nan) == approx([0.3, 0.2, 0.2, 0.2], abs=0.001)


@pytest.mark.slow
def test_it_is_published_with_the_other_rewards_in_any_order_of_the_settings_and_any_batch_size():
    settings = """
    groupings.genre = {method = "feature", item_feature = "genre", every = "1h"}
    rewards.likely = {kind = "calibrated", target = "saved", grouping = "genre"}
    rewards.saved = {kind = "signal", signal = "saved"}
    """
    events = []
    for n in range(4000):
        genre = ["jazz", "pop"][n % 2]
        events.append(impression(n, 10 * n, item=genre, candidates=[{"id": genre, "features": {"genre": genre}}]))
        events.append(end(n, 10 * n + 60, 60, signals={"saved": n % 4 == 0}))
    result = run(events, settings)
    jazz, pop = (each["rewards"] for each in result.values("rewards")[-2:])
    assert (list(jazz), jazz["likely"], pop["likely"]) == (
        ["likely", "saved"],
        approx(0.5, abs=0.02),
        approx(0, abs=0.02),
    )
    assert run(events, settings, batch_records=97).records["rewards"] == result.records["rewards"]


@pytest.mark.long
def test_in_the_world_music_it_trains_a_better_policy_than_30_seconds_or_the_rare_signal():
    earned = satisfaction(200_000, 28, seed=0)
    assert earned["calibrated"] > max(earned["baseline"], earned["rare"])
