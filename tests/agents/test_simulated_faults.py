"""Seeded faults against the real agents. A test's name holds its seed, and `SEEDS=1000 pytest` tries more."""

import json
import os
import random
from collections import Counter

import pytest

from harness.cluster import without_repeats
from harness.running import models_of, plan_of, run
from longplay.agents.reward import agent as reward
from longplay.schemas import packing
from longplay.schemas.alerts import SHARD_BEHIND
from longplay.schemas.columns import id_hashes
from longplay.schemas.packed import ShardOutcomes
from longplay.schemas.packing import unpack
from longplay.schemas.times import NEVER_MS
from longplay.stages.join.watermarks import Watermarks
from longplay.stages.learn_processor import LearnProcessor
from longplay.stages.reward.merge import Shard
from longplay.state.model_registry import snapshot_records
from tests.support.planted import PlantedWorld
from tests.support.simulation import Simulation
from tests.support.stored import feed, write

pytestmark = pytest.mark.slow

SEEDS = [pytest.param(n, marks=[pytest.mark.long] * (n > 5)) for n in range(int(os.environ.get("SEEDS", 30)))]
"""The first six meet each number of shards both with and without sampling."""
SETTINGS = """
join = {{window = "1h", grace = "10m", clock = "{clock}"}}
learn = {{snapshot_every = "3h"}}
topics = {{shards = {shards}}}
shadow = {{sample = {sample}}}
worker = {{checkpoint_every = "3s"}}
groupings.taste = {{users = 2, items = 2, every = "5h", starts = 1}}
rewards.engaged = {{kind = "mean", grouping = "taste"}}
policies.first = {{reward = "engaged", params = {{bits = 10}}}}
policies.second = {{reward = "engaged", params = {{bits = 6}}, explore = "squarecb", group = "other"}}
policies.third = {{reward = "engaged", explore = "exp3", group = "other"}}
"""


@pytest.fixture(autouse=True)
def _smaller_after_the_first_seeds(request, monkeypatch):
    """The chunks shrink with the models, so that a checkpoint still has many."""
    if getattr(request.node, "callspec", None) and request.node.callspec.params.get("seed", 0) > 2:
        request.getfixturevalue("small_models")
        monkeypatch.setattr("longplay.state.chunks.CHUNK_BYTES", 8192)


def settings_of(clock, shards=1, sample=1):
    return SETTINGS.format(clock=clock, shards=shards, sample=sample)


def events_of(seed):
    events = list(PlantedWorld(impressions=150, users=12, items=8, candidates=3, days=1, seed=seed).events())
    stray = {"id": 1, "impression": "nobody", "time": events[60]["time"], "ms_played": 1}
    return [*events, *random.Random(seed).sample(events, 15), stray, events[0] | {"propensity": 0}]


def check_against_embedded_run(seed, clock, shards=1, sample=1):
    settings, events = settings_of(clock, shards, sample), events_of(seed)
    simulation = Simulation(plan_of(settings), seed)
    simulation.produce(events)
    return check_results(simulation, events, settings)


def check_results(simulation, events, settings):
    expected, unsampled = run(events, settings), run(events, settings_of("replay"))
    assert (expected.records["rewards"], expected.models) == (unsampled.records["rewards"], unsampled.models)
    assert simulation.summary() == expected.summary
    assert without_repeats(simulation.records("rewards")) == dict(expected.records["rewards"])
    assert (
        models_of(simulation.owners[name].agent.processor.save() for name in ("learn", "learn-other"))
        == expected.models
    )
    check_snapshots(simulation, expected)
    assert len(without_repeats(simulation.records("dead_letters"))) == expected.summary["dead_letters"]
    assert not [key for key in without_repeats(simulation.records("alerts")) if key.startswith(b"data_lost")]
    assert {key for key, value in simulation.records("monitor") if b'"final":true' in value} == {
        key for key, value in expected.records["monitor"] if b'"final":true' in value
    }
    return simulation


def check_snapshots(simulation, expected):
    """A stale writer may have put an older one back, so each of the last only has to have been written."""
    last = {
        record for (_, ring_index), each in expected.snapshots.items() for record in snapshot_records(each, ring_index)
    }
    assert last
    assert last <= set(simulation.broker.records(simulation.topics.models))


@pytest.mark.parametrize("clock", ["wall", "replay"])
@pytest.mark.parametrize("seed", SEEDS)
def test_faults_change_no_reward_model_or_estimate(seed, clock):
    simulation = check_against_embedded_run(seed, clock, shards=(1, 3, 8)[seed % 3], sample=(1, 0.4)[seed % 2])
    assert simulation.faults.total() > 30
    assert simulation.faults["rebalance"] > 0


@pytest.mark.long
@pytest.mark.parametrize("seed", SEEDS[:6])
def test_shards_that_are_paused_at_every_record_give_the_same(seed, monkeypatch):
    monkeypatch.setattr(reward, "PAUSE_BYTES", 1)
    check_against_embedded_run(seed, "wall", shards=3)


