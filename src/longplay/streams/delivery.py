"""Sending with kafka-python, so that a record which Kafka refuses costs no other."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from kafka import KafkaProducer
from kafka.errors import KafkaError, UnknownError

from longplay.config.settings import KafkaSettings
from longplay.streams.connection import connected


def producing_client(settings: KafkaSettings, **options: Any) -> Any:
    options |= {"acks": "all", "linger_ms": 20, "batch_size": 256 * 1024, "allow_auto_create_topics": False}
    # An idempotent producer is dead for good once one record is refused, and the join drops repeats anyway.
    return connected(KafkaProducer, settings, enable_idempotence=False, **options)


def wait_for_delivery(producer: Any, sends: Iterable[Any]) -> None:
    """Until each has succeeded or failed."""
    # The producer splits a batch that is too large for its topic. Its `flush` then gives up, though the records go on.
    with suppress(UnknownError):
        producer.flush()
    for send in sends:
        if not send.is_done:
            with suppress(KafkaError):
                send.get()
