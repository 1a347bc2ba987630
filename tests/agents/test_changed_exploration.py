"""A policy's exploration is changed under running state: the real agents, on a broker in memory."""

from datetime import datetime
from types import SimpleNamespace

import pytest
from pytest import approx

from harness.running import plan_of, run
from longplay.bandit.exploration import EpsilonGreedy, Rule, Softmax
from longplay.schemas.columns import id_hashes
from longplay.schemas.errors import SettingsError
from longplay.schemas.migrations import FORMAT
from longplay.schemas.packing import encode
from longplay.schemas.times import epoch_ms
from longplay.serving.live_policy import LivePolicy
from longplay.shadow.rollouts.buckets import buckets_of, treated_buckets
from longplay.state.model_registry import promotions_record
from longplay.state.promotions import Promotion
from tests.support.memory import complete
from tests.support.repairs import END, EVENTS, SHOWN_MS, at, play, played, rebuilding, restart, stop
from tests.support.stored import FOLDER, feed, restore, sample_events

pytestmark = pytest.mark.slow

SETTINGS = """
join = {window = "1h", clock = "replay"}
learn = {snapshot_every = "20m"}
worker = {checkpoint_every = "3s"}
goal = {metric = "long"}
rewards.long = {kind = "threshold"}
policies.changed = {%s}
policies.steady = {reward = "long", params = {bits = 8}}
"""
LEARNS = 'reward = "long", params = {bits = 8}'
RANKS = 'scores = "ranker"'
CHANGE = 48
"""The hour of the change. The impressions of the hour before it have not closed by then."""
LATER = sum(time_ms >= at(CHANGE - 1) for time_ms in SHOWN_MS.values())


def changed(before, after):
    simulation = played(CHANGE, SETTINGS % before)
    stop(simulation)
    return restart(simulation, SETTINGS % after)


class Server:
    """It keeps the settings that it started with."""

    def __init__(self, simulation, settings):
        self._partition = simulation.broker.topics[simulation.topics.models][0]
        self._live = LivePolicy(plan_of(settings), "models", lambda: b"")
        self._read = 0

    def serves(self, time_ms):
        for offset, entry in self._partition.entries.items():
            if offset >= self._read:
                self._live.take([SimpleNamespace(**entry._asdict())], True, time_ms)
        self._read = self._partition.end
        return self._live.at(time_ms)


@pytest.mark.parametrize("policy", [LEARNS, RANKS], ids=["learns", "ranks by scores"])
@pytest.mark.parametrize(
    ("keys", "explore", "floor"),
    [
        ("epsilon = 0.5, top = 2", EpsilonGreedy(0.5, 2), 0),
        ("floor = 0.2", EpsilonGreedy(), 0.2),
        ('explore = "softmax"', Softmax(), 0),
    ],
)
def test_servers_get_it_with_no_new_impression_and_keep_the_model(policy, keys, explore, floor):
    simulation = played(CHANGE, SETTINGS % policy)
    promotion = Promotion(1, "changed", simulation.plan.policies["changed"].rule, None)
    simulation.broker.topics[simulation.topics.models][0].append(*promotions_record([promotion]), 0)
    running = Server(simulation, SETTINGS % policy)
    before = running.serves(at(CHANGE))
    assert before.rule.explore == EpsilonGreedy()
    stop(simulation)
    stop(restart(simulation, SETTINGS % f"{policy}, {keys}"))  # the change must outlast another restart
    feed(restart(simulation), [], at(CHANGE) + 1)
    simulation.broker.topics[simulation.topics.models][0].compact(keep_tombstones=False)
    for server in running, Server(simulation, SETTINGS % policy):
        after = server.serves(at(CHANGE))
        assert after.rule == Rule(explore, floor, before.rule.scores)
        assert (after.id, encode(after.models)) == (before.id, encode(before.models))


