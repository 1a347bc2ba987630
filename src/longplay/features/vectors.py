"""Lists of numbers as features. Each dimension is a magnitude, whose key is part of the stored format.

A vector that the context and a candidate have under one name gives the candidate their dot product. The context's is
then left out, since a model would cross each of its dimensions with each of the candidate's.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from longplay.features.scan import (
    CANDIDATE,
    COUNT,
    FLAGS,
    MAGNITUDE,
    NOT_PLAIN,
    PAIRS_SOME,
    PLACE,
    SIZE,
    STOP,
    VECTOR_MARK,
    Scanned,
    VectorShapes,
    read_vectors,
)
from longplay.kernels.compiling import inlined, kernel
from longplay.schemas.columns import Array, Floats, Ints, Words
from longplay.schemas.events import LARGEST_FEATURE, MAX_CROSSES, MAX_DIMENSIONS

_MIX = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)
_KIND = np.uint64(VECTOR_MARK)
_NONE = -1


class _Marked(NamedTuple):
    """The vectors that the scanner has marked. Those of one set are in the order of their names."""

    name: Ints
    """The number of each one's name."""
    spans: Ints
    """A row for each, with where it starts in `numbers` and its length."""
    numbers: Floats
    seeds: Words
    """The hash of each name, by its number."""


class _ByName(NamedTuple):
    """What is known of one row's context, by the number of a name."""

    vector: Ints
    """Which vector the context has under the name, or `_NONE`."""
    pairs: Ints
    """How many candidates have a vector to go with it."""


def dot_product(first: Sequence[float], second: Sequence[float]) -> float:
    return float(_clipped(_clipped(first) @ _clipped(second)))


@lru_cache(256)
def vector_keys(name: str, size: int) -> Array:
    """Returns the key of the dot product, and then one for each dimension."""
    keys = np.empty(size + 1, np.uint32)
    _fill_keys(np.uint64(_seed(name)), keys)
    return keys


def with_vectors(text: bytes, scanned: Scanned, trusted: bool) -> Scanned:
    """Replaces the scanner's marks. Each set's vectors follow its other features, in the order of their names.

    A row that breaks a rule on vectors is not plain, and loses its features. The limits do not hold if it is `trusted`.
    """
    rows = scanned.rows
    words = scanned.features[: rows[-1, STOP]]
    marks = (words & _KIND == _KIND).nonzero()[0]
    row = rows[:, STOP].searchsorted(marks, "right")
    names, marked = _read(text, (words[marks] >> _HALF).view(np.int64))
    if len(names) > 1:
        set_number = marks - np.arange(len(marks)) + row  # the marks of a set are side by side
        order = np.lexsort((marked.name, set_number))
        marked = marked._replace(name=marked.name[order], spans=marked.spans[order])
    features = np.empty(len(scanned.features), np.uint64)
    by_name = _ByName(vector=np.full(len(names), _NONE), pairs=np.empty(len(names), np.int64))
    _replace_marks(words, rows, marked, by_name, trusted, features)
    shapes = VectorShapes(names=names, row=row, name=marked.name, dimensions=marked.spans[:, 1])
    return Scanned(features=features, rows=rows, ids=scanned.ids, scores=scanned.scores, vectors=shapes)


