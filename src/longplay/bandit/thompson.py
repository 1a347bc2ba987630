"""The probability that each of some independent Gaussians comes out highest."""

import math
from functools import cache

import numpy as np

from longplay.kernels.compiling import inlined, kernel
from longplay.schemas.columns import Floats, Ints

_STEPS = 48
_REACH = 4.5
"""A draw is taken to lie within so many standard deviations of its mean."""
_LOWEST = -5.0
_HIGHEST = 8.5
"""Above this, the normal distribution function is 1 in double precision."""
_PIECES_IN_A_DEVIATION = 64


def probability_of_being_best(mean: Floats, spread: Floats, first: Ints) -> Floats:
    """Integrates over the highest draw's value, in steps. A step's probability goes to those that may have drawn it."""
    centre = mean - np.maximum.reduceat(mean, first[:-1]).repeat(np.diff(first))
    width = np.maximum(spread, 1e-9)
    probabilities = np.zeros(len(mean))
    low = np.maximum.reduceat(centre - _REACH * width, first[:-1])
    high = np.maximum.reduceat(centre + _REACH * width, first[:-1])
    log_below = np.empty(len(mean))
    rise = np.empty(len(mean))
    _integrate(_cubics(), centre, 1 / width, low, high, first, log_below, rise, probabilities)
    return probabilities


@cache
def _cubics() -> Floats:
    """Returns the logarithm of the normal distribution function, as a row of four coefficients for each short piece.

    Each cubic has the function's value and slope at both its ends, and is within 1e-10 of it. The last is 0.
    """
    step = 1 / _PIECES_IN_A_DEVIATION
    ends = np.arange(_LOWEST, _HIGHEST + step / 2, step)
    above = np.array([0.5 * math.erfc(end / math.sqrt(2)) for end in ends])
    below = np.array([0.5 * math.erfc(-end / math.sqrt(2)) for end in ends])
    value = np.where(ends > 0, np.log1p(-above), np.log(below))
    slope = step * np.exp(-(ends**2) / 2) / math.sqrt(2 * math.pi) / below
    gain = np.diff(value)
    squared = 3 * gain - 2 * slope[:-1] - slope[1:]
    cubed = slope[:-1] + slope[1:] - 2 * gain
    return np.vstack([np.column_stack([value[:-1], slope[:-1], squared, cubed]), np.zeros(4)])


@inlined
def _log_below(cubics: Floats, deviations: float) -> float:
    within = deviations if deviations > _LOWEST else _LOWEST  # NaN must not become an index
    place = ((within if within < _HIGHEST else _HIGHEST) - _LOWEST) * _PIECES_IN_A_DEVIATION
    whole = np.int64(place)
    part = place - whole
    piece = np.uint64(whole)
    return float(cubics[piece, 0] + part * (cubics[piece, 1] + part * (cubics[piece, 2] + part * cubics[piece, 3])))


@kernel
def _integrate(
    cubics: Floats,
    centre: Floats,
    steepness: Floats,
    low: Floats,
    high: Floats,
    first: Ints,
    log_below: Floats,
    rise: Floats,
    found: Floats,
) -> None:
    """Adds each candidate's probability to `found`. Each decision's highest draw lies from `low` to `high`.

    `steepness` is 1 over each spread. `log_below` and `rise` are scratch space: the log of the probability that a
    candidate's draw is below the step's value, and how much that rose in the step.
    """
    for decision in range(len(first) - 1):
        own = range(np.uint64(first[decision]), np.uint64(first[decision + 1]))
        all_below = 0.0
        for step in range(_STEPS + 1):
            # The steps are finest where a narrow leader lies.
            value = low[decision] + (high[decision] - low[decision]) * (step / _STEPS) ** 2
            log_all_below = 0.0
            risen = 0.0
            for n in own:
                now = _log_below(cubics, (value - centre[n]) * steepness[n])
                rise[n] = max(now - log_below[n], 0.0) if step else 0.0
                log_below[n] = now
                log_all_below += now
                risen += rise[n]
            before = all_below
            all_below = math.exp(log_all_below)
            if risen > 0:
                for_each_rise = max(all_below - before, 0.0) / risen
                for n in own:
                    found[n] += for_each_rise * rise[n]
