"""Intake: decode, check and pack the records of a source partition, and keep that partition's watermark."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from longplay.config.settings import JoinSettings
from longplay.schemas.columns import Ints
from longplay.schemas.packed import Arrivals, Events, Impressions, Source, StreamEnds
from longplay.schemas.packing import PACK_BYTES
from longplay.schemas.records import Form, Marker, Record
from longplay.schemas.results import DeadLetter
from longplay.schemas.times import NEVER_MS
from longplay.stages.intake.candidates import unknown_keys
from longplay.stages.intake.decoder import own_form
from longplay.stages.intake.reader import EventDecoder
from longplay.stages.intake.rejected import Rejected
from longplay.stages.intake.sampling import sampled
from longplay.stages.intake.validation import ImpressionRow, Validator

INPUT_FORMS = Form.IMPRESSION, Form.STREAM_END
"""What the first and the second input hold, unless a record says otherwise."""

_KEYS_NAMED, _LONGEST_KEY = 10, 60
_ROW_BYTES = 133
"""More than a packed row needs beside its texts."""


class Probe(NamedTuple):
    """What the broker said, asked in this order, so that all written before `now_ms` lies below `end_offset`."""

    now_ms: int
    partitions: tuple[int, ...]
    end_offset: int | None
    """None while the broker cannot vouch for it. Only the timestamps of records then advance the watermark."""
    topic_ids: tuple[str, ...] = ()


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
        return Events(source, start, end, NEVER_MS, (1,), self.impressions, shown, self.ends, ended, [], [])


class _Arrival(NamedTuple):
    """A row of `Arrivals`."""

    offset: int
    seen_ms: int
    value: bytes | None


class _Rows:
    """What some records held, as rows."""

    def __init__(self) -> None:
        self.impressions: list[ImpressionRow] = []
        self.ends: list[tuple[Any, ...]] = []
        self.impression_arrivals: list[_Arrival] = []
        self.end_arrivals: list[_Arrival] = []
        self.dead_letters: list[DeadLetter] = []
        self.filtered: list[int] = []
        self.size = self.unsampled_size = 0
        """In bytes: what is packed, and what the sample left out of the last record."""

    def split_off(self, offset: int, size: int) -> "_Rows":
        """Move what the last record held, which has this offset and size, to a new one."""
        last = _Rows()
        while self.impression_arrivals and self.impression_arrivals[-1].offset == offset:
            last.impressions.insert(0, self.impressions.pop())
            last.impression_arrivals.insert(0, self.impression_arrivals.pop())
        while self.end_arrivals and self.end_arrivals[-1].offset == offset:
            last.ends.insert(0, self.ends.pop())
            last.end_arrivals.insert(0, self.end_arrivals.pop())
        while self.dead_letters and self.dead_letters[-1].offset == offset:
            last.dead_letters.insert(0, self.dead_letters.pop())
        if self.filtered[-1:] == [offset]:
            last.filtered.append(self.filtered.pop())
        last.size, self.size = size, self.size - size
        return last


class IntakeStage:
    """Validates and packs records. It saves no state: the join skips repeats, and remembers every watermark."""

    def __init__(
        self, settings: JoinSettings, decoder: EventDecoder | None, raw_features: Sequence[str] = (), sample: float = 1
    ) -> None:
        self._settings, self._decoder, self._sample = settings, decoder, sample
        self._validator = Validator(settings.window, raw_features)
        self._watermarks_ms: dict[Source, int] = {}

    def pack(self, source: Source, start: int, end: int, records: Sequence[Record], probe: Probe) -> Iterator[Events]:
        """Pack all records from offset `start` up to `end`. With none, one empty pack still carries the watermark.

        Offsets must not go back, since their rows would meet a later watermark. To read them again, make a new intake.
        """
        wall, grace_ms = self._settings.clock == "wall", self._settings.grace
        watermark_ms, found = self._watermarks_ms.get(source, NEVER_MS), _Rows()
        for record in records:
            before_ms, size, found.unsampled_size = watermark_ms, found.size, 0
            if wall:
                watermark_ms = max(watermark_ms, min(probe.now_ms, record.stamp_ms) - grace_ms)
            if record.form is Form.MARKER:
                watermark_ms = max(watermark_ms, self._marker_ms(record, found))
            else:
                self._read(record, source, watermark_ms, found)
            too_large = found.size - size + found.unsampled_size > PACK_BYTES  # at any sample alike
            if too_large or found.size > PACK_BYTES:
                last = found.split_off(record.offset, found.size - size)
                if too_large:
                    last = _Rows()
                    _reject(record, Rejected("too_large", None, "The record holds too much. Send less in it."), last)
                yield _events(source, start, record.offset, before_ms, probe, found)
                start, found = record.offset, last
        if wall and probe.end_offset is not None and end >= probe.end_offset:
            watermark_ms = max(watermark_ms, probe.now_ms - grace_ms)
        self._watermarks_ms[source] = watermark_ms
        yield _events(source, start, end, watermark_ms, probe, found)

    def _marker_ms(self, record: Record, found: _Rows) -> int:
        try:
            marker = msgspec.json.decode(record.value or b"", type=Marker)
        except (ValueError, RecursionError):
            _reject(record, _false_header(), found)
            return NEVER_MS
        return marker.watermark_ms if self._settings.clock == "replay" else NEVER_MS

    def _read(self, record: Record, source: Source, watermark_ms: int, found: _Rows) -> None:
        offset, stamp_ms, value, form = record
        try:
            if value is None:
                events = []
            elif self._decoder and (form is None or form is own_form(value)):  # `publish` has decoded the others
                events = self._decoder(value, INPUT_FORMS[source.input])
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
                    row = sampled(whole := self._validator.impression(event, stamp_ms), self._sample)
                    if row is not whole:
                        found.unsampled_size += len(whole.features) + len(whole.scores) - len(row.features)
                    kept = event if watermark_ms > row.time_ms else None  # only a late one can become a dead letter
                    found.impressions.append(row)
                    found.impression_arrivals.append(_Arrival(offset, max(row.time_ms, watermark_ms), kept))
                    found.size += 4 * (len(row.id) + len(row.user) + len(row.item) + len(row.policy))
                    found.size += len(row.features) + len(row.scores) + len(row.raw_features) + len(kept or b"")
                elif form is Form.STREAM_END:
                    found.ends.append(end := self._validator.stream_end(event, stamp_ms))
                    found.end_arrivals.append(_Arrival(offset, max(end.time_ms, watermark_ms), event))
                    found.size += len(event) + min(3 * len(event), 300_000)
                else:
                    _pass_on(record, found)
                found.size += _ROW_BYTES
            except Rejected as rejected:
                _reject(record._replace(value=event), rejected, found)
        return None


def _false_header() -> Rejected:
    return Rejected("invalid_json", None, 'The header "longplay" does not fit the record. Leave it out.')


def _reject(record: Record, rejected: Rejected, found: _Rows) -> None:
    _add(rejected.letter(record.value), record, found)


def _pass_on(record: Record, found: _Rows) -> None:
    try:
        letter = msgspec.json.decode(record.value or b"", type=DeadLetter)
        msgspec.msgpack.encode(letter)  # JSON has larger integers than a pack can hold
    except (ValueError, OverflowError, RecursionError):
        raise _false_header() from None
    if len(record.value or b"") > PACK_BYTES:  # it goes out as JSON again, and must fit Kafka's limit
        raise _false_header()
    _add(letter, record, found)


def _add(letter: DeadLetter, record: Record, found: _Rows) -> None:
    letter.offset = record.offset
    found.dead_letters.append(letter)
    found.size += len(msgspec.msgpack.encode(letter))


def _events(source: Source, start: int, end: int, watermark_ms: int, probe: Probe, found: _Rows) -> Events:
    arrivals = zip(found.impressions, found.impression_arrivals, strict=True)
    ignored = [(arrival.offset, row.with_unknown_keys) for row, arrival in arrivals if row.with_unknown_keys]
    names = [name[:_LONGEST_KEY] for name in unknown_keys(ignored[0][1])[:_KEYS_NAMED]] if ignored else []
    shown = Impressions.of([row[:-1] for row in found.impressions]), Arrivals.of(found.impression_arrivals)
    ended = StreamEnds.of(found.ends), Arrivals.of(found.end_arrivals)
    others = found.dead_letters, found.filtered
    events = Events(source, start, end, watermark_ms, probe.partitions, *shown, *ended, *others, probe.topic_ids)
    events.with_unknown_keys, events.unknown_keys = [offset for offset, _ in ignored], names
    return events