@pytest.mark.long
@pytest.mark.parametrize("seed", SEEDS[:6])
def test_records_that_are_cut_within_one_millisecond_give_the_same(seed, monkeypatch):
    monkeypatch.setattr(packing, "PACK_BYTES", 1500)
    events = [event | {"time": event["time"] // 1_800_000 * 1_800_000} for event in events_of(seed)]
    simulation = Simulation(plan_of(settings := settings_of("replay", shards=3)), seed)
    simulation.produce(events)
    check_results(simulation, events, settings)


@pytest.mark.parametrize("clock", ["wall", "replay"])
def test_a_shard_that_gets_no_event_for_days_holds_nothing_back(clock):
    events = [
        event
        for event in PlantedWorld(impressions=200, users=12, items=8, candidates=3, days=4).events()
        if id_hashes([str(event.get("impression", event["id"]))])[0, 1] % 3 != 1
    ]
    simulation = Simulation(plan_of(settings := settings_of(clock, shards=3)), 0)
    simulation.produce(events)
    check_results(simulation, events, settings)
    written = [
        unpack(value, ShardOutcomes, "") for _, value in simulation.broker.records(simulation.topics.outcomes(1))
    ]
    assert (sum(map(len, written)), simulation.summary()["impressions"] > 100) == (0, True)


def test_a_shard_that_is_away_for_days_is_named_and_little_is_held_for_it(monkeypatch):
    monkeypatch.setattr(reward, "PAUSE_BYTES", 5000)
    events = list(PlantedWorld(impressions=300, users=12, items=8, candidates=3, days=4).events())
    events.sort(key=lambda event: event["time"])
    simulation = Simulation(plan_of(settings := settings_of("replay", shards=3)), 0)
    feed(simulation, events[:50], events[50]["time"])
    closed, agent = simulation.summary()["impressions"], simulation.owners["reward"].agent
    simulation.starved = {(simulation.topics.events, 2)}
    for start in range(50, len(events) - 10, 10):
        write(simulation, events[start : start + 10], events[start + 10]["time"])
        simulation.work(600)
    [alert] = [json.loads(value) for key, value in simulation.records("alerts") if key.startswith(b"shard_behind")]
    assert alert["message"].startswith("Shard 2 holds the watermark back")
    assert (simulation.summary()["impressions"], agent.standing()[SHARD_BEHIND]) == (closed, True)
    assert agent.transport.paused == {(simulation.topics.outcomes(shard), 0) for shard in (0, 1)}
    unread = simulation.broker.topics[simulation.topics.outcomes(0)][0].end - agent.inputs[0].next_offset
    assert unread > 2 * len(agent.inputs[0].waiting)

    feed(simulation, events[start + 10 :], events[-1]["time"] + 3_600_001)
    check_results(simulation, events, settings)
    health = [json.loads(value) for key, value in simulation.records("monitor") if key.startswith(b"health")]
    assert "shard_behind" in {kind for record in health for kind in record["standing"]} - set(health[-1]["standing"])


def test_it_notices_when_the_merge_stops_skipping_repeats(monkeypatch):
    add = Shard.add

    def forgetful(self, record):
        until_ms, self.until_ms, self.last = self.until_ms, NEVER_MS, (NEVER_MS, "")
        add(self, record)
        self.until_ms = max(until_ms, self.until_ms)

    monkeypatch.setattr(Shard, "add", forgetful)

    def impressions(seed):
        simulation = Simulation(plan_of(settings_of("replay", shards=3)), seed)
        simulation.produce(events_of(seed))
        return simulation.summary()["impressions"]

    assert any(impressions(seed) > 150 for seed in (1, 4, 7)), "these are seeds of the test of faults, with 3 shards"


@pytest.mark.parametrize("seed", range(3))
def test_impressions_that_wait_through_crashes_close_once_and_leave_nothing_behind(seed):
    events = events_of(seed)
    last = events[0] | {"id": "last", "time": events[0]["time"] + 2 * 86_400_000}
    simulation = Simulation(plan_of(settings_of("replay")), seed)
    simulation.produce([*events, last])
    [owner] = [each for each in simulation.owners.values() if each.kind == "match" and each.shards]
    state = owner.agent.shards[0].processor.state.join
    assert min(simulation.faults["crash"], simulation.faults["wipe"]) > 0
    assert simulation.summary()["impressions"] == len(without_repeats(simulation.records("rewards"))) == 151
    assert not any(
        map(len, (state.open, state.waiting, state.overdue, state.ends, state.claimed, owner.disk.stores[0]))
    )


def test_it_notices_when_the_join_stops_skipping_repeats(monkeypatch):
    monkeypatch.setattr(Watermarks, "next_offset", lambda self, events: events.start)
    with pytest.raises(AssertionError, match="duplicates"):
        check_against_embedded_run(0, "replay")


def test_it_notices_when_a_learner_stops_skipping_repeats(monkeypatch):
    step = LearnProcessor.step

    def forgetful(self, record):
        self.state.examples = min(self.state.examples, record.first)
        return step(self, record)

    monkeypatch.setattr(LearnProcessor, "step", forgetful)

    def evaluated(seed):
        simulation = Simulation(plan_of(settings_of("replay")), seed)
        simulation.produce(events_of(seed))
        return simulation.summary()["policies"]["first"]["engaged"]["n"]

    assert run(events_of(0), settings_of("replay")).summary["policies"]["first"]["engaged"]["n"] == 150
    assert any(evaluated(seed) > 150 for seed in range(10)), "not every seed makes `reward` repeat an example"


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_a_job_that_fails_only_sometimes_ends_the_same_way_in_every_replay(seed):
    draw, endings = random.Random(seed), Counter()

    def flaky(job):
        def wait():
            endings[failed := draw.random() < 0.5] += 1
            if failed:
                raise MemoryError
            return job()

        return wait

    simulation = Simulation(plan_of(settings_of("replay")), seed, flaky)
    simulation.produce(events_of(seed))
    assert endings.total() >= 4
    assert len(without_repeats(simulation.records("rewards"))) == 150
