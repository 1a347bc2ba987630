"""Works out how much each user has listened to what each candidate has: its id, its cluster and its categories.

These are the card and genre affinities of Dragone et al. (figure 3). The columns are in groups of the `MEASURES`:
one group for all the user's listening, one for the item, one for its cluster, and one for each category.
"""

from typing import NamedTuple

import numpy as np

from longplay.features.scan import CANDIDATE, MAGNITUDE
from longplay.features.store.reading import (
    ROW_BYTES,
    features_in_effect,
    fetch_ahead,
    latest_row,
    number_of,
    rows_in_effect,
    runs_of,
    time_of,
    value_of,
)
from longplay.features.store.runs import REMOVED
from longplay.kernels.compiling import exclusive_kernel, inlined, number_at, prefetch_at
from longplay.schemas.columns import Array, Floats, Ints
from longplay.schemas.history import MEASURES, WHOLE_PLAY_S
from longplay.schemas.lists import WORD_BYTES, WordLists
from longplay.schemas.store_settings import MAX_PLAYS

GROUPS = "all", "item", "cluster"
_ALL, _ITEM, _CLUSTER = range(3)
_FIRST_CATEGORY = len(GROUPS)
_MEASURES = len(MEASURES)
_HALF_LIVES_KEPT = 14
"""In the recent measures a play's weight halves so many times while it is kept. That is every two days by default."""
_MOST_VALUES = 30
"""So many of a played item's values of the categories count. Only lists can give it more."""
_SLOTS_FOR_EACH_PLAY = 64
_ROWS_AT_ONCE = 256
_MIX = np.uint64(0x9E3779B97F4A7C15)

# The columns of the scratch table of plays.
_PLAYED = 0
_SECONDS = 1
_TIME = 2
_FEATURES = 3
_COUNT = 4
_ITS_CLUSTER = 5

# The columns of the scratch table of entries.
_KEY = 0
_SLOT = 1


class _PlaySums(NamedTuple):
    """The sums over some plays."""

    seconds: float
    recent_seconds: float
    capped: float
    """The seconds, of which each play gives `WHOLE_PLAY_S` at most."""
    recent_capped: float


