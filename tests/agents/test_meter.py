"""What is hard to bring about on a real broker: a backlog, a rebalance and a restart. test_metrics.py has the rest."""

import asyncio
from types import SimpleNamespace

from prometheus_client import generate_latest

from harness.events import impression
from harness.running import plan_of
from longplay.agents.worker import meter as meters
from longplay.agents.worker.meter import Meter
from longplay.agents.worker.metrics import Metrics
from longplay.schemas.records import Fetch
from tests.support import simulation as simulations
from tests.support.stored import feed
from tests.support.tools import promtool


def intake_after(*fetches):
    metrics, meter = Metrics(plan_of()), Meter("intake", plan_of(), 1)
    metrics.meters, meter.ends = [meter], {"longplay.impressions": [100, 50, 7000]}
    for partition, end, generation in fetches:
        fetch = Fetch("longplay.impressions", partition, 0, end, [], generation)
        asyncio.run(meter.take(SimpleNamespace(take=lambda fetch: asyncio.sleep(0)), fetch))
    return metrics


def lag(metrics):
    return metrics.registry.get_sample_value("longplay_lag_records", {"agent": "intake", "input": "impressions"})


def test_lag_covers_the_partitions_that_the_agent_has_now():
    assert lag(intake_after((0, 10, 1), (1, 20, 1))) == 90 + 30
    assert lag(intake_after((0, 10, 1), (1, 20, 1), (1, 25, 2))) == 25
    assert lag(intake_after((1, 60, 1), (3, 5, 1))) == 0, "the probe is older than the fetches"


def test_a_standby_has_no_lag(monkeypatch):
    metrics = intake_after((0, 10, 1))
    monkeypatch.setattr(meters, "STANDBY_AFTER_S", 0)
    assert lag(metrics) is None


def test_a_restarted_reward_agent_counts_only_what_it_does_itself():
    simulation = simulations.Simulation(plan_of('join = {clock = "replay"}\nworker = {checkpoint_every = "0s"}'), 0)
    for first, count in (0, 3), (100_000, 2):
        if first:
            simulation.crash("reward")
        events = [impression(first + n, first) for n in range(count)]
        feed(simulation, events, events[0]["time"] + 20_000_000)
        reward = simulation.owners["reward"].agent
        assert (reward.new_counts(), reward.new_counts()) == ({"impressions": count}, {})


def test_the_metrics_of_a_worker_that_has_just_started_pass_promtool():
    metrics = Metrics(plan_of())
    metrics.meters = [Meter(name, plan_of(), 3) for name in ("intake", "match", "reward", "emit", "learn")]
    promtool("check", "metrics", text=generate_latest(metrics.registry).decode())
