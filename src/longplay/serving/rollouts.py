"""Deciding during a rollout: each user gets the policy of their arm, and the impression says so."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from longplay.bandit.snapshot import Snapshot
from longplay.schemas.columns import id_hashes
from longplay.schemas.rollout import Assignment
from longplay.serving.decide import Decision
from longplay.shadow.rollouts.arms import buckets_of, treated_buckets


class ArmDecisions(NamedTuple):
    """The decisions that fall to one arm, the snapshot that makes them, and what their impressions log."""

    decisions: Sequence[Decision]
    snapshot: Snapshot
    assignment: Assignment | None


class Arms(NamedTuple):
    """The snapshots that are served at one moment. With no rollout under way, everyone gets `control`."""

    control: Snapshot
    treatment: Snapshot | None = None
    assignment: Assignment | None = None
    """The assignment that the treatment's impressions log."""

    def split(self, decisions: Sequence[Decision]) -> Iterator[ArmDecisions]:
        """Divides decisions between the arms by their users. An arm that gets none is left out."""
        if not (self.treatment and self.assignment):
            yield ArmDecisions(decisions, self.control, None)
            return
        users = id_hashes([decision.request.user for decision in decisions])[:, 0]
        is_treated = (buckets_of(users, self.assignment.salt) < treated_buckets(self.assignment.share)).tolist()
        treated = []
        untreated = []
        for decision, gets_treatment in zip(decisions, is_treated, strict=True):
            if gets_treatment:
                treated.append(decision)
            else:
                untreated.append(decision)
        if treated:
            yield ArmDecisions(treated, self.treatment, self.assignment)
        if untreated:
            yield ArmDecisions(untreated, self.control, msgspec.structs.replace(self.assignment, arm="control"))
