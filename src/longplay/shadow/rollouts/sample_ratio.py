"""This module checks that the arms have the shares of users that they should, or finds a sample ratio mismatch."""

import numpy as np

from longplay.schemas.columns import Floats
from longplay.schemas.rollout import BUCKETS, ArmUsers
from longplay.shadow.rollouts.arms import compare_arms
from longplay.shadow.rollouts.buckets import treated_buckets

ALPHA = 0.001
"""The probability of a false mismatch, over all the looks of one step."""
_OWN_DOING = 0.1
"""Users who have had the treatment may come so much more or less often because of it."""


def count_users(users: Floats, share: float, exposed: int, alpha: float) -> ArmUsers:
    """Compares the arms' numbers of users, from those of every bucket. The lowest `exposed` had the treatment before.

    A policy cannot change whether a user comes for the first time. So the buckets that are new to the treatment must
    have as many users as the control's. The others are held to that only roughly.
    """
    edge = treated_buckets(share)
    differences = [_sure_difference(users, edge, _OWN_DOING, alpha / 2)]
    if exposed < edge:
        differences.append(_sure_difference(users[exposed:], edge - exposed, 0, alpha / 2))
    return ArmUsers(
        treatment=round(users[:edge].sum()),
        control=round(users[edge:].sum()),
        mismatch=next((each for each in differences if each is not None), None),
    )


def _sure_difference(users: Floats, edge: int, tolerance: float, alpha: float) -> float | None:
    """Returns how many more users a bucket below `edge` has than one above, if that is surely past the tolerance."""
    found = compare_arms(users, np.ones(len(users)), edge / BUCKETS, alpha)
    is_short = found.upper is not None and found.upper < -tolerance
    is_over = found.lower is not None and found.lower > tolerance
    return found.relative if is_short or is_over else None
