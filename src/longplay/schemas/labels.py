"""Ids and the values of features, as text that is short enough to show."""

import msgspec
from xxhash import xxh3_64_hexdigest

NONE = "(none)"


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
    """
    >>> value_label(3.0), value_label(["pop", "folk"]), value_label(None)
    ('3', 'folk, pop', '(none)')
    """
    if isinstance(value, list):
        value = ", ".join(sorted(set(value)))
    if value is None or value == "":
        return NONE
    return shortened(value if isinstance(value, str) else msgspec.json.encode(value).decode().removesuffix(".0"), 64)
