"""Running μ, σ, γ and ranks of listening time for each co-cluster, with a half-life and shrinkage.

A cell with a decayed count of n streams gives its own values the weight w = n / (n + `prior_streams`). The prior of a
user cluster or an item cluster is all streams. That of a co-cluster comes from its two clusters, each already shrunk:

| value | shrunk | prior of a co-cluster |
|---|---|---|
| μ | own^w × prior^(1 − w) | user cluster's μ × item cluster's μ / overall μ |
| σ²/μ², and a rank | w × own + (1 − w) × prior | the mean of the two clusters' |
"""

from typing import NamedTuple, Protocol, Self

import numpy as np
from msgspec import Struct

from longplay.kernels.compiling import inlined, kernel
from longplay.schemas.columns import Floats, Ints

UNKNOWN = -1
"""The cluster of a user or item that has none. As an index it picks the table's margin."""

# The fields of a cell. From `_RANKS` on, it has the rank of a stream in each bin of listening time.
_WEIGHT = 0
_MEAN = 1
_VARIANCE = 2
_TIME = 3
_RANKS = 4

# The bins are 9% wide, and reach 36 hours.
_BINS = 160
_BINS_PER_DOUBLING = 8
_SHORTEST_S = 0.125

_IS_SHORTER = np.clip(np.arange(-_BINS, _BINS) + 0.5, 1e-200, 1.0)
"""A stream counts as 0 for the bins below its own, 1/2 for its own, which is the entry `_BINS`, and 1 for those above.

That 0 is 1e-200, which keeps a rank that decays for ever from the subnormal numbers, which are slow.
"""


class _CellEstimate(NamedTuple):
    """The moments of one cell, in the form in which they are shrunk."""

    mean_s: float
    spread: float
    """The squared coefficient of variation, σ²/μ²."""
    rank: float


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
    """The running moments of one grouping, in a cell for each co-cluster.

    The last row pools all users, and the last column all items. Those are the table's margins.
    """

    cells: Floats

    @classmethod
    def empty(cls, users: int = 0, items: int = 0) -> Self:
        return cls(np.zeros((users + 1, items + 1, _RANKS + _BINS)))

    @property
    def last_stream_ms(self) -> int:
        """The time of the last stream, or 0 before the first."""
        return int(self.cells[UNKNOWN, UNKNOWN, _TIME])

    def observe(self, users: Ints, items: Ints, time_ms: Ints, listen_s: Floats, settings: Memory) -> Moments:
        """Looks up each impression's moments in turn, and only then adds its stream to them."""
        return self._moments(users, items, time_ms, listen_s, settings, add=True)

    def look_up(self, users: Ints, items: Ints, time_ms: int, listen_s: Floats, settings: Memory) -> Moments:
        """Returns the moments of each impression at one time. The table stays as it is."""
        return self._moments(users, items, np.full(len(users), time_ms), listen_s, settings, add=False)

    def _moments(
        self, users: Ints, items: Ints, time_ms: Ints, listen_s: Floats, settings: Memory, add: bool
    ) -> Moments:
        half_life_ms = float(settings.half_life)
        prior = float(settings.prior_streams)
        found = np.empty((3, len(users)))
        _observe(self.cells, users, items, time_ms, listen_s, half_life_ms, prior, add, found)
        return Moments(mean_s=found[0], std_s=found[1], rank=found[2])

    def streams(self, time_ms: int, settings: Memory) -> Floats:
        """Returns how many streams each cell still remembers."""
        return self.cells[..., _WEIGHT] * 0.5 ** ((time_ms - self.cells[..., _TIME]) / settings.half_life)

    def regroup(self, fitted: "MomentTable", kept: Floats, overfits: bool, time_ms: int, settings: Memory) -> None:
        """Carries the moments over to new clusters. `kept` is the share of each cell that is the same as before.

        `fitted` comes from the very rows that were clustered, and if it `overfits` it weighs no more
        than the prior. The old moments weigh more the less their cell has changed, and fully if it has not.
        """
        rows, columns, _ = fitted.cells.shape
        self.cells = resized(self.cells, rows, columns)
        old = self.cells
        new = fitted.cells

        prior = settings.prior_streams
        with np.errstate(divide="ignore"):
            old_weight = np.minimum(self.streams(time_ms, settings), prior * kept / (1 - kept))
        new_weight = np.minimum(new[..., _WEIGHT], prior * (1 - kept)) if overfits else new[..., _WEIGHT] * (1 - kept)
        weight = old_weight + new_weight
        new_share = np.divide(new_weight, weight, out=np.zeros_like(new_weight), where=new_weight > 0)

        gap = new[..., _MEAN] - old[..., _MEAN]
        old_variance = old[..., _VARIANCE] + new_share * gap**2
        merged = np.empty(old.shape)
        merged[..., _WEIGHT] = weight
        merged[..., _MEAN] = np.where(old_weight > 0, old[..., _MEAN] + new_share * gap, new[..., _MEAN])
        merged[..., _VARIANCE] = (1 - new_share) * old_variance + new_share * new[..., _VARIANCE]
        merged[..., _TIME] = time_ms
        merged[..., _RANKS:] = old[..., _RANKS:] + new_share[..., None] * (new - old)[..., _RANKS:]
        merged[UNKNOWN, UNKNOWN] = old[UNKNOWN, UNKNOWN]  # the moments of all streams depend on no clusters
        self.cells = merged


