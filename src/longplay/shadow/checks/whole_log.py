"""Checks that the log is whole. Then each policy's mean weight is 1, and no decision lacks slots for what it showed."""

import math
from typing import Self

import numpy as np
from msgspec import Struct

from longplay.schemas.columns import Floats
from longplay.shadow.checks.finding import CONFIRMING_Z, PROOF_ALPHA, Finding
from longplay.shadow.estimators import MIN_ESS, SELDOM_LOGGED
from longplay.shadow.intervals import EARNED_A, EARNED_B, ONE, WEIGHT_A, WEIGHT_B, Paired, is_surely_positive
from longplay.shadow.slates import Decisions
from longplay.shadow.sums import Renaming, Sums, add_by_row, copy_by_name, no_sums

_ROUNDING, _UNFILLED = range(2)
LARGEST_ALLOWANCE = 0.1
"""A mean weight that is further from 1 gives no verdict, whatever may explain it."""
_ASSUMED_BOUND = 1000
"""No proof of a low mean weight is possible without a bound on the weights. An unknown one is at least this."""
_MOST_INCOMPLETE = 0.02
_FEWEST_INCOMPLETE = 10
_SUSPICIOUS_Z = 2.0


class WholeLog(Struct):
    sums: Floats
    """By policy, the `Sums` of two metrics: the rounding of the propensity, and the share of unfilled slots."""
    incomplete: Floats
    """By policy, how many decisions were left out for a missing slot."""

    @classmethod
    def empty(cls, policies: int) -> Self:
        return cls(no_sums(policies, 2), np.zeros(policies))

    def rename(self, policies: Renaming) -> None:
        empty = self.empty(len(policies[1]))
        self.sums = copy_by_name(self.sums, empty.sums, policies)
        self.incomplete = copy_by_name(self.incomplete, empty.incomplete, policies)

    def add(self, decisions: Decisions) -> None:
        rows = decisions.observations
        add_by_row(self.sums, rows.weights, np.column_stack([rows.rounding, 1 - decisions.slots / decisions.asked]))
        self.incomplete += decisions.incomplete.sum(axis=0)

    def weights(self, policy: int) -> Sums:
        """The sums of a policy's weights. Their metric is the rounding of the propensities."""
        return Sums(*self.sums[policy, _ROUNDING].tolist())

    def rounding(self, policy: int) -> float:
        """By what share of itself rounded propensities may have moved the policy's mean weight."""
        sums = self.weights(policy)
        return sums.wr / sums.w if sums.w else 0.0

    def mean_weight(self, policy: int, max_weight: float, largest_weight: float, of_slates: bool) -> Finding | None:
        """`max_weight` bounds the weights, and `largest_weight` is what the lowest propensity could give."""
        sums = self.weights(policy)
        rounding = self.rounding(policy)
        reason = mean_weight_reason(sums, rounding, largest_weight, of_slates)
        if reason is None:
            return None
        sign = 1 if sums.w > sums.n else -1
        limit = 1 / max(1 - sign * rounding, 1e-9)
        total = sign * (sums.w - limit * sums.n)
        squares = sums.ww - 2 * limit * sums.w + limit * limit * sums.n
        floor = limit if sign > 0 else min(max_weight, max(largest_weight, _ASSUMED_BOUND))
        return Finding("lost_rows", reason, is_surely_positive(total, squares, floor, PROOF_ALPHA / len(self.sums)))

    def missing_slots(self, policy: int) -> Finding | None:
        unfilled = Sums(*self.sums[policy, _UNFILLED].tolist())
        incomplete = self.incomplete[policy]
        decisions = incomplete + unfilled.n
        if incomplete > _MOST_INCOMPLETE * decisions:
            reason = (
                f"{incomplete / decisions:.1%} of decisions lack a slot. Log each with its propensity, candidates and"
                " position, counting from 0 or 1, within 10 s of the first."
            )
            expected = _MOST_INCOMPLETE * decisions
            return Finding(
                "missing_slots", reason, incomplete > expected + 4 * math.sqrt(expected) + _FEWEST_INCOMPLETE
            )
        if not unfilled.r or unfilled.ess < MIN_ESS:
            return None
        # A decision that lacks its last slots looks like a short one. But a short one's length is not drawn.
        usual = unfilled.r / unfilled.n
        error = max(unfilled.se, math.sqrt(usual * (1 - usual) / unfilled.ess))
        z = abs(unfilled.wr / unfilled.w - usual) / error
        if z <= 2.5:
            return None
        reason = (
            "How many slots a decision has in the log depends on what it showed. Log every slot that was chosen, seen"
            " or not."
        )
        return Finding("missing_slots", reason, z > 4.5)


