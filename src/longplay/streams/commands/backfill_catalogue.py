"""Sends the catalogue of a backfill's log to the topics `items` and `users`, where they do not know better."""

import asyncio
from contextlib import suppress

from kafka import TopicPartition
from msgspec import Struct

from longplay.files import BATCH_RECORDS, Log
from longplay.schemas.records import CATALOGUE_FORMS, MARKER_KEY, Form
from longplay.streams.commands.catalogue_records import KeyedChange, check_records, key_of
from longplay.streams.commands.inputs import InputTopics
from longplay.streams.connecting.connection import oldest_first, reading_client
from longplay.streams.namespace.topics import Topics
from longplay.streams.sending.producer import command_producer
from longplay.validation.rejected import Rejected


class SentCatalogue(Struct):
    items: int = 0
    users: int = 0
    kept: int = 0
    """How many of the log's items and users the topics had already."""
    warnings: list[str] = []


def send_catalogue(log: Log, topics: Topics) -> SentCatalogue:
    """Sends the log's last record of each item and user, unless the topic has that key, even as a tombstone."""
    settings = topics.plan.settings
    latest: dict[Form, dict[bytes, KeyedChange]] = {form: {} for form in CATALOGUE_FORMS}
    for records in log.catalogue():
        for change in check_records(log, records, settings.join.window).changes:
            latest[change.form][change.key] = change
    inputs = InputTopics(topics, log)
    sent = SentCatalogue()
    missing: list[KeyedChange] = []
    for form, changes in latest.items():
        topic = topics.input_for(form)
        partitions = [partition for partition in inputs.partitions if partition.topic == topic]
        present = _keys_in(topics, partitions, form) if changes else set()
        if present is None:
            sent.warnings.append(
                f"Nothing was sent to {topic}, since its keys are not ids as text, and so its records might have been"
                " overwritten. The workers and servers still start with the log's."
            )
            continue
        missing += [change for key, change in changes.items() if key not in present]
        sent.kept += len(present & changes.keys())

    async def send() -> None:
        async with command_producer(settings.kafka, compress=True) as producer:
            for start in range(0, len(missing), BATCH_RECORDS):
                await inputs.write_changes(producer, missing[start : start + BATCH_RECORDS])

    if missing:
        asyncio.run(send())
    inputs.raise_if_too_large(len(missing), "run this backfill again")
    sent.items = inputs.changes[Form.ITEM]
    sent.users = inputs.changes[Form.USER]
    return sent


def _keys_in(topics: Topics, partitions: list[TopicPartition], form: Form) -> set[bytes] | None:
    """Returns the ids that a topic has, or None if a record does not show its id.

    Another team's producer may write its keys as JSON, as binary numbers, or with a schema.
    """
    keys = set()
    with reading_client(topics.plan.settings.kafka) as consumer:
        for partition in partitions:
            for records in oldest_first(consumer, partition):
                for record in records:
                    if record.key == MARKER_KEY:
                        continue
                    key = record.key
                    with suppress(Rejected):
                        key = key_of(form, record.value) if record.value else key
                    if not key or key.startswith((b"\0", b"{", b'"')):
                        return None
                    keys.add(key)
    return keys
