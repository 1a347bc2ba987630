"""Intake: decode, check and pack the records of a source partition, and keep that partition's clock."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from longplay.schemas.columns import Array, Columns, objects
from longplay.schemas.packed import PACK_BYTES, Arrivals, Events, Impressions, Source, StreamEnds
from longplay.schemas.records import Form, Marker, Record
from longplay.schemas.results import DeadLetter
from longplay.schemas.settings import JoinSettings
from longplay.schemas.times import NEVER_MS
from longplay.stages.decoder import Decoder, own_form
from longplay.stages.door import Door
from longplay.stages.rejected import Rejected

C = TypeVar("C", bound=Columns)

INPUT_FORMS = Form.IMPRESSION, Form.STREAM_END
"""What the first and the second input hold, unless a record says otherwise."""

_ROW_BYTES = 100
"""More than a packed row needs beside its texts."""


class Probe(NamedTuple):
    """What the broker said, asked in this order, so that all written before `now_ms` lies below `end_offset`."""

    now_ms: int
    partitions: tuple[int, ...]
    end_offset: int
    topic_ids: tuple[str, ...] = ()


class _Found:
    """What some records held, as rows."""

    def __init__(self) -> None:
        self.impressions: list[tuple[Any, ...]] = []
        self.ends: list[tuple[Any, ...]] = []
        self.dead_letters: list[DeadLetter] = []
        self.filtered: list[int] = []
        self.size = 0

    def split_off(self, offset: int, size: int) -> "_Found":
        """Move what the last record held, which has this offset and size, to a new one."""
        last = _Found()
        for rows, moved in (self.impressions, last.impressions), (self.ends, last.ends):
            while rows and rows[-1][-3] == offset:
                moved.insert(0, rows.pop())
        while self.dead_letters and self.dead_letters[-1].offset == offset:
            last.dead_letters.insert(0, self.dead_letters.pop())
        if self.filtered[-1:] == [offset]:
            last.filtered.append(self.filtered.pop())
        last.size, self.size = size, self.size - size
        return last


class Intake:
    """It has no state that needs saving: the join skips rows that it has had, and remembers every clock."""

    def __init__(self, settings: JoinSettings, decoder: Decoder | None, traits: Sequence[str] = ()) -> None:
        self._settings, self._decoder = settings, decoder
        self._door = Door(settings.window, traits)
        self._clocks_ms: dict[Source, int] = {}

    def pack(self, source: Source, start: int, end: int, records: Sequence[Record], probe: Probe) -> Iterator[Events]:
        """Pack all records from offset `start` up to `end`. With none, one empty pack still carries the clock.

        Offsets must not go back, since their rows would meet a later clock. To read them again, make a new intake.
        """
        wall, grace_ms = self._settings.clock == "wall", self._settings.grace
        clock_ms, found = self._clocks_ms.get(source, NEVER_MS), _Found()
        for record in records:
            before_ms, size = clock_ms, found.size
            if wall:
                clock_ms = max(clock_ms, min(probe.now_ms, record.stamp_ms) - grace_ms)
            if record.form is Form.MARKER:
                clock_ms = max(clock_ms, self._marker_ms(record, found))
            else:
                self._read(record, source, clock_ms, found)
            if found.size > PACK_BYTES:
                last = found.split_off(record.offset, found.size - size)
                if last.size > PACK_BYTES:
                    last = _Found()
                    _reject(record, Rejected("too_large", None, "The record holds too much. Send less in it."), last)
                yield _events(source, start, record.offset, before_ms, probe, found)
                start, found = record.offset, last
        if wall and end >= probe.end_offset:
            clock_ms = max(clock_ms, probe.now_ms - grace_ms)
        self._clocks_ms[source] = clock_ms
        yield _events(source, start, end, clock_ms, probe, found)

    def _marker_ms(self, record: Record, found: _Found) -> int:
        try:
            marker = msgspec.json.decode(record.value or b"", type=Marker)
        except (ValueError, RecursionError):
            _reject(record, _false_header(), found)
            return NEVER_MS
        return marker.clock_ms if self._settings.clock == "replay" else NEVER_MS

    def _read(self, record: Record, source: Source, clock_ms: int, found: _Found) -> None:
        offset, stamp_ms, value, form = record
        try:
            if value is None:
                events = []
            elif self._decoder and (form is None or form is own_form(value)):  # `publish` has decoded the others
                events = self._decoder(value)
            else:
                events = [(form or INPUT_FORMS[source.input], value)]
        except Rejected as rejected:
            return _reject(record, rejected, found)
        if not events:
            found.filtered.append(offset)
            found.size += 9
        for form, event in events:
            try:
                if form is Form.IMPRESSION:
                    row = self._door.impression(event, stamp_ms)
                    kept = event if clock_ms > row[3] else None  # only a late impression can become a dead letter
                    found.impressions.append((*row, offset, max(row[3], clock_ms), kept))
                    found.size += 4 * (len(row[0]) + len(row[1]) + len(row[2]) + len(row[7]))
                    found.size += len(row[6]) + len(row[8]) + len(row[9]) + len(kept or b"")
                elif form is Form.STREAM_END:
                    end = self._door.stream_end(event, stamp_ms)
                    found.ends.append((*end, offset, max(end[2], clock_ms), event))
                    found.size += len(event) + min(3 * len(event), 300_000)
                else:
                    _pass_on(record, found)
                found.size += _ROW_BYTES
            except Rejected as rejected:
                _reject(record._replace(value=event), rejected, found)
        return None


def _false_header() -> Rejected:
    return Rejected("invalid_json", None, 'The header "longplay" does not fit the record. Leave it out.')


def _reject(record: Record, rejected: Rejected, found: _Found) -> None:
    _add(rejected.letter(record.value), record, found)


def _pass_on(record: Record, found: _Found) -> None:
    try:
        letter = msgspec.json.decode(record.value or b"", type=DeadLetter)
        msgspec.msgpack.encode(letter)  # JSON has larger integers than a pack can hold
    except (ValueError, OverflowError, RecursionError):
        raise _false_header() from None
    if len(record.value or b"") > PACK_BYTES:  # it goes out as JSON again, and must fit Kafka's limit
        raise _false_header()
    _add(letter, record, found)


def _add(letter: DeadLetter, record: Record, found: _Found) -> None:
    letter.offset = record.offset
    found.dead_letters.append(letter)
    found.size += len(msgspec.msgpack.encode(letter))


def _events(source: Source, start: int, end: int, clock_ms: int, probe: Probe, found: _Found) -> Events:
    return Events(
        source,
        start,
        end,
        clock_ms,
        probe.partitions,
        *_tables(Impressions, "OOOpdpOOOO", found.impressions),
        *_tables(StreamEnds, "OOpdO", found.ends),
        found.dead_letters,
        found.filtered,
        probe.topic_ids,
    )


def _tables(kind: type[C], types: str, rows: list[tuple[Any, ...]]) -> tuple[C, Arrivals]:
    types += "ppO"
    values = zip(*rows, strict=True) if rows else [()] * len(types)
    columns: list[Array] = [objects(c) if t == "O" else np.array(c, t) for t, c in zip(types, values, strict=True)]
    return kind(*columns[:-3]), Arrivals(*columns[-3:])
