"""What kafka-python's producer and consumer do not offer, or get wrong, done through their internals."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from kafka import KafkaProducer, TopicPartition
from kafka.errors import KafkaTimeoutError, RetriableError

from longplay.streams.try_later import ThrottleWarning, means_try_later

_FIRST_WAIT_MS = 1000

Check = Callable[[list[str]], None]
"""Gets topics that a client cannot find, and raises if they are missing."""


def forbid_topic_creation(client: Any, check: Check) -> None:
    """kafka-python takes the option `allow_auto_create_topics`, and never passes it on to what asks for metadata.

    A client would then wait for a missing topic for up to a minute, so after a second it calls `check`.
    """
    _metadata(client).config["allow_auto_create_topics"] = False
    if isinstance(client, KafkaProducer):
        client._wait_on_metadata = partial(_wait_on_metadata, client._wait_on_metadata, check)
    else:
        client.beginning_offsets = partial(_offsets, client.beginning_offsets, check)
        client.end_offsets = partial(_offsets, client.end_offsets, check)


def retry_when_asked(producer: KafkaProducer) -> None:
    """Has the producer send a batch again, until its delivery times out, after every answer that means "try later"."""
    can_retry = producer._sender._can_retry
    warning = ThrottleWarning()

    def can_retry_later(batch: Any, kind: Any) -> Any:
        if not means_try_later(getattr(kind, "errno", None)):
            return can_retry(batch, kind)
        warning.note(batch.topic_partition.topic, kind.errno)
        return can_retry(batch, RetriableError)

    producer._sender._can_retry = can_retry_later


def unknown_topics(client: Any) -> list[str]:
    """Returns the topics that the client has used, and that its latest metadata lacks."""
    metadata = _metadata(client)
    return sorted(topic for topic in metadata._topics.copy() if not metadata.partitions_for_topic(topic))


def _metadata(client: Any) -> Any:
    return client._metadata if isinstance(client, KafkaProducer) else client._cluster


def _wait_on_metadata(wait: Callable[[str, float], Any], check: Check, topic: str, max_wait_ms: float) -> Any:
    try:
        return wait(topic, _FIRST_WAIT_MS)
    except KafkaTimeoutError:
        check([topic])
        return wait(topic, max_wait_ms)


def _offsets(ask: Callable[..., Any], check: Check, partitions: Collection[TopicPartition]) -> Any:
    try:
        return ask(partitions, _FIRST_WAIT_MS)
    except KafkaTimeoutError:
        check(sorted({partition.topic for partition in partitions}))
        return ask(partitions)
