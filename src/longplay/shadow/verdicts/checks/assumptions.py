"""This module runs every check on the evidence, and says which verdicts they hold back."""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import cast, get_args

from longplay.schemas.alerts import LOST_ROWS
from longplay.schemas.summary import LOGGED, Check, CheckName
from longplay.shadow.estimates.estimators import lacks_overlap, too_little_evidence
from longplay.shadow.estimates.intervals import Bounds, Mean, Paired
from longplay.shadow.estimates.sums import Sums
from longplay.shadow.verdicts.checks.finding import FEWEST_USERS, Finding
from longplay.shadow.verdicts.checks.influence import rests_on_one_account
from longplay.shadow.verdicts.checks.still_true import BeforeAndSince, Mark, no_recent_evidence
from longplay.shadow.verdicts.checks.whole_log import could_be_lost_rows, imputed_leads
from longplay.shadow.verdicts.evidence import ShadowEvidence
from longplay.shadow.verdicts.rules import Claim

_WEEKS = 2
"""How many marks start a week.

Marks are a day apart, so one span is a little over a week, and the next a little under.
"""
_TOO_FEW_USERS = f"It needs the ids of {FEWEST_USERS} users or more, of whom none has most of the traffic."


class Assumptions:
    """Checks the evidence as it is now. `min_propensity` is the setting of that name."""

    def __init__(self, evidence: ShadowEvidence, min_propensity: float | None) -> None:
        self.evidence = evidence
        slots = evidence.slates.most_slots
        self.weight_bound = evidence.propensities.weight_bound(min_propensity, slots)
        self._weight_at_lowest_propensity = evidence.propensities.weight_at_lowest_propensity(slots)
        self._of_slates = evidence.slates.has_slates
        self._of_mixtures = evidence.mixture_bounds

    def highest_weight(self, policy: str) -> float:
        """Returns the bound on a policy's weights, which may be infinite."""
        return self._of_mixtures.weight(policy) if self._of_mixtures else self.weight_bound

    def bounds(self, policy: str, against: str, metric: str) -> Bounds:
        if self._of_mixtures is None:
            return Bounds.of_both(self.weight_bound)
        # The best stakes on single slots are low enough for either bound, and the plain one loses less.
        prediction = self._of_mixtures.prediction(metric) if self.evidence.slates.most_slots > 1 else 1.0
        return Bounds(self.highest_weight(policy), self.highest_weight(against), prediction)

    @cached_property
    def findings(self) -> dict[str, Finding]:
        """What makes all the estimates of a policy unreliable, by policy."""
        found = {name: self._finding(name) for name in self.evidence.policies}
        return {name: finding for name, finding in found.items() if finding}

    def reason(self, policy: str, sums: Sums) -> str | None:
        """Returns why no verdict may rest on these sums of a policy."""
        if finding := self.findings.get(policy):
            return finding.reason
        return too_little_evidence(sums, self._of_slates, self._of_mixtures is not None) if sums.n else None

    def lacks_overlap(self, policy: str) -> bool:
        """Returns whether the log seldom shows what a policy would, or never shows some of that."""
        sums = self.evidence.whole_log.weights(policy)
        finding = self.findings.get(policy)
        lacks_weight = finding is not None and finding.kind is LOST_ROWS and sums.w < sums.n
        return lacks_weight or lacks_overlap(sums)

    def paired(self, policy: str, against: str, metric: str) -> Paired:
        return self.evidence.comparisons.paired(policy, against, metric, self.bounds(policy, against, metric))

    def last_week(self, policy: str, against: str, metric: str) -> Paired:
        week_ago = self._at_mark(self.evidence.marks.week, policy, against, metric)
        return self.paired(policy, against, metric).since(week_ago)

    def doubt(self, policy: str, against: str, claim: Claim, alpha: float) -> Finding | None:
        """Returns what holds back a claim that the interval proves. `alpha` is that of the interval."""
        if finding := self.staleness(policy, against, claim, alpha):
            return finding
        for split in self._splits(policy, against, claim.metric):
            if finding := split.doubt(claim):
                return finding
        if finding := could_be_lost_rows(self.leads_if_rows_are_lost(policy, against, claim)):
            return finding
        if self.evidence.fresh_draws.lacks_users:
            return None
        by_bucket = self.evidence.comparisons.in_buckets(policy, against, claim.metric)
        return rests_on_one_account(self.paired(policy, against, claim.metric), by_bucket, claim)

    def leads_if_rows_are_lost(self, policy: str, against: str, claim: Claim) -> list[tuple[Mean, float]]:
        paired = self.paired(policy, against, claim.metric)
        return imputed_leads(paired, claim, self._rounding(policy), self._rounding(against))

    def weeks(self, policy: str, against: str, metric: str) -> Iterator[BeforeAndSince]:
        """Yields the evidence on a comparison, split at each mark that is about a week old."""
        return islice(self._splits(policy, against, metric), _WEEKS)

    def staleness(self, policy: str, against: str, claim: Claim, alpha: float) -> Finding | None:
        """Finds that the last week has no evidence on a claim, or surely contradicts one that a policy passes."""
        whole = self.paired(policy, against, claim.metric)
        traffic = self.evidence.sampled - self.evidence.marks.week.sampled
        if finding := no_recent_evidence(whole, self.last_week(policy, against, claim.metric), traffic):
            return finding
        if claim.sign > 0:
            for split in self.weeks(policy, against, claim.metric):
                if finding := split.failure(claim, alpha):
                    return finding
        return None

    def checks(self, findings: list[Finding], has_users: bool) -> dict[CheckName, Check]:
        """Returns the state of each check, given what was found. `has_users` is false for a log that names none."""
        checks: dict[CheckName, Check] = {name: Check("passed") for name in get_args(CheckName)}
        if self.evidence.limited:
            share = self.evidence.limited / self.evidence.evaluated
            checks["no_account_decides"].message = f"The busiest accounts' excess is left out: {share:.1%} of all."
        loss = self.evidence.whole_log.unseen_loss
        if loss >= 0.001:
            checks["whole_log"].message = f"A loss of under {loss:.1%} of one policy's rows would not show yet."
        checks |= {name: Check("not_run", why) for name, why in self._not_run(has_users)}
        for finding in findings:
            name = cast(CheckName, finding.kind.assumption)
            if checks[name].state != "failed":
                checks[name] = Check("failed" if finding.is_proven else "in_doubt", finding.reason)
        return checks

    def _splits(self, policy: str, against: str, metric: str) -> Iterator[BeforeAndSince]:
        """Yields the evidence on a comparison, split at each mark, the oldest first."""
        marks = self.evidence.marks
        whole = self.paired(policy, against, metric)
        for number, time_ms in enumerate(marks.times_ms):
            before = self._at_mark(marks.by_time[time_ms], policy, against, metric)
            yield BeforeAndSince(before=before, recent=whole.since(before), since_ms=time_ms, is_week=number < _WEEKS)

    def _at_mark(self, mark: Mark, policy: str, against: str, metric: str) -> Paired:
        """Returns the evidence on a comparison as it was at a mark."""
        return self.evidence.comparisons.paired(
            policy, against, metric, self.bounds(policy, against, metric), mark.tables
        )

    def _not_run(self, has_users: bool) -> Iterator[tuple[CheckName, str]]:
        """Yields each check that cannot be run, with the reason."""
        if not has_users or self.evidence.fresh_draws.lacks_users:
            yield "fresh_draws", _TOO_FEW_USERS
            yield "no_account_decides", _TOO_FEW_USERS
        if not self.evidence.whole_log.sums.array.any():
            yield "whole_log", "It needs impressions with a propensity and candidates."
        if len(self.evidence.marks.times_ms) < _WEEKS:
            yield "still_true", "It needs the traffic of more than one day."

    def _finding(self, policy: str) -> Finding | None:
        """Returns the first fault of the log that affects a policy.

        Repeated draws come before the mean weight, whose standard error they make too small.
        """
        evidence = self.evidence
        bound = self.highest_weight(policy)
        heaviest = bound if self._of_mixtures else self._weight_at_lowest_propensity
        of_random_slates = self._of_slates and not self._of_mixtures
        return (
            evidence.marks.evidence_stopped(evidence.sampled, evidence.evaluated)
            or evidence.whole_log.missing_slots(policy)
            or evidence.fresh_draws.finding(policy, heaviest)
            or evidence.whole_log.mean_weight(policy, bound, heaviest, of_random_slates)
        )

    def _rounding(self, policy: str) -> float:
        return 0.0 if policy == LOGGED else self.evidence.whole_log.rounding(policy)
