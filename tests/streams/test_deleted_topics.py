"""Topics that are deleted under running clients, on a broker that creates any topic that a client lets it."""

import asyncio
import json
import re
from contextlib import closing
from functools import partial

import pytest
from kafka import KafkaAdminClient, TopicPartition

from harness.cluster import ROOT, eventually
from harness.events import offered
from longplay import Client, Decider, LongplayError
from longplay.agents.on_kafka.topic_log import run_with_log
from longplay.streams.connecting.connection import newest_first, oldest_first, reading_client
from longplay.streams.sending.outbox import OutgoingRecord
from longplay.streams.sending.producer import command_producer

pytestmark = [pytest.mark.kafka, pytest.mark.long]


def existing(space):
    with closing(KafkaAdminClient(bootstrap_servers=space.address)) as admin:
        return {name.partition(".")[2] for name in admin.list_topics() if name.startswith(f"{space.name}.")}


def missing(space, topic):
    return f"The topic {space.topic(topic)} does not exist"


def wait_until_said(space, topic, text):
    """The wait also ends if the topic has come back, which is the fault."""
    eventually(lambda: missing(space, topic) in text() or topic in existing(space), text, 60)
    assert topic not in existing(space)


@pytest.mark.parametrize("topic", ["stream-ends", "internal.events", "internal.heartbeats", "internal.journal.join"])
def test_a_worker_names_a_deleted_topic_and_stops_without_making_it_again(namespace, topic):
    space = namespace().create()
    worker = space.worker().wait_until_ready()
    space.delete(topic)
    wait_until_said(space, topic, lambda: worker.log)
    assert worker.end(None) == 1
    assert "longplay topics create" in worker.log.splitlines()[-1]
    assert topic not in existing(space)


def test_a_server_names_a_deleted_topic_that_it_reads_and_is_ready_once_that_is_back(namespace):
    space = namespace().create()
    server = space.server().wait_until_ready()
    space.delete("internal.models")
    wait_until_said(space, "internal.models", lambda: server.log)
    assert "does not answer" not in server.log
    assert server.metric("longplay_broker_up") == 0
    space.create()
    space.wait(lambda: server.metric("longplay_broker_up") == 1, "the topic")


def test_a_decider_names_each_deleted_topic_and_keeps_its_impressions_until_theirs_is_back(namespace, caplog):
    space = namespace().create()
    with Decider(bootstrap_servers=space.address, namespace=space.name) as decider:
        decider.decide(user=1, candidates=offered("x"))
        eventually(lambda: sum(space.ends("impressions").values()), "the first impression")
        space.delete("internal.models")
        wait_until_said(space, "internal.models", lambda: caplog.text)
        space.delete("impressions")
        [shown] = decider.decide(user=1, candidates=offered("x"))
        wait_until_said(space, "impressions", lambda: caplog.text)
        space.create()
    assert shown in [json.loads(value) for _, value in space.read("impressions")]
    assert decider.unlogged == 0


@pytest.fixture
def short_delivery(monkeypatch):
    """A client or a command gives a record up after four seconds, and not two minutes."""
    monkeypatch.setattr("longplay.streams.client.GIVE_UP_AFTER_S", 4)
    monkeypatch.setattr("longplay.streams.sending.producer.GIVE_UP_AFTER_S", 4)


@pytest.mark.usefixtures("short_delivery")
def test_a_client_names_a_deleted_topic_for_each_event_that_it_cannot_deliver(namespace):
    space = namespace().create()
    with Client(bootstrap_servers=space.address, namespace=space.name) as client:
        client.send_stream_end(id=1, impression="a", ms_played=5)
        client.flush()
        space.delete("stream-ends")
        client.send_stream_end(id=2, impression="a", ms_played=5)
        with pytest.raises(LongplayError, match=f"1 events were not delivered. {missing(space, 'stream-ends')}"):
            client.flush()
        with pytest.raises(LongplayError, match=missing(space, "stream-ends")):
            client.send_stream_end(id=3, impression="a", ms_played=5)
        assert "stream-ends" not in existing(space)
        space.create()
        client.send_stream_end(id=4, impression="a", ms_played=5)
    assert [event["id"] for event in space.values("stream-ends")] == [4]


@pytest.mark.usefixtures("short_delivery")
def test_a_command_names_a_topic_that_is_deleted_while_it_sends(namespace):
    space = namespace().create()

    async def send_twice():
        async with command_producer(space.plan.settings.kafka) as producer:
            await producer.append(space.topic("alerts"), 0, [OutgoingRecord(None, b"first")])
            space.delete("alerts")
            await producer.append(space.topic("alerts"), 0, [OutgoingRecord(None, b"second")])

    with pytest.raises(LongplayError, match=missing(space, "alerts")):
        asyncio.run(send_twice())
    assert "alerts" not in existing(space)


@pytest.mark.parametrize(
    "work",
    [
        lambda log, topic: log.append(topic, [(None, b"")]),
        lambda log, topic: log.bounds(topic, 0),
        lambda log, topic: anext(log.read(topic, 0, 1)),
    ],
    ids=["append", "bounds", "read"],
)
@pytest.mark.timeout(120)
def test_a_repair_names_a_missing_topic_and_does_not_make_it(namespace, work):
    space = namespace()
    with pytest.raises(LongplayError, match=missing(space, "absent")):
        run_with_log(space.plan.settings.kafka, lambda log: work(log, space.topic("absent")), "")
    assert existing(space) == set()


@pytest.mark.parametrize("read", [oldest_first, partial(newest_first, limit=1)], ids=["oldest first", "newest first"])
def test_a_command_names_a_missing_topic_that_it_reads_and_does_not_make_it(namespace, read):
    space = namespace()
    with (
        pytest.raises(LongplayError, match=missing(space, "absent")),
        reading_client(space.plan.settings.kafka) as consumer,
    ):
        list(read(consumer, TopicPartition(space.topic("absent"), 0)))
    assert existing(space) == set()


def test_only_the_mended_clients_are_opened():
    """A client that is opened anywhere else would create the topics that it names."""
    sources = {path.name: path.read_text() for path in (ROOT / "src").rglob("*.py")}
    assert len(sources) > 100
    assert [name for name, text in sources.items() if re.search(r"Kafka(Consumer|Producer)\(", text)] == []
