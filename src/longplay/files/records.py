"""The records of a log, kept on disk. Readers add entries in any order, which are then sorted by time.

An entry says where the bytes of an event are, or those of a record of the catalogue. Or it is a table's row, which
stands for an impression and, if that was played, its stream end.
"""

import os
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Protocol

import msgspec
import numpy as np
import polars as pl

from longplay.files.disk import Sorter, Spool, StoredFrame, in_parts
from longplay.files.span import by_day, far_rows
from longplay.schemas.columns import Ints, lengths, offsets_of
from longplay.schemas.errors import LongplayError
from longplay.schemas.impressions import WantedColumns
from longplay.schemas.packed import StreamEnds
from longplay.schemas.records import Form
from longplay.schemas.times import NEVER_MS
from longplay.validation.building import BuiltImpressions
from longplay.validation.rejected import Rejected

LogRecord = tuple[Form | None, bytes | None]

# The values of an entry's "form". Those from ROW up are a table's rows.
IMPRESSION = 0
STREAM_END = 1
DEAD_LETTER = 2
FILTERED = 3
ITEM = 4
USER = 5
ROW = 6
PLAYED_ROW = 7
FORMS = {
    IMPRESSION: Form.IMPRESSION,
    STREAM_END: Form.STREAM_END,
    DEAD_LETTER: Form.DEAD_LETTER,
    FILTERED: None,
    ITEM: Form.ITEM,
    USER: Form.USER,
}
_EVENT = {"time": pl.Int64, "place": pl.Int64, "form": pl.Int8, "in_file": pl.Int8, "start": pl.Int64, "size": pl.Int64}
"""The columns of an event's entry. A row's has the first three, and its own."""
_FILE = 2**40
"""A place is a file's number times this, plus a line."""
_OPEN_FILES = 64
_NUMBERS_AT_ONCE = 8192 * len(_EVENT)
_BLOCKS_IN_RUN = 16
_READ_BYTES = 2**17
_SPOOL = -1
"""The number that stands for the spool among those of the files."""


