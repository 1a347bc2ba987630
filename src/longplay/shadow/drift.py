"""Finding a change of level in a series of block means.

Single events are too heavy-tailed for a detector, and block means are not. Each is measured in
spreads of the earlier blocks, clipped so that no one block raises an alarm, and given to river's
Page-Hinkley test. The detector is made afresh from the stored blocks, so it has no state to save.
"""

from typing import NamedTuple

import numpy as np
from msgspec import Struct, field

from longplay.schemas.columns import Floats

_KEPT, _LEARNING = 64, 6
"""How many blocks are kept, and how many it takes to learn a level."""
_LEAST_SPREAD = 0.03
"""As a share of the level. With enough traffic any wobble is significant, and none of them is news."""
_SLACK, _REACH, _THRESHOLD = 1.0, 8.0, 7.5
"""In spreads: what the detector ignores in each block, the most that a block counts, and the sum that is an alarm."""
_DAY_MS = 86_400_000


class Change(NamedTuple):
    before: float
    after: float
    since_ms: int
    """The end of the last block at the old level."""


class Series(Struct):
    blocks: Floats = field(default_factory=lambda: np.empty((0, 3)))
    """The time at which each ended, its mean, and the standard error of that."""
    steady: int = 0
    """How many of the last blocks came after the last change."""

    def add(self, end_ms: int, mean: float, se: float, falls_only: bool = False) -> Change | None:
        """A change is reported once. The new level is then the one that is watched."""
        self.blocks = np.vstack([self.blocks[1 - _KEPT :], (end_ms, mean, se)])
        self.steady = min(self.steady + 1, _KEPT)
        if self.steady < _LEARNING + 2:
            return None
        ends_ms, means, errors = self.blocks[-self.steady :].T
        earlier = means[: max(_LEARNING, self.steady // 2)]
        level = earlier.mean()
        spread = max(earlier.std(ddof=1), np.sqrt(np.mean(errors**2)), _LEAST_SPREAD * level)
        if not spread:
            return None
        rising = mean > level
        away = np.clip((means - level) / spread * (1 if rising else -1), -_REACH, _REACH)
        # What the last 1, 2, 3... blocks add up to. A quiet series ends here, and is spared the detector's import.
        runs = np.cumsum(away[:0:-1] - _SLACK)
        if min(away[-2:]) <= _SLACK or runs.max() <= _THRESHOLD:
            return None
        if not (rising and falls_only) and not _page_hinkley(away):
            return None
        new = int(runs.argmax()) + 1
        change = Change(float(means[:-new].mean()), float(means[-new:].mean()), int(ends_ms[-new - 1]))
        self.steady = new - 1  # the first of them may straddle the change
        return None if (rising and falls_only) or self._is_daily(change, int(ends_ms[0]), end_ms) else change

    def _is_daily(self, change: Change, start_ms: int, end_ms: int) -> bool:
        """Whether the same hours of the day before saw at least half of this move."""
        ends_ms, means = self.blocks[:, 0] + _DAY_MS, self.blocks[:, 1]
        before = means[(ends_ms >= start_ms) & (ends_ms <= change.since_ms)]
        after = means[(ends_ms > change.since_ms) & (ends_ms <= end_ms)]
        if not len(before) or not len(after) or end_ms - change.since_ms > _DAY_MS / 2:
            return False
        return bool((after.mean() - before.mean()) / (change.after - change.before) >= 0.5)


def _page_hinkley(values: Floats) -> bool:
    from river.drift import PageHinkley  # takes a second

    detector = PageHinkley(min_instances=_LEARNING, delta=_SLACK, threshold=_THRESHOLD, alpha=1, mode="up")
    for value in values.tolist():
        detector.update(value)
        if detector.drift_detected:
            return True
    return False
