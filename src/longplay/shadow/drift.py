"""The stored state of one quantity that is checked for drift.

Single events are too heavy-tailed to test, so the detector works on the means of blocks of events.
"""

import numpy as np
from msgspec import Struct, field

from longplay.schemas.columns import Floats
from longplay.shadow.change_points import FEWEST_BLOCKS, Change, Splits
from longplay.shadow.rhythm import HOUR_MS, HourlyMeans

_KEPT, _NEVER_MERGED, _LONGEST_MERGED_MS = 64, 16, 1.5 * HOUR_MS
"""How many blocks are kept, how many of the newest are never merged, and how long a merged block may be."""


class Series(Struct):
    """The recent blocks and the hourly history of one quantity, such as the stream rate."""

    blocks: Floats = field(default_factory=lambda: np.empty((0, 3)))
    """A row for each block: its end time, its mean, and the standard error of the mean."""
    steady: int = 0
    """How many of the last blocks came after the last change."""
    hours: HourlyMeans = field(default_factory=HourlyMeans)

    def __post_init__(self) -> None:
        if not len(self.hours.means):  # release 0.1 stored the blocks alone
            for end_ms, mean, _ in self.blocks.tolist():
                self.hours.add(int(end_ms), mean)

    def add(self, end_ms: int, mean: float, se: float) -> Change | None:
        """Add a block, and return the change that it reveals, if any. Later tests start from the new level."""
        self.hours.add(end_ms, mean)
        self.blocks, self.steady = np.vstack([self.blocks, (end_ms, mean, se)]), self.steady + 1
        if len(self.blocks) > _KEPT:
            self._make_room()
        if self.steady < FEWEST_BLOCKS:
            return None
        # The oldest block is taken to be as long as the next.
        edges_ms = np.append(2 * self.blocks[0, 0] - self.blocks[1, 0], self.blocks[:, 0])[-self.steady - 1 :]
        _, means, errors = self.blocks[-self.steady :].T
        if change := Splits(edges_ms, means, errors, self.hours).change():
            self.steady = int(np.count_nonzero(edges_ms > change.since_ms)) - 1  # the first may straddle the change
        return change

    def _make_room(self) -> None:
        """Merge the shortest pair of older blocks, so that short blocks still span days. Else drop the oldest."""
        ends_ms = self.blocks[:-_NEVER_MERGED, 0]
        merged_ms = ends_ms[2:] - ends_ms[:-2]
        gone = int(merged_ms.argmin()) + 1 if merged_ms.min() <= _LONGEST_MERGED_MS else 0
        if gone:
            pair, shares = self.blocks[gone : gone + 2], np.diff(ends_ms[gone - 1 : gone + 2]) / merged_ms.min()
            pair[1, 1:] = shares @ pair[:, 1], np.hypot(*shares * pair[:, 2])
            self.steady -= gone + 1 >= len(self.blocks) - self.steady
        self.blocks = np.delete(self.blocks, gone, axis=0)
        self.steady = min(self.steady, _KEPT)
