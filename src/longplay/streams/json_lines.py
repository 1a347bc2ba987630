"""A log of JSON Lines. Only an index of it is held in memory, so that it can be read in order of time."""

import codecs
import json
import os
import tempfile
from array import array
from contextlib import ExitStack
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Raw, Struct

from longplay.schemas.columns import Ints
from longplay.schemas.events import Time
from longplay.schemas.records import Form, form_of
from longplay.schemas.times import NEVER_MS
from longplay.stages.decoder import Decoder
from longplay.stages.door import Door, Rejected, check_size

_FORMS = [*Form, None]
_TIME, _LINE, _FORM, _FILE, _START, _SIZE = range(6)


class _Glance(Struct, gc=False):
    time: Time | None = None
    item: Raw = Raw()
    impression: Raw = Raw()
    ms_played: Raw = Raw()


_decode_glance = msgspec.json.Decoder(_Glance).decode


class JsonLines:
    def __init__(self, path: Path, door: Door, decoder: Decoder | None, now_ms: int, files: ExitStack) -> None:
        self._path, self._door, self._now_ms = path, door, now_ms
        log = files.enter_context(path.open("rb"))
        spool = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 (for records that differ from their line)
        self._files = log.fileno(), spool.fileno()
        index, start = array("q"), 0
        for number, line in enumerate(log, 1):
            value = (line.removeprefix(codecs.BOM_UTF8) if number == 1 else line).rstrip(b"\r\n")
            records = self._records(value, decoder) if value.strip() else []
            for time_ms, form, record in records:
                if record is value and line.startswith(value):
                    index.extend((time_ms, number, _FORMS.index(form), 0, start, len(record)))
                else:
                    index.extend((time_ms, number, _FORMS.index(form), 1, spool.tell(), spool.write(record)))
            start += len(line)
        spool.flush()
        self._index = np.frombuffer(index, np.int64).reshape(-1, 6)
        self.time_ms: Ints = self._index[:, _TIME]

    def read(self, rows: Ints) -> list[tuple[Form | None, bytes | None]]:
        return [
            (_FORMS[form], os.pread(self._files[file], size, start) or None)
            for form, file, start, size in self._index[rows, _FORM:].tolist()
        ]

    def place(self, row: int) -> tuple[str, int]:
        return str(self._path), int(self._index[row, _LINE])

    def _records(self, value: bytes, decoder: Decoder | None) -> list[tuple[int, Form | None, bytes]]:
        try:
            check_size(value)
            if decoder is None:
                return [(*self._glance(value), value)]
            return [(*self._glance(event), event) for _, event in decoder(value)] or [(NEVER_MS, None, b"")]
        except Rejected as rejected:
            return [(NEVER_MS, Form.DEAD_LETTER, msgspec.json.encode(rejected.letter(value)))]

    def _glance(self, value: bytes) -> tuple[int, Form]:
        """An event's time and kind. What is wrong with it is for intake to say."""
        form = Form.IMPRESSION
        try:
            try:
                event = _decode_glance(value)
                time = event.time
                form = form_of([name for name in ("item", "impression", "ms_played") if getattr(event, name)])
            except ValueError:
                fields = json.loads(value[5:] if value[:1] == b"\0" else value)  # what the door also lets in
                form = form_of(fields)
                time = msgspec.convert(fields["time"], Time)
            return NEVER_MS if time is None else self._door.time_ms(time, self._now_ms), form
        except (Rejected, ValueError, TypeError, KeyError, OverflowError, RecursionError):
            return NEVER_MS, form
