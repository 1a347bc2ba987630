"""Drift: real changes raise one alert soon, and steady traffic raises none."""

import numpy as np
import pytest
from pytest import approx

from harness import drift as rhythms
from harness.drift import SATURDAY, changed, drift_alerts, rhythm
from harness.events import START_MS
from harness.running import plan_of
from longplay.schemas.migrations.from_format_1 import series_with_hours
from longplay.schemas.packing import decode, encode
from longplay.shadow.drift.traffic import Series
from longplay.stages.learn_processor import LearnProcessor
from tests.support.examples import HOUR_MS, examples, feed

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
WEEK = 168


def alerts(made, agent="learn", settings=SETTINGS):
    return [alert for output in feed(LearnProcessor(plan_of(settings), agent, b""), made) for alert in output.alerts]


def hour(number):
    return START_MS + number * HOUR_MS


def changes(means, se=0.01):
    series = Series()
    return {n: found for n, mean in enumerate(means, 1) if (found := series.add(hour(n), mean, se))}


@pytest.mark.slow
def test_a_fall_in_streaming_is_reported_once_two_periods_later_and_only_one_agent_checks_the_traffic():
    made = examples(80_000, rate=np.where(LATE, 0.6, 1))
    value, rate = alerts(made)
    assert (value.id, rate.id) == (f"value_drift/uniform/m/{hour(22)}", f"stream_rate_drift/all/{hour(22)}")
    before, after = made.rewards["m"][:40_000].mean(), made.rewards["m"][40_000:44_000].mean()
    assert f"fell from {before:.1%} to {after:.1%} at about 2026-03-01T20:00:00Z." in rate.message
    assert [alert.id for alert in alerts(made, "learn-other")] == [f"value_drift/learner/m/{hour(22)}"]


def test_a_rise_is_reported_for_the_stream_rate_and_not_for_a_policy():
    assert [alert.kind for alert in alerts(examples(80_000, rate=np.where(LATE, 1.4, 1)))] == ["stream_rate_drift"]


def streams_that_double(from_hour):
    """In one co-cluster, for the last ten hours."""
    made = examples(2000 * (from_hour + 10))
    made.listen_s[(made.time_ms >= hour(from_hour)) & (made.cells["g"] == (1, 2)).all(axis=1)] *= 2
    made.propensity[:] = 0
    return made


@pytest.mark.slow
def test_longer_streams_are_reported_for_their_co_cluster_alone_even_with_no_propensities():
    (alert,) = alerts(streams_that_double(WEEK + 12))
    assert alert.id == f"listen_time_drift/g/1/2/{hour(WEEK + 14)}"
    assert "user cluster 1 and item cluster 2 rose from" in alert.message


def test_longer_streams_in_the_first_week_are_reported_only_for_a_grouping_by_feature():
    made = streams_that_double(20)
    assert alerts(made) == []
    by_feature = SETTINGS.replace("items = 3", 'items = 3, method = "feature", user_feature = "a", item_feature = "b"')
    assert [alert.id for alert in alerts(made, settings=by_feature)] == [f"listen_time_drift/g/1/2/{hour(22)}"]


@pytest.mark.long
def test_a_million_stationary_impressions_with_heavy_weights_raise_at_most_one_alarm():
    made = examples(1_000_000, logging=(0.9, 0.095, 0.005))
    assert len(alerts(made) + alerts(made, "learn-other")) <= 1


@pytest.mark.long
def test_the_change_in_the_drift_world_is_caught_within_half_a_day():
    hours = [at - 72 for at, alert in drift_alerts("drift", 48_000, 6, seed=0) if alert.kind == "value_drift"]
    assert 0 < min(hours) <= 12


@pytest.mark.long
def test_the_first_week_of_the_music_world_raises_at_most_one_alert():
    """Tastes follow the time of day, the live policy learns and the clusters are refitted, but nothing drifts."""
    found = [alert.message for _, alert in drift_alerts("music", 180_000, 7, seed=0)]
    assert len(found) <= 1, found


def test_one_wild_block_and_a_step_under_3_percent_are_no_change():
    assert changes([0.3] * 20 + [0.9] + [0.3] * 20) == changes([0.3] * 20 + [0.293] * 60, se=1e-4) == {}
    assert changes([0.0] * 100, se=0) == {}


def test_a_fall_is_caught_after_a_rise_and_after_another_fall():
    found = changes([0.2] * (WEEK + 10) + [0.6] * 15 + [0.5] * 15 + [0.4] * 15)
    levels = [(round(each.before, 9), round(each.after, 9)) for each in found.values()]
    assert levels == [(0.2, 0.6), (0.6, 0.5), (0.5, 0.4)]


def test_a_daily_rhythm_is_no_change_after_its_first_day_but_a_change_on_top_of_it_is():
    days = np.tile([0.3] * 12 + [0.45] * 12, 10) + np.random.default_rng(0).normal(0, 0.01, 240)
    assert max(changes(days)) < 30
    days[198:] *= 0.5
    assert min(n for n in changes(days) if n >= 30) == 200


