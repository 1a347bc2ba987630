"""This module checks that a lift does not rest on one account.

An account that is no busier than many people is not limited, and can still make a lift by playing only what one policy
prefers. So a verdict must hold without the bucket of users that favours it most.
"""

import math

import numpy as np

from longplay.kernels.compiling import kernel
from longplay.schemas.alerts import DOMINANT_ACCOUNT
from longplay.schemas.columns import Floats, Ints
from longplay.shadow.estimates.intervals import ROBUST_A, ROBUST_B, Paired, doubly_robust_term
from longplay.shadow.verdicts.checks.finding import Finding
from longplay.shadow.verdicts.rules import Claim

BUCKETS = 128
_REMAINING_Z = 2.3
"""How many standard errors must remain without the bucket.

A lift is sure at about 3, of which an ordinary bucket gives a quarter of one.
"""


@kernel
def add_by_bucket(
    sums: Floats, buckets: Ints, pairs: Ints, weights: Floats, metrics: Floats, predicted: Floats, expected: Floats
) -> None:
    """Adds each side's doubly robust term to `sums[pair, metric, bucket]`. The rest is as for `add_paired`."""
    for i in range(len(buckets)):
        if buckets[i] < 0:
            continue
        for pair in range(len(pairs)):
            for m in range(metrics.shape[1]):
                own = doubly_robust_term(weights, metrics, predicted, expected, i, pairs[pair, 0], m)
                other = doubly_robust_term(weights, metrics, predicted, expected, i, pairs[pair, 1], m)
                if not np.isnan(own + other):
                    sums[pair, m, buckets[i] % BUCKETS, 0] += own
                    sums[pair, m, buckets[i] % BUCKETS, 1] += other


def rests_on_one_account(paired: Paired, by_bucket: Floats, claim: Claim) -> Finding | None:
    """Doubts a claim that is not sure without its most favourable bucket.

    `by_bucket` has the policy's and the reference's sums in each bucket.
    """
    factors = claim.lead
    greatest = float(np.max(by_bucket @ [factors[ROBUST_A], factors[ROBUST_B]]))
    lead = paired.mean_of(factors)
    total = lead.mean * lead.n
    if greatest <= 0 or total - greatest >= _REMAINING_Z * math.sqrt(lead.variance * lead.n):
        return None
    reason = (
        f"One account, or a few, gave {greatest / max(total, greatest):.0%} of the lead. Without them it is not"
        " sure. Look for a stream farm, or wait for more traffic."
    )
    return Finding(DOMINANT_ACCOUNT, reason, is_proven=False)
