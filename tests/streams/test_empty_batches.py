"""Each kind of reader, on a partition in which a real broker's compaction has left batches with no record."""

from contextlib import closing, contextmanager, suppress

import pytest
from kafka import KafkaConsumer, KafkaProducer, TopicPartition
from kafka.record import MemoryRecords

from harness.cluster import Namespace, eventually
from harness.events import HOUR, encoded, impression, write_log
from longplay.agents.on_kafka.topic_log import run_with_log
from longplay.streams.connecting.connection import newest_first, oldest_first, reading_client
from longplay.streams.sending.kafka_thread import KafkaThread

pytestmark = [pytest.mark.kafka, pytest.mark.long]
SETTINGS = '[join]\nwindow = "1h"\nclock = "replay"\n'
EAGER = {
    "cleanup.policy": "compact,delete",
    "segment.ms": "1",
    "min.cleanable.dirty.ratio": "0",
    "delete.retention.ms": "0",
}


def empty_batches(broker, topic):
    """The kinds of the empty batches in the broker's own files."""
    found = set()
    for path in (broker.folder / "data" / f"{topic}-0").glob("*.log"):
        with suppress(FileNotFoundError):  # the cleaner has replaced it
            records = MemoryRecords(path.read_bytes())
            while (batch := records.next_batch()) is not None:
                if not list(batch):
                    found.add("control" if batch.is_control_batch else "data")
    return found


@contextmanager
def transaction(space, event=None, key=None):
    with closing(KafkaProducer(bootstrap_servers=space.address, transactional_id=space.name)) as producer:
        producer.init_transactions()
        producer.begin_transaction()
        if event:
            producer.send(space.topic("impressions"), encoded(event), key, partition=0).get()
        yield producer


@pytest.fixture
def compacted(broker, tmp_path):
    """A namespace that has empty batches of both kinds between the impressions "first" and "last"."""
    with Namespace(broker.address, tmp_path, SETTINGS, {"LONGPLAY_TOPICS__PARTITIONS": "1"}) as space:
        topic = space.create().topic("impressions")
        space.configure("impressions", EAGER)
        space.send("impressions", [impression("first")], key=b"first")
        with transaction(space, impression("aborted"), b"last"), transaction(space):
            pass  # the second producer takes the first one's id, so the broker aborts what that had begun
        # Kafka keeps the header of each producer's last batch.
        space.send("impressions", [impression("replaced", pad="z" * 2000)], key=b"last", compression_type="lz4")
        with closing(KafkaProducer(bootstrap_servers=space.address)) as producer:

            def cleaned():
                producer.send(topic, encoded(impression("last")), b"last").get()
                return empty_batches(broker, topic) == {"control", "data"}

            eventually(cleaned, "the cleaner", 40)
        space.configure("impressions", {"cleanup.policy": "delete"})
        yield space


def test_a_worker_reads_past_empty_batches_and_takes_them_for_no_loss(compacted):
    space = compacted
    with transaction(space, impression("committed")) as producer:
        producer.commit_transaction()
    space.worker()
    space.do("publish", write_log(space.folder / "last.jsonl", [impression("later", HOUR)]))
    space.wait_for_status(impressions=4, dead_letters=0)
    assert space.values("alerts") == []


def test_commands_and_servers_read_past_empty_batches(compacted):
    space = compacted
    topic, settings = space.topic("impressions"), space.plan.settings.kafka
    [end] = space.ends("impressions").values()
    keys = [key for key, _ in space.read("impressions")]
    assert keys[:2] == [b"first", b"last"]

    with reading_client(settings) as consumer:
        assert [record.key for part in oldest_first(consumer, TopicPartition(topic, 0)) for record in part] == keys
        assert [record.key for record in newest_first(consumer, TopicPartition(topic, 0), end)] == keys[::-1]

    async def read(log):
        return [record.key async for records in log.read(topic, 0, end) for record in records]

    assert run_with_log(settings, read, "") == keys

    taken = []
    with closing(KafkaThread(settings)) as thread:
        thread.follow(topic, lambda records, caught_up: taken.append((records, caught_up)))
        eventually(lambda: taken and taken[-1][1], "the end")
    assert [record.key for records, _ in taken for record in records] == keys


def test_a_command_does_not_wait_for_records_where_a_partition_ends_without_any(namespace, monkeypatch):
    space = namespace().create()
    topic = space.topic("impressions")
    with transaction(space, impression("before the marker")) as producer:
        producer.commit_transaction()
    eventually(lambda: sum(space.ends("impressions").values()) == 2, "the marker")
    waits_ms, poll = [], KafkaConsumer.poll

    def noting_waits(consumer, timeout_ms, **options):
        records = poll(consumer, timeout_ms=timeout_ms, **options)
        waits_ms.append(0 if records else timeout_ms)
        return records

    monkeypatch.setattr(KafkaConsumer, "poll", noting_waits)
    with reading_client(space.plan.settings.kafka) as consumer:
        assert list(newest_first(consumer, TopicPartition(topic, 0), 1)) == []
    assert 0 < max(waits_ms) <= 1000, "a poll that finds no record waits out its whole timeout"
