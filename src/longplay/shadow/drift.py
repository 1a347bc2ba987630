"""Finding a change of level in a series of block means.

Single events are too heavy-tailed for a detector, and block means are not. Each is held against
the series' level and against the same hour of the day before. The gap is measured in spreads of the
earlier blocks, clipped so that no one block raises an alarm, and given to river's Page-Hinkley test.
The detector is made afresh from the stored blocks, so it has no state to save.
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
    changed_ms: int = 0
    """When the last change was found that was not the day's own rhythm."""

    def add(self, end_ms: int, mean: float, se: float, falls_only: bool = False) -> Change | None:
        """A change is reported once. The new level is then the one that is watched."""
        self.blocks = np.vstack([self.blocks[1 - _KEPT :], (end_ms, mean, se)])
        self.steady = min(self.steady + 1, _KEPT)
        change = self._from_its_level(falls_only) or self._from_the_day_before(falls_only)
        if change is None:
            return None
        self.changed_ms = end_ms
        return None if falls_only and change.after > change.before else change

    def _from_its_level(self, falls_only: bool) -> Change | None:
        if self.steady < _LEARNING + 2:
            return None
        ends_ms, means, errors = self.blocks[-self.steady :].T
        level = np.sort(earlier := _earlier(means))[len(earlier) // 2]
        if not (new := _moved(means - level, errors, level, falls_only)):
            return None
        change = Change(float(means[:-new].mean()), float(means[-new:].mean()), int(ends_ms[-new - 1]))
        self.steady = new - 1  # the first of them may straddle the change
        return None if self._is_daily(change, int(ends_ms[0]), int(ends_ms[-1])) else change

    def _from_the_day_before(self, falls_only: bool) -> Change | None:
        """A strong daily rhythm never holds a level for long, and would hide a change on top of it."""
        ends_ms, means, errors = self.blocks.T
        known = np.count_nonzero(ends_ms - _DAY_MS >= max(ends_ms[0], self.changed_ms))
        if known < _LEARNING + 2 or ends_ms[-1] - ends_ms[-5] > _DAY_MS:
            return None
        usual, now = np.interp(ends_ms[-known:] - _DAY_MS, ends_ms, means), means[-known:]
        if not (new := _moved(now - usual, 2**0.5 * errors[-known:], usual.mean(), falls_only)):
            return None
        self.steady = new - 1
        return Change(float(usual[-new:].mean()), float(now[-new:].mean()), int(ends_ms[-new - 1]))

    def _is_daily(self, change: Change, start_ms: int, end_ms: int) -> bool:
        """Whether the same hours of the day before saw at least half of this move."""
        ends_ms, means = self.blocks[:, 0] + _DAY_MS, self.blocks[:, 1]
        before = means[(ends_ms >= start_ms) & (ends_ms <= change.since_ms)]
        after = means[(ends_ms > change.since_ms) & (ends_ms <= end_ms)]
        if not len(before) or not len(after) or end_ms - change.since_ms > _DAY_MS / 2:
            return False
        return bool((after.mean() - before.mean()) / (change.after - change.before) >= 0.5)


def _earlier(values: Floats) -> Floats:
    return values[: max(_LEARNING, len(values) // 2)]


def _moved(gaps: Floats, errors: Floats, level: float, falls_only: bool) -> int:
    """How many of the last blocks have left what was expected of them, or 0."""
    # The widest gap is left out: one odd block, such as a policy's first, would dull the watch for days.
    squares = np.sort(_earlier(gaps) ** 2)[:-1]
    spread = max(np.sqrt(squares.sum() / (len(squares) - 1)), np.sqrt(errors @ errors / len(errors)))
    if not (spread := max(spread, _LEAST_SPREAD * level)):
        return 0
    rising = gaps[-1] > 0
    away = np.clip(gaps / spread * (1 if rising else -1), -_REACH, _REACH)
    # What the last 1, 2, 3... blocks add up to. A quiet series ends here, and is spared the detector's import.
    if min(away[-2:]) <= _SLACK or np.cumsum(away[:0:-1] - _SLACK).max() <= _THRESHOLD:
        return 0
    return _since_change(away) if (rising and falls_only) or _page_hinkley(away) else 0


def _since_change(values: Floats) -> int:
    """How many of the last values are at the higher level, if two levels are fitted by least squares.

    >>> _since_change(np.array([0, -1, 0, 2, 1, 8, 8]))
    2
    """
    after = np.arange(1, len(values))
    excess = np.cumsum(values[:0:-1] - values.mean())
    return int(np.argmax(excess / np.sqrt(after * (len(values) - after)))) + 1


def _page_hinkley(values: Floats) -> bool:
    from river.drift import PageHinkley  # takes a second

    detector = PageHinkley(min_instances=_LEARNING, delta=_SLACK, threshold=_THRESHOLD, alpha=1, mode="up")
    for value in values.tolist():
        detector.update(value)
        if detector.drift_detected:
            return True
    return False
