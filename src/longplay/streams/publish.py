"""Sending a log to Kafka, with the markers that move the replay clock."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
from kafka import KafkaProducer, TopicPartition
from msgspec import Struct

from longplay.schemas.errors import LongplayError
from longplay.schemas.records import FORM_HEADER, Form, Marker
from longplay.schemas.settings import Settings
from longplay.schemas.times import NEVER_MS, rfc3339
from longplay.streams.connection import connected, newest_first, reading_client
from longplay.streams.logs import BATCH_RECORDS, Log
from longplay.streams.topics import Topics

_MARKER_SEARCH = 16 * BATCH_RECORDS
"""How far back in a partition the last marker is looked for. One follows every batch."""


class Published(Struct):
    records: int
    already_sent: int
    """By an earlier run on the same log."""
    late: int
    """Events from before the clock."""


def publish(log: Log, settings: Settings, topics: Topics, more: bool, progress: Callable[[int], None]) -> Published:
    if log.latest_ms == NEVER_MS:
        file, _ = log.place(0)
        raise LongplayError(f"No event in {file} is usable, so nothing was sent. `longplay backtest` says why.")
    sizes = {name: report.partitions for name, report in topics.inspect().items() if name in topics.inputs}
    partitions = [TopicPartition(name, number) for name, size in sizes.items() for number in range(size)]
    replay = settings.join.clock == "replay"
    fingerprint, start, late = log.fingerprint() if replay else "", 0, 0
    last = _highest_marker(settings, partitions) if replay else Marker(log.now_ms - settings.join.grace)
    if replay and last.log == fingerprint:
        start = last.sent
    else:
        late = log.count_before(last.clock_ms)
        if log.latest_ms + settings.join.window < last.clock_ms:
            cure = (
                "Use a new --namespace" if replay else 'For an old log, set [join] clock = "replay" here and in workers'
            )
            raise LongplayError(
                f"The log ends at {rfc3339(log.latest_ms)}, over a window before the clock, which stands at"
                f" {rfc3339(last.clock_ms)}. Every event would be a dead letter, so none was sent. {cure}."
            )

    options = {"linger_ms": 20, "batch_size": 256 * 1024, "compression_type": "lz4", "allow_auto_create_topics": False}
    with connected(KafkaProducer, settings.kafka, **options) as producer:
        for first, records, marker in log.batches(start, more):
            sends = []
            for position, (form, value) in enumerate(records, first):
                topic = topics.inputs[-1 if form is Form.STREAM_END else 0]
                sends.append(_send(producer, TopicPartition(topic, position % sizes[topic]), form, value))
            _confirm(producer, sends)  # a marker says that all before it is written, on every partition
            if replay:
                value = msgspec.json.encode(msgspec.structs.replace(marker, log=fingerprint))
                _confirm(producer, [_send(producer, partition, Form.MARKER, value) for partition in partitions])
            progress(marker.sent)
    return Published(len(log) - start, start, late)


def _send(producer: Any, partition: TopicPartition, form: Form | None, value: bytes | None) -> Any:
    """With no form, it is a tombstone, which intake counts as filtered."""
    headers = [(FORM_HEADER, form.value)] if form else []
    return producer.send(partition.topic, value, None if form else b"", headers, partition.partition)


def _confirm(producer: Any, sends: list[Any]) -> None:
    producer.flush()
    for send in sends:
        send.get()


def _highest_marker(settings: Settings, partitions: list[TopicPartition]) -> Marker:
    markers = [Marker(0)]
    with reading_client(settings.kafka) as consumer:
        for partition in partitions:
            for record in newest_first(consumer, partition, _MARKER_SEARCH):
                if (FORM_HEADER, Form.MARKER.value) in record.headers:
                    with suppress(msgspec.DecodeError):  # intake makes a dead letter of it
                        markers.append(msgspec.json.decode(record.value or b"", type=Marker))
                        break
    return max(markers, key=lambda marker: (marker.clock_ms, marker.sent))
