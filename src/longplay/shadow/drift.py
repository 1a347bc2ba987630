"""A series of block means that is watched for drift. Single events are too heavy-tailed for a detector."""

import numpy as np
from msgspec import Struct, field

from longplay.schemas.columns import Floats
from longplay.shadow.change_points import FEWEST_BLOCKS, Change, Splits
from longplay.shadow.rhythm import HOUR_MS, HourlyMeans

_KEPT, _NEVER_JOINED, _LONGEST_JOINED_MS = 64, 16, 1.5 * HOUR_MS
"""How many blocks are kept, how many of the newest stay as they came, and how long the others may grow."""


class Series(Struct):
    blocks: Floats = field(default_factory=lambda: np.empty((0, 3)))
    """The time at which each ended, its mean, and the standard error of that."""
    steady: int = 0
    """How many of the last blocks came after the last change."""
    hours: HourlyMeans = field(default_factory=HourlyMeans)

    def __post_init__(self) -> None:
        if not len(self.hours.means):  # release 0.1 stored the blocks alone
            for end_ms, mean, _ in self.blocks.tolist():
                self.hours.add(int(end_ms), mean)

    def add(self, end_ms: int, mean: float, se: float) -> Change | None:
        """A change is reported once. The new level is then the one that is watched."""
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
        """Join the shortest two of the older blocks, or else drop the oldest. So a short period sees days back too."""
        ends_ms = self.blocks[:-_NEVER_JOINED, 0]
        joined_ms = ends_ms[2:] - ends_ms[:-2]
        gone = int(joined_ms.argmin()) + 1 if joined_ms.min() <= _LONGEST_JOINED_MS else 0
        if gone:
            pair, shares = self.blocks[gone : gone + 2], np.diff(ends_ms[gone - 1 : gone + 2]) / joined_ms.min()
            pair[1, 1:] = shares @ pair[:, 1], np.hypot(*shares * pair[:, 2])
            self.steady -= gone + 1 >= len(self.blocks) - self.steady
        self.blocks = np.delete(self.blocks, gone, axis=0)
        self.steady = min(self.steady, _KEPT)
