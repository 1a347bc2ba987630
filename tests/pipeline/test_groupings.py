"""Groupings as time passes."""

import math

import pytest
from pytest import approx

from longplay.groups.methods import InformationTheoretic
from tests.support.events import DAY, HOUR, impression, stream
from tests.support.running import run


def settings(users=2, items=2, more=""):
    return f"""
    groupings.g = {{users = {users}, items = {items}, every = "1d", delay = "1h"{more}}}
    rewards.mean = {{kind = "mean", grouping = "g"}}
    rewards.levels = {{kind = "additive", grouping = "g"}}
    rewards.depth = {{kind = "cumulative", grouping = "g"}}
    """


def day_of_streams(day, seconds=(1000, 100)):
    """Sleepers play piano, and runners beats."""
    return [
        event
        for n in range(400)
        for event in stream(f"{day}-{n}", day * DAY + 2 * HOUR + n, seconds[n % 2], user=n % 8, item=n % 2 + n % 3 * 2)
    ]


def groups_of(result):
    return {reward["impression"]: reward["groups"]["g"] for reward in result.values("rewards")}


def test_a_result_takes_effect_one_delay_after_its_cut():
    probes = [impression(id, DAY + HOUR + shift, user=0, item=0) for id, shift in [("before", -0.001), ("at", 0)]]
    groups = groups_of(run([*day_of_streams(0), *probes], settings()))
    assert (groups["before"]["user"], groups["before"]["mean_s"]) == (None, approx(550, rel=1e-3))
    assert groups["at"]["user"] is not None
    assert groups["at"]["mean_s"] > 900


def test_strangers_and_those_who_never_listened_get_the_fallback_moments():
    probes = {"user": ("silent", 0), "item": (1, "new"), "both": ("silent", "new"), "empty block": (0, 1)}
    events = [impression(id, 3 * DAY, user=user, item=item) for id, (user, item) in probes.items()]
    groups = groups_of(
        run([impression("i", user="silent"), *day_of_streams(0), *day_of_streams(1), *events], settings())
    )
    known = {id: (groups[id]["user"] is not None, groups[id]["item"] is not None) for id in probes}
    assert known == {"user": (False, True), "item": (True, False), "both": (False, False), "empty block": (True, True)}
    means = [groups[id]["mean_s"] for id in probes]
    assert means == approx([1000, 100, 550, 1000 * 100 / 550], rel=0.1)


def test_clusters_keep_their_numbers_and_moments_through_regroupings():
    result = run([event for day in range(5) for event in day_of_streams(day)], settings())
    reports = [record for record in result.values("monitor") if record["kind"] == "groups"]
    sleeper = [group for id, group in groups_of(result).items() if id[0] != "0" and id.endswith("-0")]
    assert len({(group["user"], group["item"]) for group in sleeper}) == 1
    streams = [max(cell["streams"] for cell in report["cells"]) for report in reports]
    assert streams == sorted(streams)
    assert streams[-1] > 700


@pytest.mark.parametrize("shape", [(30, 30), (1, 2), (2, 1), (1, 1)])
@pytest.mark.parametrize("seconds", [(1000, 100), (60, 60)])
def test_any_number_of_clusters_and_equal_streams_give_finite_rewards(shape, seconds):
    result = run([event for day in range(3) for event in day_of_streams(day, seconds)], settings(*shape))
    first, *others = result.values("rewards")
    assert (first["groups"]["g"]["mean_s"], set(first["rewards"].values())) == (None, {1})
    for reward in others:
        assert all(0 <= value <= 1 for value in reward["rewards"].values())
        assert all(math.isfinite(reward["groups"]["g"][name]) for name in ("mean_s", "std_s", "gamma"))
    if seconds[0] == seconds[1]:
        assert {reward["rewards"]["mean"] for reward in others} == {1}
    elif max(shape) == 2:
        assert [reward["groups"]["g"]["mean_s"] for reward in others[-2:]] == approx(seconds, rel=0.1)


def test_a_job_that_fails_leaves_the_old_clusters_and_an_alert(monkeypatch):
    cluster = InformationTheoretic.__call__
    monkeypatch.setattr(InformationTheoretic, "__call__", lambda *given: 1 / 0 if given[2] else cluster(*given))
    result = run([event for day in range(3) for event in day_of_streams(day)], settings())
    assert [alert["kind"] for alert in result.values("alerts")] == ["regroup_failed"]
    groups = groups_of(result)
    assert groups["2-0"]["user"] == groups["1-0"]["user"] is not None


def test_those_who_have_left_the_history_are_forgotten():
    events = [*stream("once", 0, 50, user="gone"), *day_of_streams(0), *day_of_streams(2), *day_of_streams(3)]
    probes = [impression(day, day * DAY + 5 * HOUR, user="gone") for day in (1, 3)]
    groups = groups_of(run(events + probes, settings(more=', history = "2d"')))
    assert (groups["1"]["user"] is None, groups["3"]["user"] is None) == (False, True)
