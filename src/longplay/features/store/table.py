"""A table of timed rows by key, as a log-structured merge tree.

New rows make a small run, and runs are merged as they grow. So a checkpoint writes about what has changed. The keys
are split into ranges that have runs of their own, which bounds the memory that one merge takes. Nothing that a reader
finds depends on how the rows lie in runs.
"""

from collections.abc import Callable
from functools import cached_property
from itertools import pairwise

import numpy as np
from msgspec import Struct, field

from longplay.features.store.abbreviations import Abbreviations
from longplay.features.store.reading import DIRECTORY_COLUMNS
from longplay.features.store.runs import REMOVED, Retention, Run, TimedRows, key_starts
from longplay.schemas.columns import Ints, is_in
from longplay.schemas.times import Duration

_LOWEST_KEY = -(2**63)
_GROWTH = 4
"""A run is at least so many times the size of the next."""
_SMALLEST_RUN = 2**10
_RECENT_FOR_EACH_RANGE = 2**13
"""The recent runs are shared out once they have so many words for each range."""
_LARGEST_RANGE = 2**20
_LOWER_SHARE = 0.4
"""A range is split unevenly, so that the ranges come to merge at different times."""
_SWEEP_EVERY_MS = int(Duration("1d"))


class KeyRange(Struct):
    """The keys from `lowest_key` up to those of the next range. Its runs are in order of age, the oldest first."""

    lowest_key: int
    runs: list[Run] = []

    def sweeps_by(self, time_ms: int) -> int:
        """Counts the sweeps that are due by a time. Each range has its own time of day."""
        return (time_ms + self.lowest_key) // _SWEEP_EVERY_MS


class TimedTable(Struct, dict=True):
    recent: list[Run] = []
    """The newest runs, which have keys of all ranges."""
    ranges: list[KeyRange] = field(default_factory=lambda: [KeyRange(_LOWEST_KEY)])
    latest_ms: int = 0
    swept_ms: int = 0
    version: int = 0
    """This changes whenever the runs do."""
    abbreviations: Abbreviations = field(default_factory=Abbreviations)
    """The texts in the rows' content are shortened with these."""

    @cached_property
    def directory(self) -> Ints:
        """What a kernel needs to read the table. It is valid until the table changes: see `reading`."""
        ranges = []
        runs: list[tuple[int, ...]] = []
        for each in self.ranges:
            first_run = len(self.ranges) + len(runs)
            runs += [run.addresses for run in reversed(each.runs + self.recent)]
            ranges.append((each.lowest_key, first_run, len(self.ranges) + len(runs)))
        directory = np.zeros((len(ranges) + len(runs), DIRECTORY_COLUMNS), np.int64)
        directory[: len(ranges), :3] = ranges
        if runs:
            directory[len(ranges) :] = runs
        return directory

    @property
    def is_empty(self) -> bool:
        return len(self.directory) == len(self.ranges)

    @property
    def most_keys(self) -> int:
        """It has no more keys than this."""
        return sum(len(run.keys) - 1 for run in self._runs())

    def add(self, rows: TimedRows, retention: Retention) -> None:
        """Adds rows that are in order of time. None takes effect before a row that was added earlier."""
        if not len(rows.key):
            return
        rows = rows._replace(time_ms=np.maximum.accumulate(np.maximum(rows.time_ms, self.latest_ms)))
        self.latest_ms = int(rows.time_ms[-1])
        self.recent = _with_rows(self.recent, rows.by_key(), retention, may_be_oldest=False)
        if sum(run.size for run in self.recent) > _RECENT_FOR_EACH_RANGE * len(self.ranges):
            self._share_out_recent(retention)
        self._note_change()

    def sweep(self, retention: Retention) -> None:
        """Merges each range once a day, so that what has expired or been replaced is gone even if no row is added."""
        before_ms = self.swept_ms
        self.swept_ms = max(before_ms, retention.from_ms)
        due = [each.lowest_key for each in self.ranges if each.sweeps_by(self.swept_ms) > each.sweeps_by(before_ms)]
        if due:
            self._merge_ranges(retention, lambda each: each.lowest_key in due)

    def trim(self, retention: Retention) -> None:
        """Drops now all that no reader needs, where merges would do so at times that depend on the batches."""
        self._merge_ranges(retention, lambda _: True)

    def delete(self, keys: Ints) -> None:
        """Deletes all rows of these keys at once, whatever their time. The keys must be sorted."""
        self.recent = _without(self.recent, keys)
        for each in self.ranges:
            each.runs = _without(each.runs, keys)
        self._note_change()

    def keys_by_age(self, after_ms: int) -> Ints:
        """Returns the keys whose last row is no removal and is later than `after_ms`, the least recent first."""
        if self.is_empty:
            return np.empty(0, np.int64)
        rows = TimedRows.concat([run.last_rows() for run in self._runs()]).by_key()
        last = rows.where(np.append(key_starts(rows.key)[1:], len(rows.key)) - 1)
        alive = last.where((last.number != REMOVED) & (last.time_ms > after_ms))
        return alive.key[np.argsort(alive.time_ms, kind="stable")]

    def _runs(self) -> list[Run]:
        """Returns all runs. Of two that may have the same key, the older comes first."""
        return [run for each in self.ranges for run in each.runs] + self.recent

    def _note_change(self) -> None:
        self.version += 1
        self.__dict__.pop("directory", None)

    def _merge_ranges(self, retention: Retention, is_due: Callable[[KeyRange], bool]) -> None:
        if self.is_empty:
            return
        self._share_out_recent(retention)
        for each in filter(is_due, self.ranges):
            if each.runs:
                each.runs = _as_runs(_merged([run.unpacked() for run in each.runs], retention, is_oldest=True))
        self.ranges = [part for each in self.ranges for part in _split(each)]
        self._note_change()

    def _share_out_recent(self, retention: Retention) -> None:
        if not self.recent:
            return
        rows = _merged([run.unpacked() for run in self.recent], retention, is_oldest=False)
        edges = np.searchsorted(rows.key, [each.lowest_key for each in self.ranges]).tolist()
        ranges = []
        for each, (start, stop) in zip(self.ranges, pairwise([*edges, len(rows.key)]), strict=True):
            if start < stop:
                each.runs = _with_rows(each.runs, rows.where(slice(start, stop)), retention, may_be_oldest=True)
            ranges += _split(each)
        self.ranges = ranges
        self.recent = []


