"""What a decision logs of the policies that shared it: the live one, and the challengers."""

from typing import Annotated

from msgspec import Meta, Struct

MAX_CHALLENGERS = 8
LOWEST_SHARE = 0.0001
MOST_FOR_CHALLENGERS = 0.5
"""The limit on the challengers' shares in all."""


class MixedPolicy(Struct, frozen=True, gc=False):
    """One of the policies among which a request was drawn."""

    policy: Annotated[str, Meta(pattern=r"^[\w-]+$", max_length=64)]
    share: Annotated[float, Meta(ge=LOWEST_SHARE, lt=1, description="The probability that it got the request.")]
    probability: Annotated[
        float, Meta(ge=0, le=1, description="Its own probability of the whole decision. Only the ratios count.")
    ]


Mixture = tuple[MixedPolicy, ...]
"""The live policy comes first."""


def importance_weights(mixture: Mixture) -> dict[str, float]:
    """Returns each policy's probability of the decision over the mixture's. It is at most 1 / the policy's share.

    >>> importance_weights((MixedPolicy("live", 0.75, 0.0), MixedPolicy("new", 0.25, 0.5)))
    {'live': 0.0, 'new': 4.0}
    """
    highest = max(each.probability for each in mixture)
    total = sum(each.share * (each.probability / highest) for each in mixture)
    return {each.policy: each.probability / highest / total for each in mixture}
