"""The one interval of the service: a confidence sequence, which may be watched and acted on at any time.

With importance weights w_A for a policy and w_B for what it is compared with, X = (w_A − c · w_B) r has a mean of 0
just when the policy earns c times as much. So a ratio c is ruled out by betting on X, or on −X. For terms Y ≥ −b and
a stake λ < 1, Fan's inequality bounds a bettor's wealth from below:

    log Π (1 + λY/b)  ≥  λ ΣY / b − ψ(λ) ΣY² / b²,    where ψ(λ) = −log(1 − λ) − λ

The wealth is spread over many stakes, and by Ville's inequality their sum passes 2/α with a probability of α/2 at most.
Each Y is a linear function of nine terms, so the sums of their products give that bound for every c at once.
There are three ways to get a b:

- If the weights have a known bound, Y is the doubly robust form of ±X, with a model's predictions as its control
  variate (Waudby-Smith et al. 2022). It is then at most b too, which adds λ³ Σ(Y²/b² + Y³/b³) / 3 to the right side.
  That takes back nearly all that Fan's inequality gives away.
- A challenger's page earns little for each card, and so is predicted to. Its heavy weight can then make Y large, but
  not very negative. So the bets that it is better can have a far lower b, and need far fewer pages.
- Y is ±X plus terms with a mean of 0 that cancel its large negative values. That needs no bound, but is noisier.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from longplay.kernels.compiling import inlined, kernel
from longplay.schemas.columns import Floats, Ints
from longplay.shadow.estimates.sums import Sums

TERMS = 9
ONE, WEIGHT_A, WEIGHT_B, EARNED_A, EARNED_B, MORE, LESS, ROBUST_A, ROBUST_B = range(TERMS)
"""The nine terms. `MORE` is what w_A has above w_B, less its expected value, and `LESS` is the reverse."""
_SWAPPED = [ONE, WEIGHT_B, WEIGHT_A, EARNED_B, EARNED_A, LESS, MORE, ROBUST_B, ROBUST_A]
_AA, _AB, _BB, _COLUMNS = range(TERMS, TERMS + 4)
"""A table has three more columns, for the products of `ROBUST_A` and `ROBUST_B`. Those rows and `ONE` fill them."""
PAIRED_SHAPE = TERMS, _COLUMNS
"""The shape of one table of `add_paired`."""
_SWAPPED_CELLS = (
    np.minimum.outer(_SWAPPED, [*_SWAPPED, _BB, _AB, _AA]),
    np.maximum.outer(_SWAPPED, [*_SWAPPED, _BB, _AB, _AA]),
)
AS_LOGGED = -1
"""The number that stands for the policy that made the log, in place of a policy's index."""

STAKES = 0.9 / 1.5 ** np.arange(30)
_PSI = -np.log1p(-STAKES) - STAKES
_EVEN = np.full(len(STAKES), 1 / len(STAKES))
# Under a bound on the weights, the best stake is about half of the relative lift, whatever the metric's rate. So most
# of that wealth goes to the stakes that suit lifts of 7% to 50%.
_USUAL = np.exp(-0.5 * np.log(STAKES / 0.1) ** 2)
_FOCUSED = 0.85 * _USUAL / _USUAL.sum() + 0.15 * _EVEN
_BOUNDED_SHARE = 0.95
"""The share of the wealth that goes to the bets that use the bound. The rest helps if the bound is huge."""

_HEAVIEST_CUBED = 1e50
"""The heaviest weight that is cubed. A heavier one might overflow, and leaving it out only widens the interval."""
_LARGEST_RATIO = 1000.0
_HALVINGS = 36
MOST_TIMES_THE_TRAFFIC = 1000
"""The largest multiple of the traffic so far that is ever said to decide something."""


@inlined
def doubly_robust_term(
    weights: Floats, metrics: Floats, predicted: Floats, expected: Floats, row: int, policy: int, metric: int
) -> float:
    """Returns what a policy would have earned by the model, corrected by the weighted error on the logged choice."""
    earned: float = metrics[row, metric]
    if policy != AS_LOGGED:
        earned = expected[row, policy, metric] + weights[row, policy] * (earned - predicted[row, metric])
    return earned


