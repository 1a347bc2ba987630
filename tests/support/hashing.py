"""A plain twin of the compiled reader of features. It starts from what Python's own JSON parser gives."""

import json
import math
import struct

from xxhash import xxh3_64_intdigest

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
        if is_vector(value):
            continue
        for category in [value] if isinstance(value, str) else value if isinstance(value, list) else []:
            found[named >> 32, hashed(category, named) >> 32 & ~3] = struct.pack("<I", named >> 32 & ~3 | 1)
        if isinstance(value, int | float) and math.isfinite(value):
            found[named >> 32, named >> 32 & ~3 | 1] = struct.pack("<f", min(max(value, -3e38), 3e38) + 0)
    return b"".join(struct.pack("<I", key) + upper for (_, key), upper in sorted(found.items()))


def is_vector(value):
    return isinstance(value, list) and any(not isinstance(member, str) for member in value)


def clipped(value):
    return min(max(value, -3e38), 3e38)


def plain_vectors(features, context):
    found = b""
    for name, vector in sorted(pair for pair in (features or {}).items() if is_vector(pair[1])):
        values = dict(enumerate(map(clipped, vector), 1))
        if is_vector(context.get(name)):
            values = {
                0: clipped(sum(clipped(a) * clipped(b) for a, b in zip(context[name], vector, strict=True)))
            } | values
        for place, value in values.items():
            state = (place * MIX + xxh3_64_intdigest(name.encode())) * MIX & WORD
            found += struct.pack("<If", ((state ^ state >> 32) * MIX & WORD) >> 32 & ~3 | 1, value + 0)
    return found


def plain(event):
    context, sets = event.get("context") or {}, [each.get("features") or {} for each in event["candidates"]]
    unpaired = {name: value for name, value in context.items() if not any(is_vector(own.get(name)) for own in sets)}
    found = plain_set(context) + plain_vectors(unpaired, {})
    for each, own in zip(event["candidates"], sets, strict=True):
        id_hash = hashed(str(each["id"]), MIX)
        id = struct.pack("<II", id_hash >> 32 & ~3 | 2, id_hash % 2**32)
        found += id + plain_set(own) + plain_vectors(own, context)
    return found
