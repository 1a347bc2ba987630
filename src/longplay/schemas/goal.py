"""What is reported about the goal, the segments and whole slates."""

from typing import Literal

from msgspec import Struct

GoalVerdict = Literal["ship", "wait", "reject"]


class RelativeLift(Struct):
    """How much more a policy earns than the baseline, as a share of the baseline's value. Null where it is unknown."""

    relative: float | None
    lower: float | None
    upper: float | None
    recent: float | None = None
    """The same over about the last week. A policy that fails there is not shipped."""


class TriedBlend(Struct):
    """Weights that a tuned policy could choose, and the estimate of their relative lift on each metric of the goal."""

    blend: dict[str, float]
    lifts: dict[str, float]


class Tuning(Struct):
    """Why a policy with `blend = "auto"` has its weights."""

    note: str | None
    """Why it stays at the weights that it started from."""
    tried: list[TriedBlend] = []
    chosen: TriedBlend | None = None
    """The best of those, or of the blends between them, on the evidence so far."""


class Challenger(Struct):
    """A policy that has lately had a share of the requests."""

    share: float
    exploration_cost: dict[str, float]
    """The share of each metric of the goal that its exploration costs it, by the models. Its lifts include that."""


class PolicyVerdict(Struct, kw_only=True):
    """Whether a policy meets the goal. That is about its average over the `n` decisions since it was added."""

    verdict: GoalVerdict
    blend: dict[str, float]
    """The weight of each reward in its newest snapshot. Empty for a policy that learns nothing."""
    lifts: dict[str, RelativeLift]
    """The lifts on the goal's metric and on each guardrail."""
    n: int
    reason: str | None = None
    """Why the lifts cannot be relied on, or why a check holds back what they say."""
    held: bool = False
    """Whether it is the latter."""
    more_impressions: int | None = None
    """About how many more impressions would decide a `wait`, if the estimates stayed. It is null if none would."""
    needs_change: bool = False
    """Whether no more traffic of this kind can end a `wait`. The `reason` then says what to change."""
    tuning: Tuning | None = None
    challenger: Challenger | None = None
    """It has this while it is judged on its own share of the traffic."""
    advice: str | None = None
    """What to change, if its verdict is far off for want of overlap with the logged traffic."""


class Goal(Struct, kw_only=True):
    """The answer to `[goal]`."""

    message: str
    """The answer in words."""
    metric: str
    guardrails: dict[str, float]
    baseline: str
    recommended: str | None
    """The `ship` with the highest lift on the metric."""
    policies: dict[str, PolicyVerdict]
    note: str | None = None
    """What would make the verdicts come sooner."""

    @property
    def limits(self) -> dict[str, float]:
        return lift_limits(self.metric, self.guardrails)


def lift_limits(metric: str, guardrails: dict[str, float]) -> dict[str, float]:
    """Returns the relative lift that each metric of a goal must stay above. The goal's own metric comes first."""
    return {metric: 0.0} | {name: -margin for name, margin in guardrails.items()}


class SegmentEstimate(Struct):
    """A policy's value in one segment, and its lift over the baseline there. It describes, and carries no verdict."""

    n: int
    snips: float | None
    lift: float | None
    lower: float | None
    upper: float | None

    @property
    def reference(self) -> float | None:
        """The baseline's value there."""
        return None if self.snips is None or self.lift is None else self.snips - self.lift


Segments = dict[str, dict[str, dict[str, dict[str, SegmentEstimate]]]]
"""The estimates of each segment, by feature, its value, policy and metric."""


class SlateEstimate(Struct):
    """What a policy would have earned from all slots of a decision together."""

    n: int
    snips: float | None
    ess: float
    reason: str | None
    """Why there is no estimate or, if `snips` has a value, why that is unreliable."""
    per_slot: float | None = None
    """What one slot would have earned if the policy had chosen that slot alone. It says nothing of a whole slate."""


class Slates(Struct):
    """The decisions whose impressions can be evaluated, from the first slot on."""

    n: int
    incomplete: int
    """Decisions that are left out, because a slot is missing or has no position."""
    mean_slots: float
    logged: dict[str, float | None]
    """What a slate really earned, by metric."""
    policies: dict[str, dict[str, SlateEstimate]]
