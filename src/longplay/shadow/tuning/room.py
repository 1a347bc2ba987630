"""How far within a guardrail a tuned policy must stay, so that its verdict can prove that it keeps it."""

import math

from longplay.shadow.estimates.intervals import Mean
from longplay.shadow.verdicts.checks.assumptions import Assumptions
from longplay.shadow.verdicts.checks.finding import CONFIRMING_Z
from longplay.shadow.verdicts.rules import Claim

SURE_Z = 2.5
"""The newest blend itself stays so many standard errors within each guardrail."""
_WATCHED_Z = 0.7
"""About how many more standard errors an interval needs for being watched, than for one look."""
_SPARE_Z = 1.0
"""The standard errors that are kept in hand, so that chance seldom takes a `ship` back."""
_NOTICED_Z = 1.0
"""A fall of the last week's lead by so many standard errors may soon hold the verdict back."""
_COMING = 0.5
"""The proof is planned for when the traffic has grown by this share."""


def room_to_prove(
    assumptions: Assumptions, policy: str, against: str, claim: Claim, alpha: float, seen: float
) -> float:
    """Returns how far above the claim's limit the next blends' relative lift must be, for the claim to be proved.

    The verdict is on all the blends that the policy has had. So the lead that the earlier ones built up counts, and so
    does what they lack. `seen` is the tuner's own traffic, which after a backfill is more than the verdict's.
    """
    paired = assumptions.paired(policy, against, claim.metric)
    if not (paired.has_estimate and paired.reference):
        return 0.0
    coming = _COMING * max(paired.n, seen)
    interval_z = math.sqrt(2 * math.log(2 / alpha)) + _WATCHED_Z
    hurdles = [(paired.mean_of(claim.lead), interval_z), *assumptions.leads_if_rows_are_lost(policy, against, claim)]
    needed = [lead_needed(lead, z + _SPARE_Z, coming) for lead, z in hurdles]
    for week in assumptions.weeks(policy, against, claim.metric):
        if week.fall_z(claim) > _NOTICED_Z:
            _, lead = week.leads(claim)
            half = lead.n / 2  # the newer half of the week stays in it
            needed.append(lead_needed(lead._replace(n=half), CONFIRMING_Z + _SPARE_Z, coming=half))
    return max(needed) / paired.reference


def lead_needed(lead: Mean, z: float, coming: float) -> float:
    """Returns the mean that so many more terms must have, for the mean of all to be `z` standard errors above 0.

    With 400 terms of variance 1 the standard error of the sum is 20. So 60 is needed, and 30 is there.

    >>> lead_needed(Mean(mean=0.1, variance=1, n=300), z=3, coming=100)
    0.3
    """
    return (z * math.sqrt(lead.variance * (lead.n + coming)) - lead.mean * lead.n) / coming
