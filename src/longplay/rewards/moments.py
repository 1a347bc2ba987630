"""Running μ, σ, γ and ranks of listening time for each co-cluster, with a half-life and shrinkage."""

from typing import NamedTuple, Protocol, Self

import numpy as np
from msgspec import Struct

from longplay.kernels.compiling import inlined, kernel
from longplay.schemas.columns import Floats, Ints

UNKNOWN = -1
"""The cluster of a user or item that has none. As an index it picks the table's margin."""

_WEIGHT, _MEAN, _VARIANCE, _TIME, _RANKS = range(5)
_BINS = 160
_BINS_PER_DOUBLING = 8
_SHORTEST_S = 0.125
"""From `_RANKS` on, a cell has the rank of a stream in each bin. The bins are 9% wide, and reach 36 hours."""

_Found = tuple[float, float, float]


class Memory(Protocol):
    """The settings of `[moments]`: how fast a cell forgets, and how many streams its prior is worth."""

    @property
    def half_life(self) -> int: ...

    @property
    def prior_streams(self) -> float: ...


class Moments(NamedTuple):
    """The listening time of a group's streams, without unplayed impressions. NaN before the very first stream."""

    mean_s: Floats
    std_s: Floats
    rank: Floats = np.array(np.nan)
    """The share of the group's streams that are shorter than this impression's, and half of those as long."""

    @property
    def gamma(self) -> Floats:
        """The rate of the exponential distribution that fits best."""
        return 1 / self.mean_s


class MomentTable(Struct):
    """A cell for each co-cluster. The last row pools all users, and the last column all items."""

    cells: Floats

    @classmethod
    def empty(cls, users: int = 0, items: int = 0) -> Self:
        return cls(np.zeros((users + 1, items + 1, _RANKS + _BINS)))

    @property
    def last_stream_ms(self) -> int:
        """The time of the last stream, or 0 before the first."""
        return int(self.cells[UNKNOWN, UNKNOWN, _TIME])

    def observe(self, users: Ints, items: Ints, time_ms: Ints, listen_s: Floats, settings: Memory) -> Moments:
        """For each impression in turn, look up its moments, and only then add its stream to them."""
        return self._moments(users, items, time_ms, listen_s, settings, add=True)

    def look_up(self, users: Ints, items: Ints, time_ms: int, listen_s: Floats, settings: Memory) -> Moments:
        """The moments of each impression at one time. The table stays as it is."""
        return self._moments(users, items, np.full(len(users), time_ms), listen_s, settings, add=False)

    def _moments(
        self, users: Ints, items: Ints, time_ms: Ints, listen_s: Floats, settings: Memory, add: bool
    ) -> Moments:
        half_life_ms = float(settings.half_life)
        prior = float(settings.prior_streams)
        found = np.empty((3, len(users)))
        _observe(self.cells, users, items, time_ms, listen_s, half_life_ms, prior, add, found)
        return Moments(found[0], found[1], found[2])

    def streams(self, time_ms: int, settings: Memory) -> Floats:
        """How many streams each cell still remembers."""
        return self.cells[..., _WEIGHT] * 0.5 ** ((time_ms - self.cells[..., _TIME]) / settings.half_life)

    def regroup(self, fitted: "MomentTable", kept: Floats, overfits: bool, time_ms: int, settings: Memory) -> None:
        """Carry the moments over to new clusters. `kept` is the share of each cell that is the same as before.

        `fitted` comes from the very rows that were clustered, and if it `overfits` it weighs no more
        than the prior. The old moments weigh more the less their cell has changed, and fully if it has not.
        """
        self.cells = resized(self.cells, *fitted.cells.shape[:2])
        prior = settings.prior_streams
        with np.errstate(divide="ignore"):
            old = np.minimum(self.streams(time_ms, settings), prior * kept / (1 - kept))
        new = fitted.cells[..., _WEIGHT]
        new = np.minimum(new, prior * (1 - kept)) if overfits else new * (1 - kept)
        share = np.divide(new, old + new, out=np.zeros_like(new), where=new > 0)
        gap = fitted.cells[..., _MEAN] - self.cells[..., _MEAN]
        variance = (1 - share) * (self.cells[..., _VARIANCE] + share * gap**2) + share * fitted.cells[..., _VARIANCE]
        mean = np.where(old > 0, self.cells[..., _MEAN] + share * gap, fitted.cells[..., _MEAN])
        ranks = self.cells[..., _RANKS:] + share[..., None] * (fitted.cells - self.cells)[..., _RANKS:]
        whole = self.cells[UNKNOWN, UNKNOWN].copy()
        self.cells = np.ascontiguousarray(np.dstack([old + new, mean, variance, np.full_like(old, time_ms), ranks]))
        self.cells[UNKNOWN, UNKNOWN] = whole


