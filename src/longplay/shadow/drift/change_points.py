"""This module finds a change of level in a series of block means, allowing for their daily and weekly rhythm.

The recent blocks are split into an earlier and a later part, at every possible place. The step from one part to the
other is compared with the step that the same hours made in a reference, such as last week: a difference in
differences. A change must be significant against several references, so that one unusual day does not raise a
second alert a week later.
"""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from longplay.schemas.columns import Array, Floats
from longplay.schemas.times import DAY_MS, HOUR_MS, WEEK_MS
from longplay.shadow.drift.rhythm import HourlyMeans

_LEAST_BEFORE = 4
_MOST_BEFORE = 24
_LEAST_AFTER = 2
_MOST_AFTER = 40
"""These four say how many blocks are compared on each side of a split."""
FEWEST_BLOCKS = _LEAST_BEFORE + _LEAST_AFTER
_THRESHOLD = 4.5
"""By how many standard errors a step must exceed the tolerance."""
_NOISE = 3.0
"""How many standard errors are put down to chance, in a single block or on top of `_WEEKEND_FACTOR`."""
_TOLERANCE = 0.03
"""The share of the level that is ignored. Without it, heavy traffic would make any small step significant."""
_WEEKEND_FACTOR = 1.3
_WEEKEND_MS = 60 * HOUR_MS
"""Until a series has a week of history, a step of `_WEEKEND_FACTOR` that lasts this long may be a weekend."""


class Change(NamedTuple):
    """A change of level that was detected."""

    before: float
    """The mean that was expected in the hours after the change."""
    after: float
    """The mean that was observed in them."""
    since_ms: int
    """The end of the last block at the old level."""

    @property
    def rose(self) -> bool:
        return self.after > self.before


class _Steps(NamedTuple):
    """The step at each split, less the step of a reference. NaN where the reference does not reach back so far."""

    size: Floats
    se: Floats
    spread: Floats
    """The standard deviation of the residuals before the split, beyond their sampling noise."""

    @classmethod
    def of_rows(cls, rows: Floats) -> Self:
        size, se, spread = rows
        return cls(size=size, se=se, spread=spread)

    def or_else(self, other: "_Steps") -> "_Steps":
        """Fills the splits that are NaN from `other`."""
        return _Steps.of_rows(np.where(np.isnan(self.size), other, self))


class _SideSums(NamedTuple):
    """Sums over the blocks on one side of each split. A block has a weight w, a residual x and a variance v."""

    w: Floats
    wx: Floats
    wxx: Floats
    wv: Floats
    wwv: Floats
    ww: Floats

    @classmethod
    def of_rows(cls, rows: Floats) -> Self:
        w, wx, wxx, wv, wwv, ww = rows
        return cls(w=w, wx=wx, wxx=wxx, wv=wv, wwv=wwv, ww=ww)


