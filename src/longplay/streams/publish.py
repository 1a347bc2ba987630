"""Sending a log to Kafka, with the markers that move the watermark in a replay."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
from kafka import TopicPartition
from kafka.errors import MessageSizeTooLargeError
from msgspec import Struct

from longplay.config.settings import Settings
from longplay.files import BATCH_RECORDS, Log
from longplay.schemas.errors import LongplayError
from longplay.schemas.records import FORM_HEADER, Form, Marker
from longplay.schemas.times import NEVER_MS, rfc3339
from longplay.streams.connection import newest_first, producing_client, reading_client, wait_for_delivery
from longplay.streams.topic_checks import inspect_topics
from longplay.streams.topics import Topics

_MARKER_SEARCH = 16 * BATCH_RECORDS
"""How far back in a partition the last marker is looked for. One follows every batch."""


class Published(Struct):
    records: int
    already_sent: int
    """How many were sent by an earlier run on the same log."""
    late: int
    """How many events are dated before the watermark."""


def publish(log: Log, settings: Settings, topics: Topics, more: bool, progress: Callable[[int], None]) -> Published:
    if log.latest_ms == NEVER_MS:
        file, _ = log.place(0)
        raise LongplayError(f"No event in {file} is usable, so nothing was sent. `longplay backtest` says why.")
    sizes = {name: report.partitions for name, report in inspect_topics(topics).items() if name in topics.inputs}
    partitions = [TopicPartition(name, number) for name, size in sizes.items() for number in range(size)]
    replay = settings.join.clock == "replay"
    fingerprint = log.fingerprint() if replay else ""
    start = 0
    late = 0
    last = highest_marker(settings, partitions) if replay else Marker(log.now_ms - settings.join.grace)
    if replay and last.log == fingerprint:
        start = last.sent
    else:
        late = log.count_before(last.watermark_ms)
        if log.latest_ms + settings.join.window < last.watermark_ms:
            cure = (
                "Use a new --namespace" if replay else 'For an old log, set [join] clock = "replay" here and in workers'
            )
            raise LongplayError(
                f"The log ends at {rfc3339(log.latest_ms)}, over a window before the clock, which stands at"
                f" {rfc3339(last.watermark_ms)}. Every event would be a dead letter, so none was sent. {cure}."
            )

    too_large = []
    with producing_client(settings.kafka, compression_type="lz4") as producer:
        for first, records, marker in log.batches(start, more):
            sends = {}
            for position, (form, value) in enumerate(records, first):
                topic = topics.inputs[-1 if form is Form.STREAM_END else 0]
                with suppress(MessageSizeTooLargeError):  # the producer's own limit
                    sends[position] = _send(producer, TopicPartition(topic, position % sizes[topic]), form, value)
            wait_for_delivery(producer, sends.values())  # a marker says that all before it is written
            for position in range(first, marker.sent):
                if position not in sends or isinstance(sends[position].exception, MessageSizeTooLargeError):
                    too_large.append(position)
                else:
                    sends[position].get()
            if replay:
                _mark(producer, partitions, msgspec.structs.replace(marker, log=fingerprint))
            progress(marker.sent)
    if too_large:
        file, line = min(map(log.place, too_large))
        cure = "the log again under a new --namespace" if replay else "those records again"
        raise LongplayError(
            f"{file}, line {line}: the record is too large for Kafka. {len(too_large):,} such records were left out,"
            f" and the other {len(log) - start - len(too_large):,} were sent. Shorten them, or raise max.message.bytes"
            f" of {' and '.join(topics.inputs)} to 1000000. Then publish {cure}."
        )
    return Published(len(log) - start, start, late)


def _send(producer: Any, partition: TopicPartition, form: Form | None, value: bytes | None) -> Any:
    """With no form, it is a tombstone, which intake counts as filtered."""
    headers = [(FORM_HEADER, form.value)] if form else []
    return producer.send(partition.topic, value, None if form else b"", headers, partition.partition)


def _mark(producer: Any, partitions: list[TopicPartition], marker: Marker) -> None:
    sends = [_send(producer, partition, Form.MARKER, msgspec.json.encode(marker)) for partition in partitions]
    wait_for_delivery(producer, sends)
    for send in sends:
        send.get()


def highest_marker(settings: Settings, partitions: list[TopicPartition]) -> Marker:
    markers = [Marker(0)]
    with reading_client(settings.kafka) as consumer:
        for partition in partitions:
            for record in newest_first(consumer, partition, _MARKER_SEARCH):
                if (FORM_HEADER, Form.MARKER.value) in record.headers:
                    with suppress(msgspec.DecodeError):  # intake makes a dead letter of it
                        markers.append(msgspec.json.decode(record.value or b"", type=Marker))
                        break
    return max(markers, key=lambda marker: (marker.watermark_ms, marker.sent))
