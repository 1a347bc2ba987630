"""What the dashboard keeps, and the view that is made of it, against values worked by hand."""

import json
import random

import msgspec
from pytest import approx

from harness.events import HOUR, at, impression, offered, stream
from harness.running import plan_of, run
from longplay.dashboard.present import ServerStatus
from longplay.dashboard.state import MAX_ALERTS, MAX_PERIODS, Dashboard
from longplay.dashboard.view import MAX_DRAWN, view_json
from longplay.schemas.alerts import Alert
from longplay.schemas.monitor import HealthRecord
from longplay.schemas.results import ListenTime
from longplay.schemas.summary import EstimateRecord, SummaryRecord
from longplay.schemas.times import rfc3339

SETTINGS = """
rewards.m = {kind = "threshold"}
policies.a = {explore = "uniform"}
policies.b = {explore = "uniform"}
"""


def period(hour, weights=(1,), earned=(1,), policy="a", final=True):
    n, weight, time = len(weights), sum(weights), rfc3339(at(hour * HOUR))
    ips = sum(w * r for w, r in zip(weights, earned, strict=True)) / n
    sums = {"n": n, "ips": ips, "mean_weight": weight / n, "ess": weight**2 / sum(w * w for w in weights)}
    return EstimateRecord(
        **sums, logged=sum(earned) / n, time=time, period=time, policy=policy, metric="m", final=final
    )


def summary(seconds, **counts):
    time, nothing = rfc3339(at(seconds)), {"logged": {}, "policies": {}}
    return SummaryRecord(agent="learn", time=time, listen_s=ListenTime(None, None), **nothing, **counts)


def view(records, present=None, settings=SETTINGS):
    board = Dashboard(plan_of(settings))
    for record in records:
        board.add_json("alerts" if isinstance(record, Alert) else "monitor", msgspec.json.encode(record))
    return json.loads(view_json(board, present))


def lines(records, **options):
    return {line["policy"]: line for line in view(records, **options)["metrics"][0]["history"]["lines"]}


def test_periods_are_pooled_by_their_sums_and_not_by_their_means():
    found = lines([period(0, [9], [1]), period(1, [1, 1, 1], [0, 0, 0]), period(MAX_DRAWN)])
    assert found["a"]["value"] == [9 / 12, *[None] * (MAX_DRAWN // 2 - 1), 1]
    assert found["a"]["ess"][0] == 12**2 // 84
    assert (found["logged"]["value"][0], found["logged"]["ess"][0]) == (1 / 4, 4)


def test_the_logged_line_is_what_happened_in_each_period():
    shown = {"propensity": 0.25, "candidates": offered("a", "b")}
    events = [*stream(1, 0, 60, **shown), impression(2, 1, **shown), *stream(3, HOUR, 60, **shown)]
    assert lines(run(events, SETTINGS).values("monitor"))["logged"]["value"] == [0.5, 1]


def test_the_logged_line_comes_from_the_policy_that_saw_the_most():
    assert lines([period(0, [1, 1], [0, 1], "a"), period(0, [1], [1], "b")])["logged"]["value"] == [0.5]


def test_order_repeats_and_strange_records_change_nothing():
    alerts = [Alert(f"x/{n}", rfc3339(at(n)), "data_lost", "critical", "") for n in range(3)]
    growing = [period(0, [1] * n, [1] + [0] * (n - 1), final=n == 4) for n in range(1, 5)]
    records = [*growing, period(1), summary(1, impressions=1), summary(2, impressions=2), *alerts]
    strange = [period(0, policy="removed"), {"kind": "newer"}, [], msgspec.structs.replace(period(0), period="soon")]
    mixed = random.Random(0).sample(records * 2 + strange, len(records) * 2 + len(strange))
    assert view(mixed) == view(records)
    assert lines(mixed)["a"]["value"] == approx([0.25, 1])
    assert view(mixed)["summary"]["impressions"] == 2


def test_the_dashboard_forgets_the_oldest():
    board = Dashboard(plan_of(SETTINGS))
    for n in range(MAX_PERIODS + 1):
        board.add(period(n))
    for n in range(MAX_ALERTS + 1):
        board.add(Alert(str(n), rfc3339(at(n)), "data_lost", "critical", ""))
    contents = board.contents()
    assert [alert.id for alert in contents.alerts] == [str(n) for n in range(MAX_ALERTS, 0, -1)]
    assert at(0) not in contents.series["a", "m"]
    assert at(MAX_PERIODS * HOUR) in contents.series["a", "m"]


def notices(*arguments):
    return {each["title"]: each["message"] for each in view(*arguments)["notices"]}


def test_results_are_behind_only_when_older_than_the_window_explains():
    settings = SETTINGS + '[join]\nwindow = "4h"\ngrace = "1m"\n'
    assert notices([summary(0)], ServerStatus(at(4 * HOUR + 120)), settings) == {}
    behind = notices([summary(0)], ServerStatus(at(5 * HOUR + 60)), settings)
    assert behind["Results are behind"].startswith("They are 1h older")
    assert notices([summary(0)], ServerStatus(at(5 * HOUR + 60)), settings + 'clock = "replay"') == {}


def test_slow_workers_are_not_mistaken_for_traffic_that_has_stopped():
    settings = SETTINGS + '[join]\nwindow = "4h"\n'
    five_minutes_late = ServerStatus(at(4 * HOUR + 300))
    assert notices([summary(0, last_impression=rfc3339(at(4 * HOUR)))], five_minutes_late, settings) == {}


def test_a_server_s_stale_snapshot_is_a_failing_check_beside_the_join_s():
    health = HealthRecord(rfc3339(at(0)), ["late_events"])
    assert list(notices([health], ServerStatus(at(0)))) == ["Late events"]
    assert list(notices([health], ServerStatus(at(0), ["stale_snapshot"]))) == ["Late events", "Stale snapshot"]
    assert not view([])["has_reports"], "with no word from `reward`, the page must not say that all is well"


def test_lost_data_is_a_notice_for_a_day_after_it_was_written_however_old_the_replayed_events_are():
    board = Dashboard(plan_of(SETTINGS))
    board.add(Alert("data_lost/0", rfc3339(at(0)), "data_lost", "critical", "Gone."), written_ms=at(1000 * HOUR))
    counts = [len(json.loads(view_json(board, ServerStatus(at(hour * HOUR))))["notices"]) for hour in (1023, 1025)]
    assert counts == [1, 0]