def mean_weight_reason(sums: Sums, rounding: float, largest_weight: float, of_slates: bool = False) -> str | None:
    """Why the mean weight is further from 1 than chance and rounding explain, if it is."""
    if not sums.ww:
        return None
    mean = sums.w / sums.n
    error = math.sqrt(max(sums.ww / sums.n - mean * mean, 0) / sums.n)
    # A few heavy weights may simply not have come yet, and the standard error knows nothing of those.
    unseen = 5 * largest_weight / sums.n if mean < 1 else 0
    allowance = rounding * mean + unseen + 1e-6
    if abs(mean - 1) <= min(allowance + 3 * error, max(LARGEST_ALLOWANCE, 3 * error)):
        return None
    if mean > 1:
        cause = "Other items' rows are lost, or the propensities are too low. Check how both are logged."
    elif of_slates and unseen > LARGEST_ALLOWANCE:
        cause = SELDOM_LOGGED
    else:
        cause = "Its items' rows are lost, the propensities are too high, or the log explores too little. Check each."
    return f"The mean weight is {mean:.3f}, not 1. {cause}"


def could_be_lost_rows(paired: Paired, limit: float, sign: int, roundings: tuple[float, float]) -> Finding | None:
    """Doubts a relative lift that is surely above (+1) or below (−1) a limit, if lost rows could have put it there.

    Rows that one policy loses show as weight that it lacks, but long after they show as a lift. So the weight that
    either lacks is credited with much, and then with little, and the lift must stay clear of its limit both times.
    """
    ratio = 1 + limit
    scale_a = _unrounding(paired.totals[WEIGHT_A] / paired.n, roundings[0])
    scale_b = _unrounding(paired.totals[WEIGHT_B] / paired.n, roundings[1])
    earned = {EARNED_A: sign * scale_a, EARNED_B: -sign * ratio * scale_b}
    gap = {WEIGHT_A: sign * scale_a, WEIGHT_B: -sign * ratio * scale_b, ONE: sign * (ratio - 1)}
    gap_z = paired.mean_of(gap).z
    mean = paired.reference
    deviation = math.sqrt(max(paired.table[EARNED_B, EARNED_B] / paired.table[WEIGHT_B, WEIGHT_B] - mean * mean, 0))
    # Lost rows that earned far more than that can be ruled out only with many times the traffic.
    reach = 1.0 if abs(gap_z) > _SUSPICIOUS_Z else min(2 * deviation, 4 * mean)
    for credit, suspicion in (min(mean + reach, 1), gap_z), (max(mean - reach, 0), -gap_z):
        credited = earned | {term: -credit * factor for term, factor in gap.items()}
        if paired.mean_of(credited).z < max(CONFIRMING_Z, 1 + suspicion):
            reason = "Rows that never reached the log could still explain that. More traffic will tell."
            return Finding("lost_rows", reason, is_proven=False)
    return None


def _unrounding(mean_weight: float, rounding: float) -> float:
    """The factor that takes the mean weight as near to 1 as rounded propensities explain."""
    return min(max(1 / mean_weight, 1 - rounding), 1 + rounding)
