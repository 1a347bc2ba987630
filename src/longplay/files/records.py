"""The records of a log, kept on disk. Readers add them in any order, and then an index is sorted by time."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import msgspec
import numpy as np

from longplay.files.disk import Sorter, Spool
from longplay.schemas.columns import Ints
from longplay.schemas.records import Form
from longplay.schemas.times import NEVER_MS
from longplay.stages.intake.rejected import Rejected

LogRecord = tuple[Form | None, bytes | None]

IMPRESSION, STREAM_END, DEAD_LETTER, FILTERED = range(4)
_FORMS = Form.IMPRESSION, Form.STREAM_END, Form.DEAD_LETTER, None

IN_FILE, IN_SPOOL, UNFINISHED = range(3)
"""Where a record's bytes are. An unfinished one is in the spool, without what `finish` adds."""

_TIME, _PLACE, _WIDTH = 0, 1, 6
"""An entry of the index is a time, a place, a form, where the bytes are stored, a start and a size."""
_FILE = 2**40
"""A place is a file's number times this, plus a line."""
_OPEN_FILES = 64


class Places:
    def __init__(self) -> None:
        self._paths: list[Path] = []

    def add(self, path: Path) -> int:
        """What to add to this file's lines to make them places."""
        self._paths.append(path)
        return (len(self._paths) - 1) * _FILE

    def __getitem__(self, place: int) -> tuple[str, int]:
        return str(self._paths[place // _FILE]), place % _FILE

    def named(self, place: int) -> str:
        return "{}, line {}".format(*self[place])


class Records:
    def __init__(self, stack: ExitStack) -> None:
        self.places, self.spool = Places(), Spool(stack)
        self.finish: Callable[[bytes], bytes] = bytes
        self.warnings: list[str] = []
        self._stack, self._sorting = stack, stack.enter_context(ExitStack())
        self._sorter, self._index = Sorter(self._sorting, _WIDTH, keys=2), Spool(stack)
        self._singles: list[int] = []
        self._descriptors: dict[int, int] = {}

    def hold_open(self, path: Path, place: int) -> bool:
        """Whether this file's records can stay where they are. A process may hold only so many files open."""
        if len(self._descriptors) < _OPEN_FILES:
            self._descriptors[place // _FILE] = self._stack.enter_context(path.open("rb", 0)).fileno()
        return place // _FILE in self._descriptors

    def add(
        self, time_ms: Ints | int, places: Ints, form: Ints | int, storage: int, starts: Ints | int, sizes: Ints | int
    ) -> None:
        self._sorter.add(np.column_stack(np.broadcast_arrays(time_ms, places, form, storage, starts, sizes)))

    def add_one(self, time_ms: int, place: int, form: int, value: bytes, storage: int = IN_SPOOL) -> None:
        self._singles += time_ms, place, form, storage, self.spool.append(value), len(value)
        if len(self._singles) > 4096 * _WIDTH:
            self._add_singles()

    def add_filtered(self, places: Ints) -> None:
        self.add(NEVER_MS, places, FILTERED, IN_SPOOL, 0, 0)

    def reject(self, place: int, rejected: Rejected, value: bytes) -> None:
        letter = rejected.letter(value)
        letter.file, letter.line = self.places[place]
        self.add_one(NEVER_MS, place, DEAD_LETTER, msgspec.json.encode(letter))

    def sort(self) -> None:
        self._add_singles()
        with self._sorting:
            for entries in self._sorter.sorted():
                self._index.append(entries.tobytes())

    def __len__(self) -> int:
        return self._index.size // (8 * _WIDTH)

    def time_ms(self, position: int) -> int:
        """`NEVER_MS` for a record that has no usable time."""
        return int(self._entries(position, position + 1)[0, _TIME])

    def place(self, position: int) -> tuple[str, int]:
        return self.places[int(self._entries(position, position + 1)[0, _PLACE])]

    def read(self, start: int, stop: int) -> list[LogRecord]:
        _, places, forms, storages, starts, sizes = self._entries(start, stop).T
        pread, spooled, finish, descriptors = os.pread, self.spool.read, self.finish, self._descriptors
        entries = zip(*(column.tolist() for column in (places // _FILE, storages, starts, sizes)), strict=True)
        values = [
            pread(descriptors[file], size, at)
            if storage == IN_FILE
            else finish(spooled(at, size))
            if storage == UNFINISHED
            else (spooled(at, size) if size else None)
            for file, storage, at, size in entries
        ]
        return list(zip(map(_FORMS.__getitem__, forms.tolist()), values, strict=True))

    def _entries(self, start: int, stop: int) -> Ints:
        data = self._index.read(8 * _WIDTH * start, 8 * _WIDTH * max(min(stop, len(self)) - start, 0))
        return np.frombuffer(data, np.int64).reshape(-1, _WIDTH)

    def _add_singles(self) -> None:
        self._sorter.add(np.array(self._singles, np.int64).reshape(-1, _WIDTH))
        self._singles = []
