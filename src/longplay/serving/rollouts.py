"""Deciding during a rollout: each user gets the policy of their arm, and the impression says so."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from longplay.bandit.snapshot import Snapshot
from longplay.schemas.columns import id_hashes
from longplay.schemas.rollout import Assignment
from longplay.serving.decide import Decision
from longplay.shadow.rollouts.arms import buckets_of, treated_buckets


class Arms(NamedTuple):
    """What is served at one moment. With no rollout under way, everyone gets `control`."""

    control: Snapshot
    treatment: Snapshot | None = None
    assignment: Assignment | None = None
    """What the treatment's impressions log."""

    def split(self, decisions: Sequence[Decision]) -> Iterator[tuple[Sequence[Decision], Snapshot, Assignment | None]]:
        """The arguments of `decide` for each arm that has a decision."""
        if not (self.treatment and self.assignment):
            yield decisions, self.control, None
            return
        users = id_hashes([decision.request.user for decision in decisions])[:, 0]
        treated = (buckets_of(users, self.assignment.salt) < treated_buckets(self.assignment.share)).tolist()
        for wanted, snapshot, assignment in (
            (True, self.treatment, self.assignment),
            (False, self.control, msgspec.structs.replace(self.assignment, arm="control")),
        ):
            if own := [decision for decision, arm in zip(decisions, treated, strict=True) if arm == wanted]:
                yield own, snapshot, assignment
