"""This module turns the evidence into estimates, lifts and verdicts.

A comparison has one interval, wherever it is shown.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, Self

from longplay.schemas.goal import PolicyVerdict, RelativeLift, SegmentEstimate, Segments
from longplay.schemas.named_arrays import NamedArray
from longplay.schemas.summary import LOGGED, Comparison, Estimate, rounded, verdict_at
from longplay.shadow.estimates.estimators import estimate
from longplay.shadow.estimates.intervals import Paired
from longplay.shadow.estimates.sums import SumColumns
from longplay.shadow.verdicts.checks.assumptions import Assumptions
from longplay.shadow.verdicts.checks.finding import Finding
from longplay.shadow.verdicts.comparisons import pairs_of
from longplay.shadow.verdicts.evidence import ShadowEvidence
from longplay.shadow.verdicts.goal import GoalSettings, never_seen
from longplay.shadow.verdicts.rules import Claim, policy_verdict

_MOST_FULL_REASONS = 200


class Alphas(NamedTuple):
    """The probability with which one interval of each kind may miss."""

    value: float
    """The probability for a policy's value."""
    goal: float
    """The probability for a comparison that the goal decides on."""
    other: float
    """The probability for any other comparison."""

    @classmethod
    def split(cls, alpha: float, learners: Collection[Sequence[str]], metrics: int, goal: GoalSettings | None) -> Self:
        """Divides `alpha` among the intervals.

        Each kind has all of `alpha` to itself. `learners` has the policies of each learning agent.
        """
        policies = [name for names in learners for name in names]
        pairs = sum(len(pairs_of(names, metrics)) for names in learners)
        deciding = len(set(policies) - {goal.baseline}) * len(goal.limits) if goal else 0
        return cls(
            value=alpha / max(len(policies) * metrics, 1),
            goal=alpha / max(deciding, 1),
            other=alpha / max((len(policies) + pairs) * metrics, 1),
        )