def resized(cells: Floats, rows: int, columns: int) -> Floats:
    """A copy of a table by co-cluster, with clusters added or dropped at the end, before the margins."""
    new = np.zeros((rows, columns, *cells.shape[2:]))
    common = np.ix_(*(np.arange(-1, size - 1) for size in np.minimum((rows, columns), cells.shape[:2])))
    new[common] = cells[common]
    return new


@inlined
def _weight(cell: Floats, time_ms: int, half_life_ms: float) -> float:
    return float(cell[_WEIGHT] * 0.5 ** ((time_ms - cell[_TIME]) / half_life_ms))


@inlined
def _add(cell: Floats, time_ms: int, listen_s: float, own: int, half_life_ms: float) -> None:
    """West's weighted update, with the past weighed down by its age."""
    weight = _weight(cell, time_ms, half_life_ms) + 1
    gap = listen_s - cell[_MEAN]
    cell[_MEAN] = listen_s if weight == 1 else cell[_MEAN] + gap / weight
    cell[_VARIANCE] = (1 - 1 / weight) * (cell[_VARIANCE] + gap * gap / weight)
    cell[_WEIGHT] = weight
    cell[_TIME] = time_ms
    ranks = cell[_RANKS:]
    share = 1 / weight
    for n in range(len(ranks)):
        # The 1e-200 keeps a rank that fades for ever from the subnormal numbers, which are slow.
        ranks[n] += share * (min(max(n - own + 0.5, 1e-200), 1.0) - ranks[n])


@inlined
def _shrunk(cell: Floats, weight: float, prior: float, own: int, toward: _Found) -> _Found:
    """A cell's mean, spread (σ²/μ²) and rank for the bin `own`, pulled toward those given.

    The first two are pulled in proportion rather than in seconds. Otherwise a prior of an hour would
    still dominate a cell of half-minute clips after a thousand streams.
    """
    if weight == 0:
        return toward
    mean, spread, rank = toward
    trust = weight / (weight + prior)
    return (
        mean * (cell[_MEAN] / mean) ** trust,
        spread + trust * (cell[_VARIANCE] / cell[_MEAN] ** 2 - spread),
        rank + trust * (cell[_RANKS + own] - rank),
    )


@inlined
def _look_up(cells: Floats, user: int, item: int, own: int, now: int, half_life_ms: float, prior: float) -> _Found:
    whole = cells[UNKNOWN, UNKNOWN]
    row = cells[user, UNKNOWN]
    column = cells[UNKNOWN, item]
    cell = cells[user, item]
    if whole[_MEAN] == 0:
        return np.nan, np.nan, np.nan
    pooled = by_user = by_item = whole[_MEAN], whole[_VARIANCE] / whole[_MEAN] ** 2, whole[_RANKS + own]
    if user != UNKNOWN:
        by_user = _shrunk(row, _weight(row, now, half_life_ms), prior, own, pooled)
    if item != UNKNOWN:
        by_item = _shrunk(column, _weight(column, now, half_life_ms), prior, own, pooled)
    if user == UNKNOWN or item == UNKNOWN:
        return by_item if user == UNKNOWN else by_user
    expected = by_user[0] * (by_item[0] / pooled[0]), (by_user[1] + by_item[1]) / 2, (by_user[2] + by_item[2]) / 2
    return _shrunk(cell, _weight(cell, now, half_life_ms), prior, own, expected)


@kernel
def _observe(
    cells: Floats,
    users: Ints,
    items: Ints,
    time_ms: Ints,
    listen_s: Floats,
    half_life_ms: float,
    prior: float,
    add: bool,
    found: Floats,
) -> None:
    for n in range(len(users)):
        user = users[n]
        item = items[n]
        now = time_ms[n]
        seconds = listen_s[n]
        own = min(int(_BINS_PER_DOUBLING * np.log2(seconds / _SHORTEST_S)), _BINS - 1) if seconds > _SHORTEST_S else 0
        mean_s, spread, rank = _look_up(cells, user, item, own, now, half_life_ms, prior)
        found[0, n] = mean_s
        found[1, n] = mean_s * np.sqrt(spread)
        found[2, n] = rank
        if add and seconds > 0:
            for row in range(1 + (user != UNKNOWN)):
                for column in range(1 + (item != UNKNOWN)):
                    _add(cells[user if row else UNKNOWN, item if column else UNKNOWN], now, seconds, own, half_life_ms)
