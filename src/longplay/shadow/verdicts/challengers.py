"""The evidence on the policies that share the traffic: the challengers, and the live policy beside them.

They are judged by the probabilities that the servers logged, and only on the decisions whose mixture holds them. So a
late snapshot changes no weight, each weight is bounded by the policy's share, and no policy needs to explore.
"""

from collections.abc import Sequence
from typing import Self

import numpy as np
from msgspec import Struct

from longplay.schemas.columns import Floats, add_in_order
from longplay.schemas.named_arrays import NamedArray
from longplay.schemas.summary import LOGGED, rounded
from longplay.schemas.times import NEVER_MS, WEEK_MS
from longplay.shadow.estimates.mixture_weights import MixtureBounds, MixtureWeights
from longplay.shadow.estimates.observations import Observations
from longplay.shadow.verdicts.evidence import ShadowEvidence

_REMEMBERED_MS = WEEK_MS
"""A policy that no mixture has held for so long is judged in shadow again."""


class Challenge(Struct):
    """The last impression that named a policy as a challenger."""

    time_ms: int
    share: float


class MixtureEvidence(Struct):
    """The sums of the decisions that have a `mixture`, and which policies those have lately held."""

    evidence: ShadowEvidence
    exploration: NamedArray
    """What the models expect of each challenger with its exploration, and without it, by policy and metric."""
    mixed_ms: dict[str, int] = {}
    """When a mixture last held each policy."""
    challenges: dict[str, Challenge] = {}
    latest_ms: int = NEVER_MS
    """When the last impression was shown, with a mixture or without."""

    @classmethod
    def empty(cls, policies: list[str], metrics: list[str], baseline: str, segments: Sequence[str] = ()) -> Self:
        evidence = ShadowEvidence.empty(policies, metrics, baseline, segments)
        evidence.mixture_bounds = MixtureBounds.empty(policies, metrics)
        evidence.open_slates.has_whole_weights = True
        return cls(evidence=evidence, exploration=NamedArray.zeros((2,), policy=policies, metric=metrics))

    @property
    def policies(self) -> list[str]:
        """The policies that are judged by this evidence."""
        since_ms = self.latest_ms - _REMEMBERED_MS
        return [name for name in self.evidence.policies if self.mixed_ms.get(name, NEVER_MS) > since_ms]

    def compares(self, policy: str, against: str) -> bool:
        judged = self.policies
        return policy in judged and (against == LOGGED or against in judged)

    def keep_only(self, policies: list[str]) -> None:
        self.mixed_ms = {name: time_ms for name, time_ms in self.mixed_ms.items() if name in policies}
        self.challenges = {name: challenge for name, challenge in self.challenges.items() if name in policies}

    def add(self, rows: Observations, mixtures: MixtureWeights) -> None:
        """Adds slots whose mixtures each hold some policy. Their predictions must not depend on what was shown."""
        evidence = self.evidence
        assert evidence.mixture_bounds
        evidence.mixture_bounds.add(mixtures.shares, rows.means)
        evidence.impressions += len(rows)
        evidence.sampled += len(rows)
        evidence.evaluated += len(rows)
        evidence.limited += int(np.sum(~rows.is_counted))
        evidence.add(rows)
        is_mixed = mixtures.is_mixed
        for place in np.flatnonzero(is_mixed.any(axis=0)).tolist():
            name = evidence.policies[place]
            self.mixed_ms[name] = int(rows.time_ms[is_mixed[:, place]][-1])
            challenged = np.flatnonzero(mixtures.is_challenger[:, place])
            if len(challenged):
                last = challenged[-1]
                self.challenges[name] = Challenge(rows.time_ms.item(last), mixtures.shares.item(last, place))

    def add_exploration(self, policy: str, metric: str, exploring: Floats, greedy: Floats) -> None:
        sums = self.exploration.at(policy=policy, metric=metric)
        sums[:] = add_in_order(sums, np.column_stack([exploring, greedy]))

    def exploration_cost(self, policy: str, metric: str) -> float | None:
        """Returns the share of its value that a challenger loses by exploring, if the models are right."""
        exploring, greedy = self.exploration.at(policy=policy, metric=metric).tolist()
        return rounded(1 - exploring / greedy) if greedy > 0 else None
