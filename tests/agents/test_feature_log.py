"""What servers get of the feature store: the real agents, on a broker in memory."""

from functools import cache
from math import ceil

import numpy as np
import pytest

from harness.running import plan_of, run
from longplay.features.hashing import hash_candidate
from longplay.features.store.store import FeatureStore
from longplay.schemas.columns import id_hashes
from longplay.schemas.lists import WordLists
from longplay.state.checkpoint_follower import CheckpointFollower
from longplay.streams.namespace.topics import Topics
from tests.support import repairs
from tests.support.memory import Partition, complete
from tests.support.repairs import EVENTS, HOUR_MS, at, holds, play, played, renamed, without
from tests.support.simulation import Simulation
from tests.support.stored import feed

pytestmark = pytest.mark.usefixtures("small_models")

SETTINGS = """
join = {window = "1h", clock = "replay"}
worker = {checkpoint_every = "3s"}
rewards.long = {kind = "threshold"}
policies.any = {explore = "uniform"}
"""
TOPIC = Topics(plan_of(SETTINGS)).features
USERS = sorted({event["user"] for event in EVENTS if "user" in event})


class Server:
    def __init__(self, simulation):
        self._topics = simulation.broker.topics
        self.follower = CheckpointFollower(TOPIC, FeatureStore)
        self.offset = 0
        self.store = None

    def read(self):
        [partition] = self._topics[TOPIC]
        for entry in partition.between(self.offset, partition.end):
            self.follower.add(entry.key, entry.value)
        self.offset = partition.end
        self.store = self.follower.changed() or self.store
        return self

    def seconds(self, time_ms, users=USERS):
        """How long each user has listened in all, by the history that a decision would get."""
        features = WordLists.of([hash_candidate("any", {})] * len(users))
        history = self.store.look_up(
            features, id_hashes(map(str, users))[:, 0].copy(), np.full(len(users), time_ms)
        ).history
        return pytest.approx(60 * np.expm1(history.columns(["history.all.time"])[:, 0].astype(float)), rel=1e-4)


@cache
def listen_s():
    return run(EVENTS, SETTINGS).listen_s


def listened(events, time_ms):
    """The same, from a backtest's rewards. A play counts from a window and 90 s after its impression."""
    shown = [event for event in events if "item" in event and event["time"] + HOUR_MS + 90_000 <= time_ms]
    return [sum(ceil(listen_s()[str(each["id"])]) for each in shown if each["user"] == user) for user in USERS]


def published(simulation):
    simulation.work(1500)
    return Server(simulation).read()


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 4))])
def test_through_faults_a_server_has_all_that_it_is_said_to_have(seed):
    events = without((30, 200))
    simulation = Simulation(plan_of(f"topics.shards = 2\n{SETTINGS}"), seed)
    server = Server(simulation)
    times_ms = []
    work = simulation.work

    def work_and_look(steps):
        work(steps)
        until_ms = server.read().follower.complete_until_ms
        if until_ms > 0 and until_ms not in times_ms[-1:]:
            assert server.seconds(until_ms - 1) == listened(events, until_ms - 1)
            times_ms.append(until_ms)

    simulation.work = work_and_look
    simulation.produce(events)
    simulation.work(3000)
    assert len(times_ms) > 3
    assert times_ms[-1] == simulation.owners["reward"].agent.processor.features_until_ms
    assert min(listened(events, times_ms[-1])) > 0


def test_a_worker_that_goes_on_from_an_old_checkpoint_takes_nothing_back():
    simulation = played(12, SETTINGS.replace('"3s"', '"10h"'))
    server = published(simulation)
    until_ms = server.follower.complete_until_ms
    simulation.crash("reward")
    for _ in range(300):
        simulation.work(10)
        assert server.read().follower.complete_until_ms == until_ms == at(12) + 90_000
    play(simulation, 12, 24).work(1500)
    assert server.read().seconds(at(24)) == listened(EVENTS, at(24))


def test_while_only_the_watermark_moves_only_manifests_are_written():
    simulation = played(6, SETTINGS)
    feed(simulation, [], at(8))
    server = published(simulation)
    feed(simulation, [], at(8) + 1000)
    simulation.work(1500)
    [(key, value)] = simulation.broker.records(TOPIC)[server.offset :]
    assert (key.endswith(b"/manifest"), len(value) < 250) == (True, True)
    assert server.read().follower.complete_until_ms == at(8) + 91_000


def test_a_change_of_the_catalogue_alone_counts_as_activity():
    simulation = Simulation(plan_of(SETTINGS.replace('"replay"', '"wall"')), 0)
    simulation.calm = True
    simulation.broker.now_ms = at(0)
    simulation.work(2000)
    reward = simulation.owners["reward"].agent
    before = reward.activity()
    record = b'{"item": "new", "time": %d, "features": {"genre": "jazz"}}' % at(0)
    simulation.broker.topics[simulation.topics.public["items"]][0].append(b"new", record, at(0))
    simulation.broker.now_ms = at(1)
    assert published(simulation).store.categories == ("genre",)
    assert reward.activity() != before


def test_a_topic_that_is_made_again_is_filled_again_with_no_traffic():
    simulation = played(12, SETTINGS)
    simulation.work(1500)
    simulation.broker.topics[TOPIC] = [Partition()]
    assert published(simulation).seconds(at(12)) == listened(EVENTS, at(12))


def test_what_a_frozen_worker_writes_late_is_deleted():
    simulation = Simulation(plan_of(SETTINGS), 0)
    play(simulation, 0, 12).work(1500)
    stale = [(key, value) for key, value in simulation.broker.records(TOPIC) if value and key != b"claim"]
    simulation.crash("reward")
    play(simulation, 12, 24).work(1500)
    for key, value in stale:
        simulation.broker.topics[TOPIC][0].append(key, value, 0)
    assert Server(simulation).read().seconds(at(24)) == listened(EVENTS, at(24))
    assert published(simulation).seconds(at(24)) == listened(EVENTS, at(24))
    assert not any(dict(simulation.broker.records(TOPIC))[key] for key, _ in stale)


@pytest.mark.slow
def test_exclude_reaches_servers_before_any_worker_starts():
    simulation = played(36, SETTINGS)
    repairs.stop(simulation)
    complete(repairs.rebuilding(simulation, (5, 9)))
    expected = listened(without((5, 9)), at(36))
    assert Server(simulation).read().seconds(at(36)) == expected != listened(EVENTS, at(36))
    assert published(repairs.restart(simulation)).seconds(at(36)) == expected


def test_forget_leaves_nothing_in_the_compacted_topic_or_in_a_running_server():
    user = "somebody-who-has-left"
    simulation = played(24, SETTINGS, events=renamed(USERS[0], user))
    server = published(simulation)

    def traces():
        simulation.broker.topics[TOPIC][0].compact(keep_tombstones=True)
        in_topic = any(holds(value or b"", user) for _, value in simulation.broker.records(TOPIC))
        return in_topic, any(holds(bytes(chunk), user) for chunk in server.read().follower._chunks.values())

    assert traces() == (True, True)
    repairs.forget(simulation, [user], 24)
    simulation.work(1500)
    assert traces() == (False, False)
    assert server.seconds(at(24), [user]) == [0]
