"""What the logged propensities tell of the importance weights: how large those can be, and how exact they are."""

import math

import numpy as np
from msgspec import Struct

from longplay.kernels.compiling import kernel
from longplay.schemas.columns import Array, Floats, Ints

_TOLERANCE = 0.05
"""How far a propensity may be from what it should be. Logs round them."""
_LARGEST_USEFUL_BOUND = 1e9
_MOST_DECIMALS = 8


class LoggedPropensities(Struct):
    """What is remembered of all the propensities so far."""

    lowest: float = 1.0
    is_uniform: bool = True
    """Whether each has been 1 / its number of candidates. No candidate can then have had a lower one."""

    def add(self, propensity: Floats, candidates: Ints) -> None:
        self.lowest = min(self.lowest, float(propensity.min()))
        self.is_uniform = self.is_uniform and not is_uneven(propensity, candidates).any()

    def weight_bound(self, min_propensity: float | None, slots: int = 1) -> float:
        """Returns the bound on a decision's weight. It is infinite if there is none, or if the log has broken it."""
        if self.is_uniform:
            return _weight_at(self.lowest, slots)
        if min_propensity is None or self.lowest < (1 - _TOLERANCE) * min_propensity:
            return math.inf
        return _weight_at(min(self.lowest, min_propensity), slots)

    def weight_at_lowest_propensity(self, slots: int = 1) -> float:
        """Returns the weight that the lowest propensity so far could have given. It bounds nothing."""
        return _weight_at(self.lowest, slots)


def is_uneven(propensity: Floats, candidates: Ints) -> Array:
    """Returns which propensities are further from 1 / their number of candidates than rounding explains."""
    return np.asarray(abs(propensity * candidates - 1) > _TOLERANCE)


def _weight_at(propensity: float, slots: int) -> float:
    return propensity**-slots if propensity**slots > 1 / _LARGEST_USEFUL_BOUND else math.inf


def rounding_of(propensity: Floats, candidates: Ints) -> Floats:
    """Returns the share of itself by which each propensity may have been rounded: half of its last decimal.

    A tenth, such as 0.3, is taken as exact. So is ε / K for a round ε, which the uniform policy's 1 / K is too.

    >>> rounding_of(np.array([0.33, 0.03, 0.03, 0.25, 1 / 3]), np.array([3, 3, 10, 4, 3])).round(3)
    array([0.015, 0.167, 0.   , 0.   , 0.   ])
    """
    shares = np.zeros(len(propensity))
    _find_rounding(propensity, candidates, shares)
    return shares


@kernel
def _find_rounding(propensity: Floats, candidates: Ints, shares: Floats) -> None:
    for i in range(len(shares)):
        # If the propensity is ε / K, this is ε in steps of 0.05. A round ε is 0.05, 0.1 and so on up to 0.5, which is
        # 1 to 10 whole steps. The uniform policy has ε = 1, which is 20.
        twentieths = 20 * propensity[i] * candidates[i]
        steps = np.rint(twentieths)
        if abs(twentieths - steps) < 1e-9 and (1 <= steps <= 10 or steps == 20):
            continue
        digits = propensity[i]
        for decimals in range(1, _MOST_DECIMALS + 1):
            digits *= 10
            if abs(digits - np.rint(digits)) < 1e-12 * digits:
                shares[i] = 0.5 / digits if decimals > 1 else 0.0
                break
