from collections import Counter

import pytest

from harness.events import START_MS
from harness.running import plan_of
from tests.support.memory import Partition
from tests.support.planted import PlantedWorld
from tests.support.simulation import Simulation


def idle(settings, partitions):
    """Its agents go by the broker's time, and each partition has a fetch about once a second."""
    simulation = Simulation(plan_of(settings), 0)
    simulation.calm, broker = True, simulation.broker
    for topic in simulation.topics.inputs:
        broker.topics[topic] = [Partition() for _ in range(partitions)]
    broker.now_ms = START_MS
    for process in simulation.owners.values():
        process.transport.seconds = lambda: broker.now_ms / 1000
    return simulation


def run_for(simulation, seconds):
    """Returns the bytes that were written, with the 70 that Kafka adds to each record that is alone in its batch."""

    def size():
        entries = (e for topic in simulation.broker.topics.values() for p in topic for e in p.entries.values())
        return sum(70 + len(entry.key or b"") + len(entry.value or b"") for entry in entries)

    before = size()
    for _ in range(seconds):
        simulation.broker.now_ms += 1000
        simulation.work(400 * simulation.shards)
    return size() - before


@pytest.mark.long
@pytest.mark.parametrize(("partitions", "shards", "daily_bytes"), [(4, 1, 40e6), (32, 16, 1e9)])
def test_with_no_traffic_little_is_written_and_the_watermark_keeps_up(partitions, shards, daily_bytes):
    """Of the 50 MB that the defaults may take, 10 are heartbeats, which the simulation lacks."""
    simulation = idle(f"topics.shards = {shards}", partitions)
    run_for(simulation, 30)
    written, lags_ms = 0, []
    for _ in range(300 // shards):
        written += run_for(simulation, 1)
        lags_ms.append(simulation.broker.now_ms - 30_000 - simulation.owners["reward"].agent.time_ms())
    assert written * 86_400 / len(lags_ms) < daily_bytes
    assert 0 <= min(lags_ms) <= max(lags_ms) <= 6000


@pytest.mark.slow
def test_with_no_traffic_the_monitor_gets_a_sign_of_life_each_minute_and_the_rest_every_quarter_hour():
    simulation = Simulation(plan_of('join.window = "1h"\ngroupings.g.every = "5h"\nrewards.m.kind = "mean"'), 0)
    simulation.calm, broker = True, simulation.broker
    simulation.produce(list(PlantedWorld(impressions=100, days=1).events()))
    for process in simulation.owners.values():
        process.transport.seconds = lambda: broker.now_ms / 1000

    def wait(seconds):
        before = len(simulation.records("monitor"))
        for _ in range(seconds // 5):
            broker.now_ms += 5000
            simulation.work(120)
        return Counter(key.partition(b"/")[0].decode() for key, _ in simulation.records("monitor")[before:])

    wait(300)
    kinds = wait(1800)
    assert 25 <= kinds["summary"] <= 30
    assert 25 <= kinds["health"] <= 30
    assert 1 <= kinds["groups"] == kinds["listening"] <= 2
