"""This module gives each estimate and verdict from the evidence that suits it: the mixtures', or else the shadow's."""

from functools import cached_property

from longplay.schemas.goal import Segments, Slates
from longplay.schemas.summary import LOGGED, Check, CheckName, Comparison, Estimate
from longplay.shadow.estimates.values import Values
from longplay.shadow.verdicts.challengers import MixtureEvidence
from longplay.shadow.verdicts.checks.finding import Finding
from longplay.shadow.verdicts.judge import Judge


class Judges:
    """`mixed` judges the evidence of `mixtures`. Both are None while there are no challengers."""

    def __init__(self, shadow: Judge, mixed: Judge | None, mixtures: MixtureEvidence | None) -> None:
        self.shadow = shadow
        self._mixed = mixed
        self._mixtures = mixtures
        self._policies = shadow.evidence.policies
        self._baseline = shadow.evidence.comparisons.baseline

    def of(self, policy: str, against: str = LOGGED) -> Judge:
        """Returns the judge of a comparison, or of a policy's own estimates."""
        if self._mixed and self._mixtures and self._mixtures.compares(policy, against):
            return self._mixed
        return self.shadow

    @cached_property
    def estimates(self) -> dict[str, dict[str, Estimate]]:
        return {policy: self.of(policy).estimates[policy] for policy in self._policies}

    def comparisons(self) -> list[Comparison]:
        compared = self.shadow.compared()
        return [self.of(policy, against).comparison(policy, against, metric) for policy, against, metric in compared]

    def findings(self) -> list[tuple[str, Finding]]:
        """Returns each failed check, with its policy. A challenger's weights in shadow are no fault."""
        return [
            (policy, finding)
            for judge in self._judges
            if judge.evidence.evaluated
            for policy, finding in judge.findings()
            if judge is self.of(policy) or judge is self.of(policy, self._baseline)
        ]

    def checks(self, has_users: bool) -> dict[CheckName, Check]:
        """Returns the state of each check. Call it after the verdicts on the goal, whose doubts count too."""
        findings = [finding for _, finding in self.findings()]
        doubts = [doubt for judge in self._judges for doubt in judge.doubts]
        in_shadow = any(self.of(policy) is self.shadow for policy in self._policies)
        judge = self.shadow if in_shadow and self.shadow.evidence.evaluated else self._judges[-1]
        return judge.assumptions.checks(findings + doubts, has_users)

    def segments(self) -> Segments:
        found = self.shadow.segments()
        mixed = [name for name in self._policies if self.of(name, self._baseline) is not self.shadow]
        if self._mixed is None or not mixed:
            return found
        for feature, by_segment in self._mixed.segments().items():
            for by_policy in found[feature].values():
                for policy in mixed:
                    del by_policy[policy]
            for segment, by_policy in by_segment.items():
                found[feature].setdefault(segment, {}).update({policy: by_policy[policy] for policy in mixed})
        return found

    def slates(self, per_slot: Values) -> Slates | None:
        found = self.shadow.evidence.slates.results(per_slot)
        mixed = self._mixed.evidence.slates.results(per_slot, is_served=True) if self._mixed else None
        if found and mixed:
            found.policies |= {name: each for name, each in mixed.policies.items() if self.of(name) is self._mixed}
        return found

    @property
    def _judges(self) -> list[Judge]:
        return [self.shadow, self._mixed] if self._mixed else [self.shadow]
