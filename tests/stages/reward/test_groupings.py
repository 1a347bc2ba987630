"""Groupings as time passes."""

import math

import pytest
from pytest import approx

from harness.events import DAY, HOUR, impression, stream
from harness.running import plan_of, run
from longplay.groups.methods import InformationTheoretic
from longplay.schemas.errors import SettingsError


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


def by_feature(keys):
    return f"""
    groupings.g = {{method = "feature", every = "1d", {keys}}}
    rewards.rank = {{kind = "quantile", grouping = "g"}}
    """


def played(id, seconds, played_s, device, length):
    candidates = [{"id": "other", "features": {"length": 1}}, {"id": id, "features": {"length": length}}]
    return stream(id, seconds, played_s, user=id, item=id, context={"device": device}, candidates=candidates)


def test_a_grouping_by_features_knows_new_users_and_items_at_once():
    events = [
        event
        for n in range(800)
        for event in played(str(n), n, (100 if n < 400 else 300) * (1 + 9 * (n % 2)), ["phone", "speaker"][n % 2], n)
    ]
    events += [*played("short", 2 * DAY, 200, "phone", 7.5), *played("long", 2 * DAY, 200, "speaker", 5000)]
    events += stream("bare", 2 * DAY, 200)
    result = run(events, by_feature('user_feature = "device", item_feature = "length", items = 2'))
    groups, rewards = groups_of(result), {each["impression"]: each["rewards"] for each in result.values("rewards")}
    assert [groups[id]["item"] for id in ("short", "long", "bare")] == [0, 1, None]
    assert [groups[id]["mean_s"] for id in ("short", "long")] == approx([100, 3000], rel=0.1)
    assert rewards["short"]["rank"] > 0.7 > 0.3 > rewards["long"]["rank"]
    assert [len(result.values("monitor")[0][side]) for side in ("users", "items")] == [2, 2]


@pytest.mark.parametrize("key", ["user_feature", "item_feature"])
def test_a_feature_that_no_stream_has_is_an_alert_that_names_it(key):
    [alert] = run([*played("a", 0, 9, "phone", 1), impression("b", 2 * DAY)], by_feature(f'{key} = "typo"')).values(
        "alerts"
    )
    assert alert["kind"] == "regroup_failed"
    assert '"typo"' in alert["message"]
    assert f"Check {key}" in alert["message"]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("users = 0", 'from 1 to 64, or "auto"'),
        ('items = "Auto"', 'items is "Auto"'),
        ('method = "feature"', "needs a feature"),
        ('method = "feature", item_feature = "genre", users = 3', "no effect without user_feature"),
    ],
)
def test_wrong_settings_of_a_grouping_are_refused(keys, words):
    with pytest.raises(SettingsError, match=words):
        plan_of(f"groupings.g = {{{keys}}}")


def days_of_two_kinds(*long_listeners):
    """On each day, those of 40 users for whom the function holds listen ten times as long."""
    return [
        event
        for day, is_long in enumerate(long_listeners)
        for n in range(200)
        for event in stream(f"{day}-{n}", day * DAY + 2 * HOUR + n, 100 + 900 * is_long(n % 40), user=n % 40)
    ]


LEVELS = """
groupings.g = {method = "levels", users = "auto", items = "auto", history = "1d"}
rewards.rank = {kind = "quantile", grouping = "g"}
"""


@pytest.mark.slow
def test_auto_follows_the_data_from_one_cluster_to_two_and_back_at_any_batch_size():
    events = days_of_two_kinds(lambda user: 0, lambda user: user % 2, lambda user: 1, lambda user: 1)
    result = run(events, LEVELS)
    reports = [record for record in result.values("monitor") if record["kind"] == "groups"]
    assert [(report["users"], len(report["cells"])) for report in reports[:3]] == [([40], 1), ([20, 20], 2), ([40], 1)]
    assert run(events, LEVELS, batch_records=7).records["rewards"] == result.records["rewards"]


@pytest.mark.slow
def test_groups_that_move_far_more_than_usual_raise_one_alert_until_they_have_settled():
    odd, low, nearly_odd = (lambda user: user % 2), (lambda user: user < 20), (lambda user: user % 2 and user != 1)
    days = [odd, odd, odd, odd, nearly_odd, odd, low, odd, odd, odd, low, low]
    alerts = [alert for alert in run(days_of_two_kinds(*days), LEVELS).values("alerts") if "groups" in alert["kind"]]
    assert [(alert["kind"], alert["time"][:10]) for alert in alerts] == [
        ("groups_moved", "2026-03-08"),
        ("groups_moved", "2026-03-12"),
    ]
    assert "moved 50% of recent listening" in alerts[0]["message"]


@pytest.mark.parametrize(("clusters", "cause"), [(1, "Look for a change"), (2, "too few streams: 200 for 4 co")])
def test_groups_that_move_on_few_streams_say_so(clusters, cause):
    odd, low = (lambda user: user % 2), (lambda user: user < 20)
    settings = LEVELS.replace('users = "auto", items = "auto"', f"users = 2, items = {clusters}")
    alerts = run(days_of_two_kinds(*[odd] * 5, low, low), settings).values("alerts")
    assert [cause in alert["message"] for alert in alerts if alert["kind"] == "groups_moved"] == [True]
