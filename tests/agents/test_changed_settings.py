"""Every setting is changed, each way, under running state: the real agents, on a broker in memory."""

import json
from itertools import pairwise
from types import SimpleNamespace

import pytest
from msgspec import structs
from pytest import approx

from longplay.config.loading import read_settings
from longplay.config.plan import Plan
from longplay.config.settings import Settings
from longplay.monitor.profiles import ProfilesState
from longplay.schemas.errors import SettingsError
from longplay.schemas.packing import decode, encode
from longplay.serving.live_policy import LivePolicy
from longplay.streams.namespace.topics import Topics
from tests.support.memory import Partition
from tests.support.planted import START_MS, PlantedWorld
from tests.support.simulation import Simulation
from tests.support.stored import feed

HOUR_MS = 3_600_000
IMPRESSION = "id", "time", "user", "item", "propensity", "context", "candidates"
STREAM_END = "id", "impression", "time", "ms_played"
BASE = {
    "join.window": "1h",
    "join.clock": "replay",
    "learn.snapshot_every": "1h",
    "learn.keep_snapshots": 4,
    "worker.checkpoint_every": "60s",
    "shadow.reward_models": False,
    "groupings.taste": {"users": 2, "items": 2, "every": "12h", "starts": 1},
    "rewards.long": {"kind": "threshold"},
    "rewards.engaged": {"kind": "mean", "grouping": "taste"},
    "policies.first": {"reward": "long", "params": {"bits": 6}},
}
CHANGES = {
    "intake.decoder": (None, "tests.support.decoders:without_bob"),
    "intake.impressions": (None, {"filter": {"user": "*"}} | {key: key for key in IMPRESSION}),
    "intake.stream_ends": (None, {"filter": {"ms_played": "*"}} | {key: key for key in STREAM_END}),
    "intake.items": (None, {"item": "uri", "features": "traits"}),
    "intake.users": (None, {"user": "number", "features": "traits"}),
    "topics.items": (None, "elsewhere"),
    "history.plays": (0, 128),
    "history.keep": ("6h", "28d"),
    "history.by": (None, ["genre"]),
    "history.max_users": (3, None),
    "catalogue.max_items": (3, None),
    "catalogue.max_users": (3, None),
    "policies.named": (None, {"reward": "long", "model": "river.bandit.BayesUCB"}),
    "intake.start": ("earliest", "latest"),
    "join.grace": ("0s", "90m"),
    "moments.half_life": ("7d", "28d"),
    "moments.prior_streams": (1, 100),
    "learn.snapshot_every": ("20m", "1d"),
    "learn.delay": ("1m", "1d"),
    "learn.keep_snapshots": (4, 7),
    "shadow.metrics": (["engaged"], ["long", "engaged"]),
    "shadow.period": ("1h", "1d"),
    "shadow.alpha": (0.05, 0.5),
    "shadow.reward_models": (False, True),
    "shadow.segments": (None, ["hour"]),
    "shadow.sample": (1, 0.999999),
    "shadow.min_propensity": (None, 0.3),
    "goal": (None, {"metric": "engaged", "guardrails": {"long": 0.1}, "baseline": "first"}),
    "rollout.steps": ([0.5], [0.1, 0.2]),
    "rollout.hold": ("1h", "2d"),
    "rollout.guardrails": ({"days_per_user": 0.02}, {"listen_s_per_user": 0.05}),
    "rewards.likely": (None, {"kind": "calibrated", "target": "engaged", "grouping": "taste"}),
    "policies.mixed": (None, {"blend": {"long": 1, "engaged": 2}, "params": {"bits": 6}}),
    "worker.checkpoint_every": ("1s", "1h"),
    "topics.impressions": (None, "elsewhere"),
    "topics.stream_ends": (None, "elsewhere"),
    "policies.first.snapshot_every": ("30m", "1d"),
    "policies.second": (None, {"reward": "engaged", "explore": "exp3"}),
    "rewards.time": (None, {"kind": "time"}),
    "groupings.genre": (None, {"method": "feature", "item_feature": "genre", "every": "5h"}),
}
REFUSED = {
    "join.window": ("1h", "2h"),
    "join.clock": ("replay", "wall"),
    "groupings.taste.users": (2, 3),
    "rewards.long.seconds": (30, 60),
    "policies.first.learn_from": ("impressions", "streams"),
    "policies.first.explore": ("softmax", "new_first"),
}
NOT_IN_STATE = "log.", "intake.format", "intake.registry_", "kafka.", "serve.", "topics.", "worker."
"""They say where things are and how topics are made. Those that an agent's state does rest on are in `CHANGES`."""

