"""The `calibrated` reward: what listening time says about a rare signal, in each co-cluster."""

from typing import Self

import numpy as np
from msgspec import Struct

from longplay.kernels.compiling import kernel
from longplay.rewards.moments import resized
from longplay.schemas.columns import Floats, Ints

_EDGES = np.array([0, 1 / 16, 1 / 4, 1 / 2, 1, 2])
"""Of the bands of listening time, as multiples of the co-cluster's mean. The first band is no stream at all."""
_PRIOR_EVENTS = 10.0
"""A cell is pulled toward its band with the weight of as many impressions as would earn this much there."""
_COUNT, _EARNED, _TIME = range(3)


class CalibratedReward(Struct, frozen=True):
    """The running mean of the reward `target` among earlier impressions of this co-cluster and listening time."""

    target: str
    grouping: str | None = None


class CalibrationTable(Struct):
    cells: Floats
    """By user cluster, item cluster and band. The last row and column are for those that have no cluster."""
    bands: Floats
    """All co-clusters together."""

    @classmethod
    def empty(cls, rows: int, columns: int) -> Self:
        return cls(np.zeros((rows, columns, len(_EDGES) + 1, 3)), np.zeros((len(_EDGES) + 1, 3)))

    def observe(
        self,
        users: Ints,
        items: Ints,
        time_ms: Ints,
        relative_time: Floats,
        target: Floats,
        half_life_ms: int,
    ) -> Floats:
        """For each impression in turn, look up its reward, and only then add its target. A NaN target is not added."""
        bands = np.searchsorted(_EDGES, relative_time)
        rewards = np.zeros(len(users))
        _observe(self.cells, self.bands, users, items, bands, time_ms, target, float(half_life_ms), rewards)
        return rewards

    def regroup(self, kept: Floats) -> None:
        """A cell keeps its mean, and as much of its evidence as of its members. `kept` has the new shape."""
        self.cells = resized(self.cells, *kept.shape)
        self.cells[..., :_TIME] *= kept[..., None, None]


def relative_time(listen_s: Floats, mean_s: Floats) -> Floats:
    """Listening time as a multiple of its group's mean. The very first stream has no mean, and counts as 1."""
    return np.where(np.isnan(mean_s), listen_s > 0, listen_s / mean_s)


@kernel
def _observe(
    cells: Floats,
    pooled: Floats,
    users: Ints,
    items: Ints,
    bands: Ints,
    time_ms: Ints,
    target: Floats,
    half_life_ms: float,
    rewards: Floats,
) -> None:
    for n in range(len(users)):
        band = pooled[bands[n]]
        cell = cells[users[n], items[n], bands[n]]
        for sums in band, cell:
            fade = 0.5 ** (max(time_ms[n] - sums[_TIME], 0) / half_life_ms)
            sums[_COUNT], sums[_EARNED], sums[_TIME] = fade * sums[_COUNT], fade * sums[_EARNED], time_ms[n]
        if band[_EARNED] > 0:
            mean = band[_EARNED] / band[_COUNT]
            rewards[n] = min(mean * (cell[_EARNED] + _PRIOR_EVENTS) / (mean * cell[_COUNT] + _PRIOR_EVENTS), 1.0)
        if not np.isnan(target[n]):
            for sums in band, cell:
                sums[_COUNT] += 1
                sums[_EARNED] += target[n]
