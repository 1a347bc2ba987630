"""Intake: decode, check and pack the records of a source partition, and keep that partition's watermark."""

from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple

import msgspec
import numpy as np

from longplay.config.settings import JoinSettings
from longplay.decoding.decoder import own_form
from longplay.decoding.reader import EventDecoder
from longplay.schemas.columns import Ints, objects
from longplay.schemas.packed import Arrivals, Events, Impressions, PartitionWatermark, Source, StreamEnds
from longplay.schemas.packing import PACK_BYTES
from longplay.schemas.records import Form, Marker, Record
from longplay.schemas.results import DeadLetter
from longplay.schemas.times import NEVER_MS
from longplay.stages.intake.rows import Rows
from longplay.stages.intake.sampling import sampled
from longplay.validation.events import EndRow, Validator
from longplay.validation.impression_batches import validate_impressions
from longplay.validation.rejected import Rejected

INPUT_FORMS = Form.IMPRESSION, Form.STREAM_END
"""What the first and the second input hold, unless a record says otherwise."""


class Probe(NamedTuple):
    """What the broker said, asked in this order, so that all written before `now_ms` lies below `end_offset`."""

    now_ms: int
    partitions: tuple[int, ...]
    end_offset: int | None
    """None while the broker cannot vouch for it. Only the timestamps of records then advance the watermark."""
    topic_ids: tuple[str, ...] = ()


class IdleSource(NamedTuple):
    source: Source
    end: int
    """All its records below this offset have been packed."""
    probe: Probe


class Validated(NamedTuple):
    """Events that need no intake, and the offset of each. None is late."""

    impressions: Impressions
    ends: StreamEnds
    impression_offsets: Ints
    end_offsets: Ints

    def packed(self, source: Source, start: int, end: int) -> Events:
        """It does not move the watermark."""
        shown = Arrivals(self.impression_offsets, self.impressions.time_ms, np.full(len(self.impressions), None))
        ended = Arrivals(self.end_offsets, self.ends.time_ms, np.full(len(self.ends), None))
        return Events(
            source=source,
            start=start,
            end=end,
            watermark_ms=NEVER_MS,
            partitions=(1,),
            impressions=self.impressions,
            impression_arrivals=shown,
            ends=self.ends,
            end_arrivals=ended,
            dead_letters=[],
            filtered=[],
        )


class _Unpacked:
    """The events that some records hold, each with the number of its record."""

    def __init__(self) -> None:
        self.impressions: list[bytes] = []
        self.impression_records: list[int] = []
        self.ends: list[EndRow] = []
        self.end_values: list[bytes] = []
        self.end_records: list[int] = []
        self.dead_letters: list[tuple[int, DeadLetter]] = []
        self.filtered: list[int] = []


