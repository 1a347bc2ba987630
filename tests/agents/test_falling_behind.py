"""Agents that stop, lag or lose their state, on a broker in memory. None of that may go unsaid."""

import json

from harness.events import HOUR, at, impression, stream
from harness.running import plan_of
from longplay.monitor.lag import Lag
from longplay.schemas.alerts import REGISTRY_DOWN, REWARDS_BEHIND, SHORT_OF_REPLICAS, UNREAD_PATH
from tests.support.simulation import Simulation
from tests.support.stored import feed, write


def simulation_of(shards, clock="replay"):
    return Simulation(plan_of(f'join = {{window = "1h", clock = "{clock}"}}\ntopics.shards = {shards}'), 0)


def alerts(simulation, kind):
    found = map(json.loads, dict(simulation.records("alerts")).values())
    return [alert["message"] for alert in found if alert["kind"] == kind]


def test_a_lag_counts_from_the_oldest_target_that_some_partition_has_not_reached():
    lag = Lag()
    assert not any(lag.begins([n, n], [n + 5, n + 5], now_s=10 * n) for n in range(50))  # always 50 s behind
    assert [lag.begins([n + 5, 60], [n + 5, n + 5], now_s=10 * n) for n in range(50, 70)].index(True) == 56 + 6 - 50
    assert (lag.standing, lag.begins([99, 99], [99, 99], now_s=700), lag.standing) == (True, False, False)


def test_all_shards_are_counted_while_the_watermark_stands_still():
    simulation = simulation_of(4)
    feed(simulation, [impression("first", 0)], at(10 * HOUR))
    feed(simulation, [impression(n, 9.5 * HOUR if n % 2 else 0) for n in range(100)], at(10 * HOUR))
    simulation.work(3000)
    summary = simulation.summary()
    assert (summary["open_impressions"], summary["dead_letters"], summary["late"]) == (50, 50, 100)


def test_rewards_that_nobody_publishes_raise_an_alert_and_so_does_their_loss():
    simulation = simulation_of(2)
    simulation.starved = {simulation.topics.rewarded}
    write(simulation, [impression(n, n) for n in range(40)], at(2 * HOUR))
    simulation.work(15_000)
    agent = simulation.owners["reward"].agent
    assert (simulation.summary()["impressions"], simulation.records("rewards")) == (40, [])
    assert (len(alerts(simulation, "rewards_behind")), agent.standing()[REWARDS_BEHIND]) == (1, True)

    for partition in simulation.broker.topics[simulation.topics.rewarded]:
        partition.delete_before(partition.end)
    simulation.starved = set()
    simulation.work(3000)
    assert {"may be missing from the rewards topic" in text for text in alerts(simulation, "data_lost")} == {True}
    assert not agent.standing()[REWARDS_BEHIND]


def test_a_shard_that_has_lost_its_state_says_so_and_rewards_nothing_twice():
    simulation = simulation_of(2)
    feed(simulation, [event for n in range(40) for event in stream(n, n, 45)], at(4 * HOUR))
    events = simulation.broker.topics[simulation.topics.events][1]
    events.delete_before(events.end)
    simulation.broker.topics[simulation.topics.checkpoint_log("match")][1] = type(events)()
    simulation.wipe("match")
    feed(simulation, [impression("later", 5 * HOUR)], at(7 * HOUR))
    assert simulation.summary()["impressions"] == len(simulation.records("rewards")) == 41
    assert sum(text.startswith("Shard 1 of the join has lost") for text in alerts(simulation, "data_lost")) == 1


def test_a_partition_that_is_short_of_replicas_holds_the_watermark_and_says_so():
    simulation = simulation_of(1, "wall")
    simulation.calm, broker = True, simulation.broker
    partition, intake = broker.topics[simulation.topics.inputs[1]][0], simulation.owners["intake"].agent
    for hours, in_sync, reached in (1, 2, 1), (2, 1, 1), (3, 1, 1), (4, 3, 4):
        partition.in_sync = in_sync
        simulation.work(1000)
        broker.now_ms = at(hours * HOUR)
        simulation.work(2000)
        assert simulation.owners["reward"].agent.time_ms() == at(reached * HOUR - 30)
        assert intake.standing() == {SHORT_OF_REPLICAS: in_sync < 2, REGISTRY_DOWN: False, UNREAD_PATH: False}
    assert len(alerts(simulation, "short_of_replicas")) == 1