@kernel
def add_paired(
    tables: Floats,
    targets: Ints,
    pairs: Ints,
    distances: Floats,
    weights: Floats,
    metrics: Floats,
    predicted: Floats,
    expected: Floats,
) -> None:
    """Adds the products of each decision's terms to the upper triangle of `tables[its target, pair, metric]`.

    `pairs` has the numbers of two policies in each row. The other arrays are the columns of `Observations`. A target
    below 0 is skipped, and so is any NaN.
    """
    for i in range(len(targets)):
        if targets[i] < 0:
            continue
        for pair in range(len(pairs)):
            policy = pairs[pair, 0]
            other = pairs[pair, 1]
            a = weights[i, policy]
            b = 1.0 if other == AS_LOGGED else weights[i, other]
            distance = distances[i, pair]
            more = a - 1 if np.isnan(distance) else max(a - b, 0.0) - distance
            less = b - 1 if np.isnan(distance) else max(b - a, 0.0) - distance
            for m in range(metrics.shape[1]):
                r = metrics[i, m]
                if np.isnan(a + b + r):
                    continue
                robust_a = doubly_robust_term(weights, metrics, predicted, expected, i, policy, m)
                robust_b = doubly_robust_term(weights, metrics, predicted, expected, i, other, m)
                terms = (1.0, a, b, a * r, b * r, more, less, robust_a, robust_b)
                table = tables[targets[i], pair, m]
                for row in range(TERMS):
                    for column in range(row, TERMS):
                        table[row, column] += terms[row] * terms[column]
                for row in (ONE, ROBUST_A, ROBUST_B):
                    if a + b < _HEAVIEST_CUBED:
                        table[row, _AA] += terms[row] * robust_a * robust_a
                        table[row, _AB] += terms[row] * robust_a * robust_b
                        table[row, _BB] += terms[row] * robust_b * robust_b


class Bounds(NamedTuple):
    """The highest importance weights of a policy and of its reference. They may be infinite."""

    weight_a: float
    weight_b: float
    prediction: float = 1.0
    """The highest prediction. It may be below 1 only if a decision has one prediction for all choices."""

    @classmethod
    def of_both(cls, weight_bound: float) -> "Bounds":
        return cls(weight_a=float(weight_bound), weight_b=float(weight_bound))


class Lift(NamedTuple):
    """How much more a policy earns than its `reference`, with the interval of that difference."""

    lift: float
    lower: float
    upper: float
    reference: float


class Mean(NamedTuple):
    """The mean of some terms, and the variance of one of them."""

    mean: float
    variance: float
    n: float

    @property
    def z(self) -> float:
        """How many standard errors the mean lies above 0."""
        return self.mean / math.sqrt(self.variance / self.n + 1e-20)


