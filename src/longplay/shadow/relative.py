"""Intervals for a policy's lift over a baseline that hold at all times at once, and suit rare metrics.

With importance weights w_A for the policy and w_B for the baseline, X = (w_A − c · w_B) r has a mean of 0 just when
the policy earns c times what the baseline does. So a ratio c is ruled out by betting on X, or on −X, and no interval
is ever divided by an estimate. For terms Y ≥ −b and a stake λ < 1, Fan's inequality bounds the wealth from below:

    log Π (1 + λY/b)  ≥  λ ΣY / b − ψ(λ) ΣY² / b²,    where ψ(λ) = −log(1 − λ) − λ

Each Y is a linear function of seven numbers, so the sums of their products give that bound for every c at once.
There are two ways to get a b:

- Y = ±X, if the weights have a known bound. Its variance is as small as the metric is rare.
- Y = ±X plus terms with a mean of 0 that cancel its large negative values. That needs no bound, but is noisier.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from longplay.kernel import kernel
from longplay.schemas.columns import Floats, Ints
from longplay.shadow.intervals import STAKES

TERMS = 7
_ONE, _WEIGHT_A, _WEIGHT_B, _EARNED_A, _EARNED_B, _MORE, _LESS = range(TERMS)
"""`_MORE` is what w_A has above w_B, less its expected value, and `_LESS` the same the other way round."""
_PSI = -np.log1p(-STAKES) - STAKES
_RATIOS = np.concatenate([np.arange(2000) / 1000, np.geomspace(2, 1000, 600)])
_COARSE = 50
_BOUNDED_SHARE = 0.9
"""Of the wealth, what goes to the bets that use the bound on the weights. The rest helps if the bound is huge."""


@kernel
def add_paired(
    sums: Floats, targets: Ints, weights: Floats, baseline: Floats, distance: Floats, metrics: Floats
) -> None:
    """Add each impression's products to the upper triangle of `sums[its target, metric]`. Any NaN is skipped.

    `distance` is the total variation distance between the two policies. It is NaN against the logged policy, whose
    probabilities are unknown, and whose weight of 1 needs nothing to cancel it.
    """
    for i in range(len(targets)):
        a, b, d = weights[i], baseline[i], distance[i]
        more, less = (a - 1, 0.0) if np.isnan(d) else (max(a - b, 0.0) - d, max(b - a, 0.0) - d)
        for m in range(len(metrics) if 0 <= targets[i] < len(sums) else 0):
            terms = 1.0, a, b, a * metrics[m, i], b * metrics[m, i], more, less
            if not np.isnan(terms[_EARNED_A] + b):
                table = sums[targets[i], m]
                for row in range(TERMS):
                    for column in range(row, TERMS):
                        table[row, column] += terms[row] * terms[column]


class Totals(NamedTuple):
    """The plain sums over some impressions: the first row of a table of `add_paired`."""

    n: float
    weight_a: float
    weight_b: float
    earned_a: float
    earned_b: float

    @classmethod
    def of(cls, row: Floats) -> "Totals":
        return cls(*row[:_MORE].tolist())

    @property
    def snips(self) -> float | None:
        return self.earned_a / self.weight_a if self.weight_a else None

    @property
    def lift(self) -> float | None:
        return None if self.snips is None or not self.weight_b else self.snips - self.earned_b / self.weight_b

    @property
    def relative(self) -> float | None:
        """
        >>> Totals(n=100, weight_a=80, weight_b=100, earned_a=10, earned_b=10).relative
        0.25
        """
        return None if self.snips is None or not self.earned_b else self.snips * self.weight_b / self.earned_b - 1


class _Bet(NamedTuple):
    """ΣY / b and ΣY² / b² for each ratio, with b, and the log of the wealth that rules the ratio out."""

    total: Floats
    squares: Floats
    unit: Floats
    needed: float
    expected: Floats
    """The total without the terms whose mean is 0."""

    @property
    def log_wealth(self) -> Floats:
        best: Floats = (np.outer(STAKES, self.total) - np.outer(_PSI, self.squares)).max(axis=0)
        return best


def _best_share(bets: Iterable[_Bet]) -> Floats:
    found: Floats = np.max([bet.log_wealth / bet.needed for bet in bets], axis=0)
    return found


class PairedEvidence:
    """What one table of `add_paired` shows. An interval misses with a probability of `alpha` at most.

    `max_weight` bounds the importance weights, or is None if nothing does.
    """

    def __init__(self, sums: Floats, alpha: float, max_weight: float | None, against_logged: bool) -> None:
        self._products, self.totals = sums + np.triu(sums, 1).T, Totals.of(sums[_ONE])
        self._alpha, self._max_weight, self._against_logged = alpha, max_weight, against_logged

    def progress(self, ratios: Floats, sign: int) -> Floats:
        """For each ratio, the share of the evidence that is needed to show that the truth lies above it, or below.

        At 1 it is shown.
        """
        return _best_share(self._bets(ratios, sign))

    def expected_progress(self, ratio: float, sign: int) -> float:
        """The same without the luck of the terms whose mean is 0. So it grows in proportion to the traffic."""
        bets = self._bets(np.array([ratio]), sign)
        return float(_best_share(bet._replace(total=bet.expected) for bet in bets)[0])

    def relative_bounds(self, exact: Iterable[float]) -> tuple[float, float | None]:
        """The relative lifts next to those that are not ruled out, on a grid that has the `exact` ones."""
        wanted = 1 + np.array([0, *exact])
        ratios = np.unique(np.concatenate([_RATIOS, wanted, wanted + 1e-6]).round(9))
        too_low, too_high = self._ruled_out(ratios, 1), self._ruled_out(ratios[::-1], -1)
        lifts = (ratios - 1).round(9)
        return float(lifts[:too_low].max(initial=-1)), float(lifts[-too_high]) if too_high else None

    def absolute_bounds(self) -> tuple[float, float]:
        """Bounds on the policy's value less the baseline's."""
        bounds = []
        for sign in 1, -1:
            bets = self._bets(np.ones(1), sign)
            least = max(float(np.max(b.unit * (b.total - (b.needed + _PSI * b.squares) / STAKES))) for b in bets)
            bounds.append(sign * max(least / max(self.totals.n, 1), -1))
        return bounds[0], bounds[1]

    def _ruled_out(self, ratios: Floats, sign: int) -> int:
        """How many of the first ratios are. Those past one that is not, on a coarser grid, need no look."""
        shown = self.progress(ratios[::_COARSE], sign) >= 1
        stop = len(ratios) if shown.all() else _COARSE * int(shown.argmin())
        return int(np.logical_and.accumulate(self.progress(ratios[:stop], sign) >= 1).sum()) if stop else 0

    def _bets(self, ratios: Floats, sign: int) -> Iterator[_Bet]:
        plain = np.zeros((len(ratios), TERMS))
        plain[:, _EARNED_A], plain[:, _EARNED_B] = sign, -sign * ratios
        excess, cancelled = np.maximum(sign * (ratios - 1), 0), plain.copy()
        cancelled[:, _LESS if sign > 0 else _MORE], cancelled[:, _WEIGHT_B], cancelled[:, _ONE] = 1, excess, -excess
        if self._max_weight is None or (self._against_logged and sign > 0):
            yield self._bet(cancelled, plain, 1 + excess, 1)
        else:
            yield self._bet(cancelled, plain, 1 + excess, 1 - _BOUNDED_SHARE)
            yield self._bet(plain, plain, self._max_weight * (1 + excess * (sign > 0)), _BOUNDED_SHARE)

    def _bet(self, terms: Floats, plain: Floats, unit: Floats, share: float) -> _Bet:
        """Counts only what the plain and the self-normalised sums show too, which can only make it more careful.

        A log that rounds 1/3 to 0.33 inflates every weight, and would otherwise show a lift in time.
        """
        sums, totals = self._products[_ONE], self.totals
        normalised = sums.copy()
        normalised[_EARNED_A] *= totals.weight_b / (totals.weight_a or 1)
        expected = np.minimum(plain @ sums, plain @ normalised) / unit
        squares = np.maximum(np.sum((terms @ self._products) * terms, axis=1), 0) / unit**2
        needed = float(np.log(2 * len(STAKES) / (self._alpha * share)))
        return _Bet(np.minimum(terms @ sums / unit, expected), squares, unit, needed, expected)
