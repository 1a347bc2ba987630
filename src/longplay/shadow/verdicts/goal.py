"""The goal, and the sentence that gives its verdicts. The service and the study share both."""

from collections.abc import Mapping
from typing import Annotated, Self

from msgspec import Meta, Struct

from longplay.schemas.goal import Goal, PolicyVerdict, RelativeLift
from longplay.schemas.rollout import ArmComparison
from longplay.schemas.summary import LOGGED

MAX_GUARDRAILS = 8
_LEAST_REFERENCE = 2e-6
"""Some estimates are rounded to six places, so less may be 0."""


class GoalSettings(Struct, frozen=True):
    """The `[goal]` section."""

    metric: str
    guardrails: Annotated[dict[str, float], Meta(max_length=MAX_GUARDRAILS)] = {}
    baseline: str = LOGGED

    def __post_init__(self) -> None:
        for name, margin in self.guardrails.items():
            if not 0 <= margin < 1:
                raise ValueError(
                    f"guardrails has {name} = {margin:g}. Give the share of the baseline's value that may be lost, from"
                    " 0 to below 1, such as 0.05 for 5%."
                )
        if self.metric in self.guardrails:
            raise ValueError(f'has "{self.metric}" as its metric and as a guardrail. Remove the guardrail.')

    @classmethod
    def of(cls, goal: Goal) -> Self:
        return cls(goal.metric, goal.guardrails, goal.baseline)

    @property
    def limits(self) -> dict[str, float]:
        """The relative lift that each metric must stay above. The goal's own metric comes first."""
        return {self.metric: 0.0} | {name: -margin for name, margin in self.guardrails.items()}


def conclude(goal: GoalSettings, policies: dict[str, PolicyVerdict], alpha: float, note: str | None = None) -> Goal:
    leader = next(iter(_best_first(goal, policies)), None)
    message = 'No policy is compared with the baseline. Declare one, such as [policies.tuned] with blend = "auto".'
    if leader is not None:
        message = _message(goal, leader, policies[leader], alpha)
    recommended = leader if leader is not None and policies[leader].verdict == "ship" else None
    return Goal(
        message=message,
        metric=goal.metric,
        guardrails=goal.guardrails,
        baseline=goal.baseline,
        recommended=recommended,
        policies=policies,
        note=note,
    )


def best_first(goal: Goal) -> list[str]:
    """The first is the policy that the answer is about."""
    return _best_first(GoalSettings.of(goal), goal.policies)


def _best_first(goal: GoalSettings, policies: Mapping[str, PolicyVerdict]) -> list[str]:
    return sorted(policies, key=lambda name: _merit(goal, policies[name]), reverse=True)


def never_seen(metric: str, n: int) -> str:
    return f"The baseline has earned no {metric} in {n:,} impressions. Check the reward, and that the events carry it."


def _merit(goal: GoalSettings, found: PolicyVerdict) -> tuple[int, float]:
    """A `ship` comes first, then a `wait` whose estimates meet the goal, then any other `wait`, and last a `reject`."""
    gain = found.lifts[goal.metric].relative
    rank = {"ship": 4, "wait": 1, "reject": 0}[found.verdict]
    if found.verdict == "wait":
        rank += _is_reliable(found) + _is_promising(goal, found)
    return rank, -2 if gain is None else gain


def _is_reliable(found: PolicyVerdict) -> bool:
    return found.held or not found.reason


def _is_promising(goal: GoalSettings, found: PolicyVerdict) -> bool:
    lifts = ((found.lifts[name].relative, limit) for name, limit in goal.limits.items())
    return _is_reliable(found) and all(lift is not None and lift > limit for lift, limit in lifts)


def _message(goal: GoalSettings, name: str, found: PolicyVerdict, alpha: float) -> str:
    if not _is_reliable(found):
        return f"Wait: {name} cannot be judged on the goal. {found.reason}"
    price = _price(goal, found.lifts)
    if found.held:
        return f"Wait: {name} shows {price} on average. {found.reason}"
    if found.verdict == "ship":
        first = f"Ship {name}: {price}."
    elif found.verdict == "reject":
        first = f"Reject every policy: the best on {goal.metric}, {name}, gives {price}."
    else:
        outcome = "prove it" if _is_promising(goal, found) else "reject it"
        more = f"about {found.more_impressions or 0:,} more impressions should {outcome}"
        if found.more_impressions is None:
            more = "that is too near a limit to say how much more traffic will decide"
        first = f"Wait: {name} shows {price}, and {more}."
        if found.tuning and found.tuning.note:
            first += f" {found.tuning.note}"
    baseline = "the logged traffic" if goal.baseline == LOGGED else goal.baseline
    ranges = " and ".join(f"{interval(lift)} on {metric}" for metric, lift in found.lifts.items())
    return f"{first} Against {baseline}, it is {100 * (1 - alpha):.10g}% sure of {ranges}."


def _price(goal: GoalSettings, lifts: Mapping[str, RelativeLift]) -> str:
    costs = []
    for name, margin in goal.guardrails.items():
        lift = lifts[name].relative
        allowed = f"{100 * margin:.10g}%"
        limit = f"at most {allowed} is allowed" if (lift or 0) < 0 else f"it may fall by {allowed}"
        costs.append(f"{percent(lift)} {name} ({limit})")
    return f"{percent(lifts[goal.metric].relative)} {goal.metric}" + (f", for {' and '.join(costs)}" if costs else "")


def interval(lift: RelativeLift | ArmComparison) -> str:
    if lift.lower is None:
        return "no bounds"
    return f"{percent(lift.lower)} or more" if lift.upper is None else f"{percent(lift.lower)} to {percent(lift.upper)}"


def percent(share: float | None) -> str:
    """
    >>> percent(0.553), percent(-0.025), percent(-0.00001), percent(12.5)
    ('+55%', '−2.5%', '+0.0%', '+1,250%')
    """
    if share is None:
        return "unknown"
    return f"{share:+z,.{1 if abs(share) < 0.0995 else 0}%}".replace("-", "−")


def lift_text(difference: float | None, reference: float | None) -> str:
    """A difference between two values, as a share of the one that it is measured from. If that is 0, in points.

    >>> lift_text(0.02, 0.4), lift_text(-0.5, 0.4), lift_text(0.02, 0)
    ('+5.0%', '−100%', '+2.0 points')
    """
    if difference is None:
        return "-"
    if (reference or 0) < _LEAST_REFERENCE:
        return percent(difference).replace("%", " points")
    return percent(max(difference / (reference or 1), -1))


def lift_interval(lower: float | None, upper: float | None, reference: float | None) -> str:
    """The interval of a difference, as `lift_text` gives each end. No difference can be over 1, so that is no bound.

    >>> lift_interval(0.02, 0.04, 0.4), lift_interval(0.02, 1, 0.4)
    ('+5.0% to +10%', '+5.0% or more')
    """
    if lower is None:
        return "-"
    return lift_text(lower, reference) + (" or more" if upper == 1 else f" to {lift_text(upper, reference)}")


def blend_text(blend: Mapping[str, float]) -> str:
    """
    >>> blend_text({"stream_30s": 1, "saved": 1.5}), blend_text({"saved": 2})
    ('1 × stream_30s + 1.5 × saved', 'saved')
    """
    return " + ".join(f"{weight:g} × {name}" if len(blend) > 1 else name for name, weight in blend.items())
