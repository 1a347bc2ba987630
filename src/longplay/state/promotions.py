"""Promotions form a stack, which commands change. Only the last can be a rollout.

Only commands write promotions, and a learner only writes steps under a promotion's id. So a worker that replays, or
wakes from a freeze, cannot undo what a person did.
"""

from collections.abc import Iterable
from typing import Self

from msgspec import Struct, structs

from longplay.bandit.exploration import Rule
from longplay.config.plan import Plan
from longplay.schemas.errors import LongplayError
from longplay.schemas.rollout import (
    END_BY_COMMAND,
    FIRST_RESULTS,
    Assignment,
    RampStep,
    Rollout,
    RolloutState,
    rollout_state,
)
from longplay.schemas.times import rfc3339

MAX_PROMOTIONS = 20
"""How many rollbacks in a row are possible."""
_BY_COMMAND = "`longplay rollback` ended it."


class Served(Struct):
    number: int
    """The number of its promotion, which says where a pinned snapshot is kept."""
    policy: str
    rule: Rule
    snapshot: str | None
    """The id of the snapshot that is pinned. With None, the newest is served."""

    @classmethod
    def unpromoted(cls, plan: Plan, policy: str) -> Self:
        """Returns a policy that is live by the settings alone."""
        return cls(number=0, policy=policy, rule=plan.policies[policy].rule, snapshot=None)

    @property
    def is_promoted(self) -> bool:
        return self.number > 0

    @property
    def name(self) -> tuple[str, str | None]:
        return self.policy, self.snapshot


class Split(Struct):
    """A split makes a promotion a rollout."""

    id: str
    salt: str
    control: Served
    """What the other users get. If nothing was promoted, each server uses its own `[serve] live`, and logs that."""
    share: float
    """The treatment's share of users, until a ramp's first step up."""
    ramp: bool
    ended: bool = False
    """Whether `longplay rollback` has ended it."""
    ended_ms: int | None = None
    """When it did. Release 0.2 did not note that."""


class Promotion(Served):
    split: Split | None = None

    @property
    def served(self) -> Served:
        return Served(number=self.number, policy=self.policy, rule=self.rule, snapshot=self.snapshot)


class RolloutInForce:
    """A promotion with the steps that have been published for it. The highest counts, and a rollback is final."""

    def __init__(self, promotion: Promotion, split: Split, steps: Iterable[RampStep]) -> None:
        self.treatment = promotion.served
        self.split = split
        own = [RampStep(id=split.id, step=0, share=split.share)]
        if split.ramp:
            own += [step for step in steps if step.id == split.id]
        highest = max(own, key=lambda step: step.step)
        self.reason = next((step.reason for step in own if step.reason), _BY_COMMAND if split.ended else None)
        times_ms = [split.ended_ms, *(step.time_ms for step in own)]
        self._rolled_back_ms = min(filter(None, times_ms), default=None)
        self.step = highest.step
        self.share = 0.0 if self.reason else highest.share

    @property
    def state(self) -> RolloutState:
        return rollout_state(self.share, self.split.ramp)

    @property
    def assignment(self) -> Assignment | None:
        """What the treatment's impressions log, or None once the rollout is over."""
        if not 0 < self.share < 1:
            return None
        return Assignment(
            id=self.split.id,
            salt=self.split.salt,
            policy=self.treatment.policy,
            control=self.split.control.policy,
            ramp=self.split.ramp,
            step=self.step,
            share=self.share,
            arm="treatment",
        )

    def report(self, measured: Rollout | None, behind: bool = False) -> Rollout:
        """Brings what a learner last reported up to date, since that is a window late and knows of no command."""
        if measured is None or measured.id != self.split.id:
            policy = self.treatment.policy
            control = self.split.control.policy
            measured = Rollout(id=self.split.id, policy=policy, control=control, share=0, state=self.state, step=0)
        found = structs.replace(measured, share=self.share, state=self.state, step=self.step, waiting_for=None)
        found.rolled_back = rfc3339(self._rolled_back_ms) if self._rolled_back_ms else None
        if self.state == "holding" and measured.harmed:
            found.waiting_for = "command"
            found.message = f"It is surely worse on {' and '.join(measured.harmed)}. {END_BY_COMMAND}"
        elif self.state == "holding":
            found.waiting_for = "command"
            found.message = "It stays at this share until the next command."
        elif self.state != "ramping":
            found.message = self.reason or "Every user gets it."
        elif behind:
            found.waiting_for = "behind"
            found.message = "It waits for the workers, whose results are behind."
        elif measured.step == self.step and measured.waiting_for:
            found.waiting_for = measured.waiting_for
            found.message = measured.message
        else:
            found.waiting_for = "results"
            found.message = FIRST_RESULTS
        return found


def in_force(promotions: list[Promotion], steps: Iterable[RampStep]) -> RolloutInForce | None:
    last = promotions[-1] if promotions else None
    return RolloutInForce(last, last.split, steps) if last and last.split else None


def served_outside_rollout(promotions: list[Promotion], rollout: RolloutInForce | None) -> Served | None:
    """Returns what users get outside a rollout's treatment, or None for each server's own `[serve] live`."""
    if rollout and rollout.state != "rolled_back":
        return rollout.treatment if rollout.state == "done" else rollout.split.control
    earlier = without_rollout(promotions, rollout)
    return earlier[-1].served if earlier else None


def without_rollout(promotions: list[Promotion], rollout: RolloutInForce | None) -> list[Promotion]:
    """Returns the stack without its rollout. One that is done becomes a plain promotion, and any other is dropped."""
    if rollout is None:
        return promotions
    *earlier, last = promotions
    return [*earlier, structs.replace(last, split=None)] if rollout.state == "done" else earlier


def rolled_back(promotions: list[Promotion], rollout: RolloutInForce | None, now_ms: int) -> list[Promotion]:
    """Returns the stack after a rollback. The first only ends a rollout, even one that has rolled back by itself."""
    if rollout and not rollout.split.ended:
        *earlier, last = promotions
        ended = structs.replace(rollout.split, ended=True, ended_ms=now_ms)
        return [*earlier, structs.replace(last, split=ended)]
    promotions = without_rollout(promotions, rollout)
    if not promotions:
        raise LongplayError("Nothing is promoted, so there is nothing to undo. Servers serve their [serve] live.")
    return promotions[:-1]
