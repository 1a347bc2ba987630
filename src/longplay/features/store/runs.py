"""A run is a sorted piece of a table. It never changes, so a checkpoint writes it once and any thread can read it."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from msgspec import Struct

from longplay.schemas.columns import Array, Ints, Selection, offsets_of
from longplay.schemas.lists import WordLists

NUMBER_BITS = 15
"""A stored row is two words. The first has its time above its number, and the second is its value."""
MAX_NUMBER = (1 << NUMBER_BITS) - 1
REMOVED = 0
"""The number of a row that ends all the earlier rows of its key."""


class TimedRows(NamedTuple):
    """Rows that are each in effect from some time on. The rows of one key are in order of time."""

    key: Ints
    time_ms: Ints
    number: Ints
    """The seconds of a play, or one more than a cluster's number or than the count of some features."""
    value: Ints
    """The item of a play. In a run, a row that has content says here where that starts."""
    content: WordLists | None = None
    """The features of an item or a user, and then their short text."""

    @classmethod
    def removing(cls, keys: Ints, time_ms: int, with_content: bool) -> Self:
        zeros = np.zeros(len(keys), np.int64)
        content = WordLists.of([b""] * len(keys)) if with_content else None
        return cls(key=keys, time_ms=zeros + time_ms, number=zeros + REMOVED, value=zeros, content=content)

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        contents = [part.content for part in parts if part.content is not None]
        return cls(
            key=np.concatenate([part.key for part in parts]),
            time_ms=np.concatenate([part.time_ms for part in parts]),
            number=np.concatenate([part.number for part in parts]),
            value=np.concatenate([part.value for part in parts]),
            content=WordLists.concat(contents) if contents else None,
        )

    def where(self, rows: Selection) -> Self:
        return type(self)(
            key=self.key[rows],
            time_ms=self.time_ms[rows],
            number=self.number[rows],
            value=self.value[rows],
            content=None if self.content is None else self.content[rows],
        )

    def by_key(self) -> Self:
        return self.where(np.argsort(self.key, kind="stable"))


class Retention(NamedTuple):
    """This says which rows a reader can still need."""

    from_ms: int
    """No reader asks about an earlier time."""
    rows: int
    """A reader takes at most so many rows of a key: the latest that are in effect."""
    after_ms: int
    """Rows up to this time have expired."""

    def trimmed(self, rows: TimedRows, is_oldest: bool) -> TimedRows:
        """Drops what no reader needs from rows that are sorted by key. `is_oldest` says that no row precedes them."""
        if not len(rows.key):
            return rows
        starts = key_starts(rows.key)
        place = np.arange(len(rows.key))
        is_in_effect = rows.time_ms <= self.from_ms
        first_read = starts + np.add.reduceat(is_in_effect, starts, dtype=np.int64) - self.rows
        last_removal = np.maximum.reduceat(np.where(is_in_effect & (rows.number == REMOVED), place, -1), starts)
        first_needed = np.maximum(first_read, last_removal + is_oldest)
        is_needed = place >= np.repeat(first_needed, np.diff(starts, append=len(place)))
        is_needed &= rows.time_ms > self.after_ms
        return rows if is_needed.all() else rows.where(is_needed)


class Run(Struct, dict=True):
    """One or more rows, sorted by key, with an index. All arrays are signed, which keeps them from being coded."""

    keys: Ints
    """Each key beside the number of its first row. One more entry has the number of rows."""
    buckets: Ints
    """Where the keys start that have each value of the top bits, counted from the lowest key."""
    shift: int
    rows: Ints
    content: Ints | None

    @classmethod
    def of(cls, rows: TimedRows) -> Self:
        starts = key_starts(rows.key)
        keys = np.zeros((len(starts) + 1, 2), np.int64)
        keys[:-1, 0] = rows.key[starts]
        keys[:-1, 1] = starts
        keys[-1, 1] = len(rows.key)
        above_lowest = (keys[:-1, 0] - keys[0, 0]).view(np.uint64)
        shift = min(max(int(above_lowest[-1]).bit_length() - len(starts).bit_length() + 1, 0), 63)
        buckets = offsets_of(np.bincount((above_lowest >> np.uint64(shift)).view(np.int64)))
        value = rows.value
        content = None
        if rows.content is not None:
            value = rows.content.offsets[:-1]
            content = rows.content.words.view(np.int64).copy()
        stored = np.column_stack([rows.time_ms << NUMBER_BITS | rows.number, value])
        return cls(keys=keys, buckets=buckets, shift=shift, rows=stored, content=content)

    @property
    def size(self) -> int:
        """About how many words it has."""
        return self.rows.size + (0 if self.content is None else len(self.content))

    @cached_property
    def addresses(self) -> tuple[int, ...]:
        """Its row in a table's directory: see `reading`."""
        lowest = int(self.keys[0, 0])
        highest = int(self.keys[-2, 0])
        content = 0 if self.content is None else self.content.ctypes.data
        arrays = self.buckets.ctypes.data, self.keys.ctypes.data, self.rows.ctypes.data, content
        return lowest, highest, self.shift, *arrays

    def unpacked(self) -> TimedRows:
        rows = _timed_rows(np.repeat(self.keys[:-1, 0], np.diff(self.keys[:, 1])), self.rows)
        if self.content is None:
            return rows
        offsets = np.append(rows.value, len(self.content))
        return rows._replace(content=WordLists(words=self.content.view(np.uint64), offsets=offsets))

    def last_rows(self) -> TimedRows:
        """Returns the last row of each key, without its content."""
        return _timed_rows(self.keys[:-1, 0], self.rows[self.keys[1:, 1] - 1])


def _timed_rows(key: Ints, stored: Ints) -> TimedRows:
    return TimedRows(key=key, time_ms=stored[:, 0] >> NUMBER_BITS, number=stored[:, 0] & MAX_NUMBER, value=stored[:, 1])


def key_starts(keys: Ints) -> Ints:
    """Returns where each key starts among one or more that are sorted.

    >>> key_starts(np.array([3, 3, 5, 8, 8])).tolist()
    [0, 2, 3]
    """
    is_first: Array = np.ones(len(keys), bool)
    is_first[1:] = keys[1:] != keys[:-1]
    return np.flatnonzero(is_first)
