"""A client and a command whose broker is killed while they send."""

import json
import threading
import time

import pytest

from harness.broker import Broker
from harness.cluster import Namespace
from harness.events import impression, write_log
from longplay import Client, LongplayError
from longplay.files import BATCH_RECORDS, open_log
from longplay.streams.commands.publish import publish
from longplay.streams.namespace.topics import Topics

pytestmark = [pytest.mark.kafka, pytest.mark.long]


@pytest.fixture(scope="module")
def broker(java, tmp_path_factory):
    with Broker(tmp_path_factory.mktemp("killed")) as running:
        yield running


@pytest.fixture
def space(broker, tmp_path):
    with Namespace(broker.address, tmp_path, 'join.clock = "replay"', {}).create() as made:
        yield made


def sent_ids(space, topic):
    return [event["id"] for _, value in space.read(topic) if "id" in (event := json.loads(value))]


def test_threads_that_share_a_client_lose_nothing_in_a_short_outage(broker, space):
    with Client(bootstrap_servers=space.address, namespace=space.name) as client:

        def send(first):
            for id in range(first, first + 1000):
                client.send_stream_end(id=id, impression="a", ms_played=5)

        send(0)
        broker.kill()
        threads = [threading.Thread(target=send, args=[first]) for first in (1000, 2000)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        broker.start()
    assert set(sent_ids(space, "stream-ends")) == set(range(3000))


def test_a_client_counts_what_a_long_outage_has_cost_and_says_why(broker, space, monkeypatch):
    monkeypatch.setattr("longplay.streams.client.GIVE_UP_AFTER_S", 2)
    with Client(bootstrap_servers=space.address, namespace=space.name) as client:
        broker.kill()
        try:
            for id in range(3):
                client.send_stream_end(id=id, impression="a", ms_played=5)
            with pytest.raises(LongplayError, match=r"^3 events were not delivered.*does not answer"):
                client.flush()
        finally:
            broker.start()


def test_publish_waits_for_a_broker_that_starts_again_and_sends_each_record_once(broker, space, tmp_path):
    size = BATCH_RECORDS + 10
    path = write_log(tmp_path / "log.jsonl", [impression(n, n) for n in range(size)])

    def restart_after_the_first_batch(sent):
        if sent < size:
            broker.kill()
            broker.launch()

    with open_log([path], space.plan, int(time.time() * 1000)) as log:
        publish(log, space.plan.settings, Topics(space.plan), False, restart_after_the_first_batch)
    assert sorted(sent_ids(space, "impressions")) == list(range(size))