@pytest.mark.parametrize(("block_hours", "per_hour"), [(0.5, 100_000), (1, 1500), (4, 300), (5, 20_000), (24, 1500)])
@pytest.mark.parametrize("weekend", [0.8, 1.25])
def test_a_usual_weekend_is_no_change_even_the_first_time(weekend, block_hours, per_hour):
    assert rhythms.changes(rhythm(weekend=weekend), np.arange(0, 3 * WEEK, block_hours), per_hour) == {}


@pytest.mark.parametrize("saturday", [30, 100, 115])
def test_a_halved_weekend_is_reported_as_it_begins_and_ends_and_never_again(saturday):
    found = rhythms.changes(rhythm(weekend=0.5, saturday=saturday), range(4 * WEEK), 20_000)
    assert [(at, each.rose) for at, each in found.items()] == [(saturday + 2, False), (saturday + 50, True)]


@pytest.mark.parametrize("start", range(SATURDAY, WEEK + 24, 11))
def test_a_halving_is_reported_within_three_hours_on_any_day_of_the_first_week(start):
    at, change = min(rhythms.changes(changed(rhythm(), 0.5, start), range(start + 4), seed=start).items())
    assert start < at <= start + 3
    assert not change.rose


@pytest.mark.parametrize(
    ("factor", "start"),
    [
        pytest.param(0.8, WEEK + SATURDAY, id="as the second weekend begins"),
        pytest.param(0.8, 2 * WEEK + SATURDAY + 30, id="on the third Sunday"),
        pytest.param(0.8, 2 * WEEK + SATURDAY + 48, id="the weekend's level stays on Monday"),
        pytest.param(1.25, 2 * WEEK + SATURDAY, id="the weekend does not come"),
    ],
)
def test_a_change_on_top_of_the_weekly_rhythm_is_reported_once_and_not_again_in_later_weeks(factor, start):
    ((at, change),) = rhythms.changes(changed(rhythm(), factor, start), range(5 * WEEK), 20_000).items()
    assert start < at <= start + 4
    assert change.after / change.before == approx(factor, abs=0.06)
    assert change.since_ms == rhythms.START_MS + start * HOUR_MS


def test_an_outage_is_reported_with_its_end_and_is_not_expected_a_week_later():
    assert list(rhythms.changes(changed(rhythm(), 0, 470, 480), range(5 * WEEK), 20_000)) == [472, 482]


@pytest.mark.slow
def test_a_change_of_the_clocks_is_no_change():
    def rate(hours):
        local = hours + (hours > 400)
        return rhythm(daily=0)(local) * np.where(local % 24 < 12, 1, 1.5)

    assert max(rhythms.changes(rate, np.arange(0, 600, 0.5), 50_000)) < 30


def test_blocks_that_vary_far_beyond_their_standard_error_are_no_change():
    noise = np.exp(np.random.default_rng(0).normal(0, 0.08, 4 * WEEK))
    assert rhythms.changes(lambda hours: rhythm()(hours) * noise[hours.astype(int)], range(4 * WEEK), 10**6) == {}


def test_the_rhythm_is_kept_when_the_period_changes():
    ends = np.r_[0:200, 200:230:0.1, 240:400:12, 408:600:0.5]
    assert list(rhythms.changes(changed(rhythm(), 0.8, 580), ends, 50_000)) == [581]


def test_a_fall_that_takes_half_a_day_is_found_with_blocks_of_five_minutes():
    def rate(hours):
        return np.interp(hours, [30, 42], [0.3, 0.15])

    assert 30 < min(rhythms.changes(rate, np.arange(0, 48, 1 / 12), 50_000)) <= 42


def test_a_series_that_release_0_1_stored_goes_on_as_if_it_had_never_stopped():
    rate, unbroken = changed(rhythm(), 0.8, 230), Series()
    rhythms.changes(rate, range(61), 20_000, series=unbroken)
    stored = {"blocks": unbroken.blocks, "steady": 60, "changed_ms": 0}
    loaded = decode(encode(series_with_hours(stored, read=np.asarray)), Series)
    assert encode(loaded.hours) == encode(unbroken.hours)
    found, expected = (rhythms.changes(rate, range(60, 240), 20_000, series=each) for each in (loaded, unbroken))
    assert found == expected
    assert len(found) == 1


@pytest.mark.parametrize("block_hours", [0.1, 1, 1000])
def test_a_series_stays_under_3_kilobytes(block_hours):
    series = Series()
    for n in range(600):
        series.add(round(hour(n * block_hours)), 0.3, 0.01)
    assert len(series.blocks) == 64
    assert len(encode(series)) < 3000


def test_a_live_policy_that_learns_lifts_the_stream_rate_and_raises_no_alert():
    made, learned = examples(80_000), examples(80_000, logging=(0.1, 0.1, 0.8))
    for column in "chosen", "propensity", "listen_s":
        getattr(made, column)[LATE] = getattr(learned, column)[LATE]
    made.rewards["m"][LATE], made.cells["g"][LATE] = learned.rewards["m"][LATE], learned.cells["g"][LATE]
    assert alerts(made) == []
    made.propensity[:] = 0  # nothing then tells the policy's doing from the listeners'
    assert [alert.kind for alert in alerts(made)] == ["stream_rate_drift"]
