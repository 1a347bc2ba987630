"""The sums that compare each policy with the logged one and with the others, on all traffic and in each segment."""

from collections.abc import Collection, Sequence
from itertools import combinations
from math import comb
from typing import Self

import numpy as np
from msgspec import Struct

from longplay.schemas.columns import Floats, Ints
from longplay.schemas.summary import LOGGED
from longplay.shadow.estimates.intervals import AS_LOGGED, Paired, add_paired, no_pairs
from longplay.shadow.estimates.observations import Observations
from longplay.shadow.estimates.segments import SegmentSums
from longplay.shadow.estimates.sums import Renaming, copy_by_name
from longplay.shadow.verdicts.checks.influence import BUCKETS, add_by_bucket

MAX_PAIRED = 200
"""The limit on pairs of policies × metrics, in one learning agent. The goal's pairs come on top of those."""

Pair = tuple[str, str]
"""Two policies in alphabetical order, or a policy and `LOGGED`."""


def pairs_of(policies: Sequence[str], metrics: int) -> list[Pair]:
    """All pairs among the first policies, as many of them as fit. Sorted, so that their order in the settings is free.

    >>> pairs_of(["c", "a", "b"], 1), pairs_of(["c", "a", "b"], 100)
    ([('a', 'b'), ('a', 'c'), ('b', 'c')], [('a', 'c')])
    """
    most = max(count for count in range(len(policies) + 1) if comb(count, 2) * max(metrics, 1) <= MAX_PAIRED)
    return list(combinations(sorted(policies[:most]), 2))


def _pair(policy: str, against: str) -> Pair:
    if against in (policy, LOGGED):
        return policy, LOGGED
    return min(policy, against), max(policy, against)


class Comparisons(Struct):
    policies: list[str]
    metrics: list[str]
    baseline: str
    """What the goal and the segments compare with: a policy, or `LOGGED`."""
    pairs: list[Pair]
    tables: Floats
    """Those of `add_paired`, by pair and metric."""
    by_bucket: Floats
    """Those of `add_by_bucket`, by pair and metric."""
    segments: dict[str, SegmentSums]

    @classmethod
    def empty(cls, policies: list[str], metrics: list[str], baseline: str, segments: Sequence[str]) -> Self:
        wanted = [
            *((policy, LOGGED) for policy in policies),
            *pairs_of(policies, len(metrics)),
            *(_pair(policy, baseline) for policy in policies),
        ]
        pairs = list(dict.fromkeys(wanted))
        by_feature = {name: SegmentSums.empty(len(policies), len(metrics)) for name in segments}
        return cls(
            policies=policies,
            metrics=metrics,
            baseline=baseline,
            pairs=pairs,
            tables=no_pairs(len(pairs), len(metrics)),
            by_bucket=np.zeros((len(pairs), len(metrics), BUCKETS, 2)),
            segments=by_feature,
        )

    def carried_over(self, tables: Floats, old: "Comparisons", afresh: Collection[str]) -> Floats:
        """Tables with the pairs and metrics of `old`, as they are with these. The policies `afresh` start again."""
        kept = [None if set(pair) & set(afresh) else pair for pair in old.pairs]
        new = np.zeros((len(self.pairs), len(self.metrics), *tables.shape[2:]))
        return copy_by_name(tables, new, (kept, self.pairs), (old.metrics, self.metrics))

    def take_over(self, old: "Comparisons", afresh: Collection[str]) -> None:
        self.tables = self.carried_over(old.tables, old, afresh)
        self.by_bucket = self.carried_over(old.by_bucket, old, afresh)
        policies: Renaming = [None if name in afresh else name for name in old.policies], self.policies
        for name in self.segments.keys() & old.segments.keys() if old.baseline == self.baseline else ():
            before = old.segments[name]
            now = self.segments[name]
            now.values = before.values
            copy_by_name(
                np.moveaxis(before.sums, 0, 2), np.moveaxis(now.sums, 0, 2), policies, (old.metrics, self.metrics)
            )

    def numbered(self, pairs: Sequence[Pair]) -> Ints:
        """The places of each pair's two policies."""
        places = {name: place for place, name in enumerate(self.policies)} | {LOGGED: AS_LOGGED}
        return np.array([(places[a], places[b]) for a, b in pairs], np.int64).reshape(-1, 2)

    def add(self, rows: Observations) -> None:
        columns = rows.weights, rows.metrics, rows.predicted, rows.expected
        everyone = np.zeros(len(rows), np.int64)
        pairs = self.numbered(self.pairs)
        add_paired(self.tables[None], everyone, pairs, rows.distances, *columns)
        add_by_bucket(self.by_bucket, rows.user_bucket, pairs, *columns)
        if not self.segments:
            return
        pairs = self.numbered([(name, LOGGED if name == self.baseline else self.baseline) for name in self.policies])
        distances = rows.distances.take(
            [self.pairs.index(_pair(name, self.baseline)) for name in self.policies], axis=1
        )
        for segment, places in zip(self.segments.values(), rows.segments.T, strict=True):
            add_paired(segment.sums, np.ascontiguousarray(places), pairs, distances, *columns)

    def paired(self, policy: str, against: str, metric: str, max_weight: float, tables: Floats | None = None) -> Paired:
        """`tables` are used in place of its own, such as those of the last week."""
        pair = _pair(policy, against)
        table = (self.tables if tables is None else tables)[self.pairs.index(pair), self.metrics.index(metric)]
        found = Paired(table, max_weight)
        return found if pair[0] == policy else found.swapped()

    def in_buckets(self, policy: str, against: str, metric: str) -> Floats:
        """By bucket of users, the policy's sum and then the other's."""
        pair = _pair(policy, against)
        sums: Floats = self.by_bucket[self.pairs.index(pair), self.metrics.index(metric)]
        return sums if pair[0] == policy else sums[:, ::-1]
