"""The value of each policy on each metric, with its interval."""

from typing import NamedTuple, Self

import numpy as np
from msgspec import Struct

from longplay.schemas.columns import Floats, Ints
from longplay.schemas.summary import Estimate
from longplay.shadow.estimators import estimate
from longplay.shadow.intervals import bet_on_policies, no_bets, value_bounds
from longplay.shadow.sums import Renaming, Sums, add_weighted, copy_by_name


class WeightedBatch(NamedTuple):
    """Some impressions that can be evaluated: one or more."""

    probabilities: list[Floats]
    """By policy, its probability of every candidate. NaN for a policy that is not evaluated on these impressions."""
    first: Ints
    """The number of each impression's first candidate, and at the end the number of candidates."""
    shown: Ints
    weights: Floats
    """By policy and impression."""
    metrics: Floats
    """By metric and impression. NaN for a metric that these impressions do not have."""

    @classmethod
    def of(cls, probabilities: list[Floats], first: Ints, chosen: Ints, propensity: Floats, metrics: Floats) -> Self:
        shown = first[:-1] + chosen
        weights = np.array([each[shown] for each in probabilities]).reshape(-1, len(shown)) / propensity
        return cls(probabilities, first, shown, weights, metrics)


class Values(Struct):
    """The sums and the interval of each policy's value. Both tables are by policy and metric."""

    sums: Floats
    sides: Floats

    @classmethod
    def empty(cls, policies: int, metrics: int) -> Self:
        return cls(np.zeros((policies, metrics, len(Sums._fields))), no_bets(policies, metrics))

    def renamed(self, policies: Renaming, metrics: Renaming) -> "Values":
        new = Values.empty(len(policies[1]), len(metrics[1]))
        return Values(
            copy_by_name(self.sums, new.sums, policies, metrics), copy_by_name(self.sides, new.sides, policies, metrics)
        )

    def add(self, weights: Floats, metrics: Floats) -> None:
        add_weighted(self.sums[None], np.zeros(weights.shape[1], np.int64), weights, metrics)
        bet_on_policies(self.sides, weights, metrics, False)

    def estimates(self, alpha: float, why_empty: str) -> list[list[Estimate]]:
        """`alpha` is for each interval alone."""
        lower, upper = value_bounds(self.sides, alpha)
        return [
            [estimate(Sums(*sums), low, high, why_empty) for sums, low, high in zip(*row, strict=True)]
            for row in zip(self.sums.tolist(), lower.tolist(), upper.tolist(), strict=True)
        ]
