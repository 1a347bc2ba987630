"""Finds the numbers that have a long tail, such as counts, and standardises their logarithms in place of them.

The sign of a long tail is that the mean of a feature's sizes lies far above their geometric mean. Nothing here depends
on the unit. A feature moves to its logarithm by degrees, so a model's weight for it stays of use meanwhile.
"""

import math

import numpy as np

from longplay.kernels.compiling import inlined
from longplay.schemas.columns import Floats

# The columns of a feature's row. Scoring needs the first four.
_SHARE = 0  # how much of the scaled value comes from the logarithm
_UNIT = 1  # the size below which the logarithm is nearly a straight line
_MEAN = 2
_VARIANCE = 3
_COUNT = 4  # how many logarithms the mean and the variance are of
_SIZES = 5  # how many values were not 0
_MEAN_SIZE = 6
_MEAN_LOG_SIZE = 7
_NEGATIVE = 8  # the share of those that were negative
_WAIT = 9  # how many must pass before the next measurement of the tail
_LENGTH = 10  # how long the tail is, from 0 to 1
SCORING_COLUMNS = 4
COLUMNS = 11

_MEMORY = 10_000
_FEWEST = 100
"""The logarithm is not used before so many values, and takes as many again to come in."""
_SPACING = 16
_SHORT_TAIL = 0.36
"""The log of the ratio of the two means is 0.31 for a uniform number, and σ²/2 for a log-normal one."""
_LONG_TAIL = 0.5
_SHORT_VARIATION = 1.0
"""The spread over the mean must be high too. It is 0.58 for a uniform number, and 1.3 for a log-normal one of σ 1."""
_LONG_VARIATION = 1.2
_MORE_IF_SIGNED = 0.5
"""A number that crosses 0 has many small sizes, which raise the ratio."""


@inlined
def _logarithm(tail: Floats, value: float) -> float:
    return math.copysign(math.log(1 + abs(value) / tail[_UNIT]), value)


@inlined
def with_tail(tail: Floats, value: float, standardised: float) -> float:
    """Returns the scaled value, given its plain standardisation. It rises with the value, and is not clipped."""
    if not tail[_SHARE]:
        return standardised
    of_logarithm = (_logarithm(tail, value) - tail[_MEAN]) / np.sqrt(tail[_VARIANCE])
    return float(tail[_SHARE] * of_logarithm + (1 - tail[_SHARE]) * standardised)


@inlined
def learn_tail(tail: Floats, value: float, mean: float, spread: float, reach: float) -> None:
    """Adds a value. It is clipped at `reach` times the feature's `spread`, so that an outlier makes no tail."""
    size = min(abs(value), abs(mean) + reach * spread)
    if size > 0:
        sizes = min(tail[_SIZES] + 1, _MEMORY)
        tail[_SIZES] = sizes
        tail[_MEAN_SIZE] += (size - tail[_MEAN_SIZE]) / sizes
        tail[_MEAN_LOG_SIZE] += (math.log(size) - tail[_MEAN_LOG_SIZE]) / sizes
        tail[_NEGATIVE] += ((value < 0) - tail[_NEGATIVE]) / sizes
        tail[_WAIT] -= 1
        if sizes >= _FEWEST and tail[_WAIT] <= 0:
            _measure(tail, spread / abs(mean))
    if not tail[_LENGTH]:
        tail[_SHARE] = 0.0
        tail[_COUNT] = 0
        return
    gap = _logarithm(tail, value) - tail[_MEAN]
    if tail[_COUNT] >= _FEWEST and tail[_VARIANCE] > 0:
        most = reach * np.sqrt(tail[_VARIANCE])
        gap = min(max(gap, -most), most)
    count = min(tail[_COUNT] + 1, _MEMORY)
    tail[_COUNT] = count
    tail[_MEAN] += gap / count
    tail[_VARIANCE] = (1 - 1 / count) * (tail[_VARIANCE] + gap * gap / count)
    tail[_SHARE] = tail[_LENGTH] * min(count / _FEWEST, 1.0) if tail[_VARIANCE] > 0 else 0.0


@inlined
def _measure(tail: Floats, variation: float) -> None:
    log_ratio = max(math.log(tail[_MEAN_SIZE]) - tail[_MEAN_LOG_SIZE], 0.0)
    short = _SHORT_TAIL + _MORE_IF_SIGNED * min(5 * tail[_NEGATIVE], 1.0)
    by_ratio = (log_ratio - short) / (_LONG_TAIL - _SHORT_TAIL)
    by_variation = (variation - _SHORT_VARIATION) / (_LONG_VARIATION - _SHORT_VARIATION)
    tail[_LENGTH] = max(min(by_ratio, by_variation, 1.0), 0.0)
    # For a log-normal number this is one standard deviation below the median.
    tail[_UNIT] = math.exp(tail[_MEAN_LOG_SIZE] - math.sqrt(2 * log_ratio))
    tail[_WAIT] = _SPACING