_plays = np.empty((MAX_PLAYS, 6), np.int64)
_slots = np.zeros(_SLOTS_FOR_EACH_PLAY * MAX_PLAYS, np.uint16)
"""A hash table of what one user has played. A slot has the number of an entry, or 0, as all have between users."""
_entries = np.empty((len(_slots) // 2 + 1, 2), np.int64)
"""The key and the slot of each entry. They count from 1."""
_sums = np.empty((len(_entries), len(_PlaySums._fields)))
"""The `_PlaySums` of each entry."""
SCRATCH = _plays, _slots, _sums, _entries


class HistorySource(NamedTuple):
    """The settings of history, and the directories of the tables that it is made from."""

    most_plays: int
    keep_ms: int
    categories: Ints
    """The keys of the names of the categories."""
    plays: Ints
    items: Ints
    user_clusters: Ints
    item_clusters: Ints


def fill_affinities(
    source: HistorySource, features: WordLists, user_hashes: Ints, time_ms: Ints, first: Ints, values: Array
) -> Ints:
    """Fills in `values`, which starts as zeros and has a row for each candidate. Returns each user's cluster."""
    clusters = np.empty(len(user_hashes), np.int64)
    words = features.words.view(np.int64)
    for start in range(0, len(clusters), _ROWS_AT_ONCE):  # the kernel keeps Python's lock, for its scratch arrays
        stop = min(start + _ROWS_AT_ONCE, len(clusters))
        rows = start, stop, words, features.offsets, user_hashes, time_ms, first
        affinities_into(*source, *rows, *SCRATCH, values, clusters)
    return clusters


@inlined
def _cluster(clusters: Ints, key: int, time_ms: int, keep_ms: int) -> int:
    row, _ = latest_row(clusters, key, time_ms)
    return number_of(row) - 1 if row and time_of(row) > time_ms - keep_ms else -1


@inlined
def _cluster_key(cluster: int) -> int:
    """Returns a word that no id and no category has."""
    return cluster << 2 | MAGNITUDE


@inlined
def _group_of(word: int, categories: Ints) -> int:
    """Returns the group of columns of a feature that is a value of one of the categories, or else 0."""
    if word & (MAGNITUDE | CANDIDATE):
        return 0
    name = np.int64(np.uint64(word) >> np.uint64(32))
    for n in range(len(categories)):
        if name == categories[n]:
            return _FIRST_CATEGORY + n
    return 0


@inlined
def _read_plays(table: Ints, user: int, time_ms: int, most: int, keep_ms: int, plays: Ints) -> int:
    """Copies the user's plays that count, the latest first, and returns their number."""
    count = 0
    first_run, stop_run = runs_of(table, user)
    for run in range(first_run, stop_run):
        start, stop = rows_in_effect(table, run, user, time_ms)
        for row in range(stop - ROW_BYTES, start - ROW_BYTES, -ROW_BYTES):
            if count == most or number_of(row) == REMOVED or time_of(row) <= time_ms - keep_ms:
                return count
            plays[count, _PLAYED] = value_of(row)
            plays[count, _SECONDS] = number_of(row)
            plays[count, _TIME] = time_of(row)
            count += 1
    return count


@inlined
def _slot(slots: Array, entries: Ints, key: int) -> int:
    """Returns the key's slot, or else the free one that it would take. The number of slots is a power of two."""
    slot = np.uint64(key) * _MIX >> np.uint64(40) & np.uint64(len(slots) - 1)
    while slots[slot] and entries[slots[slot], _KEY] != key:
        slot = (slot + np.uint64(1)) & np.uint64(len(slots) - 1)
    return slot  # type: ignore[return-value]


@inlined
def _add(slots: Array, entries: Ints, sums: Floats, count: int, key: int, play: _PlaySums) -> int:
    """Adds a play to the sums of one key. Returns the new `count` of the entries."""
    slot = _slot(slots, entries, key)
    if not slots[slot]:
        count += 1
        slots[slot] = count
        entries[count, _KEY] = key
        entries[count, _SLOT] = slot
        for n in range(len(play)):
            sums[count, n] = 0.0
    entry = slots[slot]
    sums[entry, 0] += play.seconds
    sums[entry, 1] += play.recent_seconds
    sums[entry, 2] += play.capped
    sums[entry, 3] += play.recent_capped
    return count


@inlined
def _play_sums(sums: Floats, entry: int) -> _PlaySums:
    return _PlaySums(
        seconds=sums[entry, 0], recent_seconds=sums[entry, 1], capped=sums[entry, 2], recent_capped=sums[entry, 3]
    )


@inlined
def _measure(values: Array, group: int, own: _PlaySums, total: _PlaySums) -> None:
    """Writes one group of a candidate's columns. Of the values of a list, the one with the highest share counts."""
    column = _MEASURES * group
    time = np.log(np.float32(1 + own.seconds / 60))
    share = np.float32(own.capped / total.capped)
    recent_share = np.float32(own.recent_capped / total.recent_capped)
    if (share, recent_share, time) > (values[column + 1], values[column + 3], values[column]):
        values[column] = time
        values[column + 1] = share
        values[column + 2] = np.log(np.float32(1 + own.recent_seconds / 60))
        values[column + 3] = recent_share
        values[column + 4] = np.log(np.float32(1 + own.capped / WHOLE_PLAY_S))


@exclusive_kernel
def affinities_into(
    most_plays: int,
    keep_ms: int,
    categories: Ints,
    play_table: Ints,
    items: Ints,
    user_clusters: Ints,
    item_clusters: Ints,
    start: int,
    stop: int,
    words: Ints,
    offsets: Ints,
    user_hashes: Ints,
    times_ms: Ints,
    first: Ints,
    plays: Ints,
    all_slots: Array,
    sums: Floats,
    entries: Ints,
    values: Array,
    clusters: Ints,
) -> None:
    next_row = start
    while next_row < stop:
        # Rows of one user and time, such as the shelves of a page, share steps 1 and 2.
        first_row = next_row
        user = user_hashes[first_row]
        time_ms = times_ms[first_row]
        cluster = _cluster(user_clusters, user, time_ms, keep_ms)
        while next_row < stop and user_hashes[next_row] == user and times_ms[next_row] == time_ms:
            clusters[next_row] = cluster
            next_row += 1
        play_count = _read_plays(play_table, user, time_ms, most_plays, keep_ms, plays)
        if not play_count:
            continue

        # 1. Look up the items that were played. In a loop of their own, the waits for memory overlap.
        fetch_ahead(items, plays[:play_count, _PLAYED], plays[:, _FEATURES:])
        for play in range(play_count):
            address, count = features_in_effect(items, plays[play, _PLAYED], time_ms)
            prefetch_at(address)
            prefetch_at(address + WORD_BYTES * (count - 1))
            plays[play, _FEATURES] = address
            plays[play, _COUNT] = count if len(categories) else 0
            plays[play, _ITS_CLUSTER] = _cluster(item_clusters, plays[play, _PLAYED], time_ms, keep_ms)

        # 2. Add up the listening to each item, cluster and value of a category.
        size = _SLOTS_FOR_EACH_PLAY
        while size < _SLOTS_FOR_EACH_PLAY * play_count:
            size *= 2
        slots = all_slots[:size]
        taken = 0
        total = _PlaySums(seconds=0.0, recent_seconds=0.0, capped=0.0, recent_capped=0.0)
        for play in range(play_count):
            seconds = float(plays[play, _SECONDS])
            capped = min(seconds, WHOLE_PLAY_S)
            weight = np.exp2((plays[play, _TIME] - time_ms) * _HALF_LIVES_KEPT / keep_ms)
            own = _PlaySums(
                seconds=seconds, recent_seconds=weight * seconds, capped=capped, recent_capped=weight * capped
            )
            total = _PlaySums(
                seconds=total.seconds + own.seconds,
                recent_seconds=total.recent_seconds + own.recent_seconds,
                capped=total.capped + own.capped,
                recent_capped=total.recent_capped + own.recent_capped,
            )
            taken = _add(slots, entries, sums, taken, plays[play, _PLAYED], own)
            if plays[play, _ITS_CLUSTER] >= 0:
                taken = _add(slots, entries, sums, taken, _cluster_key(plays[play, _ITS_CLUSTER]), own)
            counted = 0
            for n in range(plays[play, _COUNT]):
                word = number_at(plays[play, _FEATURES] + WORD_BYTES * n)
                if counted < _MOST_VALUES and _group_of(word, categories):
                    taken = _add(slots, entries, sums, taken, word, own)
                    counted += 1

        # 3. Give each candidate the sums of what it has.
        for row in range(first_row, next_row):
            candidate = first[row] - 1
            if first[row] < first[row + 1]:
                _measure(values[first[row]], _ALL, total, total)
            for at in range(offsets[row], offsets[row + 1]):
                word = words[np.uint64(at)]
                group = _group_of(word, categories)
                if word & CANDIDATE:
                    candidate += 1
                    group = _ITEM
                    for n in range(_MEASURES):
                        values[candidate, _MEASURES * _ALL + n] = values[first[row], _MEASURES * _ALL + n]
                    cluster = _cluster(item_clusters, word, time_ms, keep_ms)
                    entry = slots[_slot(slots, entries, _cluster_key(cluster))]
                    if entry:
                        _measure(values[candidate], _CLUSTER, _play_sums(sums, entry), total)
                if group and candidate >= first[row]:
                    entry = slots[_slot(slots, entries, word)]
                    if entry:
                        _measure(values[candidate], group, _play_sums(sums, entry), total)
        for n in range(1, taken + 1):
            slots[entries[n, _SLOT]] = 0
