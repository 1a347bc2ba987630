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

from longplay.features.scan import CANDIDATE, NOT_PLAIN, scan
from longplay.features.vectors import with_vectors
from longplay.kernel import kernel
from longplay.schemas.columns import Floats, Ints, Objects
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


@kernel
def _find_candidate(features: bytes, chosen: int) -> tuple[int, int, int, int]:
    context_stop, start, stop, count = 0, 0, len(features), 0
    for at in range(0, len(features), FEATURE_BYTES):
        if features[at] & CANDIDATE:
            context_stop = at if count == 0 else context_stop
            start, stop = at if count == chosen else start, at if count == chosen + 1 else stop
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
    features, _, place, _ = scan(context, candidates, b'""', True)
    if place == NOT_PLAIN:
        raise ValueError(f"there are over {MAX_FEATURES} features in a set, or a list holds more than strings")
    return with_vectors(features.tobytes(), vectors[0], vectors[1:]) if any(vectors) else features.tobytes()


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
        sizes = np.fromiter(map(len, impressions), np.int64, len(impressions)) // FEATURE_BYTES
        return cls(*_unpack(b"".join(impressions), sizes))

    def only(self, chosen: Ints, rows: Ints | slice = _ALL) -> "FeatureBatch":
        """The impressions in `rows`, each with its chosen candidate alone."""
        first = self.first[:-1][rows]
        spans = self.context[rows], self.start[first], self.start[first + chosen], self.stop[first + chosen]
        keys, values, context, start, stop = _copy_spans(self.keys, self.values, np.column_stack(spans))
        return FeatureBatch(keys, values, context, np.arange(len(chosen) + 1), start, stop)


@kernel
def _copy_spans(keys: Keys, values: Floats, spans: Ints) -> tuple[Keys, Floats, Ints, Ints, Ints]:
    """Each row of `spans` says where a context starts and stops, and then where a candidate does."""
    size, end = np.sum(spans[:, 1] - spans[:, 0] + spans[:, 3] - spans[:, 2]), 0
    new_keys, new_values, edges = np.empty(size, np.uint32), np.empty(size), np.empty((3, len(spans)), np.int64)
    for row in range(len(spans)):
        for side in range(2):
            edges[side, row] = end
            for n in range(spans[row, 2 * side], spans[row, 2 * side + 1]):
                new_keys[end], new_values[end], end = keys[n], values[n], end + 1
        edges[2, row] = end
    return new_keys, new_values, edges[0], edges[1], edges[2]


@kernel
def _unpack(entries: bytes, sizes: Ints) -> tuple[Keys, Floats, Ints, Ints, Ints, Ints]:
    words = np.frombuffer(entries, np.uint32)
    keys, singles, count = np.empty(len(words) // 2, np.uint32), words.view(np.float32), 0
    values, context, first = np.empty(len(keys)), np.empty(len(sizes), np.int64), np.zeros(len(sizes) + 1, np.int64)
    for n in range(len(keys)):
        keys[n], values[n] = words[2 * n], singles[2 * n + 1]
        count += keys[n] & CANDIDATE != 0
    start, stop, end, count = np.empty(count, np.int64), np.empty(count, np.int64), 0, 0
    for impression, size in enumerate(sizes):
        context[impression], end = end, end + size
        for n in range(end - size, end):
            if keys[n] & CANDIDATE:
                if count > first[impression]:
                    stop[count - 1] = n
                start[count], stop[count], count = n, end, count + 1
        first[impression + 1] = count
    return keys, values, context, first, start, stop
