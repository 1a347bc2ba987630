"""From intervals to verdicts. The leaderboard, the goal and the study all decide here."""

from collections.abc import Callable
from typing import NamedTuple

from longplay.schemas.goal import GoalVerdict, PolicyVerdict, RelativeLift
from longplay.schemas.summary import verdict_at
from longplay.shadow.estimates.intervals import MOST_TIMES_THE_TRAFFIC, ROBUST_A, ROBUST_B
from longplay.shadow.verdicts.goal import GoalSettings


class Claim(NamedTuple):
    """That the relative lift on a metric is above (+1) or below (−1) a limit."""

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
    """`ship`, `wait` or `reject`, from `n` observations that took so many `impressions` of the log to gather.

    `reason` says why the lifts cannot be relied on, `traffic_needed` how many times the traffic would prove a claim,
    and `doubt` why a claim that the intervals prove is held back.
    """
    found = PolicyVerdict(verdict="wait", blend={}, lifts=lifts, n=n, reason=reason)
    if reason:
        return found
    passes = [Claim(metric, limit, 1) for metric, limit in goal.limits.items()]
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
        times = min(max(map(traffic_needed, passes)), *map(traffic_needed, fails))
        if times < MOST_TIMES_THE_TRAFFIC:
            found.more_impressions = int(float(f"{impressions * max(times - 1, 0.1):.2g}"))
        return found
    found.held = found.reason is not None
    found.verdict = "wait" if found.held else verdict
    return found