class Paired:
    """The evidence on one comparison, which is one table of `add_paired`."""

    def __init__(self, table: Floats, bounds: Bounds) -> None:
        self.table = table
        self.bounds = bounds
        self.totals: list[float] = table[ONE, :TERMS].tolist()
        self.n = self.totals[ONE]

    @classmethod
    def of_value(cls, sums: Sums, weight_bound: float) -> Self:
        """Returns the evidence on a policy's value, which is its ratio to a reference that always earns 1."""
        table = np.zeros(PAIRED_SHAPE)
        products = np.array([[sums.n, sums.w, sums.wr], [sums.w, sums.ww, sums.wwr], [sums.wr, sums.wwr, sums.wwrr]])
        table[:, :TERMS] = _VALUE_TERMS @ products @ _VALUE_TERMS.T
        return cls(table, Bounds.of_both(weight_bound))

    def swapped(self) -> "Paired":
        """Returns the same evidence with the policy and its reference exchanged."""
        bounds = self.bounds._replace(weight_a=self.bounds.weight_b, weight_b=self.bounds.weight_a)
        return Paired(self.table[_SWAPPED_CELLS], bounds)

    def since(self, earlier: "Paired") -> "Paired":
        """Returns the evidence that has been added since an earlier copy of the same comparison."""
        return Paired(self.table - earlier.table, self.bounds)

    @property
    def has_estimate(self) -> bool:
        return self.totals[WEIGHT_A] > 1e-9 and self.totals[WEIGHT_B] > 1e-9

    @property
    def value(self) -> float:
        """The policy's SNIPS."""
        return self.totals[EARNED_A] / self.totals[WEIGHT_A]

    @property
    def reference(self) -> float:
        """The SNIPS of what it is compared with."""
        return self.totals[EARNED_B] / self.totals[WEIGHT_B]

    def ratio_bounds(self, alpha: float) -> tuple[float, float]:
        """Returns bounds on the policy's value over the reference's. The upper one may be infinite."""
        estimate = min(self.value / self.reference, _LARGEST_RATIO)
        lower = _bound(self.table, self.bounds, alpha, is_ratio=True, inner=estimate, outer=0.0)
        upper = _bound(self.table, self.bounds, alpha, is_ratio=True, inner=estimate, outer=_LARGEST_RATIO)
        return lower, math.inf if upper == _LARGEST_RATIO else upper

    def lift(self, alpha: float) -> Lift | None:
        """Returns the lift, or None with no evidence.

        Its interval holds both as a difference and, divided by the reference, as a relative lift.
        """
        if not self.has_estimate:
            return None
        reference = self.reference
        lift = self.value - reference
        lower = _bound(self.table, self.bounds, alpha, is_ratio=False, inner=lift, outer=-1.0)
        upper = _bound(self.table, self.bounds, alpha, is_ratio=False, inner=lift, outer=1.0)
        if reference > 0:
            least_ratio, greatest_ratio = self.ratio_bounds(alpha)
            lower = min(lower, (least_ratio - 1) * reference)
            upper = max(upper, (greatest_ratio - 1) * reference)
        return Lift(lift=lift, lower=lower, upper=min(upper, 1.0), reference=reference)

    def traffic_needed(self, limit: float, sign: int, alpha: float) -> float:
        """Returns how many times the traffic so far would prove the relative lift above (+1) or below (−1) a limit.

        It supposes that the estimates stay as they are, and is infinite if no likely traffic would do.
        """
        table = self.table.copy()
        table[ONE, [WEIGHT_A, WEIGHT_B]] = self.n
        table[ONE, [MORE, LESS]] = 0
        table[ONE, [EARNED_A, ROBUST_A]] = self.value * self.n
        table[ONE, [EARNED_B, ROBUST_B]] = self.reference * self.n
        times = 1.0
        while _wealth(times * table, self.bounds, 1 + limit, 0.0, float(sign)) < 2 / alpha:
            times *= 1.05
            if times > MOST_TIMES_THE_TRAFFIC:
                return math.inf
        return times

    def mean_of(self, factors: dict[int, float]) -> Mean:
        """Returns the mean of a weighted sum of the terms."""
        of_all_terms = [0.0] * TERMS
        for term, factor in factors.items():
            of_all_terms[term] = float(factor)
        total, squares = _sums_of(self.table, tuple(of_all_terms))
        mean = total / self.n
        return Mean(mean=mean, variance=max(squares / self.n - mean * mean, 0.0), n=self.n)


_VALUE_TERMS = np.array(
    [[1, 0, 0], [0, 1, 0], [1, 0, 0], [0, 0, 1], [1, 0, 0], [-1, 1, 0], [0, 0, 0], [0, 0, 1], [0, 1, 0]], float
)
"""The factors that make each of the nine terms of a value from 1, w and wr."""


def value_bounds(sums: Sums, weight_bound: float, alpha: float) -> tuple[float, float]:
    """Returns the interval of a policy's value. It misses with a probability of `alpha` at most."""
    lower, upper = Paired.of_value(sums, weight_bound).ratio_bounds(alpha)
    return lower, min(upper, 1.0)


def is_surely_positive(total: float, squares: float, floor: float, alpha: float) -> bool:
    """Returns whether terms with these sums, none of which can be below −`floor`, surely have a mean above 0."""
    return _mixture(total / floor, squares / floor**2, 0.0, _EVEN) >= 1 / alpha


@kernel
def _bound(table: Floats, bounds: Bounds, alpha: float, is_ratio: bool, inner: float, outer: float) -> float:
    """Bisects for the ratio or difference beyond which all toward `outer` are ruled out.

    It returns `outer` if even that is not ruled out.
    """
    sign = 1.0 if outer <= 0 else -1.0
    tried = outer
    for _ in range(_HALVINGS):
        ratio = tried if is_ratio else 1.0
        difference = 0.0 if is_ratio else tried
        if _wealth(table, bounds, ratio, difference, sign) >= 2 / alpha:
            outer = tried
        elif tried == outer:
            break
        else:
            inner = tried
        tried = (inner + outer) / 2
    return outer


