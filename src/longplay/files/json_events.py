"""Reads events and catalogue records in JSON. Only the time and the kind of each are read: intake validates them."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec
from msgspec import Raw, Struct

from longplay.decoding.reader import EventDecoder
from longplay.files.files import Format, LogFile, is_gzipped
from longplay.files.json_values import json_values
from longplay.files.records import FILTERED, FORMS, IMPRESSION, STREAM_END, Records
from longplay.files.tables.header import folded
from longplay.schemas.events import MAX_SIGNALS, Time
from longplay.schemas.records import CATALOGUE_FORMS, form_of
from longplay.schemas.times import NEVER_MS
from longplay.validation.events import Validator
from longplay.validation.rejected import Rejected, check_size

_ABSENT = Raw()
_ENTRY_FORMS = {form: number for number, form in FORMS.items()}
_CATALOGUE_FIELDS = {"item", "time", "features"}, {"user", "time", "features"}
_OBJECTS_LOOKED_AT = 100
_UNREADABLE = Rejected, ValueError, TypeError, KeyError, OverflowError, RecursionError


class _TimeAndKind(Struct, gc=False):
    time: Time
    item: Raw = _ABSENT
    candidates: Raw = _ABSENT
    impression: Raw = _ABSENT
    ms_played: Raw = _ABSENT
    unseen: Raw = _ABSENT
    features: Raw = _ABSENT


_decode_time_and_kind = msgspec.json.Decoder(_TimeAndKind).decode
_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode


def _head(value: bytes) -> _TimeAndKind | None:
    """Decodes only the fields before the candidates, which are most of an impression. Those are often enough."""
    stop = value.find(b'"candidates"', 0, 4096)
    if stop <= 0:
        return None
    try:
        head = _decode_time_and_kind(value[:stop] + b'"candidates":0}')
    except ValueError:
        return None
    return None if head.item is _ABSENT else head


def holds_events(file: LogFile, outcome: str | None, outcome_is_elsewhere: bool = False) -> bool:
    """Returns whether a file holds events or catalogue records, and not the rows of a table.

    A row may have an impression's fields, but also the column `outcome`. Where that is derived or in another table,
    nothing marks a row, and only a stream end marks events.
    """
    objects = list(_first_objects(file, _OBJECTS_LOOKED_AT))
    if any(fields.keys() >= {"id", "impression", "time", "ms_played"} for fields in objects):
        return True
    if any(map(_is_page_or_unseen, objects)):
        return True
    if any(fields.keys() in _CATALOGUE_FIELDS for fields in objects):  # a row may have these too, but it has more
        return True
    has_impression = any(fields.keys() >= {"id", "time", "user", "item"} for fields in objects)
    if outcome_is_elsewhere or not has_impression:
        return False
    outcome_keys = {folded(outcome), folded(outcome.partition(".")[0])} if outcome else set()
    return all(outcome_keys.isdisjoint(map(folded, fields)) for fields in objects)


def _is_page_or_unseen(fields: dict[str, Any]) -> bool:
    """A table may have a column "shelves" or "unseen" too, with a count or a flag in it."""
    if "time" not in fields or fields.get("item") is not None:
        return False
    is_page = fields.keys() >= {"id", "user"} and isinstance(fields.get("shelves"), list)
    return is_page or isinstance(fields.get("unseen"), list)


def holds_catalogue_records(file: LogFile) -> bool:
    """Returns whether a file is JSON, and has a record of the catalogue among its first objects."""
    is_json = file.format in (Format.JSON_LINES, Format.JSON_ARRAY)
    return is_json and any(map(_is_catalogue_record, _first_objects(file, _OBJECTS_LOOKED_AT)))


def _is_catalogue_record(fields: dict[str, Any]) -> bool:
    """A table may have a column "features" too, with a vector in it."""
    return form_of(fields) in CATALOGUE_FORMS and isinstance(fields["features"], dict | None)


def signal_names(file: LogFile) -> list[str]:
    """Returns the signals of the stream ends among the first 100,000 events. A rare one may be sent only when 1."""
    names: list[str] = []
    for fields in _first_objects(file, 100_000, holding=b'"signals"'):
        signals = fields.get("signals")
        if isinstance(signals, dict):
            names += [name for name in signals if name.isprintable()]
    return list(dict.fromkeys(names))[:MAX_SIGNALS]


def _first_objects(file: LogFile, count: int, holding: bytes = b"") -> Iterator[dict[str, Any]]:
    """Yields the objects among a file's first values whose text has `holding` in it."""
    for _, _, value in islice(json_values(file), count):
        if holding not in value:
            continue
        with suppress(ValueError, RecursionError):
            fields = json.loads(value)
            if isinstance(fields, dict):
                yield fields


class EventReader:
    """A reader that adds an entry to `records` for each event and catalogue record of a file of JSON."""

    def __init__(self, records: Records, validator: Validator, decoder: EventDecoder | None, now_ms: int) -> None:
        self._records = records
        self._time_ms = validator.time_ms
        self._decoder = decoder
        self._now_ms = now_ms
        self.events = 0
        """How many impressions and stream ends it has read that have a usable time."""

    def read(self, file: LogFile) -> None:
        first = self._records.places.add(file.path)
        plain = not (self._decoder or file.format is Format.JSON_ARRAY or is_gzipped(file.path))
        in_place = plain and self._records.hold_open(file.path, first)
        for line, start, value in json_values(file):
            try:
                check_size(value)
                events = self._decoder(value) if self._decoder else [(None, value)]
            except Rejected as rejected:
                self._records.reject(first + line, rejected, value)
                continue
            for _, event in events:
                time_ms, form = self._time_and_form(event)
                self._records.add_event(time_ms, first + line, form, event, start if in_place else None)
                if form in (IMPRESSION, STREAM_END) and time_ms > NEVER_MS:
                    self.events += 1
            if not events:
                self._records.add_event(NEVER_MS, first + line, FILTERED, b"")

    def _time_and_form(self, value: bytes) -> tuple[int, int]:
        """Returns an event's time, or `NEVER_MS` if it has no usable one, and its form as an entry has it."""
        form = IMPRESSION
        try:
            try:
                event = _head(value) or _decode_time_and_kind(value)
                time = event.time
                # This decides as `form_of` does.
                if event.features is not _ABSENT or event.unseen is not _ABSENT:
                    form = _ENTRY_FORMS[form_of(_decode_fields(value))]
                elif event.item is _ABSENT:
                    if event.impression is not _ABSENT or event.ms_played is not _ABSENT:
                        form = STREAM_END
                elif event.candidates is _ABSENT and event.impression is not _ABSENT and event.ms_played is not _ABSENT:
                    form = STREAM_END
            except ValueError:
                fields = json.loads(value[5:] if value[:1] == b"\0" else value)  # what validation also lets in
                form = _ENTRY_FORMS[form_of(fields)]
                time = msgspec.convert(fields["time"], Time)
            return self._time_ms(time, self._now_ms), form
        except _UNREADABLE:
            return NEVER_MS, form
