"""The scanner goes from the JSON text of a context and its candidates to hashed features, with no object in between.

A feature is one 64-bit word. Its lower half is its key, by which models know it. Its upper half depends on its kind:

| kind | flag in the key | upper half |
|---|---|---|
| a number | `MAGNITUDE` | The value, as a 32-bit float. The key is that of its name. |
| a category, whose value is 1 | | The key of its name |
| a candidate's id, whose value is 1 | `CANDIDATE` | The rest of the id's 64-bit hash |

A vector is at first only marked, by a word with both flags whose upper half is where its name starts in the text. The
marks of a set come before its other features. `features.vectors` replaces them, so no other code sees one.

In formats 1 and 2, the upper half of a category and of an id is the float 1.

The text must be valid JSON: that is why no loop checks for the end, and why commas and colons count as space.
Only the plain form is read, which is escaped as `plain_json` does it, and has no value of the wrong type.
A key is the top of FNV-1a over the bytes of a name and a value, and is part of the stored format.

Candidates come again and again, so the features of each are cached under their text. The whole text is compared, so
no result depends on the cache.
"""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from msgspec import Struct
from numba.cpython.unsafe.numbers import trailing_zeros

from longplay.kernels.compiling import eight_bytes, exclusive_kernel, inlined, kernel
from longplay.schemas.columns import Array, Floats, Ints, Words
from longplay.schemas.events import LARGEST_FEATURE, MAX_CANDIDATES, MAX_FEATURES, MAX_ID_LENGTH, plain_json

Singles = npt.NDArray[np.float32]

MAGNITUDE = 1
"""The flag of a number, which needs scaling."""
CANDIDATE = 2
"""The flag of a candidate's id."""
VECTOR_MARK = MAGNITUDE | CANDIDATE
NOT_PLAIN = -1
SCORES = 1
"""The flag of a row whose candidates have scores."""
UNKNOWN_KEYS = 2
"""The flag of a row whose candidates have keys that are ignored."""
PAIRS_SOME = 4
"""The flag of a row in which only some candidates pair with a vector of the context."""

STOP = 0
"""The column of `Scanned.rows` that says where a row's features stop."""
PLACE = 1
"""The column with the place of the row's item, which is past the end if the item is no candidate.

It is `NOT_PLAIN` for text in any other form and, unless that is `trusted`, for ids that are doubtful or too many.
"""
COUNT = 2
"""The column with the number of candidates."""
FLAGS = 3
"""The column with `SCORES`, `UNKNOWN_KEYS` and `PAIRS_SOME`."""
SCORES_STOP = 4
"""The column that says where a row's text stops in `Scanned.scores`."""
SIZE = 5
"""The column with the number of features that were sent, with the ids. That is what the limits count."""
ROW_COLUMNS = 6

_QUOTE, _COMMA, _COLON, _MINUS, _POINT, _ZERO, _NINE = b'",:-.09'
_OBJECT, _OBJECT_END, _LIST, _LIST_END, _NULL, _E = b"{}[]ne"
_START = np.uint64(0xCBF29CE484222325)
_PRIME = np.uint64(0x100000001B3)
_MIX = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)
_TOP = np.uint64(0xFFFFFFFF00000000)
_KIND = np.uint64(MAGNITUDE | CANDIDATE)
_MOST_DIGITS = 100
_DEEPEST = 50
_ONES = np.uint64(0x0101010101010101)
_BRACES = _ONES * np.uint64(_OBJECT_END)
_HIGHS = _ONES * np.uint64(0x80)

PADDING = bytes(8)
"""What a text must end in, since it is read eight bytes at a time."""

_SLOT_BITS = 16
_END = 2**16
_cache = np.zeros(2**21, np.uint64)
"""The cache starts with a hash table, whose slots have half of a text's hash and where its entry starts. At `_END` is
how many words of entries follow. An entry has the sizes of the text and the set, the text, and the features. Once the
entries fill these 16 MB, all are dropped."""

_Room = tuple[Words, Singles, npt.NDArray[np.uint32]]
_values = np.empty(MAX_FEATURES + 2, np.float32)
_room = np.empty(len(_values), np.uint64), _values, _values.view(np.uint32)
"""The arrays in which one set is sorted: its ranks, its values, and the bits of those."""


class VectorShapes(NamedTuple):
    """The vectors of some rows. Those of one set are in the order of their names."""

    names: list[str]
    row: Ints
    name: Ints
    """The place of each vector's name in `names`."""
    dimensions: Ints


