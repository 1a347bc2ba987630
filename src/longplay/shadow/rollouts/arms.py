"""This module gives intervals on what the arms of a rollout earn.

One user's impressions are not independent, so the units are buckets of users. A metric is a ratio of two sums over
buckets, whose variance comes from the jackknife. The lift's interval is Fieller's.
"""

import math
from typing import NamedTuple

import numpy as np

from longplay.schemas.columns import Floats
from longplay.schemas.rollout import ArmComparison, ArmValue
from longplay.shadow.rollouts.adjustment import ExpectedSums
from longplay.shadow.rollouts.buckets import treated_buckets

_FEWEST_BUCKETS = 10
"""An arm gets an interval once so many of its buckets have an impression."""


class _Ratio(NamedTuple):
    """One arm's Σ earned / Σ counts, with its variance and the number of its buckets that are occupied."""

    mean: float
    variance: float
    occupied: int

    @classmethod
    def of(cls, earned: Floats, counts: Floats, expected: ExpectedSums, arm: slice) -> "_Ratio":
        """Divides each of the arm's two sums by what its past predicts, which gives the ratio for all users."""
        sums = np.array([earned[arm], counts[arm], expected.earned[arm], expected.counts[arm]])
        occupied = int(np.count_nonzero(counts[arm]))
        totals = sums.sum(axis=1, keepdims=True)
        mean = float(_adjusted(totals)[0]) if occupied else math.nan
        if occupied < _FEWEST_BUCKETS:
            return cls(mean=mean, variance=math.inf, occupied=occupied)
        # A heavy user pulls the mean toward their own, and so hides their residual. So each is the jackknife's.
        residuals = mean - _adjusted(totals - sums)
        return cls(mean=mean, variance=float(np.sum(residuals * residuals)), occupied=occupied)

    def at_least_as_in(self, other: "_Ratio") -> "_Ratio":
        """Raises the variance to what the other arm's would be at this arm's size.

        A small arm that has met no rare event, or no unusual user, would look more certain than it is.
        """
        floor = other.variance * max(other.occupied, 1) / max(self.occupied, 1)
        return self._replace(variance=max(self.variance, floor))

    def value(self, quantile: float) -> ArmValue:
        half = quantile * math.sqrt(self.variance)
        if not math.isfinite(half):
            return ArmValue(mean=None if math.isnan(self.mean) else self.mean, lower=None, upper=None)
        return ArmValue(mean=self.mean, lower=max(self.mean - half, min(self.mean, 0.0)), upper=self.mean + half)


def _adjusted(sums: Floats) -> Floats:
    earned, counts, expected_earned, expected_counts = sums
    return np.asarray((earned / expected_earned) / (counts / expected_counts))


def compare_arms(
    earned: Floats,
    counts: Floats,
    share: float,
    alpha: float,
    expected: ExpectedSums | None = None,
    lower_alpha: float | None = None,
) -> ArmComparison:
    """Compares the arms' Σ earned / Σ counts, from the sums of every bucket. `alpha` is that of each interval.

    `lower_alpha` is the probability that the lift lies below its interval. By default that is half of `alpha`.
    """
    from scipy.special import stdtrit  # slow to import, and only a rollout needs it

    edge = treated_buckets(share)
    expected = expected or ExpectedSums.alike(len(earned))
    treatment_alone = _Ratio.of(earned, counts, expected, slice(edge))
    control_alone = _Ratio.of(earned, counts, expected, slice(edge, None))
    treatment = treatment_alone.at_least_as_in(control_alone)
    control = control_alone.at_least_as_in(treatment_alone)
    degrees = max(min(treatment.occupied, control.occupied) - 1, 1)
    quantile = -float(stdtrit(degrees, alpha / 2))
    comparison = ArmComparison(
        treatment=treatment.value(quantile), control=control.value(quantile), relative=None, lower=None, upper=None
    )
    if control.mean > 0 and treatment.occupied:
        comparison.relative = treatment.mean / control.mean - 1
        comparison.lower, comparison.upper = _fieller(treatment, control, quantile)
        if lower_alpha is not None and comparison.lower is not None:
            comparison.lower, _ = _fieller(treatment, control, -float(stdtrit(degrees, lower_alpha)))
    return comparison


def _fieller(treatment: _Ratio, control: _Ratio, quantile: float) -> tuple[float | None, float | None]:
    """Bounds the lifts ρ with (treatment − (1 + ρ) control)² ≤ quantile² × its variance.

    There are no bounds if the control may be 0.
    """
    a = control.mean**2 - quantile**2 * control.variance
    if not (a > 0 and math.isfinite(treatment.variance)):
        return None, None
    b = treatment.mean * control.mean
    c = treatment.mean**2 - quantile**2 * treatment.variance
    root = math.sqrt(max(b * b - a * c, 0))
    return max((b - root) / a - 1, -1.0), (b + root) / a - 1
