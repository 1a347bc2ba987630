"""Features as bytes: a 32-bit key and a 32-bit float each.

An impression's features are those of its context, then those of each candidate. A candidate's
first feature is its id, whose key is marked, so the bytes need no lengths. The hash is part of
the stored format.
"""

import math
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from xxhash import xxh32_intdigest

from longplay.schemas.columns import Floats, Ints, Objects

MAGNITUDE = 1
"""Set in the key of a number, which needs scaling. A category's value is 1."""
_CANDIDATE = 2
_LARGEST = 3e38

FEATURE_BYTES = 8
_pack = struct.Struct("<If").pack


def _key(text: str) -> int:
    return xxh32_intdigest(text.encode()) & ~(MAGNITUDE | _CANDIDATE)


def hash_features(features: Mapping[str, object]) -> bytes:
    """Sorted by name, so that the order in which a producer wrote them changes no sum."""
    packed = []
    for name, value in sorted(features.items()):
        if isinstance(value, str):
            packed.append(_pack(_key(f"{name}\0{value}"), 1))
        elif isinstance(value, bool):
            packed.append(_pack(_key(f"{name}\0{str(value).lower()}"), 1))
        elif isinstance(value, list):
            packed.extend(_pack(_key(f"{name}\0{member}"), 1) for member in sorted(set(value)))
        elif isinstance(value, float | int) and math.isfinite(value):
            packed.append(_pack(_key(name) | MAGNITUDE, min(max(value, -_LARGEST), _LARGEST)))
    return b"".join(packed)


def hash_candidate(item: str, features: Mapping[str, object]) -> bytes:
    return _pack(_key(f"\0item\0{item}") | _CANDIDATE, 1) + hash_features(features)


def hash_position(position: int) -> bytes:
    """A category of the context, so that a model does not credit an item with its place on the page."""
    return _pack(_key(f"\0position\0{position}"), 1)


class FeatureBatch(NamedTuple):
    """The features of some impressions, as arrays for the kernels."""

    keys: npt.NDArray[np.uint32]
    values: Floats
    context: Ints
    """Where each impression's context starts. It stops where its first candidate starts."""
    first: Ints
    """The number of each impression's first candidate, and at the end the number of candidates."""
    start: Ints
    """Where each candidate's features start."""
    stop: Ints

    @classmethod
    def of(cls, impressions: Sequence[bytes] | Objects) -> "FeatureBatch":
        entries = np.frombuffer(b"".join(impressions), [("key", "<u4"), ("value", "<f4")])
        edges = np.cumsum([0, *map(len, impressions)]) // FEATURE_BYTES
        keys = entries["key"].copy()
        start = np.flatnonzero((keys & _CANDIDATE) != 0)
        first = np.searchsorted(start, edges)
        stop = np.append(start[1:], 0)
        stop[first[1:] - 1] = edges[1:]
        return cls(keys, entries["value"].astype(float), edges[:-1], first, start, stop)

    def only(self, chosen: Ints) -> "FeatureBatch":
        """Each impression with its chosen candidate alone."""
        candidate = self.first[:-1] + chosen
        starts = np.column_stack([self.context, self.start[candidate]]).ravel()
        sizes = np.column_stack([self.start[self.first[:-1]], self.stop[candidate]]).ravel() - starts
        stops = np.cumsum(sizes)
        kept = np.repeat(starts - (stops - sizes), sizes) + np.arange(stops[-1])
        context, start, stop = (stops - sizes)[::2].copy(), stops[::2].copy(), stops[1::2].copy()
        return FeatureBatch(self.keys[kept], self.values[kept], context, np.arange(len(chosen) + 1), start, stop)