def _with_rows(runs: list[Run], rows: TimedRows, retention: Retention, may_be_oldest: bool) -> list[Run]:
    """Returns the runs with one more, of these sorted rows and of the runs that are not much larger."""
    size = 2 * len(rows.key) + (0 if rows.content is None else len(rows.content.words))
    kept = list(runs)
    parts = [rows]
    while kept and kept[-1].size < max(_GROWTH * size, _SMALLEST_RUN):
        size += kept[-1].size
        parts.insert(0, kept.pop().unpacked())
    return kept + _as_runs(_merged(parts, retention, is_oldest=may_be_oldest and not kept))


def _merged(parts: list[TimedRows], retention: Retention, is_oldest: bool) -> TimedRows:
    rows = parts[0] if len(parts) == 1 else TimedRows.concat(parts).by_key()
    return retention.trimmed(rows, is_oldest)


def _as_runs(rows: TimedRows) -> list[Run]:
    return [Run.of(rows)] if len(rows.key) else []


def _split(keys: KeyRange) -> list[KeyRange]:
    """Splits a range that has become one large run, into as many as it takes."""
    if len(keys.runs) != 1 or keys.runs[0].size <= _LARGEST_RANGE or len(keys.runs[0].keys) <= 2:
        return [keys]
    [run] = keys.runs
    key, first_row = run.keys[max(int(_LOWER_SHARE * (len(run.keys) - 1)), 1)].tolist()
    rows = run.unpacked()
    lower = KeyRange(keys.lowest_key, _as_runs(rows.where(slice(0, first_row))))
    upper = KeyRange(key, _as_runs(rows.where(slice(first_row, None))))
    return _split(lower) + _split(upper)


def _without(runs: list[Run], keys: Ints) -> list[Run]:
    kept = []
    for run in runs:
        if is_in(keys, run.keys[:-1, 0]).any():
            rows = run.unpacked()
            kept += _as_runs(rows.where(~is_in(rows.key, keys)))
        else:
            kept.append(run)
    return kept
