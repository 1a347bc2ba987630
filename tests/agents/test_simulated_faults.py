"""Seeded faults against the real agents. A test's name holds its seed, and `SEEDS=1000 pytest` tries more."""

import os
import random
from collections import Counter

import pytest

from harness.cluster import without_repeats
from harness.running import models_of, plan_of, run
from longplay.stages.join.watermarks import Watermarks
from longplay.stages.learn_processor import LearnProcessor
from tests.support.planted import PlantedWorld
from tests.support.simulation import Simulation

SEEDS = [pytest.param(n, marks=[pytest.mark.slow] * (n > 2)) for n in range(int(os.environ.get("SEEDS", 30)))]
SETTINGS = """
join = {{window = "1h", grace = "10m", clock = "{clock}"}}
learn = {{snapshot_every = "3h"}}
worker = {{checkpoint_every = "3s"}}
groupings.taste = {{users = 2, items = 2, every = "5h", starts = 1}}
rewards.engaged = {{kind = "mean", grouping = "taste"}}
policies.first = {{reward = "engaged", params = {{bits = 10}}}}
policies.second = {{reward = "engaged", params = {{bits = 6}}, explore = "squarecb", group = "other"}}
"""


def events_of(seed):
    events = list(PlantedWorld(impressions=150, users=12, items=8, candidates=3, days=1, seed=seed).events())
    stray = {"id": 1, "impression": "nobody", "time": events[60]["time"], "ms_played": 1}
    return [*events, *random.Random(seed).sample(events, 15), stray, events[0] | {"propensity": 0}]


def check_against_embedded_run(seed, clock):
    settings, events = SETTINGS.format(clock=clock), events_of(seed)
    expected, simulation = run(events, settings), Simulation(plan_of(settings), seed)
    simulation.produce(events)

    assert simulation.summary() == expected.summary
    assert without_repeats(simulation.records("rewards")) == dict(expected.records["rewards"])
    assert (
        models_of(simulation.owners[name].agent.processor.save() for name in ("learn", "learn-other"))
        == expected.models
    )
    assert len(without_repeats(simulation.records("dead_letters"))) == expected.summary["dead_letters"]
    assert not [key for key in without_repeats(simulation.records("alerts")) if key.startswith(b"data_lost")]
    assert {key for key, value in simulation.records("monitor") if b'"final":true' in value} == {
        key for key, value in expected.records["monitor"] if b'"final":true' in value
    }
    return simulation


@pytest.mark.parametrize("clock", ["wall", "replay"])
@pytest.mark.parametrize("seed", SEEDS)
def test_faults_change_no_reward_model_or_estimate(seed, clock):
    simulation = check_against_embedded_run(seed, clock)
    assert simulation.faults.total() > 30


@pytest.mark.parametrize("seed", range(3))
def test_impressions_that_wait_through_crashes_close_once_and_leave_nothing_behind(seed):
    events = events_of(seed)
    last = events[0] | {"id": "last", "time": events[0]["time"] + 2 * 86_400_000}
    simulation = Simulation(plan_of(SETTINGS.format(clock="replay")), seed)
    simulation.produce([*events, last])
    [join] = [each for each in simulation.owners.values() if each.kind == "match" and each.shards]
    state = join.agent.shards[0].processor.state.join
    assert min(simulation.faults["crash"], simulation.faults["wipe"]) > 0
    assert simulation.summary()["impressions"] == len(without_repeats(simulation.records("rewards"))) == 151
    assert not any(map(len, (state.open, state.waiting, state.overdue, state.ends, state.claimed, join.disk.stores[0])))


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
    sizes = set()
    for seed in range(3):  # not every seed makes the join repeat an example
        simulation = Simulation(plan_of(SETTINGS.format(clock="replay")), seed)
        simulation.produce(events_of(seed))
        sizes.add(simulation.summary()["policies"]["first"]["engaged"]["n"])
    assert (
        max(sizes)
        > run(events_of(0), SETTINGS.format(clock="replay")).summary["policies"]["first"]["engaged"]["n"]
        == 150
    )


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

    simulation = Simulation(plan_of(SETTINGS.format(clock="replay")), seed, flaky)
    simulation.produce(events_of(seed))
    assert endings.total() >= 4
    assert len(without_repeats(simulation.records("rewards"))) == 150
