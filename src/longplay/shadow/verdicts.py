"""Compares each policy with the logged one, and policies with each other."""

from collections.abc import Collection, Iterator, Sequence
from itertools import combinations, product
from math import comb
from typing import Self

import numpy as np
from msgspec import Struct

from longplay.schemas.columns import Floats
from longplay.schemas.summary import LOGGED, Comparison, Verdict
from longplay.shadow.answer import mirrored
from longplay.shadow.estimators import rounded, unreliable_reason
from longplay.shadow.intervals import (
    PAIR_SUMS,
    bet_on_pair,
    bet_on_policies,
    counts,
    distances,
    lift_bounds,
    no_bets,
)
from longplay.shadow.sums import Renaming, Sums, copy_by_name
from longplay.shadow.values import Values, WeightedBatch

MAX_PAIRED = 200
"""The limit on pairs of policies × metrics, in one learning agent."""


def pairs_of(policies: Sequence[str], metrics: int) -> list[tuple[str, str]]:
    """All pairs among the first policies, as many of them as fit. Sorted, so that their order in the settings is free.

    >>> pairs_of(["c", "a", "b"], 1), pairs_of(["c", "a", "b"], 100)
    ([('a', 'b'), ('a', 'c'), ('b', 'c')], [('a', 'c')])
    """
    most = max(count for count in range(len(policies) + 1) if comb(count, 2) * max(metrics, 1) <= MAX_PAIRED)
    return list(combinations(sorted(policies[:most]), 2))


def split_alpha(alpha: float, learners: Collection[Sequence[str]], metrics: int) -> tuple[float, float]:
    """The share of each value's interval, and of each comparison. Both kinds have all of `alpha` to themselves."""
    policies = sum(map(len, learners))
    pairs = sum(len(pairs_of(names, metrics)) for names in learners)
    return alpha / max(policies * metrics, 1), alpha / max((policies + pairs) * metrics, 1)


class Verdicts(Struct):
    policies: list[str]
    metrics: list[str]
    pairs: list[tuple[str, str]]
    values: Values
    over_logged: Floats
    """The sides of intervals, by policy and metric."""
    between: Floats
    """The same, by pair and metric."""
    shared: Floats
    """`PAIR_SUMS`, by pair and metric."""

    @classmethod
    def empty(cls, policies: list[str], metrics: list[str]) -> Self:
        pairs = pairs_of(policies, len(metrics))
        own, paired = (len(policies), len(metrics)), (len(pairs), len(metrics))
        shared = np.zeros((*paired, PAIR_SUMS))
        return cls(policies, metrics, pairs, Values.empty(*own), no_bets(*own), no_bets(*paired), shared)

    def renamed(self, policies: list[str], metrics: list[str]) -> "Verdicts":
        new = Verdicts.empty(policies, metrics)
        by_metric: Renaming = self.metrics, metrics
        new.values = self.values.renamed((self.policies, policies), by_metric)
        copy_by_name(self.over_logged, new.over_logged, (self.policies, policies), by_metric)
        copy_by_name(self.between, new.between, (self.pairs, new.pairs), by_metric)
        copy_by_name(self.shared, new.shared, (self.pairs, new.pairs), by_metric)
        return new

    def add(self, weighted: WeightedBatch) -> None:
        probabilities, first, _, weights, metrics = weighted
        self.values.add(weights, metrics)
        bet_on_policies(self.over_logged, weights, metrics, True)
        for pair, names in enumerate(self.pairs):
            a, b = map(self.policies.index, names)
            distance = distances(probabilities[a], probabilities[b], first)
            bet_on_pair(self.between[pair], self.shared[pair], weights[a], weights[b], distance, metrics)

    def comparisons(self, alpha: float) -> list[Comparison]:
        """`alpha` is for each interval alone."""
        sums = [[Sums(*each) for each in row] for row in self.values.sums.tolist()]
        unreliable = [[bool(unreliable_reason(each)) for each in row] for row in sums]
        return [*self._over_logged(alpha, sums, unreliable), *self._between(alpha, unreliable)]

    def _over_logged(self, alpha: float, sums: list[list[Sums]], unreliable: list[list[bool]]) -> Iterator[Comparison]:
        logged = np.array([each.r / max(each.n, 1) for row in sums for each in row]).reshape(self.over_logged.shape[:2])
        lower, upper = lift_bounds(self.over_logged, alpha, np.stack([logged, 1 - logged], axis=-1))
        for p, m in product(*map(range, lower.shape)):
            own = sums[p][m]
            lift = own.wr / own.w - own.r / own.n if own.ww else None
            names = self.policies[p], LOGGED, self.metrics[m]
            yield _comparison(names, own.n, lift, lower[p, m], upper[p, m], unreliable[p][m])

    def _between(self, alpha: float, unreliable: list[list[bool]]) -> Iterator[Comparison]:
        n = counts(self.between)
        distance = self.shared[..., -1] / np.maximum(n, 1)
        lower, upper = lift_bounds(self.between, alpha, np.stack([distance, distance], axis=-1))
        for pair, m in product(*map(range, n.shape)):
            a, b = map(self.policies.index, self.pairs[pair])
            weight_a, earned_a, weight_b, earned_b, _ = self.shared[pair, m].tolist()
            lift = earned_a / weight_a - earned_b / weight_b if weight_a and weight_b else None
            names = *self.pairs[pair], self.metrics[m]
            found = _comparison(
                names, n[pair, m], lift, lower[pair, m], upper[pair, m], unreliable[a][m] or unreliable[b][m]
            )
            yield found if a > b else mirrored(found)


def _comparison(
    names: tuple[str, str, str], n: float, lift: float | None, lower: float, upper: float, unreliable: bool
) -> Comparison:
    if lift is None:
        return Comparison(*names, int(n), None, None, None, "unreliable" if n else "undecided")
    verdict: Verdict = "unreliable" if unreliable else "better" if lower > 0 else "worse" if upper < 0 else "undecided"
    return Comparison(*names, int(n), rounded(lift), rounded(lower), rounded(upper), verdict)