def test_the_evidence_is_that_of_the_new_exploration_alone_and_nothing_learned_is_lost():
    new = f"{LEARNS}, epsilon = 0.7"
    simulation = changed(LEARNS, new)
    learner = simulation.owners["learn"].agent.processor
    assert learner.summary().policies["changed"]["long"].n == 0
    assert learner.summary().goal.policies["changed"].n == 0
    summary = play(simulation, CHANGE, END).summary()
    found = summary["policies"]["changed"]["long"]
    assert (found["n"], summary["goal"]["policies"]["changed"]["n"]) == (LATER, LATER)

    # A policy that has always had the new exploration earns the same on those impressions. IPS is a plain mean.
    earlier = [event for event in EVENTS if SHOWN_MS[event.get("impression", event["id"])] < at(CHANGE - 1)]
    whole, first = (run(events, SETTINGS % new).summary["policies"] for events in (EVENTS, earlier))
    totals = [each["changed"]["long"]["ips"] * each["changed"]["long"]["n"] for each in (whole, first)]
    assert found["ips"] == approx((totals[0] - totals[1]) / LATER, abs=1e-5)
    assert found["ips"] != approx(summary["policies"]["steady"]["long"]["ips"], abs=1e-3)
    assert summary["policies"]["steady"] == whole["steady"]


def test_a_changed_baseline_starts_every_verdict_again():
    settings = SETTINGS.replace('metric = "long"', 'metric = "long", baseline = "changed"')
    stop(simulation := played(CHANGE, settings % LEARNS))
    summary = play(restart(simulation, settings % f"{LEARNS}, epsilon = 0.7"), CHANGE, END).summary()
    assert (summary["goal"]["policies"]["steady"]["n"], summary["policies"]["steady"]["long"]["n"]) == (LATER, 700)


def in_a_rollout(event, policy, control):
    if "item" not in event:
        return event
    [bucket] = buckets_of(id_hashes([str(event["user"])])[:, 0], "salt")
    arm = "treatment" if bucket < treated_buckets(0.5) else "control"
    split = {"id": "r", "salt": "salt", "policy": policy, "control": control, "ramp": False, "step": 0, "share": 0.5}
    return event | {"rollout": split | {"arm": arm}}


@pytest.mark.parametrize(
    ("arms", "from_hour"),
    [(("changed", "steady"), CHANGE), (("steady", "changed"), CHANGE), (("steady", "third"), 0)],
    ids=["the treatment", "the control", "neither"],
)
def test_a_rollout_counts_only_what_its_arms_served_with_the_new_exploration(arms, from_hour):
    events = [in_a_rollout(event, *arms) for event in EVENTS]
    stop(simulation := played(CHANGE, SETTINGS % LEARNS, events=events))
    restart(simulation, SETTINGS % f"{LEARNS}, epsilon = 0.7")
    look = play(simulation, CHANGE, END, events).summary()["rollout"]["look"]
    last_ms = epoch_ms(datetime.fromisoformat(look["time"]))
    first_ms = at(from_hour) + 60_000 * bool(from_hour)  # servers have [learn] delay to hear of it
    assert sum(look["impressions"].values()) == sum(first_ms <= each <= last_ms for each in SHOWN_MS.values()) > 100


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_the_state_of_each_release_opens_with_another_exploration(version):
    simulation, stored = restore(FOLDER / f"format-{version}.zst")
    settings = stored["settings"].replace("{bits = 8}", "{bits = 8}, epsilon = 0.3")
    simulation.plan = plan_of(settings.replace('"squarecb"', '"squarecb", gamma = 5'))
    simulation.start()
    last_ms = stored["later_events"][-1]["time"] + 3_600_001
    feed(simulation, stored["later_events"], last_ms)
    summary = simulation.summary()
    assert summary["impressions"] == 200
    assert all(50 < summary["policies"][name]["engaged"]["n"] < 150 for name in ("built_in", "stock"))
    served = Server(simulation, stored["settings"]).serves(last_ms)
    snapshots = run(sample_events(), settings).snapshots
    last_number = max(each.number for (policy, _), each in snapshots.items() if policy == "built_in")
    assert (served.rule.explore, served.number) == (EpsilonGreedy(0.3), last_number)


def test_a_rebuild_refuses_an_exploration_that_the_workers_do_not_have_and_keeps_one_that_they_do():
    new = f"{LEARNS}, epsilon = 0.7"
    stop(simulation := play(changed(LEARNS, new), CHANGE, 60))
    with pytest.raises(SettingsError, match=r"The workers have \[policies.changed\] epsilon = 0.7"):
        complete(rebuilding(simulation, (30, 31), plan_of(SETTINGS % LEARNS)))
    complete(rebuilding(simulation, (30, 31)))
    assert Server(simulation, SETTINGS % LEARNS).serves(at(60)).rule.explore == EpsilonGreedy(0.7)
    state = restart(simulation).owners["learn"].agent.processor.state
    assert state.evaluate.changed_ms["changed"] == approx(at(CHANGE), abs=120_000)
