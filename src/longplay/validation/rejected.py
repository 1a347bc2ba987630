"""An event that cannot be decoded is rejected, with a message that says what is wrong with it."""

import json
import math
import re
from collections.abc import Callable
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import islice
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec import Raw

from longplay.schemas import events
from longplay.schemas.events import RULES
from longplay.schemas.results import Cause, DeadLetter

T = TypeVar("T")

UNEXPECTED = "longplay failed to check this event"
"""How the message starts when validation itself raises. That is a bug, and the fuzzer looks for it."""
SHALLOW_BYTES = 2 * events.MAX_NESTING
"""What is nested too deep has more bytes than this."""
_LONGEST_NUMBER = 308
"""The digits of the longest integer that is sure to fit a float."""


class Rejected(Exception):
    def __init__(self, cause: Cause, field: str | None, message: str) -> None:
        super().__init__(message)
        self.cause = cause
        self.field = field

    def letter(self, value: bytes | None) -> DeadLetter:
        return DeadLetter(self.cause, self.field, str(self), value_base64=value and value[: events.MAX_EVENT_BYTES])


def check_size(value: bytes) -> None:
    if len(value) > events.MAX_EVENT_BYTES:
        message = f"The event has {len(value)} bytes, and the limit is {events.MAX_EVENT_BYTES}. Send less in it."
        raise Rejected("too_large", None, message)


def checked(read: Callable[[bytes, int], T], value: bytes, stamp_ms: int) -> T:
    """Returns what `read` gives. Whatever it raises becomes `Rejected`, so that no one event can stop its reader.

    `read` must call `check_nesting` unless it knows better.
    """
    check_size(value)
    value = without_prefix(value)
    try:
        try:
            return read(value, stamp_ms)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return _read_again(read, value, stamp_ms)
    except Rejected:
        raise
    except Exception as error:
        raise unexpected(error) from error


def without_prefix(value: bytes) -> bytes:
    """Drops a schema registry's magic byte and schema id, if the record starts with those."""
    return value[5:] if value[:1] == b"\0" else value


def unexpected(error: Exception) -> Rejected:
    message = f"{UNEXPECTED}: {repr(error)[:300]}. Look for an unusual value in it, and report this as a bug."
    return Rejected("invalid_json", None, message)


def _read_again(read: Callable[[bytes, int], T], value: bytes, stamp_ms: int) -> T:
    """Reads the event as strict JSON, or says why it cannot be read."""
    check_nesting(value)
    value = _finite(value)
    try:
        return read(value, stamp_ms)
    except msgspec.ValidationError as error:
        raise _explained(error, value) from None


def check_nesting(value: bytes) -> None:
    if len(value) <= events.MAX_NESTING:  # too short to hold more brackets than that
        return
    brackets = len(value) - len(value.replace(b"{", b"").replace(b"[", b""))
    if brackets > events.MAX_NESTING and _nesting(value) > events.MAX_NESTING:
        raise Rejected("too_large", None, f"The event is nested over {events.MAX_NESTING} deep. Flatten it.")


def _nesting(value: bytes) -> int:
    outside_strings = b"".join(value.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])
    text = np.frombuffer(outside_strings, np.uint8) | 0x20  # makes each square bracket a curly one
    return int(np.cumsum((text == ord("{")).astype(int) - (text == ord("}"))).max(initial=0))


def _finite(value: bytes) -> bytes:
    """Returns the event as strict JSON. Python writes NaN and Infinity, which in a feature mean "absent"."""
    event = parse_record(value)
    if not isinstance(event, dict):
        raise Rejected("invalid_json", None, f"This is {quoted(event)}, not a JSON object. Send one object an event.")
    for field in ("time", "propensity", "position", "ms_played"):
        if isinstance(event.get(field), float) and not math.isfinite(event[field]):
            raise Rejected("invalid_field", field, f"{field} is {quoted(event[field])}. {RULES[field]}")
    try:
        return msgspec.json.encode(event)
    except UnicodeEncodeError as error:
        raise _half_a_pair(event, error.object[error.start]) from None


def _half_a_pair(event: dict[str, Any], half: str) -> Rejected:
    """JSON can spell half of a surrogate pair, which is no letter and has no UTF-8."""
    name = next(pair[0] for pair in event.items() if half in json.dumps(pair, ensure_ascii=False, default=str))
    field = name if name in RULES else None
    message = f"{field or quoted(name)} holds {quoted(half)}, half of a surrogate pair. Cut text only between letters."
    return Rejected("invalid_json", field, message)


