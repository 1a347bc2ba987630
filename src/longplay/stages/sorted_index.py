"""A sorted table of whole numbers that grows by batches: the join's index, and a grouping's history.

It is a list of sorted segments, merged as they grow, so a row costs only its own bytes. A segment never
changes, which lets the checkpoint log write each of them once.
"""

from collections.abc import Callable

import numpy as np
from msgspec import Struct, field

from longplay.kernels.compiling import inlined, kernel
from longplay.kernels.searching import lower_bounds
from longplay.schemas.columns import Array, Ints

_MAX_MERGE_ROWS = 1_000_000


class Segment(Struct):
    """A sorted run of rows, and the latest time in any of them."""

    rows: Ints
    latest_ms: int


class SortedIndex(Struct):
    """A table whose rows have `columns` numbers, sorted by the first `keys` of them. Equal rows keep their order."""

    columns: int
    keys: int = 1
    time_column: int = 0
    segments: list[Segment] = field(default_factory=list, name="runs")

    def __len__(self) -> int:
        return sum(len(segment.rows) for segment in self.segments)

    def add(self, rows: Ints) -> None:
        if not len(rows):
            return
        order = np.lexsort(rows[:, : self.keys].T[::-1])
        segment = Segment(rows=rows[order], latest_ms=int(rows[:, self.time_column].max()))
        while self.segments:
            if len(self.segments[-1].rows) > min(2 * len(segment.rows), _MAX_MERGE_ROWS - len(segment.rows)):
                break
            older = self.segments.pop()
            merged = np.empty((len(older.rows) + len(segment.rows), self.columns), np.int64)
            _merge(older.rows, segment.rows, self.keys, merged)
            segment = Segment(rows=merged, latest_ms=max(older.latest_ms, segment.latest_ms))
        self.segments.append(segment)

    def expire(self, before_ms: int) -> None:
        """Frees the segments whose rows are all older. Some old rows stay a while, so a reader must filter by time."""
        self.segments = [segment for segment in self.segments if segment.latest_ms >= before_ms]

    def pop(self, before: int) -> Ints:
        """Removes and returns, in order, the rows whose first number is below `before`."""
        popped = []
        for segment in self.segments:
            if segment.rows[0, 0] < before:
                stop = np.searchsorted(segment.rows[:, 0], before)
                popped.append(segment.rows[:stop])
                segment.rows = segment.rows[stop:]
        self.segments = [segment for segment in self.segments if len(segment.rows)]
        rows = self._stacked(popped)
        return rows[np.argsort(rows[:, 0], kind="stable")] if len(popped) > 1 else rows

    def keep(self, wanted: Callable[[Ints], Array]) -> None:
        """Drops the rows for which `wanted` is false. It is called with the rows of each segment."""
        kept = []
        for segment in self.segments:
            rows = segment.rows[wanted(segment.rows)]
            if len(rows):
                kept.append(Segment(rows=rows, latest_ms=segment.latest_ms))
        self.segments = kept

    def all(self) -> Ints:
        return self._stacked([segment.rows for segment in self.segments])

    def has(self, low: Ints, high: Ints) -> Array:
        """Returns, for each pair of keys, whether some row lies between them, both included."""
        found = np.zeros(len(low), bool)
        for segment in self.segments:
            _, sizes = _spans(segment.rows, low, high)
            found |= sizes > 0
        return found

    def between(self, low: Ints, high: Ints) -> tuple[Ints, Ints]:
        """Returns the rows that lie between each pair of keys, and for each row the number of its pair."""
        rows = []
        pairs = [np.empty(0, np.int64)]
        for segment in self.segments:
            starts, sizes = _spans(segment.rows, low, high)
            pair_of_row = np.repeat(np.arange(len(low)), sizes)
            starts_in_result = np.cumsum(sizes) - sizes
            places = (starts - starts_in_result)[pair_of_row] + np.arange(len(pair_of_row))
            rows.append(segment.rows[places])
            pairs.append(pair_of_row)
        return self._stacked(rows), np.concatenate(pairs)

    def _stacked(self, parts: list[Ints]) -> Ints:
        return np.concatenate([np.empty((0, self.columns), np.int64), *parts])


@inlined
def _below(left: Ints, i: int, right: Ints, j: int, keys: int) -> bool:
    """Returns whether row `i` of `left` sorts before row `j` of `right`."""
    for key in range(keys):
        if left[i, key] != right[j, key]:
            return bool(left[i, key] < right[j, key])
    return False


@kernel
def _merge(older: Ints, newer: Ints, keys: int, merged: Ints) -> None:
    """Merges two sorted tables into `merged`. Of equal rows, the older comes first."""
    i = 0
    j = 0
    for n in range(len(merged)):
        take_newer = i == len(older) or (j < len(newer) and _below(newer, j, older, i, keys))
        for column in range(older.shape[1]):
            merged[n, column] = newer[j, column] if take_newer else older[i, column]
        if take_newer:
            j += 1
        else:
            i += 1


def _spans(rows: Ints, low: Ints, high: Ints) -> tuple[Ints, Ints]:
    """Returns where the rows from each `low` to its `high` start, and how many they are."""
    starts = lower_bounds(rows[:, 0], low[:, 0])
    sizes = np.zeros(len(low), np.int64)
    _search(rows, np.ascontiguousarray(low), np.ascontiguousarray(high), starts, sizes)
    return starts, sizes


@kernel
def _search(rows: Ints, low: Ints, high: Ints, starts: Ints, sizes: Ints) -> None:
    """Narrows `starts`, which go by the first number alone, and fills `sizes`. For most pairs of keys, none fits."""
    keys = low.shape[1]
    for n in range(len(low)):
        start = starts[n]
        if start == len(rows) or rows[start, 0] > high[n, 0]:
            continue
        stop = len(rows)
        while start < stop:
            middle = (start + stop) // 2
            if _below(rows, middle, low, n, keys):
                start = middle + 1
            else:
                stop = middle
        starts[n] = start
        if start < len(rows) and not _below(high, n, rows, start, keys):
            stop = len(rows)
            while start < stop:
                middle = (start + stop) // 2
                if _below(high, n, rows, middle, keys):
                    stop = middle
                else:
                    start = middle + 1
            sizes[n] = start - starts[n]
