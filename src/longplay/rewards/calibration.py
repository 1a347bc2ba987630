"""The `calibrated` reward: what listening time says about a rare signal, in each co-cluster."""

from typing import Self

import numpy as np
from msgspec import Struct

from longplay.kernels.compiling import kernel
from longplay.rewards.moments import resized
from longplay.schemas.columns import Floats, Ints

_BAND_EDGES = np.array([0, 1 / 16, 1 / 4, 1 / 2, 1, 2])
"""The edges of the bands of listening time, as multiples of the co-cluster's mean. The first band is no stream."""
_PRIOR_EVENTS = 10.0
"""A cell is pulled toward its band with the weight of as many impressions as would earn this much there."""

# The fields of a cell: its decayed count of impressions, their decayed sum of the target, and the time of both.
_COUNT = 0
_EARNED = 1
_TIME = 2
_FIELDS = 3


class CalibratedReward(Struct, frozen=True):
    """The running mean of the reward `target` among earlier impressions of this co-cluster and listening time."""

    target: str
    grouping: str | None = None


class CalibrationTable(Struct):
    """The state of one calibrated reward: decayed sums of its target, for each band of listening time."""

    cells: Floats
    """The sums by user cluster, item cluster and band. The last row and column are for those that have no cluster."""
    bands: Floats
    """The sums by band, over all co-clusters."""

    @classmethod
    def empty(cls, rows: int, columns: int) -> Self:
        bands = len(_BAND_EDGES) + 1
        return cls(cells=np.zeros((rows, columns, bands, _FIELDS)), bands=np.zeros((bands, _FIELDS)))

    def observe(
        self,
        users: Ints,
        items: Ints,
        time_ms: Ints,
        relative_time: Floats,
        target: Floats,
        half_life_ms: int,
    ) -> Floats:
        """Looks up each impression's reward in turn, and only then adds its target. A NaN target is not added."""
        bands = np.searchsorted(_BAND_EDGES, relative_time)
        rewards = np.zeros(len(users))
        _observe(self.cells, self.bands, users, items, bands, time_ms, target, float(half_life_ms), rewards)
        return rewards

    def regroup(self, kept: Floats) -> None:
        """Carries the sums over to new clusters. `kept` is the share of each new cell that is the same as before.

        A cell keeps its mean, and that share of its evidence.
        """
        rows, columns = kept.shape
        self.cells = resized(self.cells, rows, columns)
        self.cells[..., :_TIME] *= kept[..., None, None]


def relative_time(listen_s: Floats, mean_s: Floats) -> Floats:
    """Returns listening time as a multiple of its group's mean. The very first stream has no mean, and counts as 1."""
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
            decay = 0.5 ** (max(time_ms[n] - sums[_TIME], 0) / half_life_ms)
            sums[_COUNT] *= decay
            sums[_EARNED] *= decay
            sums[_TIME] = time_ms[n]
        if band[_EARNED] > 0:
            mean = band[_EARNED] / band[_COUNT]
            rewards[n] = min(mean * (cell[_EARNED] + _PRIOR_EVENTS) / (mean * cell[_COUNT] + _PRIOR_EVENTS), 1.0)
        if not np.isnan(target[n]):
            for sums in band, cell:
                sums[_COUNT] += 1
                sums[_EARNED] += target[n]
