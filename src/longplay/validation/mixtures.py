"""Checks the field `mixture` of an impression or a page."""

import math
from functools import lru_cache
from typing import Annotated

import msgspec
from msgspec import Meta, Raw

from longplay.schemas.events import RULES
from longplay.schemas.mixture import MAX_CHALLENGERS, Mixture
from longplay.validation.rejected import Rejected

_LONGEST_BYTES = 4096
_decode = msgspec.json.Decoder(Annotated[Mixture, Meta(max_length=MAX_CHALLENGERS + 1)]).decode


def mixture_of(text: Raw) -> Mixture | None:
    """Returns the mixture, or None if there is none. It raises `Rejected` for one that cannot be true.

    A producer may have a field "mixture" of its own. It is ignored, unless it is a list that names policies and shares.
    """
    if not 0 < len(text) <= _LONGEST_BYTES:
        return None
    return _checked(bytes(text))


@lru_cache(256)
def _checked(text: bytes) -> Mixture | None:
    if not (text.startswith(b"[") and b'"policy"' in text and b'"share"' in text):
        return None
    try:
        mixture: Mixture = _decode(text)
    except (ValueError, RecursionError) as error:
        raise _invalid(f"cannot be read: {error}") from None
    if len({each.policy for each in mixture}) < len(mixture):
        raise _invalid("names a policy twice")
    total = sum(each.share for each in mixture)
    if not math.isclose(total, 1, rel_tol=1e-6):
        raise _invalid(f"has shares that add up to {total:g}")
    if not any(each.probability for each in mixture):
        raise _invalid("has no policy that could have made the decision")
    return mixture


def _invalid(fault: str) -> Rejected:
    return Rejected("invalid_field", "mixture", f"mixture {fault}. {RULES['mixture']}")
