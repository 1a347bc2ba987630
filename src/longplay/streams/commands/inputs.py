"""Writes the records of a log to the partitions of the input topics."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Sequence

import msgspec
from kafka import TopicPartition

from longplay.files import Log
from longplay.files.records import LogRecord
from longplay.schemas.errors import LongplayError
from longplay.schemas.records import CATALOGUE_FORMS, MARKER_KEY, Form, Marker
from longplay.streams.commands.catalogue_records import KeyedChange, check_records
from longplay.streams.namespace.topic_checks import inspect_topics
from longplay.streams.namespace.topics import Topics
from longplay.streams.sending.outbox import OutgoingRecord, form_headers
from longplay.streams.sending.partitioner import partitions_of
from longplay.streams.sending.producer import Producer

_LONGEST_VALUE = 2**20
"""A longer record is left out, however well it would compress."""

_ByPartition = dict[tuple[str, int], dict[int, OutgoingRecord]]
"""The records for each partition of each topic, by their positions in the log."""


class InputTopics:
    """Events go to their topic's partitions in turn, and a record of the catalogue goes to its key's."""

    def __init__(self, topics: Topics, log: Log) -> None:
        self._topics = topics
        self._log = log
        reports = inspect_topics(topics)
        self._sizes = {name: reports[name].partitions for name in topics.all_inputs}
        self.partitions = [TopicPartition(name, n) for name, size in self._sizes.items() for n in range(size)]
        self.changes: Counter[Form] = Counter()
        """How many items and users it has been given to write."""
        self._too_large: dict[int, str] = {}
        """The topic of each record that was left out, by its position in the log."""

    async def write(self, producer: Producer, first: int, records: Sequence[LogRecord]) -> None:
        """Writes a part of the log, which starts at the position `first`."""
        catalogue = check_records(self._log, enumerate(records, first), self._topics.plan.settings.join.window)
        by_partition: _ByPartition = defaultdict(dict)
        for position, (form, value) in enumerate(records, first):
            if position in catalogue.letters:
                form = Form.DEAD_LETTER
                value = msgspec.json.encode(catalogue.letters[position])
            if form in CATALOGUE_FORMS:
                continue
            topic = self._topics.input_for(form or Form.IMPRESSION)
            if value and len(value) > _LONGEST_VALUE:
                self._too_large[position] = topic
                continue
            # A record with no form is a tombstone, which intake counts as filtered.
            record = OutgoingRecord(key=None if form else b"", value=value, headers=form_headers(form))
            by_partition[topic, position % self._sizes[topic]][position] = record
        await self.write_changes(producer, catalogue.changes)
        await self._append_all(producer, by_partition)

    async def write_changes(self, producer: Producer, changes: Sequence[KeyedChange]) -> None:
        by_partition: _ByPartition = defaultdict(dict)
        for form in CATALOGUE_FORMS:
            own = [change for change in changes if change.form is form]
            if not own:
                continue
            topic = self._topics.input_for(form)
            headers = form_headers(form)
            numbers = partitions_of([change.key for change in own], self._sizes[topic])
            for change, number in zip(own, numbers, strict=True):
                record = OutgoingRecord(key=change.key, value=change.value, headers=headers)
                by_partition[topic, number][change.position] = record
            self.changes[form] += len(own)
        await self._append_all(producer, by_partition)

    async def mark(self, producer: Producer, marker: Marker) -> None:
        """Writes a marker to every partition of every input."""

        async def append(topic: str, number: int) -> None:
            key = None if topic in self._topics.inputs else MARKER_KEY
            record = OutgoingRecord(key=key, value=msgspec.json.encode(marker), headers=form_headers(Form.MARKER))
            await producer.append(topic, number, [record])

        await asyncio.gather(*(append(topic, number) for topic, number in self.partitions))

    def raise_if_too_large(self, records: int, cure: str) -> None:
        """Raises if any of the `records` that it was given were left out. `cure` says what to do once they fit."""
        if not self._too_large:
            return
        file, line = min(map(self._log.place, self._too_large))
        count = len(self._too_large)
        raise LongplayError(
            f"{file}, line {line}: the record is too large for Kafka. {count:,} such records were left out, and the"
            f" other {records - count:,} were sent. Shorten them, or raise max.message.bytes of"
            f" {' and '.join(sorted(set(self._too_large.values())))} to 1000000. Then {cure}."
        )

    async def _append_all(self, producer: Producer, by_partition: _ByPartition) -> None:
        await asyncio.gather(*(self._append(producer, topic, n, part) for (topic, n), part in by_partition.items()))

    async def _append(self, producer: Producer, topic: str, number: int, records: dict[int, OutgoingRecord]) -> None:
        positions = list(records)

        def leave_out(index: int) -> None:
            self._too_large[positions[index]] = topic

        await producer.append(topic, number, list(records.values()), on_too_large=leave_out)
