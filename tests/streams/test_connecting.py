"""Connecting and listening where that fails, with a stand-in for the broker."""

import asyncio
import socket
from contextlib import nullcontext
from unittest.mock import MagicMock

import pytest
from kafka.errors import KafkaTimeoutError

from harness.running import plan_of
from longplay import Client, LongplayError
from longplay.serving.http.probes import bind
from longplay.streams.connecting import connection
from longplay.streams.namespace import topic_checks, topics


def test_a_broker_that_is_down_is_named_inside_an_event_loop_too(monkeypatch):
    monkeypatch.setattr(connection, "KafkaConsumer", MagicMock(side_effect=KafkaTimeoutError))

    async def start_a_service():
        Client()

    with pytest.raises(LongplayError, match="does not answer"):
        asyncio.run(start_a_service())


@pytest.mark.parametrize("described", [{}, {"topic_id": "None"}], ids=["an old protocol", "an id of zeros"])
def test_a_broker_that_gives_no_topic_ids_is_refused(monkeypatch, described):
    admin = MagicMock()
    admin.describe_topics = lambda names: [{"name": name, "partitions": [0]} | described for name in names]
    monkeypatch.setattr(topic_checks, "admin_client", lambda settings: nullcontext(admin))
    with pytest.raises(LongplayError, match="no topic id"):
        topic_checks.inspect_topics(topics.Topics(plan_of()), create=True)


def test_a_port_that_is_taken_is_an_error_unless_any_will_do():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        host, port = taken.getsockname()
        with pytest.raises(LongplayError, match=rf"{port}.*\[worker\] host"):
            bind(host, port, "worker")
        with bind(host, port, "worker", or_any_port=True) as other:
            assert other.getsockname()[1] != port
