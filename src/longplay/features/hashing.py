"""Hashes features that are Python values, and unpacks hashed ones into the arrays that models read.

An impression's features are those of its context, then those of each candidate. A candidate's first feature is its id,
whose key is marked, so the words need no lengths. `features.scan` has their layout, which is part of the stored format.
"""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from longplay.features.scan import CANDIDATE, MAGNITUDE, NOT_PLAIN, PLACE, STOP, scan_one
from longplay.features.vectors import with_vectors
from longplay.kernels.compiling import eight_bytes, kernel
from longplay.schemas.columns import Floats, Ints, Objects, Words, lengths, offsets_of
from longplay.schemas.events import LARGEST_FEATURE, MAX_FEATURES, Vectors, is_vector, plain_json
from longplay.schemas.impressions import CandidateSets, Impressions
from longplay.schemas.lists import WORD_BYTES, WordLists, indexes_in, spans_of
from longplay.schemas.packed import Examples

_ALL = slice(None)
Keys = npt.NDArray[np.uint32]


def hash_features(features: Mapping[str, object]) -> bytes:
    return _hashed(_plain(features), [], [_vectors(features)])


def hash_candidate(item: str, features: Mapping[str, object]) -> bytes:
    return _hashed(None, [{"id": item, "features": _plain(features)}], [{}, _vectors(features)])


@lru_cache(1024)
def hash_position(position: int) -> bytes:
    """The position is a category of the context, so that a model does not credit an item with its place on the page."""
    return hash_features({"\0position": str(position)})


def with_positions(sets: CandidateSets, position: Ints) -> WordLists:
    """Returns each impression's features, which are its position, if it has one, and then its candidate set."""
    features = sets.features[sets.number]
    is_placed = position >= 0
    if not is_placed.any():
        return features
    slots, slot_of = np.unique(position[is_placed], return_inverse=True)
    hashed = np.frombuffer(b"".join(map(hash_position, slots.tolist())), np.uint64)
    words = np.insert(features.words, features.offsets[:-1][is_placed], hashed[slot_of])
    return WordLists(words=words, offsets=features.offsets + offsets_of(is_placed))


class ShownOnly(NamedTuple):
    features: WordLists
    """Each impression's context and its shown candidate."""
    candidates: Ints
    """How many candidates each had."""


def shown_only(features: WordLists, chosen: Ints) -> ShownOnly:
    """Leaves out the candidates that were not shown. `features` has a row for each impression."""
    starts = np.empty(2 * len(chosen), np.int64)
    stops = np.empty(2 * len(chosen), np.int64)
    candidates = np.empty(len(chosen), np.int64)
    _find_shown(features.words, features.offsets, np.ascontiguousarray(chosen), starts, stops, candidates)
    offsets = offsets_of(stops - starts)[::2].copy()
    return ShownOnly(WordLists(words=spans_of(features.words, starts, stops), offsets=offsets), candidates)


@kernel
def _find_shown(words: Words, offsets: Ints, chosen: Ints, starts: Ints, stops: Ints, candidates: Ints) -> None:
    """Fills in two spans for each row: its context, and its chosen candidate."""
    for row in range(len(chosen)):
        context = 2 * row
        shown = context + 1
        starts[context] = offsets[row]
        stops[shown] = offsets[row + 1]
        count = 0
        for at in range(offsets[row], offsets[row + 1]):
            if words[np.uint64(at)] & np.uint64(CANDIDATE):
                if count == 0:
                    stops[context] = at
                if count == chosen[row]:
                    starts[shown] = at
                if count == chosen[row] + 1:
                    stops[shown] = at
                count += 1
        candidates[row] = count


def without_candidate(features: bytes, place: int) -> bytes:
    start, stop = _find_candidate(features, place)
    return features[:start] + features[stop:]


@kernel
def _find_candidate(features: bytes, place: int) -> tuple[int, int]:
    start = 0
    count = 0
    for at in range(0, len(features), WORD_BYTES):
        if features[at] & CANDIDATE:
            if count == place:
                start = at
            elif count > place:
                return start, at
            count += 1
    return start, len(features)