def parse_record(value: bytes) -> Any:
    """Raises `Rejected` for what is not JSON."""
    try:
        return parse_json(value)
    except ValueError as error:
        raise Rejected("invalid_json", None, f"This is not JSON in UTF-8: {error}. Send one JSON object.") from None


def parse_json(text: bytes) -> Any:
    """Parses as Python does, which takes NaN. A very long integer stays as its text, since `int` may refuse it."""
    return json.loads(text.decode(), parse_int=_integer)


def _integer(digits: str) -> int | Raw:
    return int(digits) if len(digits) <= _LONGEST_NUMBER else Raw(digits)


def check_numbers(named: object, field: str) -> None:
    """Names the feature, score or signal that no float can hold. `named` comes from `parse_json`."""
    if not isinstance(named, dict):
        return
    for name, value in named.items():
        if isinstance(value, Raw) and math.isinf(float(bytes(value))):
            digits = len(bytes(value).lstrip(b"-"))
            message = (
                f"{field} holds an integer of {digits:,} digits in {quoted(name)}, which is too large"
                f" for a number. Send at most {_LONGEST_NUMBER} digits."
            )
            raise Rejected("invalid_field", field, message)


def checked_id(value: str | int, field: str) -> str:
    text = str(value)
    if len(text) > events.MAX_ID_LENGTH:
        raise Rejected("invalid_field", field, f"{field} is {quoted(value)}. {RULES['id']}")
    return text


def _explained(error: msgspec.ValidationError, value: bytes) -> Rejected:
    if missing := re.match(r"Object missing required field `(\w+)`", str(error)):
        field = missing[1]
        return Rejected("missing_field", field, f"{field} is missing. {_hint(field, parse_json(value))}{RULES[field]}")
    found = re.search(r"`\$\.(\w+)", str(error))
    if found is None:
        return Rejected("invalid_json", None, f"This JSON cannot be read: {error}.")
    field = found[1]
    given = parse_json(value).get(found[1])
    cure = " Write a number with no quotes." if re.match(r"Expected `(float|int)\b.*got `str`", str(error)) else ""
    if field == "signals":
        check_numbers(given, field)
    if field == "propensity" and isinstance(given, float) and 0 < given < events.MIN_PROPENSITY:
        cure = f" The least that can be used is {events.MIN_PROPENSITY}."
    return Rejected("invalid_field", field, f"{field} is {quoted(given)}.{cure} {RULES[field]}")


def _hint(missing: str, event: dict[str, Any]) -> str:
    if missing in ("user", "item") and "impression" in event and "ms_played" in event:
        return "This looks like a stream end, so check its topic. "
    if missing in ("impression", "ms_played") and "user" in event and "candidates" in event:
        return "This looks like an impression, so check its topic. "
    is_of_catalogue = ("item" in event) != ("user" in event) and "time" in event
    if missing in ("id", "user", "item") and is_of_catalogue and "features" in event:
        return 'If this is a record of the catalogue, check its topic, and that it has no field "id". '
    if missing == "id" and is_of_catalogue and any(is_near(name[:50], "features") for name in islice(event, 100)):
        return 'If this is a record of the catalogue, call its field "features". '
    near = next((name for name in islice(event, 100) if name not in RULES and is_near(name[:50], missing)), None)
    return f"There is {quoted(near)}: rename it. " if near else ""


@lru_cache(1024)
def is_near(name: str, field: str) -> bool:
    """Returns whether a name looks like a misspelling of a field's.

    >>> [is_near(name, "user") for name in ("userId", "User", "users", "user_agent", "source")]
    [True, True, True, False, False]
    """
    return SequenceMatcher(None, _stem(name), _stem(field)).ratio() >= 0.87


def _stem(name: str) -> str:
    letters = re.sub(r"[\W_]", "", name.lower())
    return re.sub(r"(?<=.)id$", "", letters)


def out_of_range(kind: str, value: object) -> str:
    """This text stands for a value that Python cannot hold. It is refused only where a time or a number is needed."""
    return f"{kind} {value}, which is out of range"


def quoted(value: Any) -> str:
    text = json.dumps(value, default=_writable)
    return text if len(text) <= 100 else text[:97] + "..."


def _writable(value: object) -> object:
    return int(bytes(value)[:_LONGEST_NUMBER]) if isinstance(value, Raw) else str(value)
