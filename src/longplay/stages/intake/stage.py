"""Intake decodes, validates and packs the records of a source partition, and keeps that partition's watermark."""

from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple

import msgspec
import numpy as np

from longplay.config.settings import JoinSettings
from longplay.decoding.decoder import own_form
from longplay.decoding.reader import EventDecoder
from longplay.schemas.columns import Ints, objects
from longplay.schemas.impressions import WantedColumns
from longplay.schemas.packed import Arrivals, Events, PartitionWatermark, Source, StreamEnds
from longplay.schemas.packing import PACK_BYTES, pack_stops
from longplay.schemas.records import CATALOGUE_FORMS, CATALOGUE_INPUTS, INPUT_FORMS, Form, Marker, Record
from longplay.schemas.results import DeadLetter
from longplay.schemas.times import NEVER_MS
from longplay.stages.intake.rows import Rows, UnknownKeys
from longplay.stages.intake.sampling import sampled
from longplay.validation.catalogue import removal, validate_changes
from longplay.validation.events import CheckedEnd, Validator, kinds_of_end
from longplay.validation.impression_batches import validate_impressions
from longplay.validation.rejected import Rejected


class Probe(NamedTuple):
    """What the broker said, asked in this order, so that all written before `now_ms` lies below `end_offset`."""

    now_ms: int
    partitions: tuple[int, ...]
    end_offset: int | None
    """This is None while the broker cannot vouch for it. Only records' timestamps then advance the watermark."""
    topic_ids: tuple[str, ...] = ()


class IdleSource(NamedTuple):
    source: Source
    end: int
    """All its records below this offset have been packed."""
    probe: Probe


class _Unpacked:
    """The events that some records hold, each with the number of its record."""

    def __init__(self) -> None:
        self.impressions: list[bytes] = []
        self.impression_records: list[int] = []
        self.ends: list[CheckedEnd] = []
        self.end_values: list[bytes] = []
        self.end_records: list[int] = []
        self.changes: list[bytes] = []
        self.change_is_user: list[bool] = []
        self.change_records: list[int] = []
        self.dead_letters: list[tuple[int, DeadLetter]] = []
        self.filtered: list[int] = []

    def add_unseen(self, record: int, value: bytes, rows: list[CheckedEnd]) -> None:
        """A list makes one dead letter at most, by its first row. So only that holds the record."""
        self.ends += rows
        self.end_values += [value if row is rows[0] else b"" for row in rows]
        self.end_records += [record] * len(rows)


