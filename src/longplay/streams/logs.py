"""Log files of any kind as one sequence of records in order of time, with markers that move the replay clock."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from xxhash import xxh3_64

from longplay.schemas.columns import Ints
from longplay.schemas.errors import LongplayError
from longplay.schemas.records import Form, Marker
from longplay.schemas.times import NEVER_MS
from longplay.stages.door import Door, Rejected
from longplay.stages.plan import Plan
from longplay.streams.json_lines import JsonLines

BATCH_RECORDS = 4096
_TABLE_SUFFIXES = ".csv", ".tsv", ".parquet"

LogRecord = tuple[Form | None, bytes | None]


class LogPart(Protocol):
    time_ms: Ints
    """Of each record. `NEVER_MS` for one that has no usable time."""

    def read(self, rows: Ints) -> list[LogRecord]: ...

    def place(self, row: int) -> tuple[str, int]:
        """The file and the line that a record came from."""


class Batch(NamedTuple):
    start: int
    """The position of its first record in the log."""
    records: list[LogRecord]
    marker: Marker


class Log:
    def __init__(self, parts: Sequence[LogPart], window_ms: int, now_ms: int) -> None:
        self._parts, self._window_ms, self.now_ms = parts, window_ms, now_ms
        self._edges = np.cumsum([0, *(len(part.time_ms) for part in parts)])
        time_ms = np.concatenate([part.time_ms for part in parts])
        self._order = np.argsort(time_ms, kind="stable")
        self._time_ms = time_ms[self._order]
        self.latest_ms = self._latest_valid_ms()

    def __len__(self) -> int:
        return len(self._order)

    def count_before(self, time_ms: int) -> int:
        """How many events with a usable time are earlier."""
        dated, end = np.searchsorted(self._time_ms, [0, max(time_ms, 0)])
        return int(end - dated)

    def fingerprint(self) -> str:
        """Tells this log from another, so that only the same one is resumed."""
        digest = xxh3_64()
        for start in range(0, len(self), BATCH_RECORDS):
            for _, value in self.read(start, start + BATCH_RECORDS):
                digest.update(b"%d:%b" % (len(value or b""), value or b""))
        return digest.hexdigest()

    def batches(self, start: int = 0, more: bool = False, size: int = BATCH_RECORDS) -> Iterator[Batch]:
        """The last marker closes every impression, unless `more` events are to follow."""
        for first in range(start, max(len(self), start + 1), size):
            stop = min(first + size, len(self))
            if stop < len(self):
                clock_ms = min(int(self._time_ms[stop]), self.latest_ms)
            else:
                clock_ms = self.latest_ms if more else self.latest_ms + self._window_ms + 1
            yield Batch(first, self.read(first, stop), Marker(max(clock_ms, 0), sent=stop))

    def read(self, start: int, stop: int) -> list[LogRecord]:
        rows = self._order[start:stop]
        owners = np.searchsorted(self._edges, rows, side="right") - 1
        records = {n: iter(self._parts[n].read(rows[owners == n] - self._edges[n])) for n in np.unique(owners).tolist()}
        return [next(records[owner]) for owner in owners.tolist()]

    def place(self, position: int) -> tuple[str, int]:
        row = self._order[position]
        owner = int(np.searchsorted(self._edges, row, side="right")) - 1
        return self._parts[owner].place(int(row - self._edges[owner]))

    def _latest_valid_ms(self) -> int:
        """A bad event must move no clock, whatever is wrong with it."""
        door, stop, size = Door(self._window_ms), len(self), 1
        while stop > 0 and self._time_ms[stop - 1] > NEVER_MS:
            start = max(stop - size, 0)
            for position, (form, value) in reversed(list(enumerate(self.read(start, stop), start))):
                try:
                    (door.stream_end if form is Form.STREAM_END else door.impression)(value or b"", self.now_ms)
                except Rejected:
                    continue
                return int(self._time_ms[position])
            stop, size = start, BATCH_RECORDS
        return NEVER_MS


@contextmanager
def open_log(paths: Sequence[Path], plan: Plan, now_ms: int) -> Iterator[Log]:
    """`now_ms` stands for the Kafka timestamp of every record."""
    window_ms = plan.settings.join.window
    tables = [path for path in paths if path.suffix.lower() in _TABLE_SUFFIXES]
    with ExitStack() as files:
        parts: list[LogPart] = []
        for path in paths:
            if not path.is_file():
                raise LongplayError(f"{path} is not a plain file, which a log must be to be sorted. Save it to one.")
            if path not in tables:
                parts.append(JsonLines(path, Door(window_ms), plan.decoder, now_ms, files))
        if tables:
            from longplay.streams.table_log import TableLog  # polars is slow to import

            parts.append(TableLog(tables, plan.settings.log, now_ms + window_ms))
        log = Log(parts, window_ms, now_ms)
        if not len(log):
            raise LongplayError(
                f"There are no events in {', '.join(map(str, paths))}. Check that it is the right file."
            )
        yield log
