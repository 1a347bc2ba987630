"""The probability that each of some independent Gaussians comes out highest."""

import math

import numpy as np

from longplay.kernels.compiling import kernel
from longplay.schemas.columns import Floats, Ints

_STEPS = 48
_REACH = 4.5
"""A draw is taken to lie within so many standard deviations of its mean."""


def probability_of_being_best(mean: Floats, spread: Floats, first: Ints) -> Floats:
    """Integrates over the highest draw's value, in steps. A step's probability goes to those that may have drawn it."""
    centre = mean - np.maximum.reduceat(mean, first[:-1]).repeat(np.diff(first))
    width = np.maximum(spread, 1e-9)
    probabilities = np.zeros(len(mean))
    low = np.maximum.reduceat(centre - _REACH * width, first[:-1])
    high = np.maximum.reduceat(centre + _REACH * width, first[:-1])
    log_below = np.empty(len(mean))
    rise = np.empty(len(mean))
    _integrate(centre, width, low, high, first, log_below, rise, probabilities)
    return probabilities


@kernel
def _integrate(
    centre: Floats,
    width: Floats,
    low: Floats,
    high: Floats,
    first: Ints,
    log_below: Floats,
    rise: Floats,
    found: Floats,
) -> None:
    """Adds each candidate's probability to `found`. Each decision's highest draw lies from `low` to `high`.

    `log_below` and `rise` are scratch space: the log of the probability that a candidate's draw is below the step's
    value, and how much that rose in the step.
    """
    for decision in range(len(first) - 1):
        own = range(first[decision], first[decision + 1])
        all_below = 0.0
        for step in range(_STEPS + 1):
            # The steps are finest where a narrow leader lies.
            value = low[decision] + (high[decision] - low[decision]) * (step / _STEPS) ** 2
            log_all_below = 0.0
            risen = 0.0
            for n in own:
                now = math.log(0.5 * math.erfc((centre[n] - value) / (width[n] * math.sqrt(2))))
                rise[n] = max(now - log_below[n], 0.0) if step else 0.0
                log_below[n] = now
                log_all_below += now
                risen += rise[n]
            before = all_below
            all_below = math.exp(log_all_below)
            if risen > 0:
                for n in own:
                    found[n] += max(all_below - before, 0.0) * rise[n] / risen
