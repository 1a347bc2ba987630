"""Reads events and catalogue records in JSON. Only the time and the kind of each are read: intake validates them."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw, Struct

from longplay.decoding.reader import EventDecoder
from longplay.files.files import Format, LogFile, is_gzipped
from longplay.files.json_values import json_blocks, json_values
from longplay.files.records import FILTERED, FORMS, IMPRESSION, STREAM_END, Records
from longplay.files.tables.header import folded
from longplay.schemas.columns import Ints
from longplay.schemas.events import MAX_EVENT_BYTES, MAX_SIGNALS, Time
from longplay.schemas.records import CATALOGUE_FORMS, form_of
from longplay.schemas.times import NEVER_MS
from longplay.validation.events import Validator
from longplay.validation.impression_batches import has_plain_time, times_ms
from longplay.validation.rejected import Rejected, check_size, without_prefix

_ABSENT = Raw()
_ENTRY_FORMS = {form: number for number, form in FORMS.items()}
_CATALOGUE_FIELDS = {"item", "time", "features"}, {"user", "time", "features"}
_OBJECTS_LOOKED_AT = 100
_LONG_BYTES = 1024
"""A value that is longer than this is read more quickly by its head."""
_NO_TIME = -1
_UNREADABLE = ValueError, TypeError, KeyError, OverflowError, RecursionError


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
    for _, value in islice(json_values(file), count):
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
        self._validator = validator
        self._decoder = decoder
        self._now_ms = now_ms
        self.events = 0
        """How many impressions and stream ends it has read that have a usable time."""

    def read(self, file: LogFile) -> None:
        first = self._records.places.add(file.path)
        plain = not (self._decoder or file.format is Format.JSON_ARRAY or is_gzipped(file.path))
        in_place = plain and self._records.hold_open(file.path, first)
        for block in json_blocks(file):
            places = first + block.lines
            if self._decoder or max(map(len, block.texts)) > MAX_EVENT_BYTES:
                self._decode_and_add(places, block.texts)
            else:
                self._add(places, block.texts, block.starts if in_place else None)

    def _decode_and_add(self, places: Ints, values: list[bytes]) -> None:
        """Adds the events that each value holds, or else the reason why it holds none."""
        event_places = []
        events = []
        for place, value in zip(places.tolist(), values, strict=True):
            try:
                check_size(value)
                held = self._decoder(value) if self._decoder else [(None, value)]
            except Rejected as rejected:
                self._records.reject(place, rejected, value)
                continue
            for _, event in held:
                event_places.append(place)
                events.append(event)
            if not held:
                self._records.add_event(NEVER_MS, place, FILTERED, b"")
        if events:
            self._add(np.array(event_places), events, None)

    def _add(self, places: Ints, events: list[bytes], starts_in_file: Ints | None) -> None:
        times, forms = zip(*map(_time_and_form, events), strict=True)
        time_ms = times_ms(times)
        is_plain = has_plain_time(time_ms, self._now_ms + self._validator.window_ms)
        for row in np.flatnonzero(~is_plain).tolist():
            try:
                time_ms[row] = self._validator.time_ms(times[row], self._now_ms)
            except (Rejected, ValueError, OverflowError):  # the last two are for NaN and infinity
                time_ms[row] = NEVER_MS
        form = np.array(forms)
        is_event = (form == IMPRESSION) | (form == STREAM_END)
        self.events += int(np.sum(is_event & (time_ms > NEVER_MS)))
        self._records.add_events(time_ms, places, form, events, starts_in_file)


def _time_and_form(value: bytes) -> tuple[Time, int]:
    """Returns an event's time, or `_NO_TIME` if none can be read, and its form as an entry has it."""
    form = IMPRESSION
    try:
        try:
            event = (len(value) > _LONG_BYTES and _head(value)) or _decode_time_and_kind(value)
            # This decides as `form_of` does.
            if event.features is not _ABSENT or event.unseen is not _ABSENT:
                form = _ENTRY_FORMS[form_of(_decode_fields(value))]
            elif event.item is _ABSENT:
                if event.impression is not _ABSENT or event.ms_played is not _ABSENT:
                    form = STREAM_END
            elif event.candidates is _ABSENT and event.impression is not _ABSENT and event.ms_played is not _ABSENT:
                form = STREAM_END
            return event.time, form
        except ValueError:
            fields = json.loads(without_prefix(value))  # what validation also lets in
            form = _ENTRY_FORMS[form_of(fields)]
            return msgspec.convert(fields["time"], Time), form
    except _UNREADABLE:
        return _NO_TIME, form
