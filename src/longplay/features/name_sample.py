"""One impression in 256 carries the names of its features to the learners, which otherwise see only hashes."""

from collections.abc import Callable, Iterable

import numpy as np

from longplay.features.names import sent_names
from longplay.schemas.columns import Categories, Ints
from longplay.schemas.events import Features
from longplay.schemas.impressions import Impressions, SentName, SentNames

ONE_IN = 256
MOST_BYTES = 4096
"""The most that one impression's names take in a record."""
_BYTES_BESIDE_NAME = 8
_MIX = np.uint64(0x9E3779B97F4A7C15)


def sampled_names(impressions: Impressions, read: Callable[[int], Iterable[Features]]) -> Categories[SentNames] | None:
    """Returns the column `Impressions.sent_names`. `read` gives the features of a row's context and shown item."""
    rows = np.flatnonzero(_draws(impressions) % ONE_IN == 0)
    return _with_names(impressions, rows, [()] * len(rows), map(read, rows.tolist()))


def with_more_names(
    impressions: Impressions, read: Callable[[Ints], Iterable[Iterable[Features]]]
) -> Categories[SentNames] | None:
    """Returns the same column with the names of more features. `read` gives those for each row of the sample."""
    column = impressions.sent_names
    if column is None:
        return None
    rows = np.flatnonzero(column.codes >= 0)
    return _with_names(impressions, rows, [column.values[code] for code in column.codes[rows].tolist()], read(rows))


def packed_bytes(names: SentNames) -> int:
    return sum(len(each.name.encode()) + _BYTES_BESIDE_NAME for each in names)


def _with_names(
    impressions: Impressions, rows: Ints, known: list[SentNames], added: Iterable[Iterable[Features]]
) -> Categories[SentNames] | None:
    if not len(rows):
        return None
    cells = []
    for row, own, sets in zip(rows.tolist(), known, added, strict=True):
        names = tuple(sorted({*own, *(name for features in sets for name in sent_names(features))}))
        cells.append(names if packed_bytes(names) <= MOST_BYTES else _some_of(names, _draws(impressions).item(row)))
    found = Categories.of(cells)
    codes = np.full(len(impressions), -1, np.int32)
    codes[rows] = found.codes
    return Categories(codes=codes, values=found.values)


def _some_of(names: SentNames, draw: int) -> SentNames:
    """Returns as many as fit. Each impression starts at another, so that in time a learner hears of all."""
    start = draw // ONE_IN % len(names)
    kept: list[SentName] = []
    room = MOST_BYTES
    for name in names[start:] + names[:start]:
        if (size := packed_bytes((name,))) <= room:
            kept.append(name)
            room -= size
    return tuple(kept)


def _draws(impressions: Impressions) -> Ints:
    """Returns a hash of each impression, which is the same in any batch."""
    mixed = (impressions.user_hash ^ impressions.time_ms).view(np.uint64) * _MIX
    mixed = (mixed ^ mixed >> np.uint64(32) ^ impressions.item_hash.view(np.uint64)) * _MIX
    return np.asarray(mixed >> np.uint64(32), np.int64)