class Scanned(Struct, gc=False):
    features: Words
    """The features of all rows, end to end, and then some room that was not needed."""
    rows: Ints
    """A table with the columns `STOP`, `PLACE`, `COUNT`, `FLAGS`, `SCORES_STOP` and `SIZE`."""
    ids: Ints
    """A table of the last row's candidates. Its first two columns say where each id starts and stops in the text."""
    scores: Array
    """The text of a JSON list for each row that has scores, with each candidate's object or null.

    It spares the reader of the scores a second pass over the features.
    """
    has_marks: bool = False
    """Whether some vector is still only marked."""
    vectors: VectorShapes | None = None


def scan(text: bytes, starts: Ints, trusted: bool) -> Scanned:
    """Each row of `starts` says where in `text` a context starts, where a list of candidates does, and an item's id.

    A candidate is an object, or its id alone.
    """
    most_candidates = len(text) // len("1,")
    features = np.empty(most_candidates + 2, np.uint64)
    rows = np.empty((len(starts), ROW_COLUMNS), np.int64)
    ids = np.empty((1 + (most_candidates if trusted else min(most_candidates, MAX_CANDIDATES)), 5), np.int64)
    scores = np.empty(most_candidates * len("null,") + 1, np.uint8)
    has_marks = _scan(text, starts, trusted, _cache, _room, features, rows, ids, scores)
    return Scanned(features=features, rows=rows, ids=ids, scores=scores, has_marks=has_marks)


def candidate_words(ids: list[str]) -> Words:
    """Returns the word that each id has as a candidate."""
    listed = plain_json(ids)
    quotes = np.flatnonzero(np.frombuffer(listed, np.uint8) == _QUOTE)[::2]
    words = np.empty(len(ids), np.uint64)
    _hash_ids(listed, np.ascontiguousarray(quotes), words)
    return words


@inlined
def _byte(text: bytes, at: int) -> int:
    return text[np.uint64(at)]  # a signed index would be checked for counting from the end


@inlined
def _next(text: bytes, at: int) -> int:
    while _byte(text, at) <= 32 or _byte(text, at) == _COMMA or _byte(text, at) == _COLON:
        at += 1
    return at


@inlined
def _word(text: bytes, at: int, state: np.uint64) -> tuple[int, np.uint64]:
    """Returns where a string stops, and its hash. A bare word counts as a string: true is "true", and 7 is "7"."""
    if _byte(text, at) == _QUOTE:
        at += 1
        while _byte(text, at) != _QUOTE:
            state = (state ^ np.uint64(_byte(text, at))) * _PRIME
            at = at + 1
        at += 1
    else:
        while _byte(text, at) > 32 and _byte(text, at) != _COMMA and _byte(text, at) | 32 != _OBJECT_END:
            state = (state ^ np.uint64(_byte(text, at))) * _PRIME
            at = at + 1
    return at, (state ^ (state >> _HALF)) * _MIX


@inlined
def _digits(text: bytes, at: int, whole: float) -> tuple[int, float, float]:
    scale = 1.0
    while _ZERO <= _byte(text, at) <= _NINE:
        whole = whole * 10 + (_byte(text, at) - _ZERO)
        scale = scale * 10
        at = at + 1
    return at, whole, scale


@inlined
def _number(text: bytes, at: int) -> tuple[int, float]:
    start = at
    negative = _byte(text, at) == _MINUS
    scale = 1.0
    at, whole, _ = _digits(text, at + negative, 0.0)
    if _byte(text, at) == _POINT:
        at, whole, scale = _digits(text, at + 1, whole)
    if _byte(text, at) | 32 == _E:
        small = _byte(text, at + 1) == _MINUS
        at, power, _ = _digits(text, at + 1 + (_byte(text, at + 1) < _ZERO), 0.0)
        scale *= 10.0 ** (power if small else -power)
    return at, (0 - whole if negative else whole) / scale if at - start <= _MOST_DIGITS else np.nan


@inlined
def _insert(ranks: Words, values: Singles, size: int, rank: np.uint64, value: float) -> int:
    """Keeps a set sorted, so that the order in which a producer wrote it changes no sum. Returns its new size."""
    place = size
    while place and ranks[place - 1] > rank:
        place -= 1
    if place and ranks[place - 1] == rank:
        return size
    n = size
    while n > place:
        ranks[n] = ranks[n - 1]
        values[n] = values[n - 1]
        n = n - 1
    ranks[place] = rank
    values[place] = value
    return size + 1


