"""Running μ, σ and γ of listening time for each co-cluster, with a half-life and shrinkage."""

from typing import NamedTuple, Self

import numpy as np
from msgspec import Struct

from longplay.kernel import kernel
from longplay.schemas.columns import Floats, Ints
from longplay.schemas.settings import MomentSettings

UNKNOWN = -1
"""The cluster of a user or item that has none. As an index it picks the table's margin."""

_WEIGHT, _MEAN, _VARIANCE, _TIME = range(4)


class Moments(NamedTuple):
    """Of streams alone. NaN before the very first stream."""

    mean_s: Floats
    std_s: Floats

    @property
    def gamma(self) -> Floats:
        """The rate of the exponential distribution that fits best."""
        return 1 / self.mean_s


class MomentTable(Struct):
    """A cell for each co-cluster. The last row pools all users, and the last column all items."""

    cells: Floats

    @classmethod
    def empty(cls, users: int = 0, items: int = 0) -> Self:
        return cls(np.zeros((users + 1, items + 1, 4)))

    def observe(self, users: Ints, items: Ints, time_ms: Ints, listen_s: Floats, settings: MomentSettings) -> Moments:
        """For each impression in turn, look up its moments, and only then add its stream to them."""
        mean_s, std_s = _observe(
            self.cells, users, items, time_ms, listen_s, float(settings.half_life), settings.prior_streams
        )
        return Moments(mean_s, std_s)

    def streams(self, time_ms: int, settings: MomentSettings) -> Floats:
        """How many streams each cell still remembers."""
        return self.cells[..., _WEIGHT] * 0.5 ** ((time_ms - self.cells[..., _TIME]) / settings.half_life)

    def regroup(self, fitted: "MomentTable", kept: Floats, time_ms: int, settings: MomentSettings) -> None:
        """Carry the moments over to new clusters. `kept` is the share of each cell that is the same as before.

        `fitted` comes from the very rows that were clustered, so it overfits, and weighs no more than
        the prior. The old moments weigh more the less their cell has changed, and fully if it has not.
        """
        prior = settings.prior_streams
        with np.errstate(divide="ignore"):
            old = np.minimum(self.streams(time_ms, settings), prior * kept / (1 - kept))
        new = np.minimum(fitted.cells[..., _WEIGHT], prior * (1 - kept))
        share = np.divide(new, old + new, out=np.zeros_like(new), where=new > 0)
        gap = fitted.cells[..., _MEAN] - self.cells[..., _MEAN]
        variance = (1 - share) * (self.cells[..., _VARIANCE] + share * gap**2) + share * fitted.cells[..., _VARIANCE]
        mean = np.where(old > 0, self.cells[..., _MEAN] + share * gap, fitted.cells[..., _MEAN])
        whole = self.cells[UNKNOWN, UNKNOWN].copy()
        self.cells = np.stack([old + new, mean, variance, np.full_like(old, time_ms)], axis=-1)
        self.cells[UNKNOWN, UNKNOWN] = whole


@kernel
def _weight(cell: Floats, time_ms: int, half_life_ms: float) -> float:
    return float(cell[_WEIGHT] * 0.5 ** ((time_ms - cell[_TIME]) / half_life_ms))


@kernel
def _add(cell: Floats, time_ms: int, listen_s: float, half_life_ms: float) -> None:
    """West's weighted update, with the past weighed down by its age."""
    weight = _weight(cell, time_ms, half_life_ms) + 1
    gap = listen_s - cell[_MEAN]
    cell[_MEAN] = listen_s if weight == 1 else cell[_MEAN] + gap / weight
    cell[_VARIANCE] = (1 - 1 / weight) * (cell[_VARIANCE] + gap * gap / weight)
    cell[_WEIGHT], cell[_TIME] = weight, time_ms


@kernel
def _shrunk(cell: Floats, weight: float, prior: float, mean: float, spread: float) -> tuple[float, float]:
    """A cell's mean and spread (σ²/μ²), pulled toward those given.

    Both are pulled in proportion rather than in seconds. Otherwise a prior of an hour would
    still dominate a cell of half-minute clips after a thousand streams.
    """
    if weight == 0:
        return mean, spread
    trust = weight / (weight + prior)
    return mean * (cell[_MEAN] / mean) ** trust, spread + trust * (cell[_VARIANCE] / cell[_MEAN] ** 2 - spread)


@kernel
def _look_up(cells: Floats, user: int, item: int, now: int, half_life_ms: float, prior: float) -> tuple[float, float]:
    whole, row, column, cell = cells[UNKNOWN, UNKNOWN], cells[user, UNKNOWN], cells[UNKNOWN, item], cells[user, item]
    if whole[_MEAN] == 0:
        return np.nan, np.nan
    pooled = by_user = by_item = whole[_MEAN], whole[_VARIANCE] / whole[_MEAN] ** 2
    if user != UNKNOWN:
        by_user = _shrunk(row, _weight(row, now, half_life_ms), prior, pooled[0], pooled[1])
    if item != UNKNOWN:
        by_item = _shrunk(column, _weight(column, now, half_life_ms), prior, pooled[0], pooled[1])
    if user == UNKNOWN or item == UNKNOWN:
        mean, spread = by_item if user == UNKNOWN else by_user
    else:
        expected = by_user[0] * (by_item[0] / pooled[0])
        mean, spread = _shrunk(cell, _weight(cell, now, half_life_ms), prior, expected, (by_user[1] + by_item[1]) / 2)
    return mean, mean * np.sqrt(spread)


@kernel
def _observe(
    cells: Floats, users: Ints, items: Ints, time_ms: Ints, listen_s: Floats, half_life_ms: float, prior: float
) -> tuple[Floats, Floats]:
    mean_s, std_s = np.empty(len(users)), np.empty(len(users))
    for n in range(len(users)):
        user, item = users[n], items[n]
        mean_s[n], std_s[n] = _look_up(cells, user, item, time_ms[n], half_life_ms, prior)
        if listen_s[n] > 0:
            _add(cells[UNKNOWN, UNKNOWN], time_ms[n], listen_s[n], half_life_ms)
            if user != UNKNOWN:
                _add(cells[user, UNKNOWN], time_ms[n], listen_s[n], half_life_ms)
            if item != UNKNOWN:
                _add(cells[UNKNOWN, item], time_ms[n], listen_s[n], half_life_ms)
            if user != UNKNOWN and item != UNKNOWN:
                _add(cells[user, item], time_ms[n], listen_s[n], half_life_ms)
    return mean_s, std_s
