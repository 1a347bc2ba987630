"""This module says which arm a user is in, and gives intervals on what the arms earn.

One user's impressions are not independent, so the units are buckets of users. A metric is a ratio of two sums over
buckets, whose variance comes from the delta method. The lift's interval is Fieller's.
"""

import math
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from longplay.schemas.columns import Floats, Ints
from longplay.schemas.rollout import BUCKETS, ArmComparison, ArmValue

_FEWEST_BUCKETS = 10
"""An arm gets an interval once so many of its buckets have an impression."""
_MIX = np.uint64(0x9E3779B97F4A7C15)


def buckets_of(user_hashes: Ints, salt: str) -> Ints:
    """Returns each user's bucket. Servers of different releases must agree on this, so it is part of the format."""
    mixed = user_hashes.astype(np.uint64) ^ np.uint64(xxh3_64_intdigest(salt.encode()))
    for _ in range(2):
        mixed = (mixed ^ mixed >> np.uint64(32)) * _MIX
    return ((mixed >> np.uint64(16)) % np.uint64(BUCKETS)).astype(np.int64)


def treated_buckets(share: float) -> int:
    """Returns how many of the lowest buckets get the new policy. So a larger share keeps those who are in."""
    return round(share * BUCKETS)


class _Ratio(NamedTuple):
    """One arm's Σ earned / Σ counts, with its variance and the numbers of all its buckets and of the occupied ones."""

    mean: float
    variance: float
    buckets: int
    occupied: int

    @classmethod
    def of(cls, earned: Floats, counts: Floats) -> "_Ratio":
        total = counts.sum()
        occupied = int(np.count_nonzero(counts))
        mean = float(earned.sum() / total) if total else math.nan
        if occupied < _FEWEST_BUCKETS:
            return cls(mean=mean, variance=math.inf, buckets=len(counts), occupied=occupied)
        # A heavy user pulls the mean toward their own, and so hides their residual. So each is the jackknife's.
        residuals = (earned - mean * counts) / (total - counts)
        return cls(mean=mean, variance=float(np.sum(residuals * residuals)), buckets=len(counts), occupied=occupied)

    def at_least_as_in(self, other: "_Ratio") -> "_Ratio":
        """Raises the variance to what the other arm's would be at this arm's size.

        A small arm that has met no rare event, or no unusual user, would look more certain than it is.
        """
        return self._replace(variance=max(self.variance, other.variance * other.buckets / self.buckets))

    def value(self, quantile: float) -> ArmValue:
        half = quantile * math.sqrt(self.variance)
        if not math.isfinite(half):
            return ArmValue(mean=None if math.isnan(self.mean) else self.mean, lower=None, upper=None)
        return ArmValue(mean=self.mean, lower=max(self.mean - half, min(self.mean, 0.0)), upper=self.mean + half)


def compare_arms(earned: Floats, counts: Floats, share: float, alpha: float) -> ArmComparison:
    """Compares the arms' Σ earned / Σ counts, from the sums of every bucket. `alpha` is that of each interval."""
    from scipy.special import stdtrit  # slow to import, and only a rollout needs it

    edge = treated_buckets(share)
    treatment_alone = _Ratio.of(earned[:edge], counts[:edge])
    control_alone = _Ratio.of(earned[edge:], counts[edge:])
    treatment = treatment_alone.at_least_as_in(control_alone)
    control = control_alone.at_least_as_in(treatment_alone)
    quantile = -float(stdtrit(max(min(treatment.occupied, control.occupied) - 1, 1), alpha / 2))
    comparison = ArmComparison(
        treatment=treatment.value(quantile), control=control.value(quantile), relative=None, lower=None, upper=None
    )
    if control.mean > 0 and treatment.occupied:
        comparison.relative = treatment.mean / control.mean - 1
        comparison.lower, comparison.upper = _fieller(treatment, control, quantile)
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
