"""Draws the policy that gets a request, and works out the probabilities of the mixture of policies."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from longplay.bandit.snapshot import Snapshot
from longplay.kernels.compiling import exclusive_kernel
from longplay.schemas.columns import Floats
from longplay.schemas.mixture import MixedPolicy, Mixture

_SEED = 0xC4A11E
"""With a seed of its own, this draw is independent of those of the cards and of `[shadow] sample`."""
_LOWEST_LOG = math.log(1e-250)


class Share(NamedTuple):
    """A policy's snapshot, and the share of the requests that it gets."""

    snapshot: Snapshot
    share: float


class MixedDraw(NamedTuple):
    propensities: list[float]
    """The mixture's probability of each slot, given the slots above."""
    mixture: Mixture


def shares_of(live: Snapshot, challengers: Sequence[Share]) -> list[Share]:
    """Returns the live policy with what the challengers leave it, and then those. It does not challenge itself."""
    others = [each for each in challengers if each.snapshot.policy != live.policy]
    return [Share(live, round(1 - sum(each.share for each in others), 12)), *others]


def drawn_policy(shares: Sequence[Share], request: str) -> int:
    """Returns which of the policies gets a request. Its id is all the randomness, so a retry draws the same."""
    left = xxh3_64_intdigest(request.encode(), _SEED) / 2**64
    for place in range(1, len(shares)):
        left -= shares[place].share
        if left < 0:
            return place
    return 0


def mixed(shares: Sequence[Share], own: Sequence[Sequence[float]] | Floats) -> MixedDraw:
    """`own` has each policy's probability of each slot that was shown, given the slots above.

    Say that the live policy has 0.75 and the challenger 0.25, and only the challenger would show the first card. After
    that card it is sure that the challenger serves, so the second has the challenger's own probability.

    >>> from longplay.bandit.exploration import Rule
    >>> shares = [Share(Snapshot("live", Rule()), 0.75), Share(Snapshot("new", Rule()), 0.25)]
    >>> mixed(shares, [[0.0, 1.0], [1.0, 0.5]]).propensities
    [0.25, 0.5]
    """
    by_slot = np.ascontiguousarray(own, float)
    propensities = np.empty(by_slot.shape[1])
    probabilities = np.empty(len(shares))
    _mix(np.array([each.share for each in shares]), by_slot, propensities, probabilities)
    mixture = tuple(
        MixedPolicy(policy=each.snapshot.policy, share=each.share, probability=probability)
        for each, probability in zip(shares, probabilities.tolist(), strict=True)
    )
    return MixedDraw(propensities=propensities.tolist(), mixture=mixture)


@exclusive_kernel
def _mix(posterior: Floats, own: Floats, propensities: Floats, probabilities: Floats) -> None:
    """Fills `propensities` by slot, and `probabilities` by policy.

    `posterior` starts as the shares. After each slot it is the probability that each policy serves, given the cards.
    """
    policies = range(len(posterior))
    for policy in policies:
        probabilities[policy] = 0.0
    for slot in range(len(propensities)):
        before = 0.0
        after = 0.0
        for policy in policies:
            before += posterior[policy]
            posterior[policy] *= own[policy, slot]
            after += posterior[policy]
            probabilities[policy] += np.log(own[policy, slot]) if own[policy, slot] > 0 else -np.inf
        propensities[slot] = after / before  # exactly 1 for a pinned card
        for policy in policies:
            posterior[policy] /= after
    # The probability of a large, random page is too small for a float. Then all are scaled up alike.
    highest = -np.inf
    for policy in policies:
        highest = max(highest, probabilities[policy])
    for policy in policies:
        probabilities[policy] = np.exp(probabilities[policy] + max(_LOWEST_LOG - highest, 0.0))
