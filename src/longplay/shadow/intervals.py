"""Intervals that hold at all times at once, so that they may be watched and acted on.

For a quantity X, and a centre c that is known before each event and has X − c ≥ −1, keep the
wealth Wⱼ = Π (1 + λⱼ(X − c)) of 16 bets λⱼ = 0.9 · 2⁻ʲ. Wⱼ · exp(−λⱼ Σ(E[X | past] − c)) is a
non-negative supermartingale. So by Ville's inequality, except with probability α/2, at every n

    the mean of E[X | past]  ≥  maxⱼ (Σc + (log Wⱼ − log(2 · 16 / α)) / λⱼ) / n

An interval is two such bounds, which this file calls its sides: one on X, and one on its mirror image.
"""

import math

import numpy as np

from longplay.kernel import kernel
from longplay.schemas.columns import Floats, Ints

_BETS = 16
STAKES = 0.9 * 0.5 ** np.arange(_BETS)
# A side is a row: three sums, then each wealth as a product and the logarithm of what was taken out of it.
_N, _TERMS, _CENTRES, _PRODUCTS, _LOGS = 0, 1, 2, 3, 3 + _BETS

PAIR_SUMS = 5
"""Σw and Σwr of the first policy, the same of the second, and the sum of their total variation distances."""


def no_bets(*shape: int) -> Floats:
    """A table of intervals, with two sides each."""
    sides = np.zeros((*shape, 2, _LOGS + _BETS))
    sides[..., _PRODUCTS:_LOGS] = 1
    return sides


def lower_bounds(sides: Floats, alpha: float) -> Floats:
    """The bound of each side. Those of one interval fail together with a probability of `alpha` at most."""
    wealth = sides[..., _LOGS:] + np.log(sides[..., _PRODUCTS:_LOGS])
    best = ((wealth - np.log(2 * _BETS / alpha)) / STAKES).max(axis=-1)
    bounds: Floats = (sides[..., _CENTRES] + best) / np.maximum(sides[..., _N], 1)
    return bounds


def value_bounds(sides: Floats, alpha: float) -> tuple[Floats, Floats]:
    bounds = _allowing_for_excess(sides, alpha, np.zeros(2), np.float64(1))
    return np.clip(bounds[..., 0], 0, 1), np.clip(1 - bounds[..., 1], 0, 1)


def lift_bounds(sides: Floats, alpha: float, taken: Floats) -> tuple[Floats, Floats]:
    """`taken` is the mean of what was subtracted from each side's weighted terms."""
    bounds = _allowing_for_excess(sides, alpha, taken, taken.sum(axis=-1, keepdims=True))
    return np.clip(bounds[..., 0], -1, 1), np.clip(-bounds[..., 1], -1, 1)


def _allowing_for_excess(sides: Floats, alpha: float, taken: Floats, expected: Floats | np.float64) -> Floats:
    """Lower each bound by its share of any weight above what true propensities would give on average.

    A log that rounds 1/3 to 0.33 inflates every weight by 1%. Without this, a policy would in time
    be found better than itself.
    """
    weighted = sides[..., _TERMS] / np.maximum(sides[..., _N], 1) + taken
    total = weighted.sum(axis=-1, keepdims=True)
    excess = np.maximum(total - expected, 0) / np.where(total > 0, total, 1)
    bounds: Floats = lower_bounds(sides, alpha) - excess * weighted
    return bounds


@kernel
def _bet(side: Floats, terms: Floats, centred: bool) -> None:
    """The centre is 0, or else the mean of the earlier terms up to 1.

    A wealth is multiplied up, so a logarithm is needed only when one nears the end of a float's range.
    """
    n, total, centres = side[_N], side[_TERMS], side[_CENTRES]
    for term in terms:
        centre = (1.0 if total / n > 1 else total / n) if centred and n else 0.0
        n, total, centres = n + 1, total + term, centres + centre
        if term == centre:
            continue
        far = False
        for j in range(_BETS):
            product = side[_PRODUCTS + j] = side[_PRODUCTS + j] * (1 + STAKES[j] * (term - centre))
            far |= (product < 1e-100) | (product > 1e100)
        for j in range(_BETS if far else 0):
            side[_LOGS + j] += np.log(side[_PRODUCTS + j])
            side[_PRODUCTS + j] = 1
    side[_N], side[_TERMS], side[_CENTRES] = n, total, centres


def bet_on_policies(sides: Floats, weights: Floats, metrics: Floats, over_logged: bool) -> None:
    """On wr and w(1 − r) for a policy's value. For its lift over the logged policy, w − 1 stands for w.

    A metric, or a policy's weight, is NaN for a whole batch or not at all.
    """
    for own, w in zip(sides, weights - over_logged, strict=True):
        for (lower, upper), r in zip(own, metrics, strict=True):
            if not math.isnan(w[0] * r[0]):
                _bet(lower, w * r, not over_logged)
                _bet(upper, w * (1 - r), not over_logged)


def bet_on_pair(sides: Floats, sums: Floats, a: Floats, b: Floats, distance: Floats, metrics: Floats) -> None:
    """On the lift of a policy with weights `a` over one with weights `b`. Where they agree the terms are 0."""
    _pair_terms(sums, a, b, distance, metrics, terms := np.empty((len(metrics), 2, len(a))))
    for m in np.flatnonzero(~np.isnan(a[0] * b[0] * metrics[:, 0])).tolist():
        _bet(sides[m, 0], terms[m, 0], False)
        _bet(sides[m, 1], terms[m, 1], False)


@kernel
def _pair_terms(sums: Floats, a: Floats, b: Floats, distance: Floats, metrics: Floats, terms: Floats) -> None:
    for m in range(len(metrics)):
        for i in range(0 if np.isnan(a[0] * b[0] * metrics[m, 0]) else len(a)):
            r, more, less = metrics[m, i], max(a[i] - b[i], 0.0), max(b[i] - a[i], 0.0)
            terms[m, 0, i] = more * r + less * (1 - r) - distance[i]
            terms[m, 1, i] = less * r + more * (1 - r) - distance[i]
            for k, term in enumerate((a[i], a[i] * r, b[i], b[i] * r, distance[i])):
                sums[m, k] += term


def distances(a: Floats, b: Floats, first: Ints) -> Floats:
    """The total variation distance between two policies' probabilities, for each impression."""
    _add_distances(a, b, first, found := np.zeros(len(first) - 1))
    return found


@kernel
def _add_distances(a: Floats, b: Floats, first: Ints, found: Floats) -> None:
    for i in range(len(found)):
        for candidate in range(first[i], first[i + 1]):
            found[i] += abs(a[candidate] - b[candidate]) / 2


def counts(sides: Floats) -> Floats:
    return sides[..., 0, _N]
