"""The events that producers send, and their limits."""

from datetime import datetime
from typing import Annotated

from msgspec import Meta, Struct

MAX_EVENT_BYTES = 512 * 1024
MAX_NESTING = 100
MAX_ID_LENGTH = 1024
MAX_CANDIDATES = 2000
MAX_FEATURES = 1024
"""Of the context, or of one candidate. Each string in a list is one."""
MAX_EVENT_FEATURES = 40_000
MAX_SIGNALS = 64
MAX_POSITION = 1_000_000
MAX_PLAYED_MS = 1e15
MIN_PROPENSITY = 1e-100
"""Below this the square of an importance weight would overflow."""
LOOKS_LIKE_SECONDS = range(1_000_000_000, 4_000_000_000)
"""As seconds these are the years 2001 to 2096, and as milliseconds some weeks of 1970."""

Id = Annotated[str, Meta(min_length=1, max_length=MAX_ID_LENGTH)] | int
Time = datetime | int | float
Propensity = Annotated[float, Meta(ge=MIN_PROPENSITY, le=1)]
Features = dict[str, str | bool | float | list[str] | None]
Signals = Annotated[
    dict[Annotated[str, Meta(max_length=MAX_ID_LENGTH)], float | bool | None], Meta(max_length=MAX_SIGNALS)
]


class Candidate(Struct, gc=False):
    """An item that was on offer."""

    id: Id
    features: Features | None = None
    scores: dict[str, float | None] | None = None


class Shown(Struct, kw_only=True, gc=False):
    """The fields of an impression other than its context and candidates, which intake reads through a cache."""

    id: Id
    time: Time
    user: Id
    item: Id
    propensity: Propensity | None = None
    position: Annotated[int, Meta(ge=0, le=MAX_POSITION)] | None = None
    policy: Id | None = None
    snapshot: Id | None = None
    decision: Id | None = None


class StreamEnd(Struct, gc=False):
    """Some playing time that followed an impression."""

    id: Id
    impression: Id
    time: Time
    ms_played: Annotated[float, Meta(ge=0, le=MAX_PLAYED_MS)]
    signals: Signals | None = None


_ID_RULE = f"It must be an integer or a string of 1 to {MAX_ID_LENGTH} characters."
_FEATURES_RULE = "It must be an object of features: each a string, a boolean, a number, a list of strings or null."

RULES = {
    **dict.fromkeys(("id", "user", "item", "impression", "policy", "snapshot", "decision"), _ID_RULE),
    "time": "It must be RFC 3339, such as 2026-03-01T20:15:00Z, or milliseconds since 1970.",
    "propensity": "It must be above 0 and at most 1: the chance that the logging policy had of showing this item.",
    "position": f"It must be a whole number from 0 to {MAX_POSITION}.",
    "context": _FEATURES_RULE,
    "features": _FEATURES_RULE,
    "candidates": f"It must be a list of at most {MAX_CANDIDATES} objects, each with an id.",
    "scores": "It must be an object of numbers.",
    "ms_played": "It must be a number, 0 or more: the milliseconds played since the last stream end.",
    "signals": f"It must be an object of at most {MAX_SIGNALS} numbers or booleans.",
}
"""What each field must be, in the words of a dead letter."""