@inlined
def _clipped(value: float) -> float:
    if value > LARGEST_FEATURE:
        return LARGEST_FEATURE
    return -LARGEST_FEATURE if value < -LARGEST_FEATURE else value


@inlined
def _key_of_name(name: np.uint64) -> np.uint64:
    return (name >> _HALF) & ~_KIND | np.uint64(MAGNITUDE)


@inlined
def _skip_numbers(text: bytes, at: int) -> int:
    """Returns where a list stops, or `NOT_PLAIN` if it holds more than numbers."""
    while (_byte(text, at) <= _NINE and _byte(text, at) != _QUOTE) or _byte(text, at) | 32 == _E:
        at += 1
    return at + 1 if _byte(text, at) == _LIST_END else NOT_PLAIN


@inlined
def _has_vector(features: Words, start: int, stop: int) -> bool:
    return bool(start < stop and features[np.uint64(start)] & _KIND == _KIND)


@inlined
def _features(text: bytes, at: int, room: _Room, features: Words, start: int) -> tuple[int, int]:
    """Reads one set, and returns where its text and its features stop. A rank is a name's hash above a key."""
    if _byte(text, at) != _OBJECT:
        return at + 4 if _byte(text, at) == _NULL else NOT_PLAIN, start
    ranks, values, bits = room
    at = _next(text, at + 1)
    size = 0
    in_list = False
    name = _START
    name_at = at
    while _byte(text, at) != _OBJECT_END:
        if not in_list:
            name_at = at
            at, name = _word(text, at, _START)
            at = _next(text, at)
        mark = _byte(text, at)
        if mark == _LIST and not in_list and _MINUS <= _byte(text, _next(text, at + 1)) <= _NINE:
            at = _skip_numbers(text, at + 1)
            if at == NOT_PLAIN:
                return NOT_PLAIN, start
            features[start] = np.uint64(name_at) << _HALF | _KIND
            start += 1
        elif mark == _LIST_END or (mark == _LIST and not in_list):
            at = at + 1
            in_list = not in_list
        elif mark == _OBJECT or (in_list and mark != _QUOTE):
            return NOT_PLAIN, start
        elif mark == _NULL:
            at += 4
        else:
            if _MINUS <= mark <= _NINE:
                at, value = _number(text, at)
                key = _key_of_name(name)
            else:
                at, category = _word(text, at, name)
                value = 1.0
                key = (category >> _HALF) & ~_KIND
            size = _insert(ranks, values, size, name & _TOP | key, _clipped(value))
            if size > MAX_FEATURES or not abs(value) <= 2 * LARGEST_FEATURE:
                return NOT_PLAIN, start
        at = _next(text, at)
    for n in range(size):
        upper = np.uint64(bits[n]) if ranks[n] & np.uint64(MAGNITUDE) else _key_of_name(ranks[n])
        features[start + n] = ranks[n] & ~_TOP | upper << _HALF
    return at + 1, start + size


@inlined
def _braces(word: np.uint64) -> np.uint64:
    """Returns 0 if no byte is }. Otherwise the result's lowest set bit is the top bit of the first such byte."""
    return ((word ^ _BRACES) - _ONES) & ~(word ^ _BRACES) & _HIGHS


@inlined
def _to_first_brace(text: bytes, at: int) -> tuple[int, np.uint64, np.uint64]:
    """Returns the length of the text up to and with the first }, its last word without what follows, and its hash."""
    start = at
    state = _START
    word = eight_bytes(text, at)
    while not _braces(word):
        at = at + 8
        state = (state << np.uint64(7) | state >> np.uint64(57)) + word * _MIX
        word = eight_bytes(text, at)
    braces = _braces(word)
    last = word & (braces ^ (braces - np.uint64(1)))
    mixed = (state ^ last) * _MIX
    return at - start + int(np.int64(trailing_zeros(braces))) // 8 + 1, last, (mixed ^ mixed >> _HALF) * _MIX


