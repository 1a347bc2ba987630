"""How far within a guardrail a tuned policy must stay, so that its newest blend keeps it and that can be proved."""

import math
from typing import NamedTuple, Self

import numpy as np

from longplay.schemas.columns import Floats
from longplay.shadow.estimates.intervals import ROBUST_A, ROBUST_B, Paired

SURE_Z = 2.0
"""The newest blend stays so many standard errors within each guardrail."""
_BEYOND_ONE_LOOK_Z = 1.2
"""The standard errors that a verdict needs beyond those of one look. It may be watched, and must pass its checks."""


class Measured(NamedTuple):
    """The sums of a policy's verdict so far. Each has an entry for each metric of the goal."""

    n: Floats
    baseline: Floats
    lift: Floats
    squares: Floats
    """The sum of the squared deviations of the lift."""

    @classmethod
    def of(cls, evidence: list[Paired]) -> Self:
        rows = []
        for paired in evidence:
            if paired.n:
                lift = paired.mean_of({ROBUST_A: 1, ROBUST_B: -1})
                rows.append((paired.n, paired.totals[ROBUST_B], lift.mean * paired.n, lift.variance * paired.n))
            else:
                rows.append((0.0, 0.0, 0.0, 0.0))
        return cls(*np.array(rows).T)


def room_to_prove(
    measured: Measured, margins: Floats, baseline: Floats, variance: Floats, seen: Floats, alpha: float
) -> Floats:
    """Returns how far above each limit a blend's relative lift must be, for a proof once the traffic has doubled.

    The verdict is on all the blends that the policy has had. So the lead that the earlier ones built up counts too.
    `baseline` is the mean of a decision, `variance` that of each blend's lift, and `seen` the tuner's own traffic.

    After 10,000 decisions with no loss and no noise, a margin of 5% on a mean of 0.4 has built up a lead of 200.

    >>> so_far = Measured(*np.array([[10_000.0], [4000.0], [0.0], [0.0]]))
    >>> room_to_prove(so_far, np.array([0.05]), np.array([0.4]), np.array([1.0]), np.array([0.0]), 0.025).round(3)
    array([0.054])
    """
    coming = np.maximum(measured.n, seen)
    lead = measured.lift + margins * measured.baseline
    needed_z = math.sqrt(2 * math.log(2 / alpha)) + _BEYOND_ONE_LOOK_Z
    needed = needed_z * np.sqrt(measured.squares + coming * variance)
    return np.asarray((needed - lead) / (coming * baseline))