def _read(text: bytes, starts: Ints) -> tuple[list[str], _Marked]:
    """Reads the vectors whose names are at `starts`. Each different name is decoded once."""
    hashes = np.empty(len(starts), np.uint64)
    stops = np.empty(len(starts), np.int64)
    spans = np.empty((len(starts), 2), np.int64)
    numbers = np.empty(len(text) // len("1,"))
    read_vectors(text, starts, hashes, stops, spans, numbers)
    listed = hashes.tolist()
    examples = dict(zip(listed, range(len(listed)), strict=True))
    hash_of = {msgspec.json.decode(text[starts[each] : stops[each]]): hashed for hashed, each in examples.items()}
    names = sorted(hash_of)
    number_of = {hash_of[name]: number for number, name in enumerate(names)}
    name = np.fromiter(map(number_of.__getitem__, listed), np.int64, len(listed))
    return names, _Marked(name=name, spans=spans, numbers=numbers, seeds=np.array(list(map(_seed, names)), np.uint64))


def _seed(name: str) -> int:
    return xxh3_64_intdigest(name.encode())


def _clipped(values: Sequence[float] | Array) -> Array:
    return np.asarray(np.clip(np.asarray(values, float), -LARGEST_FEATURE, LARGEST_FEATURE))


@inlined
def _key(seed: np.uint64, place: int) -> np.uint64:
    """The dot product has place 0, and the dimensions follow."""
    mixed = (np.uint64(place) * _MIX + seed) * _MIX
    return ((mixed ^ mixed >> _HALF) * _MIX >> _HALF) & ~_KIND | np.uint64(MAGNITUDE)


@kernel
def _fill_keys(seed: np.uint64, keys: Array) -> None:
    for place in range(len(keys)):
        keys[place] = _key(seed, place)


@inlined
def _word(seed: np.uint64, place: int, value: float) -> np.uint64:
    return np.uint64(np.float32(value).view(np.uint32)) << _HALF | _key(seed, place)


@inlined
def _set_at(words: Words, at: int, stop: int) -> tuple[int, int]:
    """Takes where a set's features start. Returns where its marks stop, and where the set does."""
    while at < stop and words[at] & _KIND == _KIND:
        at += 1
    marks_stop = at
    while at < stop and not words[at] & np.uint64(CANDIDATE):
        at += 1
    return marks_stop, at


@inlined
def _pair(words: Words, start: int, stop: int, vector: int, marked: _Marked, by_name: _ByName) -> tuple[int, int, bool]:
    """Fills in `by_name` for one row, whose first vector is `vector`.

    Returns the first vector of the next row, the row's crosses, and whether its vectors are valid at any length.
    """
    is_valid = True
    context_size = 0
    widest = 0
    at = start
    while at <= stop:
        marks_stop, set_stop = _set_at(words, at, stop)
        size = set_stop - marks_stop
        for mark in range(at, marks_stop):
            name = marked.name[vector]
            dimensions = marked.spans[vector, 1]
            is_valid &= dimensions > 0 and (mark == at or name != marked.name[vector - 1])
            size += dimensions
            if at == start:
                by_name.vector[name] = vector
                by_name.pairs[name] = 0
            elif by_name.vector[name] != _NONE:
                is_valid &= dimensions == marked.spans[by_name.vector[name], 1]
                context_size -= 0 if by_name.pairs[name] else dimensions
                by_name.pairs[name] += 1
            vector += 1
        if at == start:
            context_size = size
        else:
            widest = max(widest, size)
        at = set_stop + 1  # past the next candidate's id
    return vector, context_size * widest, is_valid


@inlined
def _write_vector(vector: int, partner: int, marked: _Marked, features: Words, done: int) -> int:
    """Writes its dot product with the `partner`, if it has one, and then its dimensions."""
    seed = marked.seeds[marked.name[vector]]
    own = marked.numbers[marked.spans[vector, 0] :][: marked.spans[vector, 1]]
    if partner != _NONE:
        other = marked.numbers[marked.spans[partner, 0] :]
        product = 0.0
        for n in range(len(own)):
            product += own[n] * other[n]
        features[done] = _word(seed, 0, min(max(product, -LARGEST_FEATURE), LARGEST_FEATURE))
        done += 1
    for n in range(len(own)):
        features[np.uint64(done + n)] = _word(seed, n + 1, own[n])
    return done + len(own)


@inlined
def _write_row(
    words: Words, start: int, stop: int, vector: int, marked: _Marked, by_name: _ByName, features: Words, done: int
) -> int:
    at = start
    while at <= stop:
        marks_stop, set_stop = _set_at(words, at, stop)
        if at != start:
            features[done] = words[at - 1]
            done += 1
        for n in range(marks_stop, set_stop):
            features[done] = words[n]
            done += 1
        for _ in range(at, marks_stop):
            name = marked.name[vector]
            if at != start or not by_name.pairs[name]:
                done = _write_vector(vector, _NONE if at == start else by_name.vector[name], marked, features, done)
            vector += 1
        at = set_stop + 1
    return done


@kernel
def _replace_marks(words: Words, rows: Ints, marked: _Marked, by_name: _ByName, trusted: bool, features: Words) -> None:
    """Writes the rows to `features`, and brings the table `rows` up to date."""
    start = 0
    first = 0
    done = 0
    for row in range(len(rows)):
        stop = rows[row, STOP]
        following, crosses, is_valid = _pair(words, start, stop, first, marked, by_name)
        for vector in range(first, following):
            dimensions = marked.spans[vector, 1]
            rows[row, SIZE] += dimensions - 1
            is_valid &= trusted or (dimensions <= MAX_DIMENSIONS and crosses <= MAX_CROSSES)
        if is_valid:
            done = _write_row(words, start, stop, first, marked, by_name, features, done)
        else:
            rows[row, PLACE] = NOT_PLAIN
        for vector in range(first, following):
            name = marked.name[vector]
            if by_name.vector[name] != _NONE and 0 < by_name.pairs[name] < rows[row, COUNT]:
                rows[row, FLAGS] |= PAIRS_SOME
            by_name.vector[name] = _NONE
        rows[row, STOP] = done
        start = stop
        first = following
