"""The sums that compare each policy with the logged one and with the others, on all traffic and in each segment."""

from collections.abc import Sequence
from itertools import combinations
from math import comb
from typing import Self

import numpy as np
from msgspec import Struct

from longplay.schemas.columns import Floats, Ints
from longplay.schemas.named_arrays import NamedArray
from longplay.schemas.summary import LOGGED
from longplay.shadow.estimates.intervals import AS_LOGGED, PAIRED_SHAPE, Bounds, Paired, add_paired
from longplay.shadow.estimates.observations import Observations
from longplay.shadow.estimates.segments import SegmentSums
from longplay.shadow.verdicts.checks.influence import BUCKETS, add_by_bucket

MAX_PAIRED = 200
"""The limit on pairs of policies × metrics, in one learning agent. The goal's pairs come on top of those."""

Pair = tuple[str, str]
"""Two policies in alphabetical order, or a policy and `LOGGED`."""


def pairs_of(policies: Sequence[str], metrics: int) -> list[Pair]:
    """Returns all pairs among as many of the first policies as fit.

    They are sorted, so that the order in the settings is free.

    >>> pairs_of(["c", "a", "b"], 1), pairs_of(["c", "a", "b"], 100)
    ([('a', 'b'), ('a', 'c'), ('b', 'c')], [('a', 'c')])
    """
    most = max(count for count in range(len(policies) + 1) if comb(count, 2) * max(metrics, 1) <= MAX_PAIRED)
    return list(combinations(sorted(policies[:most]), 2))


def compared_pairs(policies: Sequence[str], metrics: int, baseline: str) -> list[Pair]:
    """Returns the pairs that have sums: each policy with the log, with the others that fit, and with the baseline."""
    with_logged = [(policy, LOGGED) for policy in policies]
    with_baseline = [_pair(policy, baseline) for policy in policies]
    return list(dict.fromkeys([*with_logged, *pairs_of(policies, metrics), *with_baseline]))


def _pair(policy: str, against: str) -> Pair:
    if against in (policy, LOGGED):
        return policy, LOGGED
    return min(policy, against), max(policy, against)


class Comparisons(Struct):
    """The sums of each pair of policies on each metric."""

    policies: list[str]
    """The policies, in the order of the columns of `Observations.weights`."""
    baseline: str
    """What the goal and the segments compare with: a policy, or `LOGGED`."""
    tables: NamedArray
    """The tables of `add_paired`, by pair and metric."""
    by_bucket: NamedArray
    """The sums of `add_by_bucket`, by pair and metric."""
    segments: dict[str, SegmentSums]
    """The comparisons within segments, by feature."""

    @classmethod
    def empty(cls, policies: list[str], metrics: list[str], baseline: str, segments: Sequence[str]) -> Self:
        pairs = compared_pairs(policies, len(metrics), baseline)
        return cls(
            policies=policies,
            baseline=baseline,
            tables=NamedArray.zeros(PAIRED_SHAPE, pair=pairs, metric=metrics),
            by_bucket=NamedArray.zeros((BUCKETS, 2), pair=pairs, metric=metrics),
            segments={feature: SegmentSums.empty(policies, metrics) for feature in segments},
        )

    @property
    def pairs(self) -> list[Pair]:
        return self.tables.labels("pair")

    @property
    def metrics(self) -> list[str]:
        return self.tables.labels("metric")

    def numbered(self, pairs: Sequence[Pair]) -> Ints:
        """Returns the indexes of each pair's two policies, which is how kernels know them."""
        places = {name: place for place, name in enumerate(self.policies)} | {LOGGED: AS_LOGGED}
        return np.array([(places[a], places[b]) for a, b in pairs], np.int64).reshape(-1, 2)

    def add(self, rows: Observations) -> None:
        pairs = self.numbered(self.pairs)
        _add_paired(self.tables.array[None], np.zeros(len(rows), np.int64), pairs, rows.distances, rows)
        add_by_bucket(
            self.by_bucket.array, rows.user_bucket, pairs, rows.weights, rows.metrics, rows.predicted, rows.expected
        )
        if self.segments:
            self._add_to_segments(rows)

    def _add_to_segments(self, rows: Observations) -> None:
        """Compares each policy with the baseline, and the baseline with the log."""
        pairs = self.numbered([(name, LOGGED if name == self.baseline else self.baseline) for name in self.policies])
        columns = [self.tables.place("pair", _pair(name, self.baseline)) for name in self.policies]
        distances = rows.distances.take(columns, axis=1)
        for segment, places in zip(self.segments.values(), rows.segments.T, strict=True):
            _add_paired(segment.sums.array, np.ascontiguousarray(places), pairs, distances, rows)

    def paired(
        self, policy: str, against: str, metric: str, bounds: Bounds, tables: NamedArray | None = None
    ) -> Paired:
        """Returns the evidence on one comparison. `tables`, such as those of a week ago, replace its own."""
        pair = _pair(policy, against)
        table = (tables or self.tables).at(pair=pair, metric=metric)
        return Paired(table if pair[0] == policy else Paired(table, bounds).swapped().table, bounds)

    def in_buckets(self, policy: str, against: str, metric: str) -> Floats:
        """Returns the policy's sum and then the other's, for each bucket of users."""
        pair = _pair(policy, against)
        sums = self.by_bucket.at(pair=pair, metric=metric)
        return sums if pair[0] == policy else sums[:, ::-1]


def _add_paired(tables: Floats, targets: Ints, pairs: Ints, distances: Floats, rows: Observations) -> None:
    add_paired(tables, targets, pairs, distances, rows.weights, rows.metrics, rows.predicted, rows.expected)