EVENTS = sorted(PlantedWorld(360, users=12, items=8, candidates=3, days=4).events(), key=lambda event: event["time"])
CHANGE_MS = START_MS + 37 * HOUR_MS + 600_000


def plan_with(changes):
    tables = {}
    for path, value in json.loads(json.dumps(BASE | changes)).items():
        *sections, key = path.split(".")
        table = tables
        for section in sections:
            table = table.setdefault(section, {})
        if value is not None:
            table[key] = value
    return Plan(read_settings(tables))


def restart(simulation, plan):
    for process in simulation.owners.values():
        process.finish()
    simulation.plan, simulation.topics = plan, Topics(plan)
    simulation.start()


def play(simulation, start_ms, stop_ms):
    feed(simulation, [event for event in EVENTS if start_ms <= event["time"] < stop_ms], stop_ms)


def started(changes, until_ms=CHANGE_MS):
    simulation = Simulation(plan_with(changes), 0)
    for topic in simulation.topics.inputs:
        simulation.broker.topics[topic] = [Partition() for _ in range(3)]
    simulation.calm = True
    simulation.work(300)  # so that with start = "latest" nothing has come yet
    play(simulation, 0, until_ms)
    return simulation


def served_by_a_new_server(simulation, time_ms):
    """Shadow is a window and the grace behind the servers, so the snapshots that are kept must reach that far back."""
    serving, topic = (
        LivePolicy(simulation.plan, "models", lambda: b""),
        simulation.broker.topics[simulation.topics.models],
    )
    topic[0].compact(keep_tombstones=False)
    serving.take([SimpleNamespace(**entry._asdict()) for entry in topic[0].entries.values()], True, time_ms)
    return serving.at(time_ms)


def monitor(simulation, kind):
    records = map(json.loads, dict(simulation.records("monitor")).values())
    return [record for record in records if record["kind"] == kind]


def both_ways(changes):
    cases = [(name, *pair) for name, values in changes.items() for pair in (values, values[::-1])]
    return pytest.mark.parametrize(("name", "before", "after"), cases, ids=[str(case)[:60] for case in cases])


def test_no_setting_is_left_out():
    sections = [each for each in structs.fields(Settings) if hasattr(each.type, "__struct_fields__")]
    names = {f"{section.name}.{key}" for section in sections for key in section.type.__struct_fields__}
    assert {name for name in names if not name.startswith(NOT_IN_STATE)} <= CHANGES.keys() | REFUSED.keys()


@pytest.mark.long
@both_ways(CHANGES)
def test_the_work_goes_on_with_nothing_lost_and_servers_agree_with_shadow(name, before, after):
    simulation = started({name: before})
    restart(simulation, plan := plan_with({name: after}))
    times_ms = [CHANGE_MS + hours * HOUR_MS for hours in (0, 2, 4, 7, 12, 20, 25, 30, 45, 70)]
    for start_ms, stop_ms in pairwise(times_ms):
        play(simulation, start_ms, stop_ms)
        learner = simulation.owners["learn"].agent
        in_shadow = learner.processor.state.learn.policies["first"].serving
        assert served_by_a_new_server(simulation, learner.time_ms()).id == in_shadow.id
    every_ms = plan.policies["first"].snapshot_every or plan.schedule.every_ms
    assert in_shadow.cut_ms >= learner.time_ms() - plan.schedule.lag_ms - every_ms - 13 * HOUR_MS

    summary = simulation.summary()
    assert summary["impressions"] == len(dict(simulation.records("rewards"))) == 360
    assert summary["policies"]["first"]["engaged"]["n"] == 360
    assert not [key for key, _ in simulation.records("alerts") if key.startswith((b"data_lost", b"missing"))]

    periods = [each for each in monitor(simulation, "estimate") if each["final"]]
    periods = [each for each in periods if (each["policy"], each["metric"]) == ("first", "engaged")]
    assert all(each["period"] < each["time"] <= later["period"] for each, later in pairwise(periods))
    assert sum(each["n"] for each in periods) == 360 - open_period(learner)

    [everyone] = simulation.owners["reward"].agent.processor.report().monitor[1].distributions
    assert 0.7 * summary["streams"] < sum(everyone.streams) < summary["streams"]


def open_period(learner):
    records = learner.processor.report().monitor[:-1]
    return sum(each.n for each in records if (each.policy, each.metric) == ("first", "engaged"))


