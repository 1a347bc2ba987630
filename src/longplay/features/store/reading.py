"""Kernels read a `TimedTable` through these functions.

A table has hundreds of arrays, and handing each to a kernel would cost more than a decision does. So a kernel gets one
directory of their addresses. That has a row for each range of keys, and then one for each run that a range must look
in, the newest first. The table keeps the arrays alive, and must not change during the call.
"""

import numpy as np

from longplay.features.store.runs import MAX_NUMBER, NUMBER_BITS, REMOVED
from longplay.kernels.compiling import inlined, kernel, number_at, prefetch_at
from longplay.schemas.columns import Ints
from longplay.schemas.lists import WORD_BYTES

DIRECTORY_COLUMNS = 7
ROW_BYTES = 2 * WORD_BYTES
_FEWEST_TO_FETCH_AHEAD = 12
"""A table with fewer rows in its directory fits the processor's cache."""

# The columns of a range.
_LOWEST_KEY = 0
_FIRST_RUN = 1
_STOP_RUN = 2

# The columns of a run, after its lowest key.
_HIGHEST_KEY = 1
_SHIFT = 2
_BUCKETS = 3
_KEYS = 4
_ROWS = 5
_CONTENT = 6


@inlined
def time_of(row: int) -> int:
    return number_at(row) >> NUMBER_BITS


@inlined
def number_of(row: int) -> int:
    return number_at(row) & MAX_NUMBER


@inlined
def value_of(row: int) -> int:
    return number_at(row + WORD_BYTES)


@inlined
def runs_of(directory: Ints, key: int) -> tuple[int, int]:
    """Returns where the runs that may have this key start and stop in the directory."""
    low = 0
    high = directory[0, _FIRST_RUN]
    while high - low > 1:
        middle = (low + high) >> 1
        is_below = key < directory[middle, _LOWEST_KEY]
        low = low if is_below else middle
        high = middle if is_below else high
    return directory[low, _FIRST_RUN], directory[low, _STOP_RUN]


@inlined
def _bucket_of(directory: Ints, run: int, key: int) -> int:
    """Returns the address of a key's bucket in a run, or 0 if the key lies outside that."""
    if key < directory[run, _LOWEST_KEY] or key > directory[run, _HIGHEST_KEY]:
        return 0
    bucket = (np.uint64(key) - np.uint64(directory[run, _LOWEST_KEY])) >> np.uint64(directory[run, _SHIFT])
    return directory[run, _BUCKETS] + WORD_BYTES * np.int64(bucket)  # type: ignore[no-any-return]


@inlined
def fetch_ahead(directory: Ints, keys: Ints, room: Ints) -> None:
    """Starts to bring these keys' rows in their oldest, largest runs into the cache. It changes no result.

    A look-up waits for memory three times in turn. Taking each step for all the keys at once lets those waits overlap.
    `room` has two columns of scratch for each key.
    """
    if len(directory) < _FEWEST_TO_FETCH_AHEAD:
        return
    for n in range(len(keys)):
        first_run, stop_run = runs_of(directory, keys[n])
        room[n, 0] = stop_run - 1
        room[n, 1] = _bucket_of(directory, stop_run - 1, keys[n]) if first_run < stop_run else 0
        prefetch_at(room[n, 1])
    for n in range(len(keys)):
        if room[n, 1]:
            room[n, 1] = directory[room[n, 0], _KEYS] + ROW_BYTES * number_at(room[n, 1])
            prefetch_at(room[n, 1])
            prefetch_at(room[n, 1] + 3 * ROW_BYTES)
    for n in range(len(keys)):
        if room[n, 1]:
            prefetch_at(directory[room[n, 0], _ROWS] + ROW_BYTES * value_of(room[n, 1]))
            prefetch_at(directory[room[n, 0], _ROWS] + ROW_BYTES * (value_of(room[n, 1]) + 2))


@inlined
def rows_in_effect(directory: Ints, run: int, key: int, time_ms: int) -> tuple[int, int]:
    """Returns the addresses at which one run's rows of this key start, and at which those up to this time stop."""
    bucket = _bucket_of(directory, run, key)
    if not bucket:
        return 0, 0
    entry = directory[run, _KEYS] + ROW_BYTES * number_at(bucket)
    while number_at(entry) < key:
        entry += ROW_BYTES
    if number_at(entry) != key:
        return 0, 0
    rows = directory[run, _ROWS]
    start = value_of(entry)
    low = start
    high = value_of(entry + ROW_BYTES)
    if time_of(rows + ROW_BYTES * (high - 1)) <= time_ms:
        low = high
    while low < high:
        middle = (low + high) >> 1
        if time_of(rows + ROW_BYTES * middle) <= time_ms:
            low = middle + 1
        else:
            high = middle
    return rows + ROW_BYTES * start, rows + ROW_BYTES * low


@inlined
def latest_row(directory: Ints, key: int, time_ms: int) -> tuple[int, int]:
    """Returns the address of the row that is in effect for a key, or 0 if there is none, and then its run."""
    first_run, stop_run = runs_of(directory, key)
    for run in range(first_run, stop_run):
        start, stop = rows_in_effect(directory, run, key, time_ms)
        if start < stop:
            row = stop - ROW_BYTES
            return row if number_of(row) != REMOVED else 0, run
    return 0, 0


@inlined
def features_in_effect(directory: Ints, key: int, time_ms: int) -> tuple[int, int]:
    """Returns the address of an item's or a user's features, or 0 if the catalogue lacks it, and then their count."""
    row, run = latest_row(directory, key, time_ms)
    if not row:
        return 0, 0
    return directory[run, _CONTENT] + WORD_BYTES * value_of(row), number_of(row) - 1


@kernel
def find_texts(directory: Ints, keys: Ints, time_ms: Ints, addresses: Ints) -> None:
    """Fills in the address of each key's short text in the catalogue, or 0 for a key that it lacks."""
    for n in range(len(keys)):
        address, count = features_in_effect(directory, keys[n], time_ms[n])
        addresses[n] = address + WORD_BYTES * count


@kernel
def find_latest(directory: Ints, keys: Ints, at_ms: int, time_ms: Ints, numbers: Ints) -> None:
    """Fills in the time and the number of each key's row that is in effect. Both stay 0 for a key that has none."""
    for n in range(len(keys)):
        row, _ = latest_row(directory, keys[n], at_ms)
        if row:
            time_ms[n] = time_of(row)
            numbers[n] = number_of(row)