@inlined
def _cached_features(text: bytes, at: int, cache: Words, room: _Room, features: Words, start: int) -> tuple[int, int]:
    """A text is cached when it comes for the second time, so those that never repeat cost little."""
    length, last, hashed = _to_first_brace(text, at)
    slot = hashed >> np.uint64(64 - _SLOT_BITS)
    words = (length - 1) // 8
    mark = hashed << _HALF
    seen = cache[slot] & _TOP == mark
    entry = np.int64(cache[slot] & ~_TOP)
    if seen and entry and np.int64(cache[entry] >> _HALF) == length:
        differences = cache[entry + 1 + words] ^ last
        size = int(np.int64(cache[entry] & ~_TOP))
        for n in range(words):
            differences |= cache[np.uint64(entry + 1 + n)] ^ eight_bytes(text, at + 8 * n)
        if not differences:
            for n in range(size):
                features[np.uint64(start + n)] = cache[np.uint64(entry + 2 + words + n)]
            return at + length, start + size
    end, stop = _features(text, at, room, features, start)
    is_whole = end == at + length  # else the brace was inside a string
    if seen and is_whole and not _has_vector(features, start, stop):
        needed = 2 + words + stop - start
        if _END + 1 + np.int64(cache[_END]) + needed > len(cache):
            for n in range(_END + 1):
                cache[n] = 0
        entry = _END + 1 + np.int64(cache[_END])
        cache[entry] = np.uint64(length) << _HALF | np.uint64(stop - start)
        cache[entry + 1 + words] = last
        for n in range(words):
            cache[entry + 1 + n] = eight_bytes(text, at + 8 * n)
        for n in range(stop - start):
            cache[entry + 2 + words + n] = features[start + n]
        cache[_END] += np.uint64(needed)
        mark |= np.uint64(entry)
    cache[slot] = mark
    return end, stop


@inlined
def _skip(text: bytes, at: int) -> int:
    """Returns where a value of any kind stops."""
    depth = 0
    while depth <= _DEEPEST:
        opens = _byte(text, at) | 32 == _OBJECT
        closes = _byte(text, at) | 32 == _OBJECT_END
        at = at + 1 if opens or closes else _word(text, at, _START)[0]
        depth = depth + opens - closes
        if not depth:
            return at
        at = _next(text, at)
    return NOT_PLAIN


@inlined
def _is_id(text: bytes, start: int, stop: int) -> bool:
    """An id in the plain form is either a string that is not empty, or digits."""
    if _byte(text, start) == _QUOTE:
        return 2 < stop - start <= MAX_ID_LENGTH + 2
    return _digits(text, start, 0.0)[0] == stop and 0 < stop - start <= MAX_ID_LENGTH


def name_key(name: str) -> int:
    """Returns the key of a number that has this name. The categories of that name carry the same key."""
    return int(_name(plain_json(name)[1:-1]) >> _HALF & ~_KIND) | MAGNITUDE


def _name(text: bytes) -> np.uint64:
    """Returns the hash that `_word` gives a name."""
    state = int(_START)
    for byte in text:
        state = (state ^ byte) * int(_PRIME) % 2**64
    return np.uint64((state ^ state >> 32) * int(_MIX) % 2**64)


_ID_START, _ID_STOP, _ID_HASH, _SCORES_START, _SCORES_STOP = range(5)
_NULL_TEXT = np.frombuffer(b"null", np.uint8)
_ID = _name(b"id")
_FEATURES = _name(b"features")
_SCORES = _name(b"scores")


@inlined
def _candidate_word(id: np.uint64) -> np.uint64:
    return (id >> _HALF) & ~_KIND | np.uint64(CANDIDATE) | id << _HALF


@kernel
def _hash_ids(text: bytes, starts: Ints, words: Words) -> None:
    for n in range(len(starts)):
        words[n] = _candidate_word(_word(text, starts[n], _MIX)[1])


@inlined
def _read_id(text: bytes, at: int, trusted: bool, features: Words, start: int, ids: Ints, count: int) -> int:
    """Reads the id of candidate number `count`, whose features begin at `start`. Returns where its text stops."""
    stop, id = _word(text, at, _MIX)
    ids[count, _ID_START] = at
    ids[count, _ID_STOP] = stop
    ids[count, _ID_HASH] = np.int64(id)
    features[start] = _candidate_word(id)
    return stop if trusted or _is_id(text, at, stop) else NOT_PLAIN


