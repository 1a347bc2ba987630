"""The value of a feature as groupings and segments need it: a key to compare, and a short label to show."""

import struct

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

NONE = "(none)"
ABSENT = -1
"""The key of a feature that has no value."""
_ZERO_KEY = 2**62


class FeatureValue(Struct, frozen=True, array_like=True, gc=False):
    key: int
    """A number's key is 0 or more, and keeps its order. A category's is a hash below `ABSENT`."""
    label: str

    @classmethod
    def of(cls, value: object) -> "FeatureValue":
        return cls(key=_key(value), label=value_label(value))


def _key(value: object) -> int:
    if value is None or value == []:
        return ABSENT
    if isinstance(value, bool):
        value = str(value).lower()
    if isinstance(value, float | int):
        [size] = struct.unpack("<q", struct.pack("<d", abs(value)))
        return int(_ZERO_KEY + (size >> 1 if value > 0 else -(size >> 1)))
    members = value if isinstance(value, list) else [value]
    return ABSENT - 1 - (xxh3_64_intdigest(msgspec.json.encode(sorted(set(members)))) >> 2)


def number_label(key: int) -> str:
    """Returns the number that has this key, as text.

    >>> [number_label(FeatureValue.of(number).key) for number in (-2.5, 0, 1999)]
    ['-2.5', '0', '1999']
    """
    [size] = struct.unpack("<d", struct.pack("<q", abs(int(key) - _ZERO_KEY) << 1))
    return f"{size if key >= _ZERO_KEY else -size:.10g}"


def shortened(text: str, longest: int) -> str:
    """Keeps both ends and adds a hash, so that texts that differ anywhere still read differently.

    >>> shortened("short", 20), shortened("spotify:playlist:37i9dQZF1DX", 20)[:13]
    ('short', 'spotify…F1DX ')
    """
    if len(text) <= longest:
        return text
    mark = f" #{xxh3_64_hexdigest(text.encode())[:6]}"
    room = longest - len(mark) - 1
    return f"{text[: room - room * 2 // 5]}…{text[-(room * 2 // 5) :]}{mark}"


def value_label(value: object) -> str:
    """Returns the value of a feature as text.

    >>> value_label(3.0), value_label(["pop", "folk"]), value_label(None)
    ('3', 'folk, pop', '(none)')
    """
    if isinstance(value, list):
        value = ", ".join(sorted(set(value)))
    if value is None or value == "":
        return NONE
    text = value if isinstance(value, str) else msgspec.json.encode(value).decode().removesuffix(".0")
    return shortened(text, 64)
