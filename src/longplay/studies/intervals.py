"""This module turns the bootstrap's draws into lifts over the baseline, with their intervals."""

import math
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np

from longplay.schemas.goal import RelativeLift
from longplay.schemas.study import Measure
from longplay.schemas.summary import Verdict, rounded, verdict_at
from longplay.shadow.estimates.intervals import Lift
from longplay.shadow.verdicts.rules import Claim
from longplay.studies.bootstrap import Draws

ALPHA = 0.05


class Level(NamedTuple):
    """The confidence level says how many standard errors every interval of a study spans on each side."""

    errors: float

    @classmethod
    def over(cls, comparisons: int) -> Self:
        """Returns the level at which so many intervals all hold together, but for a chance of `ALPHA` (Bonferroni)."""
        return cls(NormalDist().inv_cdf(1 - ALPHA / 2 / max(comparisons, 1)))

    def lift(self, draws: Draws, baseline: Draws) -> Lift:
        """Returns the lift over the baseline.

        Its interval holds both as a difference and, divided by the reference, as a relative lift (Fieller's).
        """
        value = float(draws[0])
        reference = float(baseline[0])
        lift = value - reference
        half_width = self._half_width(draws - baseline)
        lower = lift - half_width
        upper = lift + half_width
        if reference > 0:
            least, greatest = self._ratios(draws, baseline)
            lower = min(lower, (least - 1) * reference)
            upper = max(upper, (greatest - 1) * reference)
        return Lift(lift=lift, lower=lower, upper=upper, reference=reference)

    def relative(self, draws: Draws, baseline: Draws) -> RelativeLift:
        lift = self.lift(draws, baseline)
        if not lift.reference > 0:
            return RelativeLift(relative=None, lower=None, upper=None)
        return RelativeLift(
            relative=known(lift.lift / lift.reference),
            lower=known(np.maximum(lift.lower / lift.reference, -1)),
            upper=known(lift.upper / lift.reference),
        )

    def traffic_needed(self, draws: Draws, baseline: Draws, claim: Claim) -> float:
        """Returns how many times the log would prove a claim, if the estimates stayed as they are."""
        lead = claim.sign * (draws - (1 + claim.limit) * baseline)
        if not lead[0] > 0:
            return math.inf
        half_width = max(self._half_width(lead), self._half_width(draws - baseline))
        return float(half_width / lead[0]) ** 2

    def measure(self, draws: Draws, baseline: Draws) -> Measure:
        lift = self.relative(draws, baseline)
        value = float(draws[0]) if np.isfinite(draws[0]) else None
        return Measure(value=value, lift=lift.relative, lower=lift.lower, upper=lift.upper)

    def side(self, draws: Draws, baseline: Draws) -> Verdict:
        lift = self.lift(draws, baseline)
        return verdict_at(lift.lower, lift.upper)

    def _half_width(self, draws: Draws) -> float:
        return self.errors * float(draws[1:].std()) + 1e-9

    def _ratios(self, draws: Draws, baseline: Draws) -> tuple[float, float]:
        """Returns the least and greatest c at which `draws` − c × `baseline` may be 0. They solve a quadratic."""
        values = np.array([draws[0], baseline[0]])
        margins = np.outer(values, values) - self.errors**2 * np.cov(draws[1:], baseline[1:], bias=True)
        (own, mixed), (_, reference) = margins.tolist()
        root = math.sqrt(max(mixed * mixed - own * reference, 0))
        least = own / (mixed + root) if own > 0 and mixed + root > 0 else 0.0
        greatest = (mixed + root) / reference if reference > 0 else math.inf
        return least, greatest


def known(value: float) -> float | None:
    """Returns a value as it is reported: rounded, or None if it is not finite."""
    return rounded(float(value)) if np.isfinite(value) else None
