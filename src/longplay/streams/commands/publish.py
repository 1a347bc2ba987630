"""`longplay publish` sends a log to Kafka, with the markers that move the watermark in a replay."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress

import msgspec
from kafka import TopicPartition
from msgspec import Struct

from longplay.config.settings import Settings
from longplay.files import BATCH_RECORDS, Log
from longplay.files.records import LogRecord
from longplay.schemas.errors import LongplayError
from longplay.schemas.records import FORM_HEADER, Form, Marker
from longplay.schemas.times import NEVER_MS, rfc3339
from longplay.streams.connecting.connection import newest_first, reading_client
from longplay.streams.namespace.topic_checks import inspect_topics
from longplay.streams.namespace.topics import Topics
from longplay.streams.sending.outbox import OutgoingRecord, form_headers
from longplay.streams.sending.producer import Producer, command_producer

_MARKER_SEARCH = 16 * BATCH_RECORDS
"""How far back in a partition the last marker is looked for. One follows every batch."""
_LONGEST_VALUE = 2**20
"""A longer record is left out, however well it would compress."""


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
    inputs = _Inputs(topics, sizes)
    replay = settings.join.clock == "replay"
    fingerprint = log.fingerprint() if replay else ""
    last = highest_marker(settings, inputs.partitions) if replay else Marker(log.now_ms - settings.join.grace)
    if replay and last.log == fingerprint:
        start = last.sent
        late = 0
    else:
        _refuse_if_too_old(log, settings, last.watermark_ms)
        start = 0
        late = log.count_before(last.watermark_ms)

    async def send() -> None:
        async with command_producer(settings.kafka, compress=True) as producer:
            for first, records, marker in log.batches(start, more):
                await inputs.write(producer, first, records)
                if replay:  # only now, since a marker says that all before it is written
                    await inputs.mark(producer, msgspec.structs.replace(marker, log=fingerprint))
                progress(marker.sent)

    asyncio.run(send())
    if too_large := inputs.too_large:
        file, line = min(map(log.place, too_large))
        cure = "the log again under a new --namespace" if replay else "those records again"
        raise LongplayError(
            f"{file}, line {line}: the record is too large for Kafka. {len(too_large):,} such records were left out,"
            f" and the other {len(log) - start - len(too_large):,} were sent. Shorten them, or raise max.message.bytes"
            f" of {' and '.join(topics.inputs)} to 1000000. Then publish {cure}."
        )
    return Published(records=len(log) - start, already_sent=start, late=late)


def _refuse_if_too_old(log: Log, settings: Settings, watermark_ms: int) -> None:
    if log.latest_ms + settings.join.window >= watermark_ms:
        return
    if settings.join.clock == "replay":
        cure = "Use a new --namespace"
    else:
        cure = 'For an old log, set [join] clock = "replay" here and in workers'
    raise LongplayError(
        f"The log ends at {rfc3339(log.latest_ms)}, over a window before the clock, which stands at"
        f" {rfc3339(watermark_ms)}. Every event would be a dead letter, so none was sent. {cure}."
    )


class _Inputs:
    """The partitions of the input topics, to which a log's records go in turn. `sizes` counts each topic's."""

    def __init__(self, topics: Topics, sizes: dict[str, int]) -> None:
        self._topics = topics.inputs
        self._sizes = sizes
        self.partitions = [TopicPartition(name, number) for name, size in sizes.items() for number in range(size)]
        self.too_large: list[int] = []
        """The positions in the log of the records that were left out."""

    async def write(self, producer: Producer, first: int, records: Sequence[LogRecord]) -> None:
        """Writes a part of the log, which starts at the position `first`."""
        by_partition: dict[tuple[str, int], dict[int, OutgoingRecord]] = defaultdict(dict)
        for position, (form, value) in enumerate(records, first):
            if value and len(value) > _LONGEST_VALUE:
                self.too_large.append(position)
                continue
            topic = self._topics[-1 if form is Form.STREAM_END else 0]
            by_partition[topic, position % self._sizes[topic]][position] = _outgoing(form, value)
        await asyncio.gather(*(self._append(producer, topic, n, part) for (topic, n), part in by_partition.items()))

    async def mark(self, producer: Producer, marker: Marker) -> None:
        record = _outgoing(Form.MARKER, msgspec.json.encode(marker))
        await asyncio.gather(*(producer.append(topic, number, [record]) for topic, number in self.partitions))

    async def _append(self, producer: Producer, topic: str, number: int, records: dict[int, OutgoingRecord]) -> None:
        positions = list(records)
        await producer.append(
            topic, number, list(records.values()), on_too_large=lambda index: self.too_large.append(positions[index])
        )


def _outgoing(form: Form | None, value: bytes | None) -> OutgoingRecord:
    """Returns the Kafka record of a log's record. One with no form is a tombstone, which intake counts as filtered."""
    return OutgoingRecord(key=None if form else b"", value=value, headers=form_headers(form))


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
