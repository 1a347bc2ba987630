"""Lists of numbers as features. Each dimension is a magnitude, whose key is part of the stored format.

A vector that the context and a candidate have under one name gives the candidate their dot product. The context's is
then left out, since a model would cross each of its dimensions with each of the candidate's.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
from xxhash import xxh3_64_intdigest

from longplay.features.scan import CANDIDATE, MAGNITUDE
from longplay.schemas.columns import Array, Words
from longplay.schemas.events import LARGEST_FEATURE, Vectors

_ENTRY = np.dtype([("key", "<u4"), ("value", "<f4")])
_MIX = np.uint64(0x9E3779B97F4A7C15)


def dot_product(first: Sequence[float], second: Sequence[float]) -> float:
    return float(_clipped(_clipped(first) @ _clipped(second)))


def with_vectors(hashed: bytes, context: Vectors, candidates: Sequence[Vectors]) -> bytes:
    """Adds the vectors of each set to its other features."""
    starts = (np.flatnonzero(np.frombuffer(hashed, _ENTRY)["key"] & CANDIDATE) * _ENTRY.itemsize).tolist()
    paired = {name for own in candidates for name in own}
    sets = [_entries({name: vector for name, vector in context.items() if name not in paired}, {})]
    sets += [_entries(own, context) for own in candidates]
    spans = zip([0, *starts], [*starts, len(hashed)], sets, strict=True)
    return b"".join(hashed[start:stop] + added for start, stop, added in spans)


def _entries(vectors: Vectors, context: Mapping[str, Sequence[float]]) -> bytes:
    parts = []
    for name, vector in sorted(vectors.items()):
        entries = np.empty(len(vector) + 1, _ENTRY)
        entries["key"] = vector_keys(name, len(vector))
        entries["value"][1:] = _clipped(vector)
        if name in context:
            entries["value"][0] = dot_product(context[name], vector)
        else:
            entries = entries[1:]
        parts.append(entries.tobytes())
    return b"".join(parts)


def vector_words(name: str, vectors: Sequence[Sequence[float]]) -> Words:
    """Returns a row of words for each of some vectors that have one name and one length."""
    entries = np.empty((len(vectors), len(vectors[0])), _ENTRY)
    entries["key"] = vector_keys(name, len(vectors[0]))[1:]
    entries["value"] = _clipped(np.array(vectors, float))
    return entries.view(np.uint64)


@lru_cache(256)
def vector_keys(name: str, size: int) -> Array:
    """Returns the key of the dot product, and then one for each dimension."""
    mixed = (np.arange(size + 1, dtype=np.uint64) * _MIX + np.uint64(xxh3_64_intdigest(name.encode()))) * _MIX
    keys = ((mixed ^ mixed >> np.uint64(32)) * _MIX >> np.uint64(32)).astype(np.uint32)
    return keys & ~np.uint32(CANDIDATE) | np.uint32(MAGNITUDE)


def _clipped(values: Sequence[float] | Array) -> Array:
    return np.asarray(np.clip(np.asarray(values, float), -LARGEST_FEATURE, LARGEST_FEATURE))
