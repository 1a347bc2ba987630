"""This module checks that the logging policy draws afresh for each decision.

Then one user's importance weights are uncorrelated, so Σ over users of (Σ(w − 1))², over Σ(w − 1)², is about 1. It is
about k if each draw is logged k times, as when a test assigns each user once, or a cached shelf is logged at each view.
"""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np
from msgspec import Struct

from longplay.kernels.compiling import kernel
from longplay.schemas.alerts import REPEATED_DRAWS
from longplay.schemas.columns import Floats, Ints
from longplay.schemas.named_arrays import NamedArray
from longplay.shadow.verdicts.checks.finding import FEWEST_USERS, PROOF_ALPHA, Finding

BUCKETS = 512
"""How many buckets users are hashed into. The buckets stand in for users."""
_N, _TOTAL, _SQUARES = range(3)
_DOUBT_ALPHA = 0.03
"""The level of a doubt.

The bound on the ratio's tail is loose, so a log with no fault meets a doubt at one look in some hundreds.
"""
_LOOKS = 10
"""How many looks watching the ratio amounts to, since it changes slowly."""
_LARGEST_UNSEEN_WEIGHT = 1000


def user_buckets(user_hashes: Ints) -> Ints:
    return user_hashes & (BUCKETS - 1)


class FreshDraws(Struct):
    """The sums that show whether each user's importance weights are correlated."""

    sums: NamedArray
    """The number of decisions, Σ(w − 1) and Σ(w − 1)², by policy and bucket."""

    @classmethod
    def empty(cls, policies: Sequence[str]) -> Self:
        return cls(NamedArray.zeros((BUCKETS, 3), policy=policies))

    def add(self, buckets: Ints, weights: Floats) -> None:
        _add(self.sums.array, buckets, weights)

    @property
    def lacks_users(self) -> bool:
        """Whether the decisions are worth fewer than `FEWEST_USERS` equally active users."""
        counts = self.sums.array[:, :, _N].max(axis=0, initial=0)
        return bool(counts.sum() ** 2 < FEWEST_USERS * max(counts @ counts, 1))

    def finding(self, policy: str, weight_at_lowest_propensity: float) -> Finding | None:
        """Finds that draws are logged repeatedly."""
        counts, totals, squares = self.sums.at(policy=policy).T
        if not squares.any():
            return None
        # Rounded propensities or lost rows shift every weight, which is another check's to find.
        centred = totals - counts * (totals.sum() / counts.sum())
        # Until a rare, heavy weight has come, the light ones that it balances look correlated. So it looks twice: at
        # all buckets as if one such weight had come, and at the buckets whose weights are too heavy.
        unseen = min(weight_at_lowest_propensity, _LARGEST_UNSEEN_WEIGHT)
        squares_with_unseen = np.append(squares, unseen**2)
        too_heavy = np.maximum(np.minimum(totals, centred), 0)

        def is_too_high(alpha: float) -> bool:
            return _exceeds_noise(centred, squares_with_unseen, alpha) or _exceeds_noise(too_heavy, squares, alpha)

        if not is_too_high(_DOUBT_ALPHA):
            return None
        times = centred @ centred / squares.sum()
        reason = (
            f"A user's draw is logged about {times:,.1f} times. A sticky A/B test or a cached shelf does that. Draw for"
            " each request, or log a propensity at the first view alone."
        )
        proof_alpha = PROOF_ALPHA / _LOOKS / len(self.sums.labels("policy"))
        return Finding(REPEATED_DRAWS, reason, is_proven=is_too_high(proof_alpha))


def _exceeds_noise(totals: Floats, squares: Floats, alpha: float) -> bool:
    """Returns whether the buckets' totals are larger than uncorrelated weights with these squares would give."""
    return bool(totals @ totals > squares.sum() * _highest_ratio(squares / squares.sum(), alpha))


def _highest_ratio(shares: Floats, alpha: float) -> float:
    """Returns what a sum of χ² variables with these shares passes with a probability of `alpha`.

    The bound is that of Laurent and Massart (2000).
    """
    surprise = -math.log(alpha)
    return 1 + 2 * math.sqrt(surprise * float(shares @ shares)) + 2 * surprise * float(shares.max())


@kernel
def _add(sums: Floats, buckets: Ints, weights: Floats) -> None:
    for i in range(len(buckets)):
        if buckets[i] < 0:
            continue
        for policy in range(len(sums)):
            excess = weights[i, policy] - 1
            if not np.isnan(excess):
                sums[policy, buckets[i], _N] += 1
                sums[policy, buckets[i], _TOTAL] += excess
                sums[policy, buckets[i], _SQUARES] += excess * excess