def resized(cells: Floats, rows: int, columns: int) -> Floats:
    """Returns a copy of a table by co-cluster, with clusters added or dropped at the end, before the margins."""
    new = np.zeros((rows, columns, *cells.shape[2:]))
    # Each range starts at -1, which is the margin.
    common_rows = np.arange(-1, min(rows, cells.shape[0]) - 1)
    common_columns = np.arange(-1, min(columns, cells.shape[1]) - 1)
    common = np.ix_(common_rows, common_columns)
    new[common] = cells[common]
    return new


@inlined
def _weight(cell: Floats, time_ms: int, half_life_ms: float) -> float:
    """Returns the cell's count of streams, decayed to this time."""
    return float(cell[_WEIGHT] * 0.5 ** ((time_ms - cell[_TIME]) / half_life_ms))


@inlined
def _bin_of(listen_s: float) -> int:
    if listen_s > _SHORTEST_S:
        return min(int(_BINS_PER_DOUBLING * np.log2(listen_s / _SHORTEST_S)), _BINS - 1)
    return 0


@inlined
def _add(cell: Floats, time_ms: int, listen_s: float, own_bin: int, half_life_ms: float) -> None:
    """Adds a stream to a cell by West's weighted update, with the past weighed down by its age."""
    weight = _weight(cell, time_ms, half_life_ms) + 1
    gap = listen_s - cell[_MEAN]
    cell[_MEAN] = listen_s if weight == 1 else cell[_MEAN] + gap / weight
    cell[_VARIANCE] = (1 - 1 / weight) * (cell[_VARIANCE] + gap * gap / weight)
    cell[_WEIGHT] = weight
    cell[_TIME] = time_ms
    ranks = cell[_RANKS:]
    share = 1 / weight
    is_shorter = _IS_SHORTER[_BINS - own_bin :]
    for n in range(len(ranks)):
        ranks[n] += share * (is_shorter[n] - ranks[n])


@inlined
def _shrunk(cell: Floats, weight: float, prior: float, own_bin: int, toward: _CellEstimate) -> _CellEstimate:
    """Returns a cell's mean, its spread and the rank of `own_bin`, each pulled toward that of `toward`.

    The first two are pulled in proportion rather than in seconds. Otherwise a prior of an hour would
    still dominate a cell of half-minute clips after a thousand streams.
    """
    if weight == 0:
        return toward
    trust = weight / (weight + prior)
    return _CellEstimate(
        mean_s=toward.mean_s * (cell[_MEAN] / toward.mean_s) ** trust,
        spread=toward.spread + trust * (cell[_VARIANCE] / cell[_MEAN] ** 2 - toward.spread),
        rank=toward.rank + trust * (cell[_RANKS + own_bin] - toward.rank),
    )


@inlined
def _look_up(
    cells: Floats, user: int, item: int, own_bin: int, now_ms: int, half_life_ms: float, prior: float
) -> _CellEstimate:
    """Returns a co-cluster's moments, shrunk toward what its margins predict. Those are shrunk toward all streams."""
    whole = cells[UNKNOWN, UNKNOWN]
    row = cells[user, UNKNOWN]
    column = cells[UNKNOWN, item]
    cell = cells[user, item]
    if whole[_MEAN] == 0:
        return _CellEstimate(mean_s=np.nan, spread=np.nan, rank=np.nan)
    pooled = _CellEstimate(
        mean_s=whole[_MEAN], spread=whole[_VARIANCE] / whole[_MEAN] ** 2, rank=whole[_RANKS + own_bin]
    )
    by_user = pooled
    if user != UNKNOWN:
        by_user = _shrunk(row, _weight(row, now_ms, half_life_ms), prior, own_bin, pooled)
    by_item = pooled
    if item != UNKNOWN:
        by_item = _shrunk(column, _weight(column, now_ms, half_life_ms), prior, own_bin, pooled)
    if user == UNKNOWN:
        return by_item
    if item == UNKNOWN:
        return by_user
    expected = _CellEstimate(
        mean_s=by_user.mean_s * (by_item.mean_s / pooled.mean_s),
        spread=(by_user.spread + by_item.spread) / 2,
        rank=(by_user.rank + by_item.rank) / 2,
    )
    return _shrunk(cell, _weight(cell, now_ms, half_life_ms), prior, own_bin, expected)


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
    """Writes each impression's μ, σ and rank to the rows of `found`. With `add`, it then adds the stream."""
    for n in range(len(users)):
        user = users[n]
        item = items[n]
        now_ms = time_ms[n]
        seconds = listen_s[n]
        own_bin = _bin_of(seconds)
        estimate = _look_up(cells, user, item, own_bin, now_ms, half_life_ms, prior)
        found[0, n] = estimate.mean_s
        found[1, n] = estimate.mean_s * np.sqrt(estimate.spread)
        found[2, n] = estimate.rank
        if add and seconds > 0:
            # A stream counts in the margins and in its cell. An unknown cluster is the margin, which counts once.
            rows = (UNKNOWN, user)
            columns = (UNKNOWN, item)
            for row in range(1 if user == UNKNOWN else 2):
                for column in range(1 if item == UNKNOWN else 2):
                    _add(cells[rows[row], columns[column]], now_ms, seconds, own_bin, half_life_ms)
