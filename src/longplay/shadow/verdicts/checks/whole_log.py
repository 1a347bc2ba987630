"""This module checks that the log is whole.

Then each policy's mean weight is 1, and no decision lacks slots for what it showed.
"""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np
from msgspec import Struct

from longplay.schemas.alerts import LOST_ROWS, MISSING_SLOTS
from longplay.schemas.named_arrays import NamedArray
from longplay.shadow.estimates.estimators import MIN_ESS, SELDOM_LOGGED
from longplay.shadow.estimates.intervals import (
    EARNED_A,
    EARNED_B,
    ONE,
    WEIGHT_A,
    WEIGHT_B,
    Mean,
    Paired,
    is_surely_positive,
)
from longplay.shadow.estimates.slates import Decisions
from longplay.shadow.estimates.sums import Sums, add_by_row, no_sums
from longplay.shadow.verdicts.checks.finding import CONFIRMING_Z, PROOF_ALPHA, Finding
from longplay.shadow.verdicts.rules import Claim

LARGEST_ALLOWANCE = 0.1
"""A mean weight that is further from 1 gives no verdict, whatever may explain it."""
_ASSUMED_BOUND = 1000
"""The least that an unknown bound on the weights is taken to be. Without one, no low mean weight could be proven."""
_MOST_INCOMPLETE = 0.02
_FEWEST_INCOMPLETE = 10
_SUSPICIOUS_Z = 2.0
_LENGTH_DOUBT_Z = 2.5
_LENGTH_PROOF_Z = 4.5
_FEWEST_FOR_PROOF = 1000
"""Repeated draws move the mean weight too, and take about so many decisions to show as what they are."""


class WholeLog(Struct):
    """The sums that show whether rows or slots are missing from the log."""

    sums: NamedArray
    """Each policy's `Sums` of two quantities: the rounding of the propensity, and the share of unfilled slots."""
    incomplete: NamedArray
    """How many decisions were left out for a missing slot, by policy."""

    @classmethod
    def empty(cls, policies: Sequence[str]) -> Self:
        return cls(
            sums=no_sums(policy=policies, quantity=["rounding", "unfilled"]),
            incomplete=NamedArray.zeros(policy=policies),
        )

    def add(self, decisions: Decisions) -> None:
        rows = decisions.observations
        add_by_row(self.sums.array, rows.weights, np.column_stack([rows.rounding, decisions.unfilled]))
        self.incomplete.array += decisions.incomplete.sum(axis=0)

    def weights(self, policy: str) -> Sums:
        """Returns the sums of a policy's weights. Their metric is the rounding of the propensities."""
        return Sums.of(self.sums.at(policy=policy, quantity="rounding"))

    def rounding(self, policy: str) -> float:
        """Returns the share of itself by which rounded propensities may have moved the policy's mean weight."""
        sums = self.weights(policy)
        return sums.wr / sums.w if sums.w else 0.0

    @property
    def unseen_loss(self) -> float:
        """The share of its rows that any one policy could have lost, with no sign of it yet."""
        shares = [0.0]
        for policy in self.sums.labels("policy"):
            sums = self.weights(policy)
            if sums.ess >= MIN_ESS:
                shares.append(self.rounding(policy) + 3 * math.sqrt(max(1 / sums.ess - 1 / sums.n, 0)))
        return min(max(shares), 1)

    def mean_weight(
        self, policy: str, weight_bound: float, weight_at_lowest_propensity: float, of_slates: bool
    ) -> Finding | None:
        """Finds a mean weight that is not 1.

        No weight can exceed `weight_bound`. One may yet exceed `weight_at_lowest_propensity`.
        """
        sums = self.weights(policy)
        rounding = self.rounding(policy)
        reason = mean_weight_reason(sums, rounding, weight_at_lowest_propensity, of_slates)
        if reason is None or sums.ess < MIN_ESS:  # too little evidence has a reason of its own
            return None
        sign = 1 if sums.w > sums.n else -1
        limit = 1 / max(1 - sign * rounding, 1e-9)
        total = sign * (sums.w - limit * sums.n)
        squares = sums.ww - 2 * limit * sums.w + limit * limit * sums.n
        floor = limit if sign > 0 else min(weight_bound, max(weight_at_lowest_propensity, _ASSUMED_BOUND))
        is_sure = is_surely_positive(total, squares, floor, PROOF_ALPHA / len(self.sums.labels("policy")))
        return Finding(LOST_ROWS, reason, is_proven=is_sure and sums.n >= _FEWEST_FOR_PROOF)

    def missing_slots(self, policy: str) -> Finding | None:
        """Finds too many decisions that lack a slot, or a length that depends on what was shown."""
        unfilled = Sums.of(self.sums.at(policy=policy, quantity="unfilled"))
        incomplete = float(self.incomplete.at(policy=policy))
        decisions = incomplete + unfilled.n
        if incomplete > _MOST_INCOMPLETE * decisions:
            reason = (
                f"{incomplete / decisions:.1%} of decisions lack a slot, or a slot's position or propensity. Log every"
                " slot with its candidates, within 10 s of the first, and count positions from 0 or 1."
            )
            expected = _MOST_INCOMPLETE * decisions
            beyond_chance = expected + 4 * math.sqrt(expected) + _FEWEST_INCOMPLETE
            return Finding(MISSING_SLOTS, reason, is_proven=incomplete > beyond_chance)
        if not unfilled.r or unfilled.ess < MIN_ESS:
            return None
        # A decision that lacks its last slots looks like a short one. But a short one's length is not drawn.
        usual = unfilled.r / unfilled.n
        error = max(unfilled.se, math.sqrt(usual * (1 - usual) / unfilled.ess))
        z = abs(unfilled.wr / unfilled.w - usual) / error
        if z <= _LENGTH_DOUBT_Z:
            return None
        reason = (
            "How many slots a decision has in the log depends on what it showed. Log every slot that was chosen, seen"
            " or not."
        )
        return Finding(MISSING_SLOTS, reason, is_proven=z > _LENGTH_PROOF_Z)


