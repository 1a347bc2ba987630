"""This module orders the policies by the goal, and writes the goal's `message` about the first of them."""

from collections.abc import Iterable

from longplay.answer.numbers import interval, percent, setting_text
from longplay.schemas.goal import Goal, PolicyVerdict, RelativeLift
from longplay.schemas.summary import LOGGED, verdict_at

_NO_POLICY = 'No policy is compared with the baseline. Declare one, such as [policies.tuned] with blend = "auto".'
_UNKNOWN_LIFT = -2
"""An unknown lift sorts as this, which is below every real one."""
_NARROW = 0.2
"""The widest interval of a relative lift that shows the truth to be near the limit within it."""


def best_first(goal: Goal) -> list[str]:
    """Returns the names of the policies, by verdict and then by lift. The answer is about the first."""
    return sorted(goal.policies, key=lambda name: _sort_key(goal, goal.policies[name]), reverse=True)


def in_goal_order(goal: Goal | None, policies: Iterable[str]) -> list[str]:
    """Sorts policies as the goal does. Those that it does not judge, such as its baseline, keep their order after."""
    places = {name: place for place, name in enumerate(best_first(goal) if goal else [])}
    return sorted(policies, key=lambda name: places.get(name, len(places)))


def goal_sentence(goal: Goal, alpha: float) -> str:
    """Returns the verdict on the best policy, with its lifts and their intervals."""
    if not goal.policies:
        return _NO_POLICY
    name = best_first(goal)[0]
    best = goal.policies[name]
    wait = "No verdict, and waiting will not help" if best.needs_change else "Wait"
    if not has_reliable_lifts(best):
        return f"{wait}: {name} cannot be judged on the goal. {best.reason}{_advice(best)}"
    lifts = _lifts_text(goal, best)
    if best.held:
        return f"{wait}: {name} shows {lifts} on average. {best.reason}"
    if best.verdict == "ship":
        verdict = f"Ship {name}: {lifts}."
    elif best.verdict == "reject":
        verdict = f"Reject every policy: the best on {goal.metric}, {name}, gives {lifts}."
    else:
        verdict = f"Wait: {name} shows {lifts}, and {_what_would_decide(goal, best)}."
        if best.tuning and best.tuning.note:
            verdict += f" {best.tuning.note}"
    intervals = " and ".join(f"{interval(lift)} on {metric}" for metric, lift in best.lifts.items())
    return (
        f"{verdict} Against {baseline_name(goal)}, it is {setting_text(1 - alpha)} sure of {intervals}.{_advice(best)}"
    )


def rejected_challenger(goal: Goal, name: str) -> str:
    """Returns the message of the alert on a challenger that fails the goal."""
    return (
        f"The challenger {name} is rejected: against {baseline_name(goal)} it gives"
        f" {_lifts_text(goal, goal.policies[name])}. It is still served. Take it out of [serve] challengers, and"
        " restart the servers."
    )


def baseline_name(goal: Goal | None) -> str:
    if goal is None or goal.baseline == LOGGED:
        return "the logged traffic"
    return goal.baseline


def has_reliable_lifts(policy: PolicyVerdict) -> bool:
    """Returns whether a policy's lifts can be relied on. They can even while a check holds back its verdict."""
    return policy.held or not policy.reason


def more_needed(goal: Goal, policy: PolicyVerdict) -> str | None:
    """Returns how many more impressions would decide a `wait`, and which way."""
    if policy.more_impressions is None:
        return None
    outcome = "prove it" if _estimates_meet_goal(goal, policy) else "reject it"
    return f"about {policy.more_impressions:,} more impressions should {outcome}"


def _advice(policy: PolicyVerdict) -> str:
    return f" {policy.advice}" if policy.advice else ""


def _sort_key(goal: Goal, policy: PolicyVerdict) -> tuple[int, float]:
    lift = policy.lifts[goal.metric].relative
    return _rank(goal, policy), _UNKNOWN_LIFT if lift is None else lift


def _rank(goal: Goal, policy: PolicyVerdict) -> int:
    """Ranks a `ship` highest, then a `wait` whose estimates meet the goal, then any other `wait`, then a `reject`."""
    if policy.verdict == "ship":
        return 4
    if policy.verdict == "reject":
        return 0
    if _estimates_meet_goal(goal, policy):
        return 3
    return 2 if has_reliable_lifts(policy) else 1


def _estimates_meet_goal(goal: Goal, policy: PolicyVerdict) -> bool:
    if not has_reliable_lifts(policy):
        return False
    for metric, limit in goal.limits.items():
        lift = policy.lifts[metric].relative
        if lift is None or not lift > limit:
            return False
    return True


def _what_would_decide(goal: Goal, policy: PolicyVerdict) -> str:
    if needed := more_needed(goal, policy):
        return needed
    undecided = [
        policy.lifts[metric]
        for metric, limit in goal.limits.items()
        if verdict_at(policy.lifts[metric].lower, policy.lifts[metric].upper, limit) == "undecided"
    ]
    if any(map(_is_narrow, undecided)):
        return "that is too near a limit to say how much more traffic will decide"
    return "there is too little data to say how much more will decide"


def _is_narrow(lift: RelativeLift) -> bool:
    return lift.lower is not None and lift.upper is not None and lift.upper - lift.lower <= _NARROW


def _lifts_text(goal: Goal, policy: PolicyVerdict) -> str:
    """Returns the lift on the goal's metric, and the lift on each guardrail beside its margin."""
    gain = f"{percent(policy.lifts[goal.metric].relative)} {goal.metric}"
    costs = []
    for metric, margin in goal.guardrails.items():
        lift = policy.lifts[metric].relative
        allowed = setting_text(margin)
        limit = f"at most {allowed} is allowed" if (lift or 0) < 0 else f"it may fall by {allowed}"
        costs.append(f"{percent(lift)} {metric} ({limit})")
    return f"{gain}, for {' and '.join(costs)}" if costs else gain