class IntakeStage:
    """Validates and packs records. It saves no state: the join skips repeats, and remembers every watermark."""

    def __init__(
        self,
        settings: JoinSettings,
        decoder: EventDecoder | None,
        wanted: WantedColumns | None = None,
        sample: float = 1,
    ) -> None:
        self._settings = settings
        self._decoder = decoder
        self._wanted = wanted or WantedColumns()
        self._sample = sample
        self._validator = Validator(settings.window)
        self._watermarks_ms: dict[Source, int] = {}

    def pack(self, source: Source, start: int, end: int, records: Sequence[Record], probe: Probe) -> Iterator[Events]:
        """Packs all records from offset `start` up to `end`. With none, one empty pack still carries the watermark.

        Offsets must not go back, since their rows would meet a later watermark. To read them again, make a new intake.
        """
        stamps_ms = np.array([record.stamp_ms for record in records], np.int64)
        offsets = np.array([record.offset for record in records], np.int64)
        if self._settings.clock == "wall":
            reached_ms = np.minimum(stamps_ms, probe.now_ms) - self._settings.grace
        else:
            reached_ms = np.full(len(records), NEVER_MS)
        found = _Unpacked()
        plain_forms = self._forms_of_plain_impressions(source)
        for number, record in enumerate(records):
            if record.form in plain_forms and record.value is not None:
                found.impressions.append(record.value)
                found.impression_records.append(number)
            elif record.form is Form.MARKER:
                reached_ms[number] = max(reached_ms[number], self._marker_ms(number, record, found))
            else:
                self._read(number, record, source, found)
        # This has the watermark before each record, and then the one at the end.
        watermarks_ms = np.maximum.accumulate(np.append(self._watermarks_ms.get(source, NEVER_MS), reached_ms))
        rows = self._validated(found, offsets, stamps_ms, watermarks_ms[1:])
        watermarks_ms[-1] = max(watermarks_ms[-1], self._caught_up_ms(end, probe))
        self._watermarks_ms[source] = int(watermarks_ms[-1])

        sizes = rows.sizes(offsets)
        # A server has logged such a page as valid, and cannot know what intake adds to it.
        for lighten in Rows.without_late_pages_text, Rows.without_pages_names:
            if (sizes > PACK_BYTES).any():
                rows = lighten(rows, offsets[sizes > PACK_BYTES])
                sizes = rows.sizes(offsets)
        oversized = np.flatnonzero(sizes > PACK_BYTES).tolist()  # before sampling, so that no sample changes which are
        for number in oversized:
            too_large = Rejected("too_large", None, "The record holds too much. Send less in it.")
            rows = rows.replaced_by(_at(too_large.letter(records[number].value), records[number].offset))
        if oversized or self._sample < 1:
            rows.impressions = sampled(rows.impressions, self._sample)
            sizes = rows.sizes(offsets)
        for number in pack_stops(sizes):
            stop = int(offsets[number]) if number < len(records) else end
            events = rows.packed(source, start, stop, int(watermarks_ms[number]), probe.partitions, probe.topic_ids)
            if self._settings.clock == "wall":
                events.present_ms = max(probe.now_ms - self._settings.grace, NEVER_MS)
            yield events
            start = stop

    def pack_table(self, source: Source, start: int, end: int, rows: Rows) -> Iterator[Events]:
        """Packs the rows of a table, which its reader has validated. They are not late, and move no watermark."""
        rows.impressions = sampled(rows.impressions, self._sample)
        arrivals = rows.impression_arrivals, rows.end_arrivals, rows.catalogue_arrivals
        offsets = np.sort(np.concatenate([each.offset for each in arrivals]))
        for number in pack_stops(rows.sizes(offsets)):
            stop = int(offsets[number]) if number < len(offsets) else end
            yield rows.packed(source, start, stop, NEVER_MS, partitions=(1,), topic_ids=())
            start = stop

    def pack_idle(self, idle: Sequence[IdleSource]) -> Events:
        """Returns one empty pack, which carries the watermarks of several partitions."""
        first, *others = idle
        [events] = self.pack(first.source, first.end, first.end, [], first.probe)
        for source, end, probe in others:
            watermark_ms = max(self._watermarks_ms.get(source, NEVER_MS), self._caught_up_ms(end, probe))
            self._watermarks_ms[source] = watermark_ms
            events.other_watermarks.append(PartitionWatermark(source.input, source.partition, watermark_ms))
        return events

    def _caught_up_ms(self, end: int, probe: Probe) -> int:
        """Returns the watermark of a partition that has been read up to `end`, if it held no more at the probe."""
        is_caught_up = self._settings.clock == "wall" and probe.end_offset is not None and end >= probe.end_offset
        return probe.now_ms - self._settings.grace if is_caught_up else NEVER_MS

    def _marker_ms(self, number: int, record: Record, found: _Unpacked) -> int:
        try:
            marker = msgspec.json.decode(record.value or b"", type=Marker)
        except (ValueError, RecursionError):
            found.dead_letters.append((number, _false_header().letter(record.value)))
            return NEVER_MS
        return marker.watermark_ms if self._settings.clock == "replay" else NEVER_MS

    def _forms_of_plain_impressions(self, source: Source) -> tuple[Form | None, ...]:
        """Returns the forms of the records that `_read` would only collect as impressions. They are most of all."""
        if self._decoder:
            return ()
        return (Form.IMPRESSION, None) if INPUT_FORMS[source.input] is Form.IMPRESSION else (Form.IMPRESSION,)

    def _read(self, number: int, record: Record, source: Source, found: _Unpacked) -> None:
        """Impressions and the records of the catalogue are only collected here, since they are validated together."""
        value = record.value
        form = record.form
        try:
            if value is None and source.input in CATALOGUE_INPUTS:
                kind = INPUT_FORMS[source.input]
                events = [(kind, removal(kind, record.key, is_own=form is kind))]
            elif value is None:
                events = []
            elif self._decoder and (form is None or form is own_form(value)):  # `publish` has decoded the others
                events = self._decoder(value, INPUT_FORMS[source.input])
            else:
                events = [(form or INPUT_FORMS[source.input], value)]
        except Rejected as rejected:
            found.dead_letters.append((number, rejected.letter(value)))
            return
        if not events:
            found.filtered.append(record.offset)
        for form, event in events:
            if form is Form.IMPRESSION:
                found.impressions.append(event)
                found.impression_records.append(number)
                continue
            if form in CATALOGUE_FORMS:
                found.changes.append(event)
                found.change_is_user.append(form is Form.USER)
                found.change_records.append(number)
                continue
            try:
                if form is Form.STREAM_END:
                    self._read_end(number, event, record, found)
                else:
                    found.dead_letters.append((number, _passed_on(record)))
            except Rejected as rejected:
                found.dead_letters.append((number, rejected.letter(event)))

    def _read_end(self, number: int, event: bytes, record: Record, found: _Unpacked) -> None:
        is_stream_end, lists_unseen = kinds_of_end(event)
        if is_stream_end:
            found.ends.append(self._validator.stream_end(event, record.stamp_ms))
            found.end_values.append(event)
            found.end_records.append(number)
        if lists_unseen:
            unseen = self._validator.unseen(event, record.stamp_ms)
            found.add_unseen(number, event, unseen)
            if not (unseen or is_stream_end):
                found.filtered.append(record.offset)

    def _validated(self, found: _Unpacked, offsets: Ints, stamps_ms: Ints, watermarks_ms: Ints) -> Rows:
        """Validates what was collected, and puts all that was found in columns. The arrays have a row per record."""
        records = np.array(found.impression_records, np.int64)
        built, rejected = validate_impressions(self._validator, self._wanted, found.impressions, stamps_ms[records])
        letters = [(int(records[row]), fault.letter(found.impressions[row])) for row, fault in rejected.items()]
        change_records = np.array(found.change_records, np.int64)
        is_user = np.array(found.change_is_user, bool)
        catalogue = validate_changes(self._validator, found.changes, is_user, stamps_ms[change_records])
        for row, fault in catalogue.rejected.items():
            letters.append((int(change_records[row]), fault.letter(found.changes[row])))
        change_records = change_records[catalogue.rows]
        letters = sorted([*letters, *found.dead_letters], key=itemgetter(0))

        time_ms = built.impressions.time_ms
        seen_ms = np.maximum(time_ms, watermarks_ms[records[built.rows]])
        late_values = objects(found.impressions)[built.rows]
        late_values[seen_ms == time_ms] = None  # only a late one can become a dead letter
        late_values[1:][built.rows[1:] == built.rows[:-1]] = None  # and a page makes one, by its first card

        ends = _in_columns(found.ends)
        end_records = np.array(found.end_records, np.int64)
        return Rows(
            impressions=built.impressions,
            impression_arrivals=Arrivals(offset=offsets[records[built.rows]], seen_ms=seen_ms, value=late_values),
            ends=ends,
            end_arrivals=Arrivals(
                offset=offsets[end_records],
                seen_ms=np.maximum(ends.time_ms, watermarks_ms[end_records]),
                value=objects(found.end_values),
            ),
            dead_letters=[_at(letter, int(offsets[number])) for number, letter in letters],
            filtered=found.filtered,
            with_unknown_keys=[
                UnknownKeys(int(offsets[records[row]]), candidates)
                for row, candidates in built.with_unknown_keys.items()
            ],
            catalogue=catalogue.changes,
            catalogue_arrivals=Arrivals(
                offset=offsets[change_records],
                seen_ms=watermarks_ms[change_records],
                value=np.full(len(change_records), None),
            ),
        )


def _in_columns(ends: list[CheckedEnd]) -> StreamEnds:
    is_unseen = np.array([end.is_unseen for end in ends], bool)
    return StreamEnds(
        id=objects([end.id for end in ends]),
        impression=objects([end.impression for end in ends]),
        time_ms=np.array([end.time_ms for end in ends], np.int64),
        ms_played=np.array([end.ms_played for end in ends], float),
        signals=objects([end.signals for end in ends]),
        is_unseen=is_unseen if is_unseen.any() else None,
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
