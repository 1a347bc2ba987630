"""Finding a change of level in some block means, apart from their daily and weekly rhythm.

At each split of the blocks, the move from those before it to those after is set against the move that the same
hours made on earlier days: a difference in differences. It must stand against more than one such reference, so
that one odd day does not come back as an alert a week later.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from longplay.schemas.columns import Array, Floats
from longplay.shadow.rhythm import HOUR_MS, HourlyMeans

_DAY_MS, _WEEK_MS = 24 * HOUR_MS, 168 * HOUR_MS
_LEAST_BEFORE, _MOST_BEFORE, _LEAST_AFTER, _MOST_AFTER = 4, 24, 2, 40
"""How many blocks are compared on each side of a split."""
FEWEST_BLOCKS = _LEAST_BEFORE + _LEAST_AFTER
_THRESHOLD, _NOISE = 4.5, 3.0
"""In standard errors: the move that is a change, and what noise may add to a block or to an unseen rhythm."""
_WOBBLE = 0.03
"""As a share of the level. With enough traffic any wobble is significant, and none of them is news."""
_UNSEEN_RHYTHM, _WEEKEND_MS = 1.3, 60 * HOUR_MS
"""By what factor, and for how long, hours of the week that have not been seen before may differ."""


class Change(NamedTuple):
    before: float
    """What the old level would have given in the hours after the change."""
    after: float
    since_ms: int
    """The end of the last block at the old level."""

    @property
    def rose(self) -> bool:
        return self.after > self.before


class _Moves(NamedTuple):
    """At each split, what a reference leaves unexplained. NaN where the reference does not reach back so far."""

    size: Floats
    se: Floats
    spread: Floats
    """Of the blocks before the split, beyond their noise."""

    def or_else(self, other: "_Moves") -> "_Moves":
        return _Moves(*np.where(np.isnan(self.size), other, self))


class _Run(NamedTuple):
    """Sums over the blocks on one side of each split, of their weights w, gaps x and variances v."""

    w: Floats
    wx: Floats
    wxx: Floats
    wv: Floats
    wwv: Floats
    ww: Floats


class Splits:
    """Every way to part some blocks into an earlier run and a later one. Block n lies between edges n and n + 1."""

    def __init__(self, edges_ms: Floats, means: Floats, errors: Floats, hours: HourlyMeans) -> None:
        self._edges_ms, self._means, self._variances, self._hours = edges_ms, means, errors**2, hours
        self._at = np.arange(max(_LEAST_BEFORE, len(means) - _MOST_AFTER), len(means) - _LEAST_AFTER + 1)
        self._start = np.maximum(self._at - _MOST_BEFORE, 0)
        # Blocks count alike, since each has enough evidence, but those that will be joined count for their length.
        self._weights = np.minimum(edges_ms[1:] - edges_ms[:-1], HOUR_MS) / HOUR_MS
        total, weight = np.array([self._weights * means, self._weights])[:, ::-1].cumsum(axis=1)[:, -1 - self._at]
        self._after = total / weight
        # Blocks that are long against a rhythm average it out, and a reference would only add its noise.
        block_ms = np.sort(edges_ms[-5:] - edges_ms[-6:-1])[2]
        self._by_day, self._by_week = block_ms <= _DAY_MS / 2, block_ms <= _WEEK_MS / 4
        # Once the newest split can be held against last week, the older ones that cannot are given up.
        self._knows_week = self._by_week and not np.isnan(hours.between(edges_ms[-5:-3] - _WEEK_MS)[0])

    def change(self) -> Change | None:
        """The move, if there is one, that is news against every reference and goes the same way against each."""
        found: list[_Moves] = []
        for moves in self._against_references():
            found.append(moves)
            if not self._is_news(moves, 0).any():
                return None  # as most do at once
        every = _Moves(*np.stack(found, axis=1))
        agreed = abs(np.sign(every.size).sum(axis=0)) == len(found)
        changed = agreed & self._is_news(every, every.spread.min(axis=0)).all(axis=0)
        if not changed.any():
            return None
        # The change is put where two levels fit best, by least squares.
        passed = np.append(0, self._weights.cumsum())
        leverage = 1 / (passed[self._at] - passed[self._start]) + 1 / (passed[-1] - passed[self._at])
        best = np.where(changed, (every.size[:2] ** 2).min(axis=0) / leverage, 0).argmax()
        after, since_ms = float(self._after[best]), int(self._edges_ms[self._at[best]])
        return Change(max(after - min(every.size[:2, best].tolist(), key=abs), 0), after, since_ms)

    def _against_references(self) -> Iterator[_Moves]:
        """Last week and the week before. What is not known yet is replaced by the last days, and by a constant."""
        constant = None
        for shift_ms in 0, -HOUR_MS, HOUR_MS:  # clocks change for the summer
            if self._knows_week:
                yield self._against(_WEEK_MS + shift_ms)
                older = self._against(2 * _WEEK_MS + shift_ms)
                if not np.isnan(older.size).any():
                    yield older
                    continue
            else:
                older = _Moves(*np.full((3, len(self._at)), np.nan))
            # Against a constant the rhythm itself would pass for noise. The last days measure that.
            constant = constant or self._against(0, measure_noise=False)
            yield older.or_else(constant)
            yield older.or_else(self._against_days(shift_ms))

    def _against_days(self, shift_ms: int) -> _Moves:
        """The median of the last six, which a weekend does not move."""
        days = [self._against(day * _DAY_MS + shift_ms) for day in range(1, 7) if self._by_day]
        constant = self._against(0)
        return _Moves(*np.nanmedian([days[0].or_else(constant), *days[1:]], axis=0)) if days else constant

    def _against(self, lag_ms: int, measure_noise: bool = True) -> _Moves:
        """The reference is the same hours `lag_ms` earlier, or with 0 a constant."""
        usual = self._hours.between(self._edges_ms - lag_ms) if lag_ms else np.ones(len(self._means))
        unknown = int(np.count_nonzero(np.isnan(usual)))
        usual, means, variances = usual[unknown:], self._means[unknown:], self._variances[unknown:]
        moves, known = np.full((3, len(self._at)), np.nan), self._at >= unknown + 2
        if not known[-1]:
            return _Moves(*moves)
        half = len(means) // 2
        level, usual_level = means[:half].sum() / half, usual[:half].sum() / half
        gaps = means - usual * (level / usual_level if usual_level else 1)
        # Noise is read from neighbouring blocks, less the two widest steps: a change or a wild block makes those.
        steps = np.sort((gaps[1:] - gaps[:-1]) ** 2)[:-2]
        noise = steps.sum() / len(steps) / 2 if measure_noise else 0
        variances = np.maximum(variances, max(noise, (_WOBBLE * level) ** 2, 1e-24))
        gaps = _without_outliers(gaps, _NOISE * np.sqrt(variances))

        start = self._start
        if 0 < lag_ms < _WEEK_MS - _DAY_MS / 2:  # a longer run would have a weekend in it on most of the days
            day_before = np.searchsorted(self._edges_ms, self._edges_ms[self._at] - _DAY_MS)
            start = np.clip(day_before, start, self._at - 2)
        at, start = self._at[known] - unknown, np.maximum(start[known] - unknown, 0)
        weights, sums = self._weights[unknown:], np.zeros((6, len(gaps) + 1))
        terms = np.array([np.ones(len(gaps)), gaps, gaps**2, variances, weights * variances, weights])
        sums[:, 1:] = (weights * terms).cumsum(axis=1)
        earlier, later = _Run(*sums[:, at] - sums[:, start]), _Run(*sums[:, -1:] - sums[:, at])
        # A rate that is low by chance has a low standard error too, so the later blocks never count as surer.
        later_variance = np.maximum(later.wwv, earlier.wwv / earlier.ww * later.ww) / later.w**2
        mean = earlier.wx / earlier.w
        moves[:, known] = (
            later.wx / later.w - mean,
            np.sqrt(earlier.wwv / earlier.w**2 + later_variance),
            np.sqrt(np.maximum((earlier.wxx - earlier.wv) / earlier.w - mean**2, 0)),
        )
        return _Moves(*moves)

    def _is_news(self, moves: _Moves, spread: Floats | float) -> Array:
        """Whether each move is beyond noise and wobble, and in the first week beyond what a weekend might do."""
        expected = self._after - moves.size
        least = np.maximum(_WOBBLE * expected, spread) + _THRESHOLD * moves.se
        if not self._knows_week:
            split_ms = self._edges_ms[self._at]
            shorter_ms = np.minimum(split_ms - self._edges_ms[self._start], self._edges_ms[-1] - split_ms)
            factor = _UNSEEN_RHYTHM ** np.minimum(_WEEKEND_MS / shorter_ms, 1)
            rhythm = expected * np.where(moves.size > 0, factor - 1, 1 - 1 / factor)
            least = np.maximum(least, rhythm + _NOISE * moves.se)
        news: Array = abs(moves.size) > least
        return news


def _without_outliers(values: Floats, reach: Floats) -> Floats:
    """Bring each value within `reach` of one of its neighbours, or between them. A step stays, and a spike goes.

    >>> _without_outliers(np.array([0, 9, 0, 0, 9, 9, 9, 0]), np.ones(8)).tolist()
    [0.0, 1.0, 0.0, 0.0, 9.0, 9.0, 9.0, 8.0]
    """
    padded = np.concatenate([values[2:3], values, values[-3:-2]])
    left, right = padded[:-2], padded[2:]
    return np.clip(values, np.minimum(left, right) - reach, np.maximum(left, right) + reach)
