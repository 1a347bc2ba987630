"""Each kind of writer, behind a proxy that answers as a service does that wants it to try later."""

import asyncio
import json
import socket
import socketserver
import struct
import threading
from collections import deque
from contextlib import suppress

import pytest
from kafka import errors
from kafka.protocol.producer import ProduceRequest, ProduceResponse

from harness.broker import Broker, free_port
from harness.cluster import Namespace, eventually
from harness.events import offered, stream, write_log
from harness.network import read_frame
from longplay import Client, Decider, LongplayError
from longplay.agents.on_kafka.topic_log import run_with_log

pytestmark = [pytest.mark.kafka, pytest.mark.long]
EVENT_HUBS = errors.PolicyViolationError.errno
CODES = [
    EVENT_HUBS,
    errors.ThrottlingQuotaExceededError.errno,
    errors.BrokerNotAvailableError.errno,
    errors.ReplicaNotAvailableError.errno,
    errors.NetworkExceptionError.errno,
    errors.FencedLeaderEpochError.errno,
]


def refusal(frame, code):
    version, correlation_id = struct.unpack_from(">hi", frame, 6)
    request = ProduceRequest.decode(frame, version=version, header=True, framed=True)
    topic_answer = ProduceResponse.TopicProduceResponse

    def refused(topic):
        parts = [topic_answer.PartitionProduceResponse(index=p.index, error_code=code) for p in topic.partition_data]
        return topic_answer(name=topic.name, partition_responses=parts)

    answer = ProduceResponse(responses=[*map(refused, request.topic_data)], version=version)
    answer.with_header(correlation_id=correlation_id)
    return answer.encode(header=True, framed=True)


class Relay(socketserver.StreamRequestHandler):
    def handle(self):
        with (
            suppress(OSError),
            socket.create_connection(self.server.broker) as broker,
            broker.makefile("rb") as answers,
        ):
            while frame := read_frame(self.rfile):
                if code := self.server.next_code(frame):
                    self.wfile.write(refusal(frame, code))
                else:
                    broker.sendall(frame)
                    self.wfile.write(read_frame(answers))


class Proxy(socketserver.ThreadingTCPServer):
    """It answers a write with the next of `codes`, and passes on to the broker only what it does not refuse."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", free_port()), Relay)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.codes = deque()

    def next_code(self, frame):
        if int.from_bytes(frame[4:6]) == ProduceRequest.API_KEY:
            with suppress(IndexError):
                return self.codes.popleft()
        return None


@pytest.fixture(scope="module")
def proxy(java, tmp_path_factory):
    with Proxy() as running:
        properties = {"advertised.listeners": f"PLAINTEXT://{running.address}"}
        broker = Broker(tmp_path_factory.mktemp("throttled"), properties=properties)
        running.broker = "127.0.0.1", broker.port
        threading.Thread(target=running.serve_forever, args=[0.02], daemon=True).start()
        with broker:
            yield running
        running.shutdown()


@pytest.fixture
def space(proxy, tmp_path):
    proxy.codes.clear()
    with Namespace(proxy.address, tmp_path, 'join.clock = "replay"', {}).create() as made:
        yield made
    assert not proxy.codes, "a refusal was never met"


def ids(space, topic):
    return sorted(json.loads(value)["id"] for _, value in space.read(topic))


def test_a_decider_keeps_its_impressions_and_says_why_they_wait(proxy, space, caplog):
    with Decider(bootstrap_servers=space.address, namespace=space.name) as decider:
        proxy.codes.extend(CODES)
        decider.decide(id="a", user=1, candidates=offered("x"))
        eventually(lambda: decider.unlogged or ids(space, "impressions"), "the impression", 60)
    assert (ids(space, "impressions"), decider.unlogged) == (["a-1"], 0)
    assert "asks to try later (PolicyViolationError)" in caplog.text


def test_a_client_delivers_each_event_once(proxy, space, caplog):
    proxy.codes.extend(CODES)
    with Client(bootstrap_servers=space.address, namespace=space.name) as client:
        for id in range(20):
            client.send_stream_end(id=id, impression="a", ms_played=5)
    assert ids(space, "stream-ends") == list(range(20))
    assert caplog.text.count("asks to try later") == 1


def test_a_client_and_a_command_that_are_throttled_for_too_long_give_up_with_an_error(proxy, space, monkeypatch):
    monkeypatch.setattr("longplay.streams.client.GIVE_UP_AFTER_S", 3)
    monkeypatch.setattr("longplay.streams.sending.producer.GIVE_UP_AFTER_S", 3)
    proxy.codes.extend([EVENT_HUBS] * 10_000)
    assert space.attempt("promote", "engaged").exit_code == 1
    with Client(bootstrap_servers=space.address, namespace=space.name) as client:
        client.send_stream_end(id="lost", impression="a", ms_played=5)
        with pytest.raises(LongplayError, match=r"^1 events were not delivered.*asks to try later"):
            client.flush()
        proxy.codes.clear()
        client.send_stream_end(id="kept", impression="a", ms_played=5)
    assert (ids(space, "stream-ends"), sum(space.ends("internal.models").values())) == (["kept"], 0)


def test_commands_write_all_that_they_have_to(proxy, space, tmp_path):
    proxy.codes.extend(CODES)
    space.do("promote", "engaged")
    assert not proxy.codes
    assert sum(space.ends("internal.models").values()) == 1
    proxy.codes.extend(CODES)
    assert "2" in space.do("publish", write_log(tmp_path / "log.jsonl", stream("a", 0, 45))).output
    assert any(b'"ms_played"' in value for _, value in space.read("stream-ends"))


def test_the_workers_writer_neither_loses_repeats_nor_reorders(proxy, space):
    topic = space.topic("internal.examples")
    values = [b"%d" % number for number in range(5)]

    async def write(log):
        await log.append(topic, [(None, b"first")])
        proxy.codes.extend(CODES)
        sent = await asyncio.gather(*(log.append(topic, [(None, value)]) for value in values))
        return [each.first for each in sent]

    offsets = run_with_log(space.plan.settings.kafka, write, "")
    stored = [value for _, value in space.read("internal.examples")]
    assert (len(stored), [stored[offset] for offset in offsets]) == (6, values)


def test_a_worker_goes_on_without_starting_again(proxy, space, tmp_path):
    space.do("publish", write_log(tmp_path / "log.jsonl", stream("a", 0, 45)))
    proxy.codes.extend([EVENT_HUBS] * 20)
    worker = space.worker()
    space.wait_for_status(impressions=1, streams=1)
    assert "asks to try later (PolicyViolationError)" in worker.log
    assert "Starting again" not in worker.log