@kernel
def _wealth(table: Floats, bounds: Bounds, ratio: float, difference: float, sign: float) -> float:
    """Returns the winnings of the bets that a policy earns more (+1) or less (−1) than a given amount.

    That amount is ratio × the reference + difference.
    """
    totals = table[ONE]
    shift = sign * difference * totals[ONE]
    excess = max(sign * (ratio - 1), 0.0)
    # Y = ±(EARNED_A − ratio × EARNED_B) + (LESS or MORE) + excess × (WEIGHT_B − ONE)
    more = 1.0 if sign < 0 else 0.0
    cancelled = (-excess, 0.0, excess, sign, -sign * ratio, more, 1 - more, 0.0, 0.0)
    total, squares = _sums_of(table, cancelled)
    # A log that rounds 1/3 to 0.33 inflates every weight. So only a gain that SNIPS shows too is counted.
    gain = totals[EARNED_A] / totals[WEIGHT_A] - ratio * totals[EARNED_B] / totals[WEIGHT_B]
    total = min(total, sign * gain * totals[ONE])
    floor = 1 + excess
    unbounded = _mixture((total - shift) / floor, squares / floor**2, 0.0, _EVEN)
    weight_bound = max(bounds.weight_a, bounds.weight_b)
    if weight_bound == np.inf:
        return unbounded
    # Y = ±(ROBUST_A − ratio × ROBUST_B)
    total, squares = _sums_of(table, (0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, sign, -sign * ratio))
    if _one_sided_floor(bounds, 1.0, sign) < weight_bound / 2 and bounds.prediction < 1:
        floor = _one_sided_floor(bounds, ratio, sign)
        regained = 0.0
    else:
        floor = weight_bound * max(ratio, 1.0)
        cubes = sign * (_times_squares(table[ROBUST_A], ratio) - ratio * _times_squares(table[ROBUST_B], ratio))
        regained = _times_squares(table[ONE], ratio) / floor**2 + cubes / floor**3
    bounded = _mixture((total - shift) / floor, squares / floor**2, regained, _FOCUSED)
    return _BOUNDED_SHARE * bounded + (1 - _BOUNDED_SHARE) * unbounded


@inlined
def _one_sided_floor(bounds: Bounds, ratio: float, sign: float) -> float:
    """Returns how far below 0 the term ±(ROBUST_A − ratio × ROBUST_B) can be, if one prediction m serves both sides.

    It is least if the side that is bet on has all the weight and earns 0, or if the other has it and earns 1.
    """
    if sign > 0:
        return max(bounds.prediction * (bounds.weight_a + max(ratio - 1, 0.0)), ratio * bounds.weight_b)
    return max(bounds.prediction * (ratio * bounds.weight_b + max(1 - ratio, 0.0)), bounds.weight_a)


@inlined
def _times_squares(row: Floats, ratio: float) -> float:
    """Returns the sum of a row's term times (ROBUST_A − ratio × ROBUST_B)²."""
    found: float = row[_AA] - 2 * ratio * row[_AB] + ratio * ratio * row[_BB]
    return found


@kernel
def _sums_of(table: Floats, factors: tuple[float, ...]) -> tuple[float, float]:
    """Returns ΣY and ΣY², where Y is the sum of the terms times these factors."""
    total = 0.0
    squares = 0.0
    for row in range(TERMS):
        total += factors[row] * table[ONE, row]
        squares += factors[row] * factors[row] * table[row, row]
        for column in range(row + 1, TERMS):
            squares += 2 * factors[row] * factors[column] * table[row, column]
    return total, max(squares, 0.0)


@kernel
def _mixture(total: float, squares: float, regained: float, shares: Floats) -> float:
    """Returns the wealth of all stakes together, on terms that are at least −1. `regained` is Σ(Y² + Y³), or 0."""
    if not total > 0:
        return 0.0
    wealth = 0.0
    for j in range(len(STAKES)):
        log_wealth = STAKES[j] * total - _PSI[j] * squares + STAKES[j] ** 3 * regained / 3
        wealth += shares[j] * np.exp(min(log_wealth, 100.0))
    return wealth
