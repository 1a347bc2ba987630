"""Features as bytes: a 32-bit key and a 32-bit float each.

An impression's features are those of its context, then those of each candidate. A candidate's
first feature is its id, whose key is marked, so the bytes need no lengths. The hash is part of
the stored format.
"""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from longplay.features.scan import CANDIDATE, NOT_PLAIN, scan_one
from longplay.features.vectors import with_vectors
from longplay.kernels.compiling import eight_bytes, kernel
from longplay.schemas.columns import Floats, Ints, Objects, lengths
from longplay.schemas.events import LARGEST_FEATURE, MAX_FEATURES, Vectors, is_vector, plain_json

FEATURE_BYTES = 8
_ALL = slice(None)
Keys = npt.NDArray[np.uint32]


def hash_features(features: Mapping[str, object]) -> bytes:
    return _hashed(_plain(features), [], [_vectors(features)])


def hash_candidate(item: str, features: Mapping[str, object]) -> bytes:
    return _hashed(None, [{"id": item, "features": _plain(features)}], [{}, _vectors(features)])


@lru_cache(1024)
def hash_position(position: int) -> bytes:
    """A category of the context, so that a model does not credit an item with its place on the page."""
    return hash_features({"\0position": str(position)})


def shown_only(features: bytes, chosen: int) -> tuple[bytes, int]:
    """An impression's features without the other candidates, and how many candidates they held."""
    context_stop, start, stop, count = _find_candidate(features, chosen)
    return features[:context_stop] + features[start:stop], count


def without_candidate(features: bytes, place: int) -> bytes:
    _, start, stop, _ = _find_candidate(features, place)
    return features[:start] + features[stop:]


@kernel
def _find_candidate(features: bytes, chosen: int) -> tuple[int, int, int, int]:
    context_stop = 0
    start = 0
    stop = len(features)
    count = 0
    for at in range(0, len(features), FEATURE_BYTES):
        if features[at] & CANDIDATE:
            context_stop = at if count == 0 else context_stop
            start = at if count == chosen else start
            stop = at if count == chosen + 1 else stop
            count += 1
    return context_stop, start, stop, count


def _plain(features: Mapping[str, object]) -> dict[str, object]:
    numbers = {name: value for name, value in features.items() if isinstance(value, float | int)}
    return {
        name: value for name, value in features.items() if isinstance(value, str | list) and not is_vector(value)
    } | {
        name: value if isinstance(value, bool) else min(max(float(value), -LARGEST_FEATURE), LARGEST_FEATURE)
        for name, value in numbers.items()
        if math.isfinite(value)
    }


def _vectors(features: Mapping[str, Any]) -> Vectors:
    return {name: value for name, value in features.items() if is_vector(value)}


def _hashed(context: object, candidates: object, vectors: list[Vectors]) -> bytes:
    return hash_plain(plain_json(context), plain_json(candidates), vectors)


def hash_plain(context: bytes, candidates: bytes, vectors: Sequence[Vectors]) -> bytes:
    """JSON in the plain form, and apart from it the vectors of the context and of each candidate, if there are any."""
    _, scanned = scan_one(context, candidates, b'""', True)
    stop, place, _, _ = scanned.rows[0].tolist()
    if place == NOT_PLAIN:
        raise ValueError(f"there are over {MAX_FEATURES} features in a set, or a list holds more than strings")
    features = scanned.features[:stop].tobytes()
    return with_vectors(features, vectors[0], vectors[1:]) if any(vectors) else features


class FeatureBatch(NamedTuple):
    """The features of some impressions, as arrays for the kernels."""

    keys: Keys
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
        data = b"".join(impressions)
        sizes = lengths(impressions)
        keys = np.empty(size := len(data) // FEATURE_BYTES, np.uint32)
        values = np.empty(size)
        context = np.empty(len(sizes), np.int64)
        first = np.empty(len(sizes) + 1, np.int64)
        start = np.empty(size + 1, np.int64)
        stop = np.empty(size + 1, np.int64)
        count = unpack_into(data, sizes, keys, values, context, first, start, stop)
        return cls(keys=keys, values=values, context=context, first=first, start=start[:count], stop=stop[:count])

    def only(self, chosen: Ints, rows: Ints | slice = _ALL) -> "FeatureBatch":
        """The impressions in `rows`, each with its chosen candidate alone."""
        first = self.first[:-1][rows]
        starts = np.column_stack([self.context[rows], self.start[first + chosen]]).ravel()
        sizes = np.column_stack([self.start[first], self.stop[first + chosen]]).ravel() - starts
        stops = np.cumsum(sizes)
        taken = np.repeat(starts - stops + sizes, sizes) + np.arange(sizes.sum())
        context = (stops - sizes)[::2].copy()
        start = stops[::2].copy()
        stop = stops[1::2].copy()
        return FeatureBatch(
            keys=self.keys[taken],
            values=self.values[taken],
            context=context,
            first=np.arange(len(chosen) + 1),
            start=start,
            stop=stop,
        )


@kernel
def unpack_into(
    data: bytes,
    sizes: Ints,
    keys: Keys,
    values: Floats,
    context: Ints,
    first: Ints,
    start: Ints,
    stop: Ints,
) -> int:
    """Fills the fields of a `FeatureBatch`. `sizes` are each impression's bytes. Returns the number of candidates."""
    for n in range(len(keys)):
        word = eight_bytes(data, FEATURE_BYTES * n)
        keys[n], values[n] = word, np.uint32(word >> np.uint64(32)).view(np.float32)
    end = 0
    count = 0
    first[0] = 0
    for impression in range(len(sizes)):
        context[impression] = end
        end = end + sizes[impression] // FEATURE_BYTES
        for n in range(context[impression], end):
            start[np.uint64(count)] = n  # which the next overwrites, unless a candidate starts here
            count += keys[np.uint64(n)] & CANDIDATE != 0
        for candidate in range(first[impression], count):
            stop[candidate] = start[candidate + 1] if candidate + 1 < count else end
        first[impression + 1] = count
    return count
