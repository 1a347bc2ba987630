"""Compares each policy with the goal's baseline: on all traffic, on the last week, and in each segment."""

from collections.abc import Collection, Mapping, Sequence
from typing import Self

import numpy as np
from msgspec import Struct

from longplay.schemas.columns import Floats, Objects
from longplay.schemas.goal import PolicyVerdict, RelativeLift, SegmentEstimate, Segments
from longplay.schemas.summary import LOGGED
from longplay.schemas.times import NEVER_MS
from longplay.shadow.estimators import rounded
from longplay.shadow.goal import GoalSettings, never_seen, policy_verdict
from longplay.shadow.intervals import distances
from longplay.shadow.relative import TERMS, PairedEvidence, Totals, add_paired
from longplay.shadow.segments import SegmentSums
from longplay.shadow.sums import Renaming, copy_by_name
from longplay.shadow.values import WeightedBatch

_DAY_MS = 86_400_000
_RECENT_MS = 7 * _DAY_MS


class Lifts(Struct):
    baseline: str
    """A policy, or `LOGGED`."""
    policies: list[str]
    metrics: list[str]
    sums: Floats
    """Tables of `add_paired`, by policy and metric."""
    marks: dict[int, Floats]
    """The first rows of those tables as they were at some times, a day apart. The oldest starts what is recent."""
    segments: dict[str, SegmentSums] = {}
    lowest_propensity: float = 1.0

    @classmethod
    def empty(cls, baseline: str, policies: list[str], metrics: list[str], segments: Sequence[str]) -> Self:
        sums = np.zeros((len(policies), len(metrics), TERMS, TERMS))
        tables = {name: SegmentSums.empty(len(policies), len(metrics)) for name in segments}
        return cls(baseline, policies, metrics, sums, {NEVER_MS: sums[:, :, 0].copy()}, tables)

    def take_over(self, old: "Lifts", afresh: Collection[str]) -> None:
        """Keep what was found under the same names, except against another baseline and for the policies `afresh`."""
        if old.baseline != self.baseline:
            return
        policies: Renaming = [None if name in afresh else name for name in old.policies], self.policies
        metrics: Renaming = old.metrics, self.metrics
        empty, self.lowest_propensity = self.marks[NEVER_MS], old.lowest_propensity
        copy_by_name(old.sums, self.sums, policies, metrics)
        self.marks = {at: copy_by_name(mark, empty.copy(), policies, metrics) for at, mark in old.marks.items()}
        for name in self.segments.keys() & old.segments.keys():
            before, now = old.segments[name], self.segments[name]
            now.values = before.values
            copy_by_name(before.sums.swapaxes(1, 2), now.sums.swapaxes(1, 2), policies, metrics)

    def add(self, weighted: WeightedBatch, propensity: Floats, labels: Mapping[str, Objects]) -> None:
        """`labels` are those of `segment_labels`, by feature."""
        probabilities, first, _, weights, metrics = weighted
        self.lowest_propensity = min(self.lowest_propensity, float(propensity.min()))
        tables = [(self.sums[:, None], np.zeros(len(propensity), np.int64))]
        tables += [(each.sums, each.places(labels[name])) for name, each in self.segments.items() if name in labels]
        b = None if self.baseline == LOGGED else self.policies.index(self.baseline)
        baseline, distance = np.ones(len(propensity)) if b is None else weights[b], np.full(len(propensity), np.nan)
        for p, own in enumerate(weights):
            if b is not None:
                distance = distances(probabilities[p], probabilities[b], first)
            for sums, targets in tables:
                add_paired(sums[p], targets, own, baseline, distance, metrics)

    def close_period(self, end_ms: int) -> None:
        if end_ms >= max(self.marks) + _DAY_MS:
            self.marks[end_ms] = self.sums[:, :, 0].copy()
            start_ms = max(at for at in self.marks if at <= max(end_ms - _RECENT_MS, min(self.marks)))
            self.marks = {at: mark for at, mark in self.marks.items() if at >= start_ms}

    def max_weight(self, min_propensity: float | None) -> float | None:
        """The bound on the weights, unless there is none or it has been broken. Logs round their propensities."""
        if min_propensity is None or self.lowest_propensity < 0.95 * min_propensity:
            return None
        return 1 / (0.95 * min_propensity)

    def evidence(self, policy: str, metric: str, alpha: float, min_propensity: float | None) -> PairedEvidence:
        sums = self.sums[self.policies.index(policy), self.metrics.index(metric)]
        return PairedEvidence(sums, alpha, self.max_weight(min_propensity), self.baseline == LOGGED)

    def verdict(
        self,
        goal: GoalSettings,
        policy: str,
        blend: dict[str, float],
        alpha: float,
        min_propensity: float | None,
        reason: str | None = None,
    ) -> PolicyVerdict:
        """`alpha` is for each interval alone, and `reason` says why the policy's estimates are unreliable."""
        evidence = {metric: self.evidence(policy, metric, alpha, min_propensity) for metric in goal.limits}
        n, lifts = int(min(each.totals.n for each in evidence.values())), {}
        for metric, each in evidence.items():
            place, relative = (self.policies.index(policy), self.metrics.index(metric)), each.totals.relative
            recent = Totals.of(self.sums[place][0] - self.marks[min(self.marks)][place]).relative
            lower, upper = (None, None) if relative is None else each.relative_bounds([goal.limits[metric]])
            lifts[metric] = RelativeLift(rounded(relative), lower, upper, rounded(recent))
            if relative is None and not reason:
                reason = never_seen(metric, n) if n else "No impression has closed since its goal was set."

        def progress(metric: str, lift: float, sign: int) -> float:
            return evidence[metric].expected_progress(1 + lift, sign)

        return policy_verdict(goal, blend, lifts, n, reason, progress)

    def segment_estimates(self, alpha: float, min_propensity: float | None) -> Segments:
        """`alpha` is for each interval alone."""

        def estimate(sums: Floats, policy: str) -> SegmentEstimate:
            evidence = PairedEvidence(sums, alpha, self.max_weight(min_propensity), self.baseline == LOGGED)
            totals, bounds = evidence.totals, (0.0, 0.0) if policy == self.baseline else evidence.absolute_bounds()
            found = totals.snips, totals.lift, *((None, None) if totals.lift is None else bounds)
            return SegmentEstimate(int(totals.n), *map(rounded, found))

        return {
            name: {
                value: {
                    policy: {metric: estimate(each.sums[p, place, m], policy) for m, metric in enumerate(self.metrics)}
                    for p, policy in enumerate(self.policies)
                }
                for value, place in each.in_order()
                if each.sums[:, place].any()
            }
            for name, each in self.segments.items()
        }
