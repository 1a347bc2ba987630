"""The agents intake and match on the catalogue's topics, through seeded faults and on a real broker."""

import json
import random
import time
from contextlib import closing

import pytest
from aiokafka.partitioner import DefaultPartitioner
from kafka import KafkaAdminClient, KafkaConsumer, TopicPartition

from harness.events import START_MS, at, encoded, impression, item, user
from harness.running import plan_of
from longplay import Client, InvalidEvent, LongplayError
from longplay.schemas.packed import ShardOutcomes
from longplay.schemas.packing import unpack
from tests.support.memory import Partition
from tests.support.simulation import Simulation


def changes_in(records):
    """The time and the features of each change in the outcomes of shard 0. A repeat must be the same."""
    by_number = {}
    for _, value in records:
        numbered = unpack(value, ShardOutcomes, "outcomes").catalogue
        if numbered is not None:
            rows = zip(numbered.changes.time_ms.tolist(), numbered.changes.text, strict=True)
            for number, (time_ms, text) in enumerate(rows, numbered.first):
                change = time_ms, json.loads(text or b"null")
                assert number <= len(by_number)
                assert by_number.setdefault(number, change) == change
    return list(by_number.values())


@pytest.mark.usefixtures("small_models")
@pytest.mark.parametrize("seed", range(8))
def test_each_change_comes_once_and_in_order_through_crashes_and_lost_disks(seed):
    clock = ("wall", "replay")[seed % 2]
    settings = f"""
    join = {{window = "10m", grace = "1m", clock = "{clock}"}}
    topics.shards = {1 + seed % 3}
    worker.checkpoint_every = "3s"
    rewards.played.kind = "threshold"
    policies.any.explore = "uniform"
    """
    draw = random.Random(seed)
    simulation = Simulation(plan_of(settings), seed)
    simulation.broker.topics[simulation.topics.users] = [Partition(), Partition()]
    simulation.broker.now_ms = at(-600)
    simulation.calm = True
    simulation.work(600)  # the namespace is older than every record
    simulation.calm = False
    changes = [draw.choice([item, user])(f"id{n}", 30 * n, {"n": n}) for n in range(60)]
    simulation.produce([*changes, *(impression(f"i{n}", 100 * n) for n in range(20))])

    assert simulation.faults["crash"]
    expected = [(change["time"], change["features"]) for change in changes]
    assert changes_in(simulation.broker.records(simulation.topics.outcomes(0))) == expected
    assert not [key for key, _ in simulation.records("alerts") if key.startswith(b"data_lost")]


def test_the_gaps_of_compaction_are_no_loss_and_latest_skips_only_events():
    settings = """
    intake = {start = "latest", decoder = "json:loads"}
    topics = {impressions = "all", stream_ends = "all"}
    rewards.played.kind = "threshold"
    """
    simulation = Simulation(plan_of(settings), 0)
    simulation.calm = True
    broker = simulation.broker
    broker.now_ms = START_MS
    [items] = broker.topics[simulation.topics.items]
    for version in range(300):
        items.append(b"%d" % (version % 2), encoded(item(version % 2, -1, {"version": version})), at(-1))
    items.compact(keep_tombstones=True)
    broker.topics["all"][0].append(None, encoded(impression("skipped", -1)), at(-1))
    simulation.work(6000)

    outcomes = broker.records(simulation.topics.outcomes(0))
    assert changes_in(outcomes) == [(0, {"version": 298}), (0, {"version": 299})]
    assert unpack(outcomes[-1][1], ShardOutcomes, "").counters.records == 2
    assert simulation.records("alerts") == []


def keys_by_partition(space, topic):
    found = {}
    with closing(KafkaConsumer(bootstrap_servers=space.address, auto_offset_reset="earliest")) as consumer:
        for partition, end in space.ends(topic).items():
            consumer.assign([partition])
            own = found.setdefault(partition.partition, [])
            while consumer.position(partition) < end:
                own += [(each.key, each.value is not None) for each in consumer.poll(500).get(partition, [])]
    return found


@pytest.mark.kafka
def test_client_and_forget_change_the_catalogue_of_a_running_namespace(namespace):
    settings = (
        'join = {window = "5s", grace = "1s"}\nlearn.delay = "1s"\ntopics.partitions = 1\nintake.start = "latest"'
    )
    space = namespace(settings)
    with closing(KafkaAdminClient(bootstrap_servers=space.address)) as admin:
        config = {"cleanup.policy": "compact", "message.timestamp.type": "LogAppendTime"}
        admin.create_topics({space.topic("users"): {"num_partitions": 3, "replication_factor": 1, "configs": config}})
    space.create()
    usual = {id: DefaultPartitioner()(id.encode(), [0, 1, 2], [0, 1, 2]) for id in ("gone", "u1", "u2", "u3")}
    unusual = (usual["gone"] + 1) % 3
    space.send("users", [user("gone", 0, {"n": 1})], key=b"gone", partition=unusual)

    def changes():
        return changes_in(space.read("internal.outcomes.0"))

    with Client(bootstrap_servers=space.address, namespace=space.name) as client:
        client.send_item(item=7, features={"n": 0, "taste": [0.5, 1]})
        client.flush()
        space.worker("intake", "match").wait_until_ready()
        assert space.wait(changes, "the old records") == [(0, {"n": 0, "taste": [0.5, 1]}), (0, {"n": 1})]

        now_ms = int(time.time() * 1000) + 2000
        for n in 1, 2, 3:
            client.send_user(user=f"u{n}", features={"n": 1 + n}, time=now_ms + n)
        client.send_item(item=7, features=None, time=now_ms + 4)
        with pytest.raises(InvalidEvent, match="features holds") as refused:
            client.send_item(item=8, features={"album": {"year": 1999}})
        assert refused.value.field == "features"
    space.wait(lambda: len(changes()) == 6, "the new records")
    assert changes()[2:] == [(now_ms + 1, {"n": 2}), (now_ms + 2, {"n": 3}), (now_ms + 3, {"n": 4}), (now_ms + 4, None)]

    space.do("forget", "gone", "unknown")
    space.wait(lambda: len(changes()) == 7, "the tombstone")
    assert changes()[6][1] is None
    expected = {0: [], 1: [], 2: []}
    expected[unusual].append((b"gone", True))
    for id in "u1", "u2", "u3":
        expected[usual[id]].append((id.encode(), True))
    expected[unusual].append((b"gone", False))
    assert keys_by_partition(space, "users") == expected
    assert keys_by_partition(space, "items") == {0: [(b"7", True)] * 2}
    assert space.values("dead-letters") == []


@pytest.mark.kafka
def test_a_missing_catalogue_stops_a_worker_with_its_cure_and_a_client_only_when_it_needs_it(namespace):
    space = namespace().create()
    space.delete("items")
    cure = f"The topic {space.topic('items')} does not exist. Check the namespace, or run `longplay topics create`"
    worker = space.worker("intake")
    assert worker.end(how=None) != 0
    assert cure in " ".join(worker.log.split())
    with Client(bootstrap_servers=space.address, namespace=space.name) as client:
        client.send_impression(id="i", user="u", item="a", candidates=["a", "b"])
        with pytest.raises(LongplayError, match=cure):
            client.send_item(item="a", features={})
        space.create()
        client.send_item(item="a", features={})
    assert space.ends("items") == {TopicPartition(space.topic("items"), 0): 1}
    assert json.loads(next(space.read("impressions"))[1])["candidates"] == ["a", "b"]
