"""Holds and sorts more than fits in memory. The files have no names, so a crash leaves none behind.

DuckDB sorts in less memory, but would be a second engine beside polars, with another dialect of SQL.
"""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

import polars as pl

from longplay.schemas.errors import LongplayError

RUN_ROWS = 2**18
"""The most rows that are sorted in memory at once."""
_RUN_BYTES = 2**25
"""The most bytes that are sorted in memory at once."""
_RUNS_MERGED = 32
_SERIAL = "\0serial"
"""The name of the column that numbers rows as they are added, and so keeps the sort stable."""


class Spool:
    """A temporary file to which bytes are appended, and from which they are read back by where they start."""

    def __init__(self, stack: ExitStack) -> None:
        self._file = stack.enter_context(tempfile.TemporaryFile(buffering=2**16))  # noqa: SIM115
        self.size = 0
        self._written = 0

    def append(self, data: bytes | memoryview) -> int:
        """Appends the bytes, and returns where they start."""
        start = self.size
        self._write(self._file.write, data)
        self.size += len(data)
        return start

    def read(self, start: int, size: int) -> bytes:
        if start + size > self._written:
            self._write(self._file.flush)
            self._written = self.size
        return os.pread(self._file.fileno(), size, start)

    def _write(self, write: Callable[..., object], *data: object) -> None:
        try:
            write(*data)
        except OSError as error:
            with suppress(OSError):  # closing it tries to write the rest again, which later would hide this error
                self._file.close()
            raise LongplayError(
                f"The log is sorted in {tempfile.gettempdir()}, and writing there failed: {error.strerror}. Set TMPDIR"
                " to a folder with more room."
            ) from None


class StoredFrame(NamedTuple):
    """A data frame that has been written to a spool."""

    spool: Spool
    start: int
    size: int

    @classmethod
    def of(cls, frame: pl.DataFrame, spool: Spool) -> "StoredFrame":
        data = frame.write_ipc(None).getbuffer()  # even lz4 would add half to the time of reading a table
        return cls(spool=spool, start=spool.append(data), size=len(data))

    def read(self, columns: list[str] | None = None) -> pl.DataFrame:
        return pl.read_ipc(self.spool.read(self.start, self.size), columns=columns)


def in_parts(frame: pl.DataFrame, parts_in_run: int) -> Iterator[pl.DataFrame]:
    """Cuts a frame into slices of at most 1 / `parts_in_run` of a run, in rows and in bytes."""
    rows = min(RUN_ROWS, _RUN_BYTES * len(frame) // max(int(frame.estimated_size()), 1))
    return frame.iter_slices(max(rows // parts_in_run, 1))


class _Block(NamedTuple):
    """A part of a run on disk, with the keys of its first row in memory."""

    first_keys: pl.DataFrame
    rows: StoredFrame


_Run = list[_Block]
"""A sequence of blocks whose rows are in order."""


class Sorter:
    """A stable external sort of rows by some columns. A column that some frames lack is null there.

    polars sorts, and this merges its runs: polars' own sort takes memory that grows with the table.
    """

    def __init__(self, stack: ExitStack, *keys: str) -> None:
        self._spool = Spool(stack)
        self._keys = [*keys, _SERIAL]
        self._waiting: list[pl.DataFrame] = []
        self._runs: list[_Run] = []
        self._count = 0
        self._waiting_rows = 0
        self._waiting_bytes = 0

    def add(self, rows: pl.DataFrame) -> None:
        serial = pl.int_range(self._count, self._count + len(rows), eager=True)
        self._waiting.append(rows.with_columns(serial.alias(_SERIAL)))
        self._count += len(rows)
        self._waiting_rows += len(rows)
        self._waiting_bytes += int(rows.estimated_size())
        if self._waiting_rows >= RUN_ROWS or self._waiting_bytes >= _RUN_BYTES:
            self._runs.append(self._store(self._take_waiting()))

    def sorted(self) -> Iterator[pl.DataFrame]:
        """Returns all rows in order, in frames of which none is empty."""
        frames: Iterable[pl.DataFrame] = self._take_waiting()
        if self._runs:
            runs = [*self._runs, self._store(frames)]
            while len(runs) > _RUNS_MERGED:
                count = min(len(runs) - _RUNS_MERGED + 1, _RUNS_MERGED)
                runs = [*runs[count:], self._store(self._merged(runs[:count]))]
            frames = self._merged(runs)
        return (rows.drop(_SERIAL) for rows in frames if len(rows))

    def _take_waiting(self) -> list[pl.DataFrame]:
        """Takes the rows that wait in memory, and returns them as one sorted frame, or none if nothing waits."""
        waiting = self._waiting
        self._waiting = []
        self._waiting_rows = 0
        self._waiting_bytes = 0
        return [self._in_order(waiting)] if waiting else []

    def _store(self, frames: Iterable[pl.DataFrame]) -> _Run:
        run = []
        for frame in frames:
            for rows in in_parts(frame, _RUNS_MERGED):
                run.append(_Block(self._first_keys(rows), StoredFrame.of(rows, self._spool)))
        return run

    def _first_keys(self, block: pl.DataFrame) -> pl.DataFrame:
        """Returns a copy of the first row's keys, since a slice would keep the whole run in memory."""
        keys = [block[key] for key in self._keys if key in block.columns]
        return pl.DataFrame([pl.Series(key.name, [key[0]], key.dtype) for key in keys])

    def _merged(self, runs: Sequence[_Run]) -> Iterator[pl.DataFrame]:
        """Yields the rows of some runs in order.

        Blocks are loaded in the order of their first rows. So nothing still on disk is before the last such row.
        """
        blocks = [block for run in runs for block in run]
        by_serial = {block.first_keys[_SERIAL][0]: block.rows for block in blocks}
        serials = self._in_order([block.first_keys for block in blocks])[_SERIAL].to_list()
        left: list[pl.DataFrame] = []
        for start in range(0, len(serials), _RUNS_MERGED):
            loaded = serials[start : start + _RUNS_MERGED]
            pool = self._in_order([*left, *(by_serial[serial].read() for serial in loaded)])
            cut = pool[_SERIAL].index_of(loaded[-1]) or 0
            yield pool[:cut]
            # A slice of text keeps all that its frame was made from, and so would keep the whole table in the end.
            left = [pl.read_ipc(pool[cut:].write_ipc(None).getvalue())]
        yield from left

    def _in_order(self, frames: list[pl.DataFrame]) -> pl.DataFrame:
        rows = pl.concat(frames, how="diagonal", rechunk=True)
        return rows.sort([key for key in self._keys if key in rows.columns])


def with_leaders(frames: Iterable[pl.DataFrame], leads: pl.Expr) -> Iterator[tuple[pl.DataFrame, pl.DataFrame | None]]:
    """Yields each frame with its leaders: for each row, the last row up to it for which `leads` is true.

    The leaders are None if every row leads.

    `leads` sees the frame with the last leader before it on top. Before the first, that is a row of nulls.
    """
    last = None
    for frame in frames:
        rows = pl.concat([frame.clear(1) if last is None else last, frame], how="diagonal")
        leading = rows.select(leads.fill_null(True)).to_series()[1:]
        latest = pl.int_range(1, len(rows), eager=True).set(~leading, 0).cum_max()
        if leading.all():
            last = frame[-1:]
            yield frame, None
        else:
            leaders = rows[latest]
            last = leaders[-1:]
            yield rows[1:], leaders