@inlined
def _read_candidate(
    text: bytes, at: int, trusted: bool, cache: Words, room: _Room, features: Words, start: int, ids: Ints, count: int
) -> tuple[int, int, int]:
    """Reads a candidate that is an object. Returns where its text and its features stop, and its flags."""
    at = _next(text, at + 1)
    stop = start + 1
    flags = 0
    has_id = False
    has_features = False
    while at != NOT_PLAIN and _byte(text, at) != _OBJECT_END:
        at, field = _word(text, at, _START)
        at = _next(text, at)
        if field == _ID and not has_id:
            at = _read_id(text, at, trusted, features, start, ids, count)
            has_id = True
        elif field == _FEATURES and not has_features:
            at, stop = _cached_features(text, at, cache, room, features, stop)
            has_features = True
        elif field == _SCORES and not flags & SCORES:
            ids[count, _SCORES_START] = at
            at = _skip(text, at)
            ids[count, _SCORES_STOP] = at
            flags |= SCORES
        elif field == _ID or field == _FEATURES or field == _SCORES:  # noqa: SIM109
            at = NOT_PLAIN  # it is there twice
        else:
            at = _skip(text, at)
            flags |= UNKNOWN_KEYS
        if at != NOT_PLAIN:
            at = _next(text, at)
    return at + 1 if at != NOT_PLAIN and has_id else NOT_PLAIN, stop, flags


@inlined
def _list_scores(text: bytes, ids: Ints, count: int, scores: Array, done: int) -> int:
    """Writes the list of one row's scores at `done`, and returns where it stops."""
    for candidate in range(count):
        scores[done] = _COMMA if candidate else _LIST
        done += 1
        start = ids[candidate, _SCORES_START]
        size = ids[candidate, _SCORES_STOP] - start if start else len(_NULL_TEXT)
        for n in range(size):
            scores[np.uint64(done + n)] = _byte(text, start + n) if start else _NULL_TEXT[n]
        done += size
    scores[done] = _LIST_END
    return done + 1


@exclusive_kernel
def _scan(
    text: bytes,
    starts: Ints,
    trusted: bool,
    cache: Words,
    room: _Room,
    features: Words,
    rows: Ints,
    ids: Ints,
    scores: Array,
) -> bool:
    """Returns whether it may have marked a vector."""
    has_marks = False
    done = 0
    scores_done = 0
    for row in range(len(starts)):
        context_at = starts[row, 0]
        list_at = starts[row, 1]
        item_at = starts[row, 2]
        at, stop = _features(text, context_at, room, features, done)
        has_marks |= _has_vector(features, done, stop)
        count = 0
        flags = 0
        is_list = at != NOT_PLAIN and _byte(text, list_at) == _LIST
        at = _next(text, list_at + 1) if is_list else NOT_PLAIN
        while at != NOT_PLAIN and _byte(text, at) != _LIST_END:
            ids[count, _SCORES_START] = 0
            if _byte(text, at) == _OBJECT:
                start = stop
                at, stop, own_flags = _read_candidate(text, at, trusted, cache, room, features, start, ids, count)
                has_marks |= _has_vector(features, start + 1, stop)
                flags |= own_flags
            else:
                at = _read_id(text, at, trusted, features, stop, ids, count)
                stop += 1
            # An id may be there twice if its hash is. The full checks settle that.
            doubtful = count >= MAX_CANDIDATES
            for earlier in range(count):
                doubtful |= ids[earlier, _ID_HASH] == ids[count, _ID_HASH]
            count += 1
            at = _next(text, at) if at != NOT_PLAIN and (trusted or not doubtful) else NOT_PLAIN
        place = NOT_PLAIN
        rows[row, SIZE] = stop - done
        if at != NOT_PLAIN:
            done = stop
            if flags & SCORES:
                scores_done = _list_scores(text, ids, count, scores, scores_done)
            place = 0
            wanted = np.int64(_word(text, item_at, _MIX)[1])
            while place < count and ids[place, _ID_HASH] != wanted:
                place += 1
        rows[row, STOP] = done
        rows[row, PLACE] = place
        rows[row, COUNT] = count
        rows[row, FLAGS] = flags
        rows[row, SCORES_STOP] = scores_done
    return has_marks


@kernel
def read_vectors(text: bytes, starts: Ints, names: Words, name_stops: Ints, spans: Ints, numbers: Floats) -> None:
    """Reads the vectors whose names are at `starts`, and gives the hash of each name and where that stops.

    Each row of `spans` gets where a vector starts in `numbers`, and its length. That is 0 if a number is not plain.
    """
    done = 0
    for vector in range(len(starts)):
        at, names[vector] = _word(text, starts[vector], _START)
        name_stops[vector] = at
        at = _next(text, _next(text, at) + 1)
        start = done
        is_plain = True
        while _byte(text, at) != _LIST_END:
            at, value = _number(text, at)
            is_plain &= abs(value) <= 2 * LARGEST_FEATURE
            numbers[np.uint64(done)] = _clipped(value)
            done += 1
            at = _next(text, at)
        spans[vector, 0] = start
        spans[vector, 1] = done - start if is_plain else 0
