"""`longplay.Client` and `longplay.Decider`, where no worker is needed."""

import json
import logging
import subprocess
import sys
import time
from contextlib import nullcontext
from datetime import UTC, datetime
from types import SimpleNamespace

import numpy as np
import pytest

from harness.events import offered
from longplay import Client, Decider, InvalidEvent, LongplayError

pytestmark = pytest.mark.kafka


def where(space):
    return {"bootstrap_servers": space.address, "namespace": space.name}


def sent(space, topic):
    return [json.loads(value) for _, value in space.read(topic)]


def test_the_client_sends_what_is_right_and_refuses_at_once_what_is_wrong(namespace, caplog):
    space, before_ms = namespace().create(), int(time.time() * 1000)
    shown = {"id": "a", "user": 7, "item": "x"}
    caplog.clear()
    with Client(**where(space)) as client:
        client.send_impression(**shown, propensity=np.float32(0.5), candidates=offered("x", "y"))
        client.send_stream_end(id=1, impression="a", ms_played=1500, time=datetime(2026, 3, 1, 20, 15, tzinfo=UTC))
        for change, field in [
            ({"propensity": 0}, "propensity"),
            ({"propensity": float("nan")}, "propensity"),
            ({"candidates": offered("y")}, "item"),
            ({"time": before_ms // 1000}, "time"),
            ({"time": datetime(2026, 3, 1)}, "time"),
            ({"time": "2099-01-01T00:00:00Z"}, "time"),
            ({"user": None}, "user"),
        ]:
            with pytest.raises(InvalidEvent, match=field) as refused:
                client.send_impression(**shown | change)
            assert refused.value.field == field
        with pytest.raises(InvalidEvent, match="ms_played"):
            client.send_stream_end(id=2, impression="a", ms_played=-1)
    assert [record.message for record in caplog.records if record.levelno >= logging.WARNING] == []

    [impression] = sent(space, "impressions")
    assert before_ms <= impression.pop("time") <= time.time() * 1000
    assert impression == shown | {"propensity": 0.5, "candidates": offered("x", "y")}
    assert sent(space, "stream-ends") == [
        {"id": 1, "impression": "a", "ms_played": 1500, "time": "2026-03-01T20:15:00Z"}
    ]


def test_a_client_or_a_decider_that_is_closed_says_so_and_may_be_closed_again(namespace):
    space = namespace().create()
    with Client(**where(space)) as client, Decider(**where(space)) as decider:
        [shown] = decider.decide(user=1, candidates=offered("x"))
        client.close()
        decider.close()
    with pytest.raises(LongplayError, match="is closed"):
        client.send_impression(**shown)
    with pytest.raises(LongplayError, match="is closed"):
        decider.decide(user=1, candidates=offered("x"))
    assert sent(space, "impressions") == [shown]


FORKING = """
import os, sys, longplay
where = {"bootstrap_servers": sys.argv[1], "namespace": sys.argv[2]}
client, decider = longplay.Client(**where), longplay.Decider(**where)
if not (is_child := not os.fork()):
    os.wait()
for send in (
    lambda: client.send_stream_end(id=1, impression="d-1", ms_played=5),
    lambda: decider.decide(id="d", user=1, candidates=[{"id": "x"}]),
):
    try:
        send()
    except longplay.LongplayError as error:
        print(is_child, "forked" in str(error))
"""


def test_a_forked_copy_refuses_to_send_and_a_program_that_never_closes_loses_nothing(namespace):
    space = namespace().create()
    command = [sys.executable, "-c", FORKING, space.address, space.name]
    assert subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout == "True True\n" * 2
    assert [event["id"] for topic in ("impressions", "stream-ends") for event in sent(space, topic)] == ["d-1", 1]


ENDING = """
import socket, sys, time, longplay
from longplay.streams.sending import kafka_thread
def fail_until_the_end(*arguments, resolve=socket.getaddrinfo):
    if kafka_thread.threading.main_thread().is_alive():
        raise socket.gaierror
    return resolve(*arguments)
def start_late(*arguments, start=kafka_thread.KafkaThread):
    socket.getaddrinfo = fail_until_the_end
    return start(*arguments)
kafka_thread.KafkaThread = start_late
longplay.Client(bootstrap_servers=sys.argv[1], namespace=sys.argv[2]).send_stream_end(id=1, impression="a", ms_played=5)
"""


def test_a_client_can_still_connect_by_a_host_name_while_its_program_ends(namespace):
    space = namespace().create()
    by_name = space.address.replace("127.0.0.1", "localhost")
    subprocess.run([sys.executable, "-c", ENDING, by_name, space.name], check=True, timeout=100)
    assert [event["id"] for event in sent(space, "stream-ends")] == [1]


def test_a_missing_topic_stops_a_client_and_a_decider_waits_for_it(namespace, caplog):
    space = namespace()
    with pytest.raises(LongplayError, match="longplay topics create"):
        Client(**where(space))
    with Decider(**where(space)) as decider:
        assert "longplay topics create" in caplog.text
        [shown] = decider.decide(user=1, candidates=offered("x", "y"))
        space.create()
    assert (sent(space, "impressions"), decider.unlogged) == ([shown], 0)


def test_a_decider_lets_its_sending_thread_run_once_a_backlog_has_built_up(namespace, monkeypatch):
    space, pauses = namespace(), []
    monkeypatch.setenv("LONGPLAY_SERVE__BUFFER_MB", "1")
    monkeypatch.setattr("longplay.serving.decider.time", SimpleNamespace(sleep=pauses.append))
    with Decider(**where(space)) as decider:
        for _ in range(5):
            decider.decide(user=1, candidates=offered("x"), context={"text": "x" * 100_000})
        space.create()
    assert (len(pauses), len(sent(space, "impressions"))) == (3, 5), "the third passes a quarter of the buffer"


def test_events_that_kafka_refuses_are_an_error_at_the_flush(namespace):
    space = namespace().create()
    space.configure("impressions", {"max.message.bytes": "500"})
    with Client(**where(space)) as client:
        client.send_impression(id="x" * 1000, user=1, item=1)
        with pytest.raises(LongplayError, match=r"1 events were not delivered.*max\.message\.bytes"):
            client.flush()
        client.send_impression(id="small", user=1, item=1)
    assert [event["id"] for event in sent(space, "impressions")] == ["small"]


@pytest.mark.parametrize("too_large", [set(), {100, 400}])
def test_batches_that_are_too_large_for_the_topic_cost_no_event_that_fits(namespace, too_large):
    space = namespace().create()
    space.configure("impressions", {"max.message.bytes": "20000"})
    with Client(**where(space)) as client:
        for n in range(600):
            client.send_impression(id=n, user=1, item=1, context={"pad": "x" * (30_000 if n in too_large else 2000)})
        with pytest.raises(LongplayError, match=r"^2 events were not delivered") if too_large else nullcontext():
            client.flush()
        assert sum(space.ends("impressions").values()) == 600 - len(too_large)
    assert {event["id"] for event in sent(space, "impressions")} == set(range(600)) - too_large
