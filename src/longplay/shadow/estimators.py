"""Importance-weighted estimates, as sums that grow event by event."""

import numpy as np
from msgspec import Struct, field

from longplay.schemas.columns import Floats, add_in_order
from longplay.schemas.summary import Estimate, Logged


class WeightedSums(Struct):
    """n, Σw, Σw² and Σwr, where w is a policy's chance of the logged item over the logged propensity.

    >>> sums = WeightedSums()
    >>> sums.add(weights=np.array([1.0, 3.0]), metric=np.array([1.0, 0.0]))
    >>> estimate = sums.estimate("")
    >>> estimate.ips, estimate.snips, estimate.ess, estimate.mean_weight
    (0.5, 0.25, 1.6, 2.0)
    """

    sums: Floats = field(default_factory=lambda: np.zeros(4))

    def add(self, weights: Floats, metric: Floats) -> None:
        terms = np.column_stack([np.ones_like(weights), weights, weights * weights, weights * metric])
        self.sums = add_in_order(self.sums, terms)

    def estimate(self, why_empty: str) -> Estimate:
        n, weight, squares, earned = self.sums.tolist()
        if n == 0:
            return Estimate(n=0, reason=why_empty)
        if squares == 0:
            reason = "The policy would never have shown any of the logged items. Let it explore, or give it a floor."
            return Estimate(n=int(n), ess=0.0, mean_weight=0.0, reason=reason)
        return Estimate(
            n=int(n), snips=earned / weight, ips=earned / n, ess=weight * weight / squares, mean_weight=weight / n
        )

    def logged(self) -> Logged:
        """The plain mean, for sums whose weights were all 1."""
        estimate = self.estimate("")
        return Logged(estimate.n, estimate.ips)
