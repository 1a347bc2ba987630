"""Drift: real changes are caught once and soon, and steady traffic is left in peace."""

import numpy as np
import pytest

from benchmarks.watched import drift_alerts
from longplay.shadow.drift import Series
from longplay.stages.learn import LearnStage
from tests.support.events import START_MS
from tests.support.examples import HOUR_MS, examples, feed
from tests.support.running import plan_of

SETTINGS = """
join.window = "1m"
learn.snapshot_every = "1h"
shadow.reward_models = false
groupings.g = {users = 2, items = 3}
rewards.m.kind = "threshold"
policies.uniform.explore = "uniform"
policies.learner = {reward = "m", group = "other"}
"""
NUMBERS = np.arange(80_000)
LATE = NUMBERS >= 40_000
"""From hour 20 on."""


def alerts(made, agent="learn"):
    return [alert for output in feed(LearnStage(plan_of(SETTINGS), agent, b""), made) for alert in output.alerts]


def hour(number):
    return START_MS + number * HOUR_MS


def changes(means, se=0.01, **options):
    series = Series()
    return {n: found for n, mean in enumerate(means, 1) if (found := series.add(hour(n), mean, se, **options))}


def test_a_fall_in_streaming_is_told_once_two_periods_later_and_only_one_agent_tells_of_the_traffic():
    made = examples(80_000, rate=np.where(LATE, 0.6, 1))
    value, rate = alerts(made)
    assert (value.id, rate.id) == (f"value_drift/uniform/m/{hour(22)}", f"stream_rate_drift/all/{hour(22)}")
    before, after = made.rewards["m"][:40_000].mean(), made.rewards["m"][40_000:44_000].mean()
    assert f"fell from {before:.1%} to {after:.1%} at about 2026-03-01T20:00:00Z." in rate.message
    assert [alert.id for alert in alerts(made, "learn-other")] == [f"value_drift/learner/m/{hour(22)}"]


def test_a_rise_is_told_of_the_stream_rate_and_not_of_a_policy():
    assert [alert.kind for alert in alerts(examples(80_000, rate=np.where(LATE, 1.4, 1)))] == ["stream_rate_drift"]


def test_longer_streams_are_told_of_their_co_cluster_alone_even_with_no_propensities():
    made = examples(80_000)
    made.listen_s[LATE & (made.cells["g"] == (1, 2)).all(axis=1)] *= 2
    made.propensity[:] = 0
    (alert,) = alerts(made)
    assert alert.id == f"listen_time_drift/g/1/2/{hour(22)}"
    assert "user cluster 1 and item cluster 2 rose from" in alert.message


@pytest.mark.slow
def test_a_million_stationary_impressions_with_heavy_weights_raise_at_most_one_alarm():
    made = examples(1_000_000, logging=(0.9, 0.095, 0.005))
    assert len(alerts(made) + alerts(made, "learn-other")) <= 1


@pytest.mark.slow
def test_the_change_in_the_drift_world_is_caught_within_half_a_day():
    hours = [at - 72 for at, alert in drift_alerts("drift", 48_000, 6, seed=0) if alert.kind == "value_drift"]
    assert 0 < min(hours) <= 12


def test_one_wild_block_and_a_wobble_under_3_percent_are_no_change():
    assert changes([0.3] * 20 + [0.9] + [0.3] * 20) == changes([0.3] * 20 + [0.293] * 60, se=1e-4) == {}
    assert changes([0.0] * 100, se=0) == {}


def test_a_fall_is_caught_after_a_rise_and_after_another_fall():
    found = changes([0.2] * 10 + [0.6] * 15 + [0.5] * 15 + [0.4] * 15, falls_only=True)
    assert [(round(each.before, 9), round(each.after, 9)) for each in found.values()] == [(0.6, 0.5), (0.5, 0.4)]


def test_a_daily_rhythm_is_no_news_after_its_first_day_but_a_change_on_top_of_it_is():
    days = np.tile([0.3] * 12 + [0.45] * 12, 10) + np.random.default_rng(0).normal(0, 0.01, 240)
    assert max(changes(days)) < 30
    days[198:] *= 0.5
    assert min(n for n in changes(days) if n >= 30) == 200


def test_a_series_keeps_a_bounded_number_of_blocks():
    series = Series()
    for n in range(500):
        series.add(hour(n), 0.3, 0.01)
    assert len(series.blocks) == 64