@both_ways(REFUSED)
def test_a_changed_definition_is_refused_and_can_be_changed_back(name, before, after):
    simulation = Simulation(plan_with({name: before}), 0)
    simulation.calm = True
    simulation.work(500)
    restart(simulation, plan_with({name: after}))
    with pytest.raises(SettingsError, match=rf"\[{name.rpartition('.')[0]}\] has changed"):
        simulation.work(500)
    simulation.owners = {}
    restart(simulation, plan_with({name: before}))
    simulation.work(500)
    assert simulation.summary()["impressions"] == 0


def test_a_shorter_delay_puts_the_next_snapshot_in_effect_before_those_that_wait():
    simulation = started({"learn.delay": "1d"})
    restart(simulation, plan_with({"learn.delay": "1m"}))
    play(simulation, CHANGE_MS, CHANGE_MS + 6 * HOUR_MS)
    serving = simulation.owners["learn"].agent.processor.state.learn.policies["first"].serving
    assert serving.cut_ms == START_MS + 41 * HOUR_MS  # the last cut that is a window, the grace and a minute old


@pytest.mark.parametrize("name", ["learn.snapshot_every", "shadow.period"])
def test_a_shorter_period_need_not_wait_for_the_end_of_the_longer(name):
    simulation = started({name: "1d"})
    restart(simulation, plan_with({name: "1h"}))
    play(simulation, CHANGE_MS, CHANGE_MS + 3 * HOUR_MS)
    if name == "shadow.period":
        assert ("2026-01-02T00:00:00Z", "2026-01-02T13:00:00Z") in [
            (each["period"], each["time"]) for each in monitor(simulation, "estimate") if each["final"]
        ]
    else:
        assert served_by_a_new_server(simulation, CHANGE_MS + 2 * HOUR_MS).cut_ms > CHANGE_MS - HOUR_MS


@pytest.mark.parametrize("stored_by_0_1", [False, True])
@pytest.mark.parametrize(("before", "after"), [("7d", "14d"), ("14d", "28d"), ("14d", "1d"), ("14d", "14d")])
def test_recent_streams_keep_their_weight_when_the_half_life_changes(before, after, stored_by_0_1):
    simulation = started({"moments.half_life": before})
    processor = simulation.owners["reward"].agent.processor
    state, time_ms = (
        decode(encode(processor.state.profiles), ProfilesState),
        processor.state.reward.overall.last_stream_ms,
    )
    old, new = (plan_with({"moments.half_life": each}).settings.moments for each in (before, after))
    streams = processor.state.reward.overall.streams(time_ms, old).item()
    top = state.top_items["taste"].report(2, time_ms, old.half_life)[0][0].streams
    if stored_by_0_1:
        state.half_life_ms = None
    state.change_half_life(new.half_life, time_ms)
    # Without the old half-life, where the last stream lay in its era is known to half of one.
    error = 2**0.5 - 1 if stored_by_0_1 and before != after else 0.01
    assert state.overall._streams(time_ms + new.half_life, new.half_life).sum() == approx(streams / 2, rel=error)
    assert state.top_items["taste"].report(2, time_ms, new.half_life)[0][0].streams == approx(top, rel=error)


@pytest.mark.slow
def test_a_new_group_takes_nothing_from_examples_of_an_earlier_definition_of_the_same_name():
    taste = BASE["groupings.taste"]
    simulation = started({"groupings.taste": taste | {"users": 12, "items": 8}})
    restart(simulation, plan_with({"groupings.taste": None, "rewards.engaged": None}))
    play(simulation, CHANGE_MS, CHANGE_MS + 3 * HOUR_MS)
    closed = simulation.summary()["impressions"]
    trial = {"reward": "engaged", "params": {"bits": 6}, "group": "trial"}
    restart(simulation, plan_with({"policies.trial": trial, "policies.any": {"explore": "uniform", "group": "trial"}}))
    play(simulation, CHANGE_MS + 3 * HOUR_MS, CHANGE_MS + 70 * HOUR_MS)

    summary = simulation.summary()
    sizes = {
        (policy, metric): each["n"]
        for policy in ("any", "trial")
        for metric, each in summary["policies"][policy].items()
    }
    assert sizes == dict.fromkeys(sizes, 360 - closed) | {("any", "long"): 360}
    assert summary["cells"]["taste"]["any"]["long"]["n"] == summary["cells"]["taste"]["any"]["engaged"]["n"] != []
