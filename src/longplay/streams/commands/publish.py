"""`longplay publish` sends a log or a catalogue to Kafka, with the markers that move the watermark in a replay."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import msgspec
from kafka import TopicPartition
from msgspec import Struct

from longplay.config.settings import Settings
from longplay.files import BATCH_RECORDS, Log
from longplay.schemas.errors import LongplayError
from longplay.schemas.records import CATALOGUE_FORMS, FORM_HEADER, Form, Marker
from longplay.schemas.times import NEVER_MS, rfc3339
from longplay.streams.commands.catalogue_records import check_records
from longplay.streams.commands.inputs import InputTopics
from longplay.streams.connecting.connection import newest_first, reading_client
from longplay.streams.namespace.topics import Topics
from longplay.streams.sending.producer import command_producer

_MARKER_SEARCH = 16 * BATCH_RECORDS
"""How far back in a partition the last marker is looked for. One follows every batch."""


class Published(Struct):
    records: int
    already_sent: int
    """How many were sent by an earlier run on the same log."""
    late: int
    """How many events are dated before the watermark."""
    items: int = 0
    """How many of the records went to the topic `items`."""
    users: int = 0


def publish(log: Log, settings: Settings, topics: Topics, more: bool, progress: Callable[[int], None]) -> Published:
    if log.latest_ms == NEVER_MS:
        file, _ = log.place(0)
        raise LongplayError(f"No event in {file} is usable, so nothing was sent. `longplay backtest` says why.")
    inputs = InputTopics(topics, log)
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
    cure = "the log again under a new --namespace" if replay else "those records again"
    inputs.raise_if_too_large(len(log) - start, f"publish {cure}")
    return Published(
        records=len(log) - start,
        already_sent=start,
        late=late,
        items=inputs.changes[Form.ITEM],
        users=inputs.changes[Form.USER],
    )


def publish_catalogue(log: Log, settings: Settings, topics: Topics, progress: Callable[[int], None]) -> Published:
    """Sends files of items and users that come with no log. It moves no watermark, and sends all or nothing."""
    _refuse_unless_valid_catalogue(log, settings)
    inputs = InputTopics(topics, log)

    async def send() -> None:
        async with command_producer(settings.kafka, compress=True) as producer:
            for first, records, marker in log.batches():
                await inputs.write(producer, first, records)
                progress(marker.sent)

    asyncio.run(send())
    inputs.raise_if_too_large(len(log), "publish those records again")
    return Published(
        records=len(log), already_sent=0, late=0, items=inputs.changes[Form.ITEM], users=inputs.changes[Form.USER]
    )


def _refuse_unless_valid_catalogue(log: Log, settings: Settings) -> None:
    if not len(log):
        raise LongplayError("There is no item and no user in these files. Check that they are the right ones.")
    for first, records, _ in log.batches():
        letters = check_records(log, enumerate(records, first), settings.join.window).letters
        problems = {position: letter.message for position, letter in letters.items()}
        for position, (form, _) in enumerate(records, first):
            if form is not None and form not in CATALOGUE_FORMS:
                problems[position] = 'This is no record of the catalogue, with "item" or "user", "time" and "features".'
        if problems:
            file, line = log.place(min(problems))
            raise LongplayError(f"{file}, line {line}: {problems[min(problems)]} Nothing was sent.")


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
