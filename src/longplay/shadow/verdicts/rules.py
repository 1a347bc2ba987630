"""The rules that turn intervals into verdicts. The service's goal and the study both decide here."""

from collections.abc import Callable
from typing import NamedTuple

from longplay.schemas.goal import GoalVerdict, PolicyVerdict, RelativeLift
from longplay.schemas.summary import verdict_at
from longplay.shadow.estimates.intervals import MOST_TIMES_THE_TRAFFIC, ROBUST_A, ROBUST_B
from longplay.shadow.verdicts.goal import GoalSettings


class Claim(NamedTuple):
    """A claim that the relative lift on a metric is above (+1) or below (−1) a limit."""

    metric: str
    limit: float
    sign: int

    @property
    def lead(self) -> dict[int, float]:
        """The factors of the terms whose sum has a mean above 0 just when the claim is true."""
        return {ROBUST_A: self.sign, ROBUST_B: -self.sign * (1 + self.limit)}


def policy_verdict(
    goal: GoalSettings,
    lifts: dict[str, RelativeLift],
    *,
    n: int,
    impressions: float,
    reason: str | None,
    traffic_needed: Callable[[Claim], float],
    doubt: Callable[[Claim], str | None] = lambda claim: None,
) -> PolicyVerdict:
    """Returns `ship`, `wait` or `reject`, from `n` observations that took so many `impressions` of the log to gather.

    `reason` says why the lifts cannot be relied on, `traffic_needed` how many times the traffic would prove a claim,
    and `doubt` why a claim that the intervals prove is held back.
    """
    found = PolicyVerdict(verdict="wait", blend={}, lifts=lifts, n=n, reason=reason)
    if reason:
        return found
    passes = [Claim(metric=metric, limit=limit, sign=1) for metric, limit in goal.limits.items()]
    fails = [claim._replace(sign=-1) for claim in passes]
    sides = {name: verdict_at(lifts[name].lower, lifts[name].upper, limit) for name, limit in goal.limits.items()}
    verdict: GoalVerdict
    if "worse" in sides.values():  # one failure is enough
        doubts = [doubt(claim) for claim in fails if sides[claim.metric] == "worse"]
        verdict = "reject"
        found.reason = doubts[0] if all(doubts) else None
    elif set(sides.values()) == {"better"}:
        verdict = "ship"
        found.reason = next(filter(None, map(doubt, passes)), None)
    else:
        times_to_ship = max(traffic_needed(claim) for claim in passes)
        times_to_reject = min(traffic_needed(claim) for claim in fails)
        times = min(times_to_ship, times_to_reject)
        if times < MOST_TIMES_THE_TRAFFIC:
            found.more_impressions = int(float(f"{impressions * max(times - 1, 0.1):.2g}"))
        return found
    found.held = found.reason is not None
    found.verdict = "wait" if found.held else verdict
    return found


def hold_until_tuned(goal: GoalSettings, found: PolicyVerdict) -> None:
    """Holds the verdict on a tuned policy that trails only because the traffic has not yet let it leave its start.

    It does so while some blend that it has tried seems to meet the goal, and no guardrail is surely broken.
    """
    tuning = found.tuning
    if not (tuning and tuning.note) or found.reason or (found.lifts[goal.metric].relative or 0) >= 0:
        return
    for metric, margin in goal.guardrails.items():
        if verdict_at(found.lifts[metric].lower, found.lifts[metric].upper, -margin) == "worse":
            return
    if any(all(tried.lifts[name] > limit for name, limit in goal.limits.items()) for tried in tuning.tried):
        found.verdict = "wait"
        found.held = True
        found.reason = tuning.note
        found.more_impressions = None
