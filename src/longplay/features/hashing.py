"""Hashes features that are JSON text or Python values, and picks parts out of hashed ones.

An impression's features are those of its context, then those of each candidate. A candidate's first feature is its id,
whose key is marked, so the words need no lengths. `features.scan` has their layout, which is part of the stored format.
"""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from longplay.features.scan import CANDIDATE, NOT_PLAIN, PADDING, PLACE, STOP, Scanned, scan
from longplay.features.vectors import with_vectors
from longplay.kernels.compiling import kernel
from longplay.schemas.columns import Array, Ints, Words, offsets_of
from longplay.schemas.events import MAX_FEATURES, clipped_feature, is_vector, plain_json
from longplay.schemas.impressions import CandidateSets
from longplay.schemas.lists import WORD_BYTES, WordLists, spans_of


def scan_rows(text: bytes, starts: Ints, trusted: bool) -> Scanned:
    """Does what `scan` does, and then reads the vectors."""
    scanned = scan(text, starts, trusted)
    return with_vectors(text, scanned, trusted) if scanned.has_marks else scanned


def scan_one(context: bytes, candidates: bytes, item: bytes, trusted: bool) -> tuple[bytes, Scanned]:
    """Returns the text that was scanned, and what was found in it."""
    text = b"".join((context, candidates, item, PADDING))
    return text, scan_rows(text, np.array(((0, len(context), len(context) + len(candidates)),)), trusted)


def scan_pairs(texts: list[bytes]) -> Scanned:
    """Scans each of some contexts with its list of candidates, which come in turn. No item is looked for."""
    *starts, end = accumulate(map(len, texts), initial=0)
    rows = np.array([starts[::2], starts[1::2], [end] * (len(texts) // 2)]).T.copy()
    return scan_rows(b"".join([*texts, b'""', PADDING]), rows, trusted=False)


def hash_features(features: Mapping[str, object]) -> bytes:
    return hash_plain(plain_json(_plain(features)), b"[]")


def hash_candidate(item: str, features: Mapping[str, object]) -> bytes:
    return hash_plain(b"null", plain_json([{"id": item, "features": _plain(features)}]))


@lru_cache(1024)
def hash_position(position: int) -> bytes:
    """The position is a feature, so that a model does not credit an item with its place on the page."""
    return hash_features({"\0position": str(position)})


@lru_cache(1024)
def hash_cluster(cluster: int) -> bytes:
    """The user's cluster is a category of the context. A user who has none gets no word."""
    return hash_features({"\0cluster": str(cluster)}) if cluster >= 0 else b""


def key_of(word: bytes) -> int:
    return int.from_bytes(word[:4], "little")


def position_keys(position: Ints) -> Array:
    """Returns the key of each position, or 0 where there is none."""
    slots, slot_of = np.unique(position, return_inverse=True)
    return np.array([key_of(hash_position(slot)) if slot >= 0 else 0 for slot in slots.tolist()], np.uint32)[slot_of]


def cluster_keys(cluster: Ints) -> Array:
    """Returns the key of each cluster, or 0 where there is none."""
    clusters, cluster_of = np.unique(cluster, return_inverse=True)
    return np.array([key_of(hash_cluster(each)) for each in clusters.tolist()], np.uint32)[cluster_of]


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


def shown_only(features: WordLists, chosen: Ints, number: Ints | None = None) -> ShownOnly:
    """Leaves out the candidates that were not shown. `number` is each impression's row, if they share some."""
    starts = np.empty(2 * len(chosen), np.int64)
    stops = np.empty(2 * len(chosen), np.int64)
    candidates = np.empty(len(chosen), np.int64)
    number = np.arange(len(chosen)) if number is None else number
    _find_shown(features.words, features.offsets, number, np.ascontiguousarray(chosen), starts, stops, candidates)
    offsets = offsets_of(stops - starts)[::2].copy()
    return ShownOnly(WordLists(words=spans_of(features.words, starts, stops), offsets=offsets), candidates)


class ShownItems(NamedTuple):
    words: Words
    """The features of all the sets."""
    start: Ints
    """Where each impression's shown candidate starts among them."""
    stop: Ints
    candidates: Ints
    """How many candidates each impression's set has."""

    @classmethod
    def of(cls, sets: CandidateSets, chosen: Ints) -> "ShownItems":
        starts = np.empty(2 * len(chosen), np.int64)
        stops = np.empty(2 * len(chosen), np.int64)
        candidates = np.empty(len(chosen), np.int64)
        words = sets.features.words
        _find_shown(words, sets.features.offsets, sets.number, np.ascontiguousarray(chosen), starts, stops, candidates)
        return cls(words=words, start=starts[1::2], stop=stops[1::2], candidates=candidates)

    @property
    def keys(self) -> Ints:
        """The first word of each shown candidate, as a signed number."""
        return self.words[self.start].view(np.int64)

    def have(self, name: str, values: Sequence[object]) -> Array:
        """Returns whether each item's feature of that name has one of these values."""
        wanted = np.frombuffer(b"".join(hash_features({name: value}) for value in values), np.uint64)
        found_before = offsets_of(np.isin(self.words, wanted))
        return np.asarray(found_before[self.stop] > found_before[self.start])


@kernel
def _find_shown(
    words: Words, offsets: Ints, number: Ints, chosen: Ints, starts: Ints, stops: Ints, candidates: Ints
) -> None:
    """Fills in two spans for each impression: its context, and its chosen candidate."""
    for row in range(len(chosen)):
        context = 2 * row
        shown = context + 1
        starts[context] = offsets[number[row]]
        stops[shown] = offsets[number[row] + 1]
        count = 0
        for at in range(offsets[number[row]], offsets[number[row] + 1]):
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


def _plain(features: Mapping[str, Any]) -> dict[str, object]:
    """Returns the features that the scanner reads, with numbers in range. NaN and infinity mean that there is none."""
    plain: dict[str, object] = {}
    for name, value in features.items():
        if is_vector(value):
            plain[name] = [clipped_feature(float(number)) for number in value]
        elif isinstance(value, str | bool | list):
            plain[name] = value
        elif isinstance(value, float | int) and math.isfinite(value):
            plain[name] = clipped_feature(float(value))
    return plain


def hash_plain(context: bytes, candidates: bytes) -> bytes:
    """Hashes JSON in the plain form."""
    _, scanned = scan_one(context, candidates, b'""', True)
    if scanned.rows[0, PLACE] == NOT_PLAIN:
        raise ValueError(f"there are over {MAX_FEATURES} features in a set, or a list is not of strings or of numbers")
    return scanned.features[: scanned.rows[0, STOP]].tobytes()