def mean_weight_reason(
    sums: Sums, rounding: float, weight_at_lowest_propensity: float, of_slates: bool = False
) -> str | None:
    """Returns why the mean weight is further from 1 than chance and rounding explain, if it is."""
    if not sums.ww:
        return None
    mean = sums.w / sums.n
    error = math.sqrt(max(sums.ww / sums.n - mean * mean, 0) / sums.n)
    # A few heavy weights may simply not have come yet, and the standard error knows nothing of those.
    unseen = 5 * weight_at_lowest_propensity / sums.n if mean < 1 else 0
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


def could_be_lost_rows(leads: list[tuple[Mean, float]]) -> Finding | None:
    """Doubts a claim that the interval proves, if lost rows could have made it look true."""
    if all(lead.z >= needed_z for lead, needed_z in leads):
        return None
    reason = "Its interval would decide, but lost rows could still explain the lift. More traffic will tell."
    return Finding(LOST_ROWS, reason, is_proven=False)


def imputed_leads(paired: Paired, claim: Claim, rounding_a: float, rounding_b: float) -> list[tuple[Mean, float]]:
    """Returns by how much a claim holds if rows were lost, in two ways, each with the standard errors that it needs.

    Rows that one policy loses show as weight that it lacks, but long after they show as a lift. So the weight that
    either lacks is imputed a high metric, and then a low one, and the claim must hold both times.

    Say that two policies each earn 0.3, and the baseline loses a tenth of its played rows. It then earns 0.27, and
    its weight is 0.03 short. With a metric of 1 imputed to that weight, it earns 0.3 again.
    """
    sign = claim.sign
    ratio = 1 + claim.limit
    scale_a = _unrounding(paired.totals[WEIGHT_A] / paired.n, rounding_a)
    scale_b = _unrounding(paired.totals[WEIGHT_B] / paired.n, rounding_b)
    lead = {EARNED_A: sign * scale_a, EARNED_B: -sign * ratio * scale_b}
    # Its mean is 0 in a whole log. It is above 0 if the side that seems worse lacks weight.
    imbalance = {WEIGHT_A: sign * scale_a, WEIGHT_B: -sign * ratio * scale_b, ONE: sign * (ratio - 1)}
    imbalance_z = paired.mean_of(imbalance).z
    if abs(imbalance_z) > _SUSPICIOUS_Z:
        low = 0.0
        high = 1.0
    else:
        low, high = _plausible_metrics(paired)
    leads = []
    for imputed, signs_of_loss in (high, imbalance_z), (low, -imbalance_z):
        corrected = lead | {term: -imputed * factor for term, factor in imbalance.items()}
        leads.append((paired.mean_of(corrected), max(CONFIRMING_Z, 1 + signs_of_loss)))
    return leads


def _plausible_metrics(paired: Paired) -> tuple[float, float]:
    """Returns the least and the most that lost rows may have earned on average.

    To rule out more would take a rare metric many times the traffic.
    """
    mean = paired.reference
    squares = paired.table[EARNED_B, EARNED_B] / paired.table[WEIGHT_B, WEIGHT_B]
    reach = min(2 * math.sqrt(max(squares - mean * mean, 0)), 4 * mean)
    return max(mean - reach, 0), min(mean + reach, 1)


def _unrounding(mean_weight: float, rounding: float) -> float:
    """Returns the factor that takes the mean weight as near to 1 as rounded propensities explain."""
    return min(max(1 / mean_weight, 1 - rounding), 1 + rounding)
