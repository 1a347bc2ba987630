"""Topics that someone makes again, or gives more partitions, under a running system on a real broker."""

import asyncio
import signal
import time
from contextlib import closing

import pytest
from kafka import KafkaAdminClient, KafkaConsumer, TopicPartition
from kafka.structs import OffsetAndMetadata

from harness.cluster import eventually
from harness.events import offered
from longplay import Decider
from longplay.streams.sending.kafka_thread import KafkaThread

pytestmark = [pytest.mark.kafka, pytest.mark.long]

SETTINGS = """
join = {window = "20s", grace = "1s"}
topics = {partitions = 1}
learn = {snapshot_every = "1s", delay = "1s"}
shadow = {reward_models = false}
rewards.played = {kind = "threshold", seconds = 1}
policies.old = {reward = "played", params = {bits = 8}}
policies.new = {explore = "uniform"}
"""
BRIEF = SETTINGS.replace('"20s"', '"2s"')


def shown(ids):
    return [{"id": id, "time": int(time.time() * 1000), "user": id, "item": "i"} for id in ids]


def ended(ids):
    return [{"id": 0, "impression": id, "time": int(time.time() * 1000), "ms_played": 1000} for id in ids]


def committed(space, topic):
    with closing(KafkaAdminClient(bootstrap_servers=space.address)) as admin:
        [offsets] = admin.list_group_offsets(f"{space.name}.intake").values()
    return offsets.get(TopicPartition(space.topic(topic), 0))


@pytest.mark.parametrize("how", [signal.SIGSTOP, signal.SIGTERM], ids=["paused", "stopped"])
def test_an_input_that_is_made_again_and_grows_past_the_old_offset_is_read_whole(namespace, how):
    space = namespace(SETTINGS.replace('"20s"', '"45s"')).create()
    worker = space.worker().wait_until_ready()
    space.send("impressions", shown(range(380)))
    space.send("stream-ends", ended(range(80)))
    old = space.wait(lambda: (found := committed(space, "stream-ends")) and found.offset == 80 and found, "the commit")
    worker.process.send_signal(how) if how == signal.SIGSTOP else worker.end()
    space.delete("stream-ends")
    space.create().send("stream-ends", ended(range(80, 380)))
    if how == signal.SIGSTOP:
        worker.process.send_signal(signal.SIGCONT)
    else:  # the commit that a worker makes if it stops before it has noticed
        with closing(KafkaConsumer(bootstrap_servers=space.address, group_id=f"{space.name}.intake")) as consumer:
            consumer.commit({TopicPartition(space.topic("stream-ends"), 0): OffsetAndMetadata(80, old.metadata, -1)})
        space.worker()
    status = space.wait_for_status(impressions=380)
    assert (status["streams"], status["duplicates"]) == (380, 0)
    first_line = space.do("status").stdout.partition("\n")[0]
    assert first_line.startswith("CRITICAL: data_lost")
    assert f"{space.topic('stream-ends')} was deleted and made again" in first_line


def test_making_the_models_topic_again_ends_a_rollout_in_a_running_decider_and_brings_the_snapshots_back(namespace):
    space = namespace(BRIEF).create()
    worker = space.worker().wait_until_ready()
    space.send("impressions", shown(range(5)))
    place = {"bootstrap_servers": space.address, "namespace": space.name}

    def served(decider):
        answers = (decider.decide(user=user, candidates=offered("i"), log=False)[0] for user in range(50))
        return {(each["policy"], each["snapshot"] is not None) for each in answers}

    with Decider(space.config, **place) as decider:
        space.wait(lambda: served(decider) == {("old", True)}, "the snapshot")
        space.do("promote", "new", "--share", "0.5")
        space.wait(lambda: ("new", False) in served(decider), "the share")
        worker.end()
        space.delete("internal.models")
        assert "Making it again ends all promotions" in space.attempt("rollback").stderr
        space.create()
        space.wait(lambda: served(decider) == {("old", True)}, "the rollout to end")
    assert "every promotion and rollout has ended" in space.status()["critical_alerts"][0]["message"]
    space.worker().wait_for_log("learn: running")
    with Decider(space.config, **place) as decider:
        assert served(decider) == {("old", True)}


def test_a_decider_waits_for_the_promotions_although_another_topic_is_missing(namespace, monkeypatch):
    space = namespace(BRIEF).create()
    space.do("promote", "new")
    space.delete("internal.features")
    follow = KafkaThread._follow

    async def slow_on_models(thread, followed):
        await asyncio.sleep(3 * (followed.topic == space.topic("internal.models")))
        await follow(thread, followed)

    monkeypatch.setattr(KafkaThread, "_follow", slow_on_models)
    with Decider(space.config, bootstrap_servers=space.address, namespace=space.name) as decider:
        [shown] = decider.decide(user=1, candidates=offered("i"), log=False)
    assert shown["policy"] == "new"


def test_partitions_that_are_added_to_internal_topics_are_left_unused(namespace):
    space = namespace(BRIEF, LONGPLAY_TOPICS__SHARDS="2").create()
    worker = space.worker().wait_until_ready()

    def play(ids):
        space.send("impressions", shown(ids))
        space.send("stream-ends", ended(ids))
        space.wait_for_status(impressions=ids.stop, streams=ids.stop)
        space.wait(lambda: len(space.values("rewards")) == ids.stop, "the rewards")

    play(range(20))
    with closing(KafkaAdminClient(bootstrap_servers=space.address)) as admin:
        admin.create_partitions({name: 3 for name in admin.list_topics() if name.startswith(space.topic("internal"))})
    eventually(lambda: len(space.ends("internal.events")) == 3, "the partition")
    time.sleep(8)  # the worker's consumers look for new partitions every five seconds
    play(range(20, 40))
    assert worker.end() == 0
    assert "has 3 partitions, and only the first 2 of them can be used" in space.do("topics", "create").stderr
    for home in "ab":
        space.worker(home=home)
    play(range(40, 60))
    assert "Shard 2" not in space.do("status").stdout


def test_a_deleted_topic_of_the_last_shard_is_missed_and_does_not_make_one_shard_fewer(namespace):
    space = namespace(BRIEF, LONGPLAY_TOPICS__SHARDS="2").create()
    worker = space.worker()
    worker.wait_for_log("match, shard 1: running")
    worker.end()
    space.delete("internal.outcomes.1")
    assert f"created  {space.topic('internal.outcomes.1')}" in space.do("topics", "create").stdout