class Places:
    """The files of a log, by which a place, which is one integer, stands for a file and a line."""

    def __init__(self) -> None:
        self._paths: list[Path] = []

    def add(self, path: Path) -> int:
        """Adds a file, and returns the number to add to its lines to make them places."""
        self._paths.append(path)
        return (len(self._paths) - 1) * _FILE

    def __getitem__(self, place: int) -> tuple[str, int]:
        return str(self._paths[place // _FILE]), place % _FILE

    def named(self, place: int) -> str:
        file, line = self[place]
        return f"{file}, line {line}"


class RowEvents(Protocol):
    """Makes events of the entries that are a table's rows."""

    def as_json(self, rows: pl.DataFrame) -> Iterator[LogRecord]: ...

    def impressions(self, rows: pl.DataFrame, wanted: WantedColumns) -> BuiltImpressions:
        """Returns what intake would make of their JSON, without the rows that it must validate in full."""

    def stream_ends(self, rows: pl.DataFrame) -> StreamEnds: ...


class Records:
    """The entries of one log. Add them all, call `sort`, and then read records by their position."""

    def __init__(self, stack: ExitStack) -> None:
        self.places = Places()
        self._spool = Spool(stack)
        self.rows: RowEvents | None = None
        self.warnings: list[str] = []
        self._stack = stack
        self._sorting = stack.enter_context(ExitStack())
        self._sorter = Sorter(self._sorting, "time", "id", "place")
        self._events = array("q")
        """The entries that wait to be sorted, end to end, each as its values for the columns of `_EVENT`."""
        self._descriptors: dict[int, int] = {}
        self._blocks: list[StoredFrame] = []
        self._starts = [0]
        """The position of each block's first record, and then their number."""
        self.catalogue_positions = np.empty(0, np.int64)
        """The positions of the catalogue's records, in order."""
        self._block = lru_cache(2)(self._read_block)

    def hold_open(self, path: Path, place: int) -> bool:
        """Opens a file, so that its records can stay where they are. Returns False if too many are open already."""
        if len(self._descriptors) < _OPEN_FILES:
            self._descriptors[place // _FILE] = self._stack.enter_context(path.open("rb", 0)).fileno()
        return place // _FILE in self._descriptors

    def add_rows(self, entries: pl.DataFrame) -> None:
        self._sorter.add(entries)

    def add_event(self, time_ms: int, place: int, form: int, value: bytes) -> None:
        """Adds an event's entry, and copies its bytes to the spool."""
        self._events.extend((time_ms, place, form, False, self._spool.append(value), len(value)))
        if len(self._events) >= _NUMBERS_AT_ONCE:
            self._pass_events_on()

    def add_events(
        self, time_ms: Ints, places: Ints, forms: Ints, values: list[bytes], starts_in_file: Ints | None
    ) -> None:
        """Adds the entries of several events. Their bytes stay where they are, if that is a file which is held open."""
        sizes = lengths(values)
        starts = starts_in_file
        if starts is None:
            starts = self._spool.append(b"".join(values)) + offsets_of(sizes)[:-1]
        in_file = np.full(len(values), starts_in_file is not None)
        self._events.frombytes(np.column_stack([time_ms, places, forms, in_file, starts, sizes]).tobytes())
        if len(self._events) >= _NUMBERS_AT_ONCE:
            self._pass_events_on()

    def add_filtered(self, places: pl.Series) -> None:
        if len(places):
            form = pl.lit(FILTERED, pl.Int8)
            self._sorter.add(pl.DataFrame({"place": places}).with_columns(time=pl.lit(NEVER_MS, pl.Int64), form=form))

    def reject(self, place: int, rejected: Rejected, value: bytes) -> None:
        letter = rejected.letter(value)
        letter.file, letter.line = self.places[place]
        self.add_event(NEVER_MS, place, DEAD_LETTER, msgspec.json.encode(letter))

    def sort(self, then: Callable[[Iterator[pl.DataFrame]], Iterator[pl.DataFrame]] = iter) -> None:
        """Sorts the entries, and stores them. `then` gets them in order of time and id, and may change them."""
        self._pass_events_on()
        of_catalogue = [self.catalogue_positions]
        days = []
        is_shown = pl.col("form").is_in([IMPRESSION, ROW, PLAYED_ROW]) & (pl.col("time") > NEVER_MS)
        with self._sorting:
            for entries in then(self._sorter.sorted()):
                days.append(by_day(entries.select("time", "place", "form").filter(is_shown)))
                for block in in_parts(entries, _BLOCKS_IN_RUN):
                    self._blocks.append(StoredFrame.of(block, self._spool))
                    forms = block["form"].to_numpy()
                    stops = self._starts[-1] + np.cumsum(1 + (forms == PLAYED_ROW))
                    of_catalogue.append(stops[(forms == ITEM) | (forms == USER)] - 1)
                    self._starts.append(int(stops[-1]))
        self.catalogue_positions = np.concatenate(of_catalogue)
        if days and (far := far_rows(pl.concat(days))):
            self.warnings.append(
                f"{self.places.named(far.example_place)} is dated {far.described()} They count, at those times. If"
                " their times are not real, remove them, or in a table leave them out with [log] filter."
            )

    @property
    def entry_bytes(self) -> int:
        """The size of all entries, which for a table's rows includes their cells."""
        return sum(block.size for block in self._blocks)

    def __len__(self) -> int:
        return self._starts[-1]

    def time_ms(self, position: int) -> int:
        """Returns the time of a record, or `NEVER_MS` if it has no usable time."""
        return int(self.entries(position, position + 1)["time"][0])

    def place(self, position: int) -> tuple[str, int]:
        return self.places[self.entries(position, position + 1)["place"][0]]

    def read(self, start: int, stop: int) -> list[LogRecord]:
        if start >= min(stop, len(self)):
            return []
        entries = self.entries(start, stop)
        first = entries["first"][0]
        return self.records_of(entries)[start - first : stop - first]

    def records_of(self, entries: pl.DataFrame) -> list[LogRecord]:
        """Returns one record for each entry, and two for a row that was played."""
        is_row = entries["form"] >= ROW
        events = self._events_of(entries.filter(~is_row) if is_row.any() else entries)
        if not (self.rows and is_row.any()):
            return events
        of_rows = self.rows.as_json(entries.filter(is_row))
        of_events = iter(events)
        records = []
        for form in entries["form"].to_list():
            records.append(next(of_rows if form >= ROW else of_events))
            if form == PLAYED_ROW:
                records.append(next(of_rows))
        return records

    def entries(self, start: int, stop: int) -> pl.DataFrame:
        """Returns the entries that hold these records. The column "first" has the position of each one's first."""
        parts = []
        for number in range(bisect_right(self._starts, start) - 1, len(self._blocks)):
            if self._starts[number] >= stop:
                break
            block = self._block(number)
            firsts = block["first"].to_numpy()
            parts.append(block[max(firsts.searchsorted(start, "right") - 1, 0) : firsts.searchsorted(stop)])
        return parts[0] if len(parts) == 1 else pl.concat(parts, how="diagonal")

    def _events_of(self, entries: pl.DataFrame) -> list[LogRecord]:
        """Returns the records of entries that are no rows."""
        if not len(entries) or "start" not in entries.columns:
            return [(None, None)] * len(entries)
        if entries["start"].has_nulls():  # a filtered row has no bytes
            entries = entries.with_columns(pl.col("start", "size", "in_file").fill_null(0))
        starts = entries["start"].to_numpy()
        stops = starts + entries["size"].to_numpy()
        files = np.where(entries["in_file"].to_numpy(), entries["place"].to_numpy() // _FILE, _SPOOL)
        # Most logs are nearly in order, so neighbours are read together.
        gaps = starts[1:] - stops[:-1]
        apart = (np.diff(files) != 0) | (gaps < 0) | (gaps > len("\r\n")) | (np.diff(starts // _READ_BYTES) != 0)
        edges = [0, *(np.flatnonzero(apart) + 1).tolist(), len(entries)]
        start_of = starts.tolist()
        stop_of = stops.tolist()
        file_of = files.tolist()
        values: list[bytes | None] = []
        for first, end in pairwise(edges):
            at = start_of[first]
            size = stop_of[end - 1] - at
            file = file_of[first]
            data = self._spool.read(at, size) if file == _SPOOL else os.pread(self._descriptors[file], size, at)
            if len(data) < size:
                name, _ = self.places[file * _FILE]
                raise LongplayError(f"{name} was cut short while it was being read. Use a copy that nothing writes to.")
            values += [data[start_of[n] - at : stop_of[n] - at] or None for n in range(first, end)]
        forms = [FORMS[form] for form in entries["form"].to_list()]
        return list(zip(forms, values, strict=True))

    def _read_block(self, number: int) -> pl.DataFrame:
        block = self._blocks[number].read()
        records = 1 + (block["form"] == PLAYED_ROW).cast(pl.Int64)
        return block.with_columns(first=self._starts[number] + records.cum_sum() - records)

    def _pass_events_on(self) -> None:
        if self._events:
            columns = np.frombuffer(self._events, np.int64).reshape(-1, len(_EVENT)).T
            self._sorter.add(pl.DataFrame(dict(zip(_EVENT, columns, strict=True)), _EVENT))
        self._events = array("q")
