"""Reads and writes the JSON of records. msgspec does it wherever that means the same as Python's slower `json`."""

import json
import math
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import chain
from typing import Any

import msgspec
from msgspec import Raw

from longplay.decoding.declared_defaults import DeclaredDefault
from longplay.schemas.events import MAX_EVENT_BYTES
from longplay.validation.rejected import check_nesting, parse_record

_SCALARS = {str, int, float, bool, type(None)}
_JSON_TYPES = _SCALARS | {dict, list}
_SURELY_SHORT_BYTES = MAX_EVENT_BYTES // 6
"""An event's size is that of its standard JSON, which has at most six bytes for each of msgspec's."""
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"000000000")
_LONG_NUMBER = b"0" * 300


def parse(text: bytes) -> Any:
    """Raises `Rejected` for what is not JSON. It takes NaN, and leaves a very long integer as its text."""
    check_nesting(text)
    if _LONG_NUMBER not in text.translate(_DIGITS_AS_ZEROS):
        with suppress(ValueError):
            return msgspec.json.decode(text)
    return parse_record(text)


def standard_json(record: dict[str, Any]) -> bytes:
    """The standard encoder keeps a NaN for validation to see, and leaves all types that JSON lacks to `_plain`."""
    return json.dumps(record, default=_plain).encode()


def event_json(event: dict[str, Any]) -> bytes:
    """Returns JSON that means to validation what `standard_json` would.

    msgspec writes a NaN as null. Validation reads it as that too, unless it is a field of the event itself.

    >>> event_json({"time": 5, "context": {"age": math.nan}}), event_json({"time": math.nan})
    (b'{"time":5,"context":{"age":null}}', b'{"time": NaN}')
    """
    if isinstance(event.get("time"), datetime):
        event = event | {"time": _plain(event["time"])}
    has_nan = any(type(value) is float and not math.isfinite(value) for value in event.values())
    if not has_nan and _has_only_json_types(event.values()):
        with suppress(UnicodeEncodeError):  # half of a surrogate pair
            text = msgspec.json.encode(event)
            if len(text) <= _SURELY_SHORT_BYTES:
                return text
    return standard_json(event)


def _has_only_json_types(values: Iterable[Any]) -> bool:
    """It looks at one level of nesting at a time, so that most values take no step of Python."""
    while True:
        types = set(map(type, values))
        if types <= _SCALARS:
            return True
        if not types <= _JSON_TYPES:
            return False
        inner = [each.values() if type(each) is dict else each for each in values if type(each) not in _SCALARS]
        values = list(chain.from_iterable(inner))


def _plain(value: object) -> object:
    """Converts what JSON lacks: the logical types of Avro, and the defaults and well-known types of Protobuf."""
    if isinstance(value, DeclaredDefault):
        return value.value
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return value / timedelta(milliseconds=1)
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    if isinstance(value, Raw):
        raise ValueError("an integer of hundreds of digits")
    return value.hex() if isinstance(value, bytes) else str(value)
