"""Events in JSON. Only the time and the kind of each are read here, and intake validates the rest."""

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
from longplay.files.records import FILTERED, IMPRESSION, STREAM_END, Records
from longplay.files.tables.header import folded
from longplay.schemas.events import MAX_SIGNALS, Time
from longplay.schemas.records import Form, form_of
from longplay.schemas.times import NEVER_MS
from longplay.validation.events import Validator
from longplay.validation.rejected import Rejected, check_size

_ABSENT = Raw()
_UNREADABLE = Rejected, ValueError, TypeError, KeyError, OverflowError, RecursionError


class _TimeAndKind(Struct, gc=False):
    time: Time
    item: Raw = _ABSENT
    candidates: Raw = _ABSENT
    impression: Raw = _ABSENT
    ms_played: Raw = _ABSENT


_decode_time_and_kind = msgspec.json.Decoder(_TimeAndKind).decode


def _head(value: bytes) -> _TimeAndKind | None:
    """Decodes only the fields before the candidates, which are most of an impression. Those are often enough."""
    stop = value.find(b'"candidates"', 0, 4096)
    try:
        head = _decode_time_and_kind(value[:stop] + b'"candidates":0}') if stop > 0 else None
    except ValueError:
        return None
    return head if head and head.item is not _ABSENT else None


def holds_events(file: LogFile, outcome: str | None, outcome_is_elsewhere: bool = False) -> bool:
    """Whether it holds events, not table rows. A row may have an impression's fields, but also the column `outcome`.

    Where that is derived or in another table, nothing marks a row, and only a stream end marks events.
    """
    objects = list(_first_objects(file, 100))
    if any(fields.keys() >= {"id", "impression", "time", "ms_played"} for fields in objects):
        return True
    shown = any(fields.keys() >= {"id", "time", "user", "item"} for fields in objects)
    marks = {folded(outcome), folded(outcome.partition(".")[0])} if outcome else set()
    return shown and not (outcome_is_elsewhere or any(folded(key) in marks for fields in objects for key in fields))


def signal_names(file: LogFile) -> list[str]:
    """The signals of the stream ends among its first 100,000 events. A rare one may be sent only when it is 1."""
    found = (fields.get("signals") for fields in _first_objects(file, 100_000, b'"signals"'))
    names = (name for signals in found if isinstance(signals, dict) for name in signals if name.isprintable())
    return list(dict.fromkeys(names))[:MAX_SIGNALS]


def _first_objects(file: LogFile, count: int, holding: bytes = b"") -> Iterator[dict[str, Any]]:
    for _, _, value in islice(json_values(file), count):
        with suppress(ValueError, RecursionError):
            if holding in value and isinstance(fields := json.loads(value), dict):
                yield fields


class EventReader:
    def __init__(self, records: Records, validator: Validator, decoder: EventDecoder | None, now_ms: int) -> None:
        self._records = records
        self._time_ms = validator.time_ms
        self._decoder = decoder
        self._now_ms = now_ms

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
            if not events:
                self._records.add_event(NEVER_MS, first + line, FILTERED, b"")

    def _time_and_form(self, value: bytes) -> tuple[int, int]:
        form = IMPRESSION
        try:
            try:
                event = _head(value) or _decode_time_and_kind(value)
                time = event.time
                signs = (event.impression is not _ABSENT) + (event.ms_played is not _ABSENT)
                if signs > (event.item is not _ABSENT) * (1 + (event.candidates is not _ABSENT)):
                    form = STREAM_END  # as `form_of` has it
            except ValueError:
                fields = json.loads(value[5:] if value[:1] == b"\0" else value)  # what validation also lets in
                form = STREAM_END if form_of(fields) is Form.STREAM_END else IMPRESSION
                time = msgspec.convert(fields["time"], Time)
            return self._time_ms(time, self._now_ms), form
        except _UNREADABLE:
            return NEVER_MS, form