class Judge:
    """Gives the estimates and verdicts of the evidence as it is now. Make a new one when the evidence has grown."""

    def __init__(
        self, evidence: ShadowEvidence, goal: GoalSettings | None, alphas: Alphas, min_propensity: float | None
    ) -> None:
        self.evidence = evidence
        self.assumptions = Assumptions(evidence, min_propensity)
        self._goal = goal
        self._alphas = alphas
        self._baseline = evidence.comparisons.baseline
        self.doubts: list[Finding] = []
        """What has held back the verdicts on the goal that it has given."""

    @cached_property
    def estimates(self) -> dict[str, dict[str, Estimate]]:
        """The estimate of each policy on each metric."""
        found: dict[str, dict[str, Estimate]] = {}
        for policy in self.evidence.policies:
            found[policy] = {}
            for metric in self.evidence.metrics:
                sums = self.evidence.values.of(policy, metric)
                reason = self._brief(self.assumptions.reason(policy, sums))
                found[policy][metric] = estimate(
                    sums, self.assumptions.highest_weight(policy), self._alphas.value, reason
                )
        return found

    def comparisons(self) -> list[Comparison]:
        return [self.comparison(*each) for each in self.compared()]

    def compared(self) -> Iterator[tuple[str, str, str]]:
        """Yields a policy, what it is compared with, and a metric.

        Each policy is compared with the log, and then in each pair the later in the settings with the earlier.
        """
        policies = self.evidence.policies
        metrics = self.evidence.metrics
        yield from ((policy, LOGGED, metric) for policy in policies for metric in metrics)
        for pair in pairs_of(policies, len(metrics)):
            earlier, later = sorted(pair, key=policies.index)
            yield from ((later, earlier, metric) for metric in metrics)

    def comparison(self, policy: str, against: str, metric: str) -> Comparison:
        if policy == self._baseline and against != LOGGED:  # an interval is worked out for the lift that the goal shows
            return self._comparison(against, policy, metric).mirrored()
        return self._comparison(policy, against, metric)

    def policy_verdict(self, policy: str) -> PolicyVerdict:
        """Returns whether a policy meets the goal."""
        goal = self._goal
        assert goal is not None
        evidence = {metric: self.assumptions.paired(policy, goal.baseline, metric) for metric in goal.limits}
        lifts = {metric: self._relative_lift(policy, metric, each) for metric, each in evidence.items()}
        n = int(min(each.n for each in evidence.values()))
        reason = self._unreliable(policy, goal.baseline, goal.limits)
        unseen = [metric for metric, lift in lifts.items() if lift.relative is None]
        if unseen and not reason:
            reason = (
                never_seen(goal.baseline, unseen[0], n) if n else "No impression has closed since its goal was set."
            )

        def traffic_needed(claim: Claim) -> float:
            return evidence[claim.metric].traffic_needed(claim.limit, claim.sign, self._alphas.goal)

        def doubt(claim: Claim) -> str | None:
            finding = self.assumptions.doubt(policy, goal.baseline, claim, self._alphas.goal)
            if finding is None:
                return None
            self.doubts.append(finding)
            return finding.reason

        verdict = policy_verdict(
            goal,
            lifts,
            n=n,
            impressions=n * self._impressions_for_each(),
            reason=reason,
            traffic_needed=traffic_needed,
            doubt=doubt,
        )
        verdict.needs_change = self.evidence.sampled > 0 and not self.evidence.evaluated
        # More traffic would prove nothing of a policy that surely fails by now.
        failing = [each for each in self._stale(policy) if each.is_proven]
        if failing and verdict.verdict == "wait" and not reason:
            verdict.reason = failing[0].reason
            verdict.held = True
            verdict.more_impressions = None
        if failing and verdict.verdict == "wait":
            verdict.needs_change = True
        return verdict

    def segments(self) -> Segments:
        """Returns the estimates in each segment.

        A lift there has the confidence level of the same lift on all traffic.
        """
        found: Segments = {}
        for feature, own in self.evidence.comparisons.segments.items():
            found[feature] = {}
            for segment, _ in own.segments.in_order():
                if not own.sums.at(segment=segment).any():
                    continue
                found[feature][segment] = {
                    policy: {
                        metric: self._in_segment(own.sums, segment, policy, metric) for metric in self.evidence.metrics
                    }
                    for policy in self.evidence.policies
                }
        return found

    def findings(self) -> list[tuple[str, Finding]]:
        """Returns each failed check of the estimates' assumptions, with its policy, whatever the intervals say."""
        found = list(self.assumptions.findings.items())
        for policy in self.evidence.policies:
            if policy not in self.assumptions.findings:
                found += [(policy, each) for each in self._stale(policy) if each.is_proven]
        return found

    def _stale(self, policy: str) -> Iterator[Finding]:
        """Yields what the last week holds against a policy. With no goal, it looks at the lift on the first metric."""
        if policy == self._baseline:
            return
        limits = self._goal.limits if self._goal else dict.fromkeys(self.evidence.metrics[:1], 0.0)
        for metric, limit in limits.items():
            alpha = self._alpha(policy, self._baseline, metric)
            claim = Claim(metric=metric, limit=limit, sign=1)
            if finding := self.assumptions.staleness(policy, self._baseline, claim, alpha):
                yield finding

    def _brief(self, reason: str | None) -> str | None:
        """Cuts a reason to its first sentence if there are very many, so that the summary fits a Kafka record."""
        if reason is None or len(self.evidence.policies) * len(self.evidence.metrics) <= _MOST_FULL_REASONS:
            return reason
        return reason.split(". ")[0]

    def _alpha(self, policy: str, against: str, metric: str) -> float:
        is_goal_metric = self._goal is not None and metric in self._goal.limits
        is_against_baseline = against == self._baseline and policy != self._baseline
        return self._alphas.goal if is_goal_metric and is_against_baseline else self._alphas.other

    def _unreliable(self, policy: str, against: str, metrics: Collection[str]) -> str | None:
        """Returns the first reason for which an estimate of either policy on these metrics is unreliable."""
        compared = [policy] if against == LOGGED else [policy, against]
        for name in compared:
            for metric in metrics:
                if reason := self.estimates[name][metric].reason:
                    return reason
        return None

    def _comparison(self, policy: str, against: str, metric: str) -> Comparison:
        paired = self.assumptions.paired(policy, against, metric)
        alpha = self._alpha(policy, against, metric)
        found = Comparison(
            policy=policy,
            against=against,
            metric=metric,
            n=int(paired.n),
            lift=None,
            lower=None,
            upper=None,
            verdict="undecided",
        )
        lift = paired.lift(alpha)
        if lift is None:
            found.verdict = "unreliable" if paired.n else "undecided"
            return found
        if against not in (LOGGED, self._baseline):
            # A reader may take either policy for the reference.
            other_way = paired.swapped().lift(alpha)
            if other_way is not None:
                lift = lift._replace(lower=min(lift.lower, -other_way.upper), upper=max(lift.upper, -other_way.lower))
        found.lift = rounded(lift.lift)
        found.lower = rounded(lift.lower)
        found.upper = rounded(lift.upper)
        found.reference = rounded(lift.reference)
        found.verdict = verdict_at(lift.lower, lift.upper)
        if self._unreliable(policy, against, [metric]):
            found.verdict = "unreliable"
        elif found.verdict != "undecided":
            claim = Claim(metric=metric, limit=0.0, sign=1 if found.verdict == "better" else -1)
            if doubt := self.assumptions.doubt(policy, against, claim, alpha):
                found.verdict = "unreliable"
                found.reason = self._brief(doubt.reason)
        return found

    def _relative_lift(self, policy: str, metric: str, paired: Paired) -> RelativeLift:
        lift = paired.lift(self._alphas.goal)
        if lift is None or not lift.reference:
            return RelativeLift(relative=None, lower=None, upper=None)
        week = self.assumptions.last_week(policy, self._baseline, metric)
        return RelativeLift(
            relative=rounded(lift.lift / lift.reference),
            lower=rounded(max(lift.lower / lift.reference, -1)),
            upper=rounded(lift.upper / lift.reference) if lift.upper < 1 else None,
            recent=rounded(week.value / week.reference - 1) if week.has_estimate and week.reference else None,
        )

    def _in_segment(self, sums: NamedArray, segment: str, policy: str, metric: str) -> SegmentEstimate:
        bounds = self.assumptions.bounds(policy, LOGGED if policy == self._baseline else self._baseline, metric)
        paired = Paired(sums.at(segment=segment, compared_policy=policy, metric=metric), bounds)
        n = int(paired.n)
        lift = paired.lift(self._alpha(policy, self._baseline, metric))
        if lift is None:
            return SegmentEstimate(n=n, snips=None, lift=None, lower=None, upper=None)
        snips = rounded(paired.value)
        if policy == self._baseline:
            return SegmentEstimate(n=n, snips=snips, lift=0.0, lower=0.0, upper=0.0)
        return SegmentEstimate(
            n=n, snips=snips, lift=rounded(lift.lift), lower=rounded(lift.lower), upper=rounded(lift.upper)
        )

    def _impressions_for_each(self) -> float:
        """Returns how many impressions the log has had for each observation."""
        observations = SumColumns.of(self.evidence.logged.array).n.max(initial=0)
        return self.evidence.impressions / max(float(observations), 1)
