"""The probability that each of some independent Gaussians comes out highest."""

import math

import numpy as np

from longplay.kernel import kernel
from longplay.schemas.columns import Floats, Ints

_STEPS, _REACH = 48, 4.5


@kernel
def probability_of_being_best(mean: Floats, spread: Floats, first: Ints) -> Floats:
    """Integrates over the highest draw's value, in steps. A step's probability goes to those that may have drawn it."""
    probabilities, log_below, rise = np.zeros(len(mean)), np.empty(len(mean)), np.empty(len(mean))
    for decision in range(len(first) - 1):
        start, stop = first[decision], first[decision + 1]
        centre, width = mean[start:stop] - mean[start:stop].max(), np.maximum(spread[start:stop], 1e-9)
        low, high = (centre - _REACH * width).max(), (centre + _REACH * width).max()
        all_below = 0.0
        for step in range(_STEPS + 1):
            value = low + (high - low) * (step / _STEPS) ** 2  # finest where a narrow leader lies
            for n in range(start, stop):
                now = math.log(0.5 * math.erfc((centre[n - start] - value) / (width[n - start] * math.sqrt(2))))
                rise[n], log_below[n] = max(now - log_below[n], 0.0) if step else 0.0, now
            before, all_below, risen = all_below, math.exp(log_below[start:stop].sum()), rise[start:stop].sum()
            if risen > 0:
                probabilities[start:stop] += max(all_below - before, 0.0) * rise[start:stop] / risen
    return probabilities
