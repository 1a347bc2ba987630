"""A plain twin of the compiled reader of features. It starts from what Python's own JSON parser gives."""

import json
import math
import struct

START, PRIME, MIX, WORD = 0xCBF29CE484222325, 0x100000001B3, 0x9E3779B97F4A7C15, 2**64 - 1
ESCAPES = {'"': r"\u0022", "\\": r"\u005c"}


def hashed(text, state):
    """FNV-1a over the string as JSON has it, and then one more mix."""
    written = (ESCAPES.get(letter) or json.dumps(letter, ensure_ascii=False)[1:-1] for letter in text)
    for byte in "".join(written).encode():
        state = (state ^ byte) * PRIME & WORD
    return (state ^ state >> 32) * MIX & WORD


def plain_set(features):
    found = {}
    for name, value in (features or {}).items():
        named = hashed(name, START)
        if isinstance(value, bool):
            value = json.dumps(value)
        for category in [value] if isinstance(value, str) else value if isinstance(value, list) else []:
            found[named >> 32, hashed(category, named) >> 32 & ~3] = 1
        if isinstance(value, int | float) and math.isfinite(value):
            found[named >> 32, named >> 32 & ~3 | 1] = min(max(value, -3e38), 3e38) + 0
    return b"".join(struct.pack("<If", key, value) for (_, key), value in sorted(found.items()))


def plain(event):
    return plain_set(event.get("context")) + b"".join(
        struct.pack("<If", hashed(str(each["id"]), MIX) >> 32 & ~3 | 2, 1) + plain_set(each.get("features"))
        for each in event["candidates"]
    )
