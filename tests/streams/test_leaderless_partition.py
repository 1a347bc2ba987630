"""Sending to a topic of which one partition has no leader, since its only replica is down."""

import asyncio
import json
import logging
import time
from contextlib import closing

import pytest
from aiokafka.errors import KafkaTimeoutError
from kafka import KafkaAdminClient

from harness.broker import Cluster
from harness.cluster import Namespace, eventually
from longplay import Client
from longplay.streams.namespace.topics import Topics
from longplay.streams.sending.outbox import OutgoingRecord
from longplay.streams.sending.producer import Producer

pytestmark = [pytest.mark.kafka, pytest.mark.long]

LEADERLESS = 1


@pytest.fixture(scope="module")
def cluster(java, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("leaderless")) as running:
        yield running


class Outage:
    """A namespace whose stream ends have three partitions, and the killed node that alone holds one of them."""

    def __init__(self, cluster, folder):
        healthy = cluster.controller()
        killed = min(cluster.nodes.keys() - {healthy})
        self._node = cluster.nodes[killed]
        self.space = Namespace(cluster.nodes[healthy].address, folder, "", {})
        self.topic = self.space.topic("stream-ends")
        with closing(KafkaAdminClient(bootstrap_servers=self.space.address)) as admin:
            for topic in Topics(self.space.plan).layout(1):
                replicas = {0: [healthy], LEADERLESS: [killed], 2: [healthy]}
                assignments = replicas if topic.name == self.topic else {0: [healthy]}
                config = topic.config | {"min.insync.replicas": "1"}
                admin.create_topics({topic.name: {"assignments": assignments, "configs": config}})
        self._node.kill()
        self._is_over = False
        eventually(lambda: any(each["leader_id"] == -1 for each in cluster.partitions(self.topic)), "the lost leader")

    def end(self):
        if not self._is_over:
            self._is_over = True
            self._node.start()


@pytest.fixture
def outage(cluster, tmp_path):
    begun = Outage(cluster, tmp_path)
    yield begun
    begun.end()


def test_a_client_sends_to_the_partitions_that_have_a_leader_and_never_waits_for_the_other(outage, caplog):
    space = outage.space
    with caplog.at_level(logging.WARNING), Client(bootstrap_servers=space.address, namespace=space.name) as client:
        for id in range(6):
            client.send_stream_end(id=id, impression="a", ms_played=5)
            client.flush()
    assert [record.getMessage() for record in caplog.records if record.name.startswith("longplay")] == []
    outage.end()
    assert sorted(json.loads(value)["id"] for _, value in space.read("stream-ends")) == list(range(6))
    assert [end for _, end in sorted(space.ends("stream-ends").items())] == [3, 0, 3]


def test_an_idempotent_producer_waits_for_a_leader_until_its_own_deadline_and_not_the_request_timeout(outage):
    async def append(value, give_up_after_s):
        options = {"bootstrap_servers": outage.space.address, "request_timeout_ms": 2000}
        producer = Producer(idempotent=True, give_up_after_s=give_up_after_s, **options)
        try:
            await producer.start()
            await producer.append(outage.topic, LEADERLESS, [OutgoingRecord(None, value)])
        finally:
            producer._message_accumulator.fail_all(KafkaTimeoutError())  # or `stop` would wait for a batch given up
            await producer.stop()

    async def run():
        started_s = time.monotonic()
        patient = asyncio.create_task(append(b"patient", give_up_after_s=300))
        with pytest.raises(KafkaTimeoutError):
            await append(b"impatient", give_up_after_s=5)
        assert time.monotonic() - started_s >= 5
        assert not patient.done()
        await asyncio.to_thread(outage.end)
        await patient

    asyncio.run(run())
    assert [value for _, value in outage.space.read("stream-ends")] == [b"patient"]
