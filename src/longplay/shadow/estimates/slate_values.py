"""What each policy would have earned from all the slots of a decision together."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from msgspec import Struct

from longplay.schemas.goal import SlateEstimate, Slates
from longplay.schemas.named_arrays import NamedArray
from longplay.schemas.summary import rounded
from longplay.shadow.estimates.estimators import snips, too_little_evidence
from longplay.shadow.estimates.slates import Decisions
from longplay.shadow.estimates.sums import Sums, add_by_row, add_unweighted, no_sums
from longplay.shadow.estimates.values import Values

MAX_ESTIMATES = 200
"""The limit on policies × metrics that one learning agent reports here. The rest are on the leaderboard alone."""


class SlateValues(Struct):
    """The sums of the decisions that have an id, and the counts of their slots."""

    values: Values
    """Each policy's sums of a decision's total over its slots, not divided by the slots that were asked for."""
    logged: NamedArray
    """The sums of what really happened in those decisions, by metric."""
    slates: int = 0
    slots: int = 0
    incomplete: int = 0
    most_slots: int = 1

    @classmethod
    def empty(cls, policies: Sequence[str], metrics: Sequence[str]) -> Self:
        return cls(values=Values.empty(policies, metrics), logged=no_sums(metric=metrics))

    def add(self, decisions: Decisions) -> None:
        rows = decisions.observations
        self.incomplete += len(decisions.incomplete)
        named = rows.decision != 0
        if not named.any():
            return
        self.slates += int(named.sum())
        self.slots += int(decisions.slots[named].sum())
        self.most_slots = max(self.most_slots, int(decisions.slots.max()))
        totals = np.where(named[:, None], rows.metrics * decisions.asked[:, None], np.nan)
        add_by_row(self.values.sums.array, rows.weights, totals)
        add_unweighted(self.logged.array, totals)

    @property
    def has_slates(self) -> bool:
        """Whether some decision has had several slots."""
        return self.slots > self.slates or self.incomplete > 0

    def results(self, per_slot: Values, is_served: bool = False) -> Slates | None:
        """Returns the estimates of whole slates beside those of single slots, or None if there were no slates."""
        if not self.has_slates:
            return None
        policies = self.values.sums.labels("policy")
        metrics = self.values.sums.labels("metric")
        reported = policies[: MAX_ESTIMATES // max(len(metrics), 1)]
        estimates = {
            policy: {
                metric: _estimate(self.values.of(policy, metric), per_slot.of(policy, metric), is_served)
                for metric in metrics
            }
            for policy in reported
        }
        return Slates(
            n=self.slates,
            incomplete=self.incomplete,
            mean_slots=self.slots / max(self.slates, 1),
            logged={metric: rounded(Sums.of(self.logged.at(metric=metric)).logged) for metric in metrics},
            policies=estimates,
        )


def _estimate(whole: Sums, per_slot: Sums, is_served: bool) -> SlateEstimate:
    reason = too_little_evidence(whole, of_slates=True, is_served=is_served)
    return SlateEstimate(
        n=int(whole.n),
        snips=rounded(snips(whole)),
        ess=round(whole.ess, 1),
        reason=reason if whole.n else "No whole slate has been evaluated.",
        per_slot=rounded(snips(per_slot)),
    )