class IntakeStage:
    """Validates and packs records. It saves no state: the join skips repeats, and remembers every watermark."""

    def __init__(
        self, settings: JoinSettings, decoder: EventDecoder | None, raw_features: Sequence[str] = (), sample: float = 1
    ) -> None:
        self._settings = settings
        self._decoder = decoder
        self._sample = sample
        self._validator = Validator(settings.window, raw_features)
        self._watermarks_ms: dict[Source, int] = {}

    def pack(self, source: Source, start: int, end: int, records: Sequence[Record], probe: Probe) -> Iterator[Events]:
        """Pack all records from offset `start` up to `end`. With none, one empty pack still carries the watermark.

        Offsets must not go back, since their rows would meet a later watermark. To read them again, make a new intake.
        """
        found = _Unpacked()
        stamps_ms = np.array([record.stamp_ms for record in records], np.int64)
        offsets = np.array([record.offset for record in records], np.int64)
        wall = self._settings.clock == "wall"
        reached_ms = (
            np.minimum(stamps_ms, probe.now_ms) - self._settings.grace if wall else np.full(len(records), NEVER_MS)
        )
        for number, record in enumerate(records):
            if record.form is Form.MARKER:
                reached_ms[number] = max(reached_ms[number], self._marker_ms(number, record, found))
            else:
                self._read(number, record, source, found)
        # The watermark before each record, and at the end.
        watermarks_ms = np.maximum.accumulate(np.append(self._watermarks_ms.get(source, NEVER_MS), reached_ms))
        rows = self._rows(found, offsets, stamps_ms, watermarks_ms[1:])
        watermarks_ms[-1] = max(watermarks_ms[-1], self._caught_up_ms(end, probe))
        self._watermarks_ms[source] = int(watermarks_ms[-1])

        sizes = rows.sizes(offsets)
        oversized = np.flatnonzero(sizes > PACK_BYTES).tolist()  # at any sample alike
        for number in oversized:
            too_large = Rejected("too_large", None, "The record holds too much. Send less in it.")
            rows = rows.replaced_by(_at(too_large.letter(records[number].value), records[number].offset))
        if oversized or self._sample < 1:
            rows.impressions = sampled(rows.impressions, self._sample)
            sizes = rows.sizes(offsets)
        bytes_before = np.append(0, np.cumsum(sizes))
        number = 0
        while True:  # no record is now larger than a pack, so each pack takes one or more
            number = int(np.searchsorted(bytes_before, bytes_before[number] + PACK_BYTES, "right")) - 1
            stop = int(offsets[number]) if number < len(records) else end
            yield rows.packed(source, start, stop, int(watermarks_ms[number]), probe.partitions, probe.topic_ids)
            if number == len(records):
                return
            start = stop

    def pack_idle(self, idle: Sequence[IdleSource]) -> Events:
        """One empty pack, which carries the watermarks of several partitions."""
        first, *others = idle
        [events] = self.pack(first.source, first.end, first.end, [], first.probe)
        events.other_watermarks = []
        for source, end, probe in others:
            watermark_ms = max(self._watermarks_ms.get(source, NEVER_MS), self._caught_up_ms(end, probe))
            self._watermarks_ms[source] = watermark_ms
            events.other_watermarks.append(PartitionWatermark(source.input, source.partition, watermark_ms))
        return events

    def _caught_up_ms(self, end: int, probe: Probe) -> int:
        """The watermark of a partition that has been read up to `end`, if that is all that it held at the probe."""
        is_caught_up = self._settings.clock == "wall" and probe.end_offset is not None and end >= probe.end_offset
        return probe.now_ms - self._settings.grace if is_caught_up else NEVER_MS

    def _marker_ms(self, number: int, record: Record, found: _Unpacked) -> int:
        try:
            marker = msgspec.json.decode(record.value or b"", type=Marker)
        except (ValueError, RecursionError):
            found.dead_letters.append((number, _false_header().letter(record.value)))
            return NEVER_MS
        return marker.watermark_ms if self._settings.clock == "replay" else NEVER_MS

    def _read(self, number: int, record: Record, source: Source, found: _Unpacked) -> None:
        """Impressions are only collected here, since they are validated together."""
        _, stamp_ms, value, form = record
        try:
            if value is None:
                events = []
            elif self._decoder and (form is None or form is own_form(value)):  # `publish` has decoded the others
                events = self._decoder(value, INPUT_FORMS[source.input])
            else:
                events = [(form or INPUT_FORMS[source.input], value)]
        except Rejected as rejected:
            return found.dead_letters.append((number, rejected.letter(value)))
        if not events:
            found.filtered.append(record.offset)
        for form, event in events:
            if form is Form.IMPRESSION:
                found.impressions.append(event)
                found.impression_records.append(number)
                continue
            try:
                if form is Form.STREAM_END:
                    found.ends.append(self._validator.stream_end(event, stamp_ms))
                    found.end_values.append(event)
                    found.end_records.append(number)
                else:
                    found.dead_letters.append((number, _passed_on(record)))
            except Rejected as rejected:
                found.dead_letters.append((number, rejected.letter(event)))
        return None

    def _rows(self, found: _Unpacked, offsets: Ints, stamps_ms: Ints, watermarks_ms: Ints) -> Rows:
        """The arrays are by record."""
        values = objects(found.impressions)
        owners = np.array(found.impression_records, np.int64)
        impressions, valid, rejected, unknown = validate_impressions(
            self._validator, found.impressions, stamps_ms[owners]
        )
        letters = [*((int(owners[n]), fault.letter(values[n])) for n, fault in rejected.items()), *found.dead_letters]
        seen_ms = np.maximum(impressions.time_ms, watermarks_ms[owners[valid]])
        kept = values[valid]
        kept[seen_ms == impressions.time_ms] = None  # only a late one can become a dead letter
        ends = StreamEnds.of(found.ends)
        end_owners = np.array(found.end_records, np.int64)
        return Rows(
            impressions=impressions,
            impression_arrivals=Arrivals(offsets[owners[valid]], seen_ms, kept),
            ends=ends,
            end_arrivals=Arrivals(
                offsets[end_owners], np.maximum(ends.time_ms, watermarks_ms[end_owners]), objects(found.end_values)
            ),
            dead_letters=[_at(letter, int(offsets[number])) for number, letter in sorted(letters, key=itemgetter(0))],
            filtered=found.filtered,
            with_unknown_keys=[(int(offsets[owners[n]]), candidates) for n, candidates in sorted(unknown.items())],
        )


def _false_header() -> Rejected:
    return Rejected("invalid_json", None, 'The header "longplay" does not fit the record. Leave it out.')


def _at(letter: DeadLetter, offset: int) -> DeadLetter:
    letter.offset = offset
    return letter


def _passed_on(record: Record) -> DeadLetter:
    try:
        letter = msgspec.json.decode(record.value or b"", type=DeadLetter)
        msgspec.msgpack.encode(letter)  # JSON has larger integers than a pack can hold
    except (ValueError, OverflowError, RecursionError):
        raise _false_header() from None
    if len(record.value or b"") > PACK_BYTES:  # it goes out as JSON again, and must fit Kafka's limit
        raise _false_header()
    return letter
