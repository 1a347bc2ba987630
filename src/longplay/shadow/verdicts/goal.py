"""This module holds the `[goal]` settings, and gathers the verdicts on them. The service and the study share it."""

from typing import Annotated, Self

from msgspec import Meta, Struct

from longplay.answer.goal_sentence import best_first, goal_sentence
from longplay.schemas.goal import Goal, PolicyVerdict, lift_limits
from longplay.schemas.summary import LOGGED

MAX_GUARDRAILS = 8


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
        return lift_limits(self.metric, self.guardrails)


def conclude(goal: GoalSettings, policies: dict[str, PolicyVerdict], alpha: float, note: str | None = None) -> Goal:
    """Returns the answer to the goal: these verdicts, the policy to ship if there is one, and the message."""
    result = Goal(
        message="",
        metric=goal.metric,
        guardrails=goal.guardrails,
        baseline=goal.baseline,
        recommended=None,
        policies=policies,
        note=note,
    )
    result.message = goal_sentence(result, alpha)
    result.recommended = next((name for name in best_first(result) if policies[name].verdict == "ship"), None)
    return result


def never_seen(baseline: str, metric: str, n: int) -> str:
    """Returns the reason why there is no lift on a metric of which the baseline has earned nothing."""
    who = "The logged traffic" if baseline == LOGGED else "The baseline"
    return f"{who} has earned no {metric} in {n:,} impressions. Check the reward, and that the events carry it."