class Splits:
    """Tests every split of some blocks into an earlier and a later part.

    Block n lasts from `edges_ms[n]` to `edges_ms[n + 1]`, and has a mean and a standard error. `hours` is the
    series' history, which the references are read from.
    """

    def __init__(self, edges_ms: Floats, means: Floats, errors: Floats, hours: HourlyMeans) -> None:
        self._edges_ms = edges_ms
        self._means = means
        self._variances = errors**2
        self._hours = hours
        self._at = np.arange(max(_LEAST_BEFORE, len(means) - _MOST_AFTER), len(means) - _LEAST_AFTER + 1)
        self._start = np.maximum(self._at - _MOST_BEFORE, 0)
        # Blocks under an hour are weighted by their length, so that merging two of them changes no mean.
        self._weights = np.minimum(edges_ms[1:] - edges_ms[:-1], HOUR_MS) / HOUR_MS
        total_after = (self._weights * means)[::-1].cumsum()[-1 - self._at]
        weight_after = self._weights[::-1].cumsum()[-1 - self._at]
        self._after = total_after / weight_after
        # Long blocks average a rhythm out, and a reference would then only add noise.
        block_ms = np.sort(edges_ms[-5:] - edges_ms[-6:-1])[2]
        self._by_day = block_ms <= DAY_MS / 2
        self._by_week = block_ms <= WEEK_MS / 4
        # Once the newest split can be compared with last week, older splits that cannot are no longer tested.
        self._knows_week = self._by_week and not np.isnan(hours.between(edges_ms[-5:-3] - WEEK_MS)[0])

    def change(self) -> Change | None:
        """Returns the step, if there is one, that is significant against every reference, in the same direction."""
        found: list[_Steps] = []
        for steps in self._against_references():
            found.append(steps)
            if not self._is_significant(steps, 0).any():
                return None  # the usual case, which saves computing the other references
        every = _Steps.of_rows(np.stack(found, axis=1))
        agreed = abs(np.sign(every.size).sum(axis=0)) == len(found)
        changed = agreed & self._is_significant(every, every.spread.min(axis=0)).all(axis=0)
        if not changed.any():
            return None
        # The change is put where two levels fit best, by least squares.
        passed = np.append(0, self._weights.cumsum())
        leverage = 1 / (passed[self._at] - passed[self._start]) + 1 / (passed[-1] - passed[self._at])
        best = np.where(changed, (every.size[:2] ** 2).min(axis=0) / leverage, 0).argmax()
        after = float(self._after[best])
        since_ms = int(self._edges_ms[self._at[best]])
        smaller_step = min(every.size[:2, best].tolist(), key=abs)
        return Change(before=max(after - smaller_step, 0), after=after, since_ms=since_ms)

    def _against_references(self) -> Iterator[_Steps]:
        """Yields the steps against last week and against the week before.

        Where a week is not known yet, two references replace it: a constant, and the last six days. Each reference
        is also tried an hour earlier and an hour later, for daylight saving time.
        """
        constant = None
        for shift_ms in 0, -HOUR_MS, HOUR_MS:
            if self._knows_week:
                yield self._against(WEEK_MS + shift_ms)
                older = self._against(2 * WEEK_MS + shift_ms)
                if not np.isnan(older.size).any():
                    yield older
                    continue
            else:
                older = _Steps.of_rows(np.full((3, len(self._at)), np.nan))
            # Against a constant, the daily rhythm would be measured as noise. The last days measure it instead.
            constant = constant or self._against(0, measure_noise=False)
            yield older.or_else(constant)
            yield older.or_else(self._against_days(shift_ms))

    def _against_days(self, shift_ms: int) -> _Steps:
        """Returns the median of the steps against each of the last six days, which ignores the two of a weekend."""
        constant = self._against(0)
        if not self._by_day:
            return constant
        days = [self._against(day * DAY_MS + shift_ms) for day in range(1, 7)]
        days[0] = days[0].or_else(constant)
        return _Steps.of_rows(np.nanmedian(days, axis=0))

    def _against(self, lag_ms: int, measure_noise: bool = True) -> _Steps:
        """Returns the steps against the same hours `lag_ms` earlier, or against a constant if `lag_ms` is 0."""
        usual = self._hours.between(self._edges_ms - lag_ms) if lag_ms else np.ones(len(self._means))
        unknown = int(np.count_nonzero(np.isnan(usual)))
        usual = usual[unknown:]
        means = self._means[unknown:]
        variances = self._variances[unknown:]
        steps = np.full((3, len(self._at)), np.nan)
        known = self._at >= unknown + 2
        if not known[-1]:
            return _Steps.of_rows(steps)
        residuals, variances = _residuals(means, usual, variances, measure_noise)

        start = self._start
        if 0 < lag_ms < WEEK_MS - DAY_MS / 2:  # compare one day at most, or most lags would include a weekend
            day_before = np.searchsorted(self._edges_ms, self._edges_ms[self._at] - DAY_MS)
            start = np.clip(day_before, start, self._at - 2)
        at = self._at[known] - unknown
        start = np.maximum(start[known] - unknown, 0)
        weights = self._weights[unknown:]
        sums = np.zeros((6, len(residuals) + 1))
        terms = np.array([np.ones(len(residuals)), residuals, residuals**2, variances, weights * variances, weights])
        sums[:, 1:] = (weights * terms).cumsum(axis=1)
        earlier = _SideSums.of_rows(sums[:, at] - sums[:, start])
        later = _SideSums.of_rows(sums[:, -1:] - sums[:, at])
        # A rate that is low by chance has a low standard error too, so the earlier variance is a lower bound.
        later_variance = np.maximum(later.wwv, earlier.wwv / earlier.ww * later.ww) / later.w**2
        mean = earlier.wx / earlier.w
        steps[:, known] = (
            later.wx / later.w - mean,
            np.sqrt(earlier.wwv / earlier.w**2 + later_variance),
            np.sqrt(np.maximum((earlier.wxx - earlier.wv) / earlier.w - mean**2, 0)),
        )
        return _Steps.of_rows(steps)

    def _is_significant(self, steps: _Steps, spread: Floats | float) -> Array:
        """Returns whether each step exceeds noise, the tolerance and, with no week to compare, a possible weekend."""
        expected = self._after - steps.size
        least = np.maximum(_TOLERANCE * expected, spread) + _THRESHOLD * steps.se
        if not self._knows_week:
            split_ms = self._edges_ms[self._at]
            shorter_ms = np.minimum(split_ms - self._edges_ms[self._start], self._edges_ms[-1] - split_ms)
            factor = _WEEKEND_FACTOR ** np.minimum(_WEEKEND_MS / shorter_ms, 1)
            weekend = expected * np.where(steps.size > 0, factor - 1, 1 - 1 / factor)
            least = np.maximum(least, weekend + _NOISE * steps.se)
        significant: Array = abs(steps.size) > least
        return significant


def _residuals(means: Floats, usual: Floats, variances: Floats, measure_noise: bool) -> tuple[Floats, Floats]:
    """Returns the means less their reference, scaled to their first half's level, and the variance of each."""
    half = len(means) // 2
    level = means[:half].sum() / half
    usual_level = usual[:half].sum() / half
    residuals = means - usual * (level / usual_level if usual_level else 1)
    # Noise is estimated from successive differences. The two largest may be a change or an outlier.
    squares = np.sort((residuals[1:] - residuals[:-1]) ** 2)[:-2]
    noise = squares.sum() / len(squares) / 2 if measure_noise else 0
    variances = np.maximum(variances, max(noise, (_TOLERANCE * level) ** 2, 1e-24))
    return _without_outliers(residuals, _NOISE * np.sqrt(variances)), variances


def _without_outliers(values: Floats, reach: Floats) -> Floats:
    """Clips each value to the range of its two neighbours, widened by `reach`. This keeps steps and cuts spikes.

    >>> _without_outliers(np.array([0, 9, 0, 0, 9, 9, 9, 0]), np.ones(8)).tolist()
    [0.0, 1.0, 0.0, 0.0, 9.0, 9.0, 9.0, 8.0]
    """
    padded = np.concatenate([values[2:3], values, values[-3:-2]])
    left = padded[:-2]
    right = padded[2:]
    return np.clip(values, np.minimum(left, right) - reach, np.maximum(left, right) + reach)
