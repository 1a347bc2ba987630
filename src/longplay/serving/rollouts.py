"""Deciding during a rollout: each user gets the policy of their arm, and the impression says so."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from longplay.bandit.snapshot import Snapshot
from longplay.schemas.columns import id_hashes
from longplay.schemas.rollout import Assignment
from longplay.serving.decide import Decision
from longplay.shadow.rollouts.buckets import buckets_of, treated_buckets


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

    def of(self, user: str) -> tuple[Snapshot, Assignment | None]:
        """Returns the snapshot that serves one user, and the assignment to log."""
        if not (self.treatment and self.assignment):
            return self.control, None
        if _are_treated([user], self.assignment)[0]:
            return self.treatment, self.assignment
        return self.control, msgspec.structs.replace(self.assignment, arm="control")

    def split(self, decisions: Sequence[Decision]) -> Iterator[ArmDecisions]:
        """Divides decisions between the arms by their users. An arm that gets none is left out."""
        if not (self.treatment and self.assignment):
            yield ArmDecisions(decisions, self.control, None)
            return
        is_treated = _are_treated([decision.request.user for decision in decisions], self.assignment)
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


def _are_treated(users: list[str], assignment: Assignment) -> list[bool]:
    buckets = buckets_of(id_hashes(users)[:, 0], assignment.salt)
    return list((buckets < treated_buckets(assignment.share)).tolist())
