"""The events that producers send, and their limits."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct

from longplay.schemas.errors import InvalidEvent

MAX_EVENT_BYTES = 512 * 1024
MAX_REQUEST_BYTES = 480 * 1024
"""A decision's impressions are a little longer than its request, and so are their ids."""
MAX_DECISION_ID_LENGTH = 1000
MAX_SLOTS = 50
"""The limit for one decision, and for each shelf of a page."""
MAX_SHELVES = 40
MAX_CARDS = 400
MAX_NESTING = 100
MAX_ID_LENGTH = 1024
MAX_CANDIDATES = 2000
MAX_FEATURES = 1024
"""The limit for the context, and for each candidate. Each string in a list is one."""
MAX_DIMENSIONS = 1024
MAX_EVENT_FEATURES = 40_000
"""The limit for a whole event. Each dimension of a vector is one feature."""
MAX_RECORD_BYTES = 64 * 1024
"""The limit on the JSON text of one item's or user's features."""
MAX_RECORD_FEATURES = 8192
"""The limit on the features of one item or user. Each dimension of a vector is one."""
MAX_CROSSES = 2**21
"""The limit on the features of the context times those of a candidate."""
LARGEST_FEATURE = 3e38
"""A larger number counts as this one: features are stored in 32 bits."""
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
Features = dict[str, str | bool | float | list[str | float] | None]
Vectors = dict[str, list[float]]
SentScores = Sequence[dict[str, float | None]]
"""The `scores` of each candidate of one impression. The list is empty if no candidate has any."""
Signals = Annotated[
    dict[Annotated[str, Meta(max_length=MAX_ID_LENGTH)], float | bool | None], Meta(max_length=MAX_SIGNALS)
]


ROLLOUT = "Servers add it during a rollout. Pass it on as it is. A value of any other form is ignored."

MIXTURE = (
    "Servers add it while there are challengers. It lists each `policy` that could have got the request, the live one"
    " first, with its `share` and its own `probability` of the whole decision. Pass it on as it is."
)

BEHIND = "A server sets it when its catalogue and history were not complete up to `time`. It changes no result."


class Candidate(Struct, gc=False):
    """An item that the policy could have shown. Its id alone will do, since the catalogue can have its features."""

    id: Id
    features: Features | None = None
    scores: dict[str, float | None] | None = None


class ImpressionFields(Struct, kw_only=True, gc=False):
    """The fields of an impression other than its context and candidates, which intake hashes from their text."""

    id: Id
    time: Time
    user: Id
    item: Id
    propensity: Propensity | None = None
    position: Annotated[int, Meta(ge=0, le=MAX_POSITION)] | None = None
    policy: Id | None = None
    snapshot: Id | None = None
    decision: Id | None = None


class Impression(ImpressionFields, kw_only=True):
    """An item that was shown. Without `propensity` and `candidates` it trains policies, but cannot evaluate them."""

    context: Features | None = None
    candidates: Annotated[list[Candidate | Id], Meta(max_length=MAX_CANDIDATES)] | None = None
    rollout: Annotated[Any, Meta(description=ROLLOUT)] = None
    mixture: Annotated[Any, Meta(description=MIXTURE)] = None
    behind: Annotated[bool | None, Meta(description=BEHIND)] = None


class RequestFields(Struct, kw_only=True, gc=False):
    """The fields of a request other than its context and candidates."""

    user: Id
    slots: Annotated[int, Meta(ge=1, le=MAX_SLOTS)] = 1
    log: bool = True
    id: Id | None = None


class DecisionRequest(RequestFields, kw_only=True):
    """A retry with the same `id` gets the same impression ids, and on the same snapshot the same items."""

    context: Features | None = None
    candidates: Annotated[list[Candidate | Id], Meta(min_length=1, max_length=MAX_CANDIDATES)]


class StreamEnd(Struct, gc=False):
    """Some playing time that followed an impression."""

    id: Id
    impression: Id
    time: Time
    ms_played: Annotated[float, Meta(ge=0, le=MAX_PLAYED_MS)]
    signals: Signals | None = None


class CatalogueItem(Struct):
    """The features of an item, which replace all that it had. With `features` null, the item is removed."""

    item: Id
    time: Time
    features: Features | None