def _plain(features: Mapping[str, object]) -> dict[str, object]:
    """Returns the features that the scanner reads, with numbers in range. NaN and infinity mean that there is none."""
    plain: dict[str, object] = {}
    for name, value in features.items():
        if isinstance(value, str | bool | list) and not is_vector(value):
            plain[name] = value
        elif isinstance(value, float | int) and math.isfinite(value):
            plain[name] = min(max(float(value), -LARGEST_FEATURE), LARGEST_FEATURE)
    return plain


def _vectors(features: Mapping[str, Any]) -> Vectors:
    return {name: value for name, value in features.items() if is_vector(value)}


def _hashed(context: object, candidates: object, vectors: list[Vectors]) -> bytes:
    return hash_plain(plain_json(context), plain_json(candidates), vectors)


def hash_plain(context: bytes, candidates: bytes, vectors: Sequence[Vectors]) -> bytes:
    """Hashes JSON in the plain form. `vectors` are those of the context and of each candidate, if there are any."""
    _, scanned = scan_one(context, candidates, b'""', True)
    if scanned.rows[0, PLACE] == NOT_PLAIN:
        raise ValueError(f"there are over {MAX_FEATURES} features in a set, or a list holds more than strings")
    features = scanned.features[: scanned.rows[0, STOP]].tobytes()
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
        return cls._unpacked(b"".join(impressions), lengths(impressions))

    @classmethod
    def of_lists(cls, features: WordLists) -> "FeatureBatch":
        return cls._unpacked(features.words.tobytes(), features.sizes * WORD_BYTES)

    @classmethod
    def of_rows(cls, rows: Impressions | Examples) -> "FeatureBatch":
        return cls.of_lists(with_positions(rows.candidate_sets, rows.position))

    @classmethod
    def _unpacked(cls, data: bytes, sizes: Ints) -> "FeatureBatch":
        size = len(data) // WORD_BYTES
        keys = np.empty(size, np.uint32)
        values = np.empty(size)
        context = np.empty(len(sizes), np.int64)
        first = np.empty(len(sizes) + 1, np.int64)
        start = np.empty(size + 1, np.int64)
        stop = np.empty(size + 1, np.int64)
        count = unpack_into(data, sizes, keys, values, context, first, start, stop)
        return cls(keys=keys, values=values, context=context, first=first, start=start[:count], stop=stop[:count])

    def only(self, chosen: Ints, rows: Ints | slice = _ALL) -> "FeatureBatch":
        """Returns the impressions in `rows`, each with its chosen candidate alone."""
        first = self.first[:-1][rows]
        # Each impression gives two spans: its context, and its chosen candidate.
        starts = np.column_stack([self.context[rows], self.start[first + chosen]]).ravel()
        stops = np.column_stack([self.start[first], self.stop[first + chosen]]).ravel()
        kept = indexes_in(starts, stops)
        offsets = offsets_of(stops - starts)
        return FeatureBatch(
            keys=self.keys[kept],
            values=self.values[kept],
            context=offsets[:-1:2].copy(),
            first=np.arange(len(chosen) + 1),
            start=offsets[1::2].copy(),
            stop=offsets[2::2].copy(),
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
        word = eight_bytes(data, WORD_BYTES * n)
        number = np.uint32(word >> np.uint64(32)).view(np.float32)
        keys[n] = word
        values[n] = number if word & np.uint64(MAGNITUDE) else np.float32(1)
    end = 0
    count = 0
    first[0] = 0
    for impression in range(len(sizes)):
        context[impression] = end
        end = end + sizes[impression] // WORD_BYTES
        for n in range(context[impression], end):
            start[np.uint64(count)] = n  # which the next overwrites, unless a candidate starts here
            count += keys[np.uint64(n)] & CANDIDATE != 0
        for candidate in range(first[impression], count):
            stop[candidate] = start[candidate + 1] if candidate + 1 < count else end
        first[impression + 1] = count
    return count
