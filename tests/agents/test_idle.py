from collections import Counter

import pytest

from harness.running import plan_of
from tests.support.planted import PlantedWorld
from tests.support.simulation import Simulation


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