class CatalogueUser(Struct):
    """The features of a user, which replace all that the user had. With `features` null, the user is removed."""

    user: Id
    time: Time
    features: Features | None


_ID_RULE = f"It must be an integer or a string of 1 to {MAX_ID_LENGTH} characters."
_FEATURES_RULE = "It must be an object of features: strings, booleans, numbers, lists of strings or numbers, or null."

RULES = {
    **dict.fromkeys(("id", "user", "item", "impression", "policy", "snapshot", "decision"), _ID_RULE),
    "rollout": "It must be what the server's answer had.",
    "mixture": "It must list each policy once, with a probability from 0 to 1, and with shares that add up to 1.",
    "time": "It must be RFC 3339, such as 2026-03-01T20:15:00Z, or milliseconds since 1970.",
    "propensity": "It must be above 0 and at most 1: the chance that the logging policy had of showing this item.",
    "position": f"It must be a whole number from 0 to {MAX_POSITION}.",
    "context": _FEATURES_RULE,
    "features": _FEATURES_RULE,
    "candidates": f"It must be a list of at most {MAX_CANDIDATES} ids, or of objects that each have an id.",
    "slots": f"It must be a whole number from 1 to {MAX_SLOTS}.",
    **dict.fromkeys(("log", "explain"), "It must be true or false."),
    "shelves": f"It must be a list of 1 to {MAX_SHELVES} objects, one for each shelf.",
    "unseen": f"It must be a list of at most {MAX_CARDS} ids of impressions.",
    "scores": "It must be an object of numbers.",
    "ms_played": "It must be a number from 0 to 1e15: the milliseconds played since the last stream end.",
    "signals": f"It must be an object of at most {MAX_SIGNALS} numbers or booleans.",
}
"""What each field must be, in the words of a dead letter."""

_WRITTEN_AS_IS = {str, int, bool, list, dict, type(None)}


def is_vector(value: object) -> bool:
    """Returns whether a valid feature is a vector. Its list holds either only strings or only numbers."""
    return isinstance(value, list) and bool(value) and not isinstance(value[0], str)


def clipped_feature(number: float) -> float:
    return min(max(number, -LARGEST_FEATURE), LARGEST_FEATURE)


def as_json(event: Mapping[str, object]) -> bytes:
    """Encodes an event from a Python program. What JSON would change in silence is refused."""
    if "time" in event or not _WRITTEN_AS_IS.issuperset(map(type, event.values())):
        _check_values(event)
    try:
        return _encode(event)
    except Exception as error:
        raise InvalidEvent(
            f"The event cannot be written as JSON: {error}. Use text, numbers, lists and dicts.", None
        ) from None


def _check_values(event: Mapping[str, object]) -> None:
    for field, value in event.items():
        if type(value) in _WRITTEN_AS_IS and field != "time":
            continue
        if isinstance(value, float | np.floating) and not math.isfinite(value):
            raise InvalidEvent(f"{field} is {value}. {RULES[field]}", field)
        if isinstance(value, bytes | bytearray):  # which would be written in base64
            raise InvalidEvent(f"{field} is bytes. Decode it to text.", field)
        if isinstance(value, timedelta):
            raise InvalidEvent(f"{field} is a timedelta. {RULES[field]}", field)
        if (isinstance(value, datetime) and value.tzinfo is None) or (field == "time" and _lacks_zone(value)):
            raise InvalidEvent(f"{field} has no time zone. Give it one, as in datetime.now(UTC).", field)


def _lacks_zone(time: object) -> bool:
    return isinstance(time, str) and re.fullmatch(r"[\d-]{10}.[\d:.]+", time) is not None


def plain_json(value: object) -> bytes:
    """Returns JSON in which every quote starts or ends a string."""
    return _encode(value).replace(b"\\\\", b"\\u005c").replace(b'\\"', b"\\u0022")


def _plain(value: Any) -> object:
    """Converts numpy's numbers and arrays, pandas' times, and mappings and sequences other than dicts and lists."""
    if hasattr(value, "tolist") and not isinstance(value, np.timedelta64):  # which gives a count of its own unit
        return value.tolist()
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Iterable):
        return dict(value) if isinstance(value, Mapping) else list(value)
    raise TypeError(f"it holds a {type(value).__name__}")


_encode = msgspec.json.Encoder(enc_hook=_plain, decimal_format="number").encode
