"""From the JSON text of a context and its candidates straight to hashed features, with no object in between.

The text must be valid JSON: that is why no loop checks for the end, and why commas and colons count as space.
Only the plain form is read, which is escaped as `plain_json` does it, and has no value of the wrong type.
A key is the top of FNV-1a over the bytes of a name and a value, and is part of the stored format.
"""

import numpy as np
import numpy.typing as npt

from longplay.kernel import inlined, kernel
from longplay.schemas.columns import Ints
from longplay.schemas.events import LARGEST_FEATURE, MAX_CANDIDATES, MAX_FEATURES, MAX_ID_LENGTH

Words = npt.NDArray[np.uint64]
Singles = npt.NDArray[np.float32]

MAGNITUDE = 1
"""Set in the key of a number, which needs scaling. A category's value is 1."""
CANDIDATE = 2
"""Set in the key of a candidate's id."""
NOT_PLAIN = -1
SCORES, UNKNOWN_KEYS = 1, 2
"""What candidates may have beside their ids and features."""

_QUOTE, _COMMA, _COLON, _MINUS, _POINT, _ZERO, _NINE = b'",:-.09'
_OBJECT, _OBJECT_END, _LIST, _LIST_END, _NULL, _E = b"{}[]ne"
_START, _PRIME, _MIX = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3), np.uint64(0x9E3779B97F4A7C15)
_HALF, _TOP, _FLAGS = np.uint64(32), np.uint64(0xFFFFFFFF00000000), np.uint64(MAGNITUDE | CANDIDATE)
_MOST_DIGITS, _DEEPEST = 100, 50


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
    """Hash a string, or a bare word as if it were one: true is "true", and 7 is "7". Returns where it stops too."""
    if _byte(text, at) == _QUOTE:
        at += 1
        while _byte(text, at) != _QUOTE:
            state, at = (state ^ np.uint64(_byte(text, at))) * _PRIME, at + 1
        at += 1
    else:
        while _byte(text, at) > 32 and _byte(text, at) != _COMMA and _byte(text, at) | 32 != _OBJECT_END:
            state, at = (state ^ np.uint64(_byte(text, at))) * _PRIME, at + 1
    return at, (state ^ (state >> _HALF)) * _MIX


@inlined
def _digits(text: bytes, at: int, whole: float) -> tuple[int, float, float]:
    scale = 1.0
    while _ZERO <= _byte(text, at) <= _NINE:
        whole, scale, at = whole * 10 + (_byte(text, at) - _ZERO), scale * 10, at + 1
    return at, whole, scale


@inlined
def _number(text: bytes, at: int) -> tuple[int, float]:
    start, negative, scale = at, _byte(text, at) == _MINUS, 1.0
    at, whole, _ = _digits(text, at + negative, 0.0)
    if _byte(text, at) == _POINT:
        at, whole, scale = _digits(text, at + 1, whole)
    if _byte(text, at) | 32 == _E:
        small = _byte(text, at + 1) == _MINUS
        at, power, _ = _digits(text, at + 1 + (_byte(text, at + 1) < _ZERO), 0.0)
        scale *= 10.0 ** (power if small else -power)
    return at, (0 - whole if negative else whole) / scale if at - start <= _MOST_DIGITS else np.nan


@inlined
def _insert(ranks: Words, values: Singles, start: int, stop: int, rank: np.uint64, value: float) -> int:
    """Keep a set sorted, so that the order in which a producer wrote it changes no sum. Returns its new stop."""
    place = stop
    while place > start and ranks[place - 1] > rank:
        place -= 1
    if place > start and ranks[place - 1] == rank:
        return stop
    for n in range(stop, place, -1):
        ranks[n], values[n] = ranks[n - 1], values[n - 1]
    ranks[place], values[place] = rank, value
    return stop + 1


@inlined
def _features(text: bytes, at: int, ranks: Words, values: Singles, start: int) -> tuple[int, int]:
    """Read one set. A rank is the hash of the name, and below that the key. Returns where the text and the set stop."""
    if _byte(text, at) != _OBJECT:
        return at + 4 if _byte(text, at) == _NULL else NOT_PLAIN, start
    at, stop, in_list, name = _next(text, at + 1), start, False, _START
    while _byte(text, at) != _OBJECT_END:
        if not in_list:
            at, name = _word(text, at, _START)
            at = _next(text, at)
        mark = _byte(text, at)
        if mark == _LIST_END or (mark == _LIST and not in_list):
            at, in_list = at + 1, not in_list
        elif mark == _OBJECT or (in_list and mark != _QUOTE) or stop - start > MAX_FEATURES:
            return NOT_PLAIN, stop
        elif mark == _NULL:
            at += 4
        elif _MINUS <= mark <= _NINE:
            at, value = _number(text, at)
            if not abs(value) <= 2 * LARGEST_FEATURE:
                return NOT_PLAIN, stop
            rank = name & _TOP | (name >> _HALF) & ~_FLAGS | np.uint64(MAGNITUDE)
            stop = _insert(ranks, values, start, stop, rank, min(max(value, -LARGEST_FEATURE), LARGEST_FEATURE))
        else:
            at, category = _word(text, at, name)
            stop = _insert(ranks, values, start, stop, name & _TOP | (category >> _HALF) & ~_FLAGS, 1.0)
        at = _next(text, at)
    return at + 1 if stop - start <= MAX_FEATURES else NOT_PLAIN, stop


@inlined
def _skip(text: bytes, at: int) -> int:
    """Where a value of any kind stops."""
    depth = 0
    while depth <= _DEEPEST:
        opens, closes = _byte(text, at) | 32 == _OBJECT, _byte(text, at) | 32 == _OBJECT_END
        at, depth = at + 1 if opens or closes else _word(text, at, _START)[0], depth + opens - closes
        if not depth:
            return at
        at = _next(text, at)
    return NOT_PLAIN


@inlined
def _is_id(text: bytes, start: int, stop: int) -> bool:
    """A string that is not empty, or digits."""
    if _byte(text, start) == _QUOTE:
        return 2 < stop - start <= MAX_ID_LENGTH + 2
    return _digits(text, start, 0.0)[0] == stop and 0 < stop - start <= MAX_ID_LENGTH


@inlined
def _candidate(
    text: bytes, at: int, ranks: Words, values: Singles, start: int, trusted: bool
) -> tuple[int, int, int, int, int]:
    """Returns where the text and the features stop, where the id starts and stops, and what else it has."""
    id_start = id_stop = stop = others = 0
    at = _next(text, at + 1) if _byte(text, at) == _OBJECT else NOT_PLAIN
    while at != NOT_PLAIN and _byte(text, at) != _OBJECT_END:
        at, field = _word(text, at, _START)
        at = _next(text, at)
        is_id, is_features = field == _word(b'"id"', 0, _START)[1], field == _word(b'"features"', 0, _START)[1]
        if is_id and not id_stop:
            id_start, (id_stop, ranks[start]) = at, _word(text, at, _MIX)
            at = id_stop if trusted or _is_id(text, id_start, id_stop) else NOT_PLAIN
        elif is_features and not stop:
            at, stop = _features(text, at, ranks, values, start + 1)
        else:
            at = NOT_PLAIN if is_id or is_features else _skip(text, at)
            others |= SCORES if field == _word(b'"scores"', 0, _START)[1] else UNKNOWN_KEYS
        at = at if at == NOT_PLAIN else _next(text, at)
    return at + 1 if at != NOT_PLAIN and id_stop else NOT_PLAIN, max(stop, start + 1), id_start, id_stop, others


@kernel
def scan(context: bytes, candidates: bytes, item: bytes, trusted: bool) -> tuple[Words, Ints, int, int]:
    """The features, where each id lies in `candidates`, the place of `item`, and what else the candidates have.

    The place is past the end if `item` has none. It is `NOT_PLAIN` for any other form and, unless `trusted`, for ids
    that are doubtful or too many.
    """
    room = (len(context) + len(candidates)) // 3 + 2
    ranks, values = np.empty(room, np.uint64), np.empty(room, np.float32)
    ids, spans = np.empty(len(candidates) // 8 + 1, np.uint64), np.empty((len(candidates) // 8 + 1, 2), np.int64)
    (at, stop), count, others = _features(context, 0, ranks, values, 0), 0, 0
    at = _next(candidates, 1) if at != NOT_PLAIN and _byte(candidates, 0) == _LIST else NOT_PLAIN
    while at != NOT_PLAIN and _byte(candidates, at) != _LIST_END:
        start = stop
        at, stop, spans[count, 0], spans[count, 1], own = _candidate(candidates, at, ranks, values, start, trusted)
        ids[count], ranks[start] = ranks[start], (ranks[start] >> _HALF) & ~_FLAGS | np.uint64(CANDIDATE)
        values[start], twice = 1, False
        for earlier in range(count):
            twice |= ids[earlier] == ids[count]
        count, others = count + 1, others | own
        doubtful = not trusted and (twice or count > MAX_CANDIDATES)
        at = NOT_PLAIN if at == NOT_PLAIN or doubtful else _next(candidates, at)
    place, wanted = 0, _word(item, 0, _MIX)[1]
    while place < count and ids[place] != wanted:
        place += 1
    return _with_values(ranks, values, stop), spans[:count], NOT_PLAIN if at == NOT_PLAIN else place, others


@kernel
def scan_many(contexts: bytes, context_stops: Ints, candidates: bytes, candidate_stops: Ints) -> tuple[Words, Ints]:
    """The features of many impressions that have one candidate each, and where each one's stop.

    A stop is `NOT_PLAIN` for any other form.
    """
    room = (len(contexts) + len(candidates)) // 3 + 2
    ranks, values, stops = np.empty(room, np.uint64), np.empty(room, np.float32), np.full(len(context_stops), NOT_PLAIN)
    context_at = candidate_at = stop = 0
    for row in range(len(stops)):
        at, start = _features(contexts, context_at, ranks, values, stop)
        if at != NOT_PLAIN:
            at, stop, _, _, _ = _candidate(candidates, candidate_at, ranks, values, start, True)
        if at == NOT_PLAIN:
            break
        ranks[start], values[start] = (ranks[start] >> _HALF) & ~_FLAGS | np.uint64(CANDIDATE), 1
        stops[row], context_at, candidate_at = stop, context_stops[row], candidate_stops[row]
    return _with_values(ranks, values, stop), stops


@kernel
def _with_values(ranks: Words, values: Singles, stop: int) -> Words:
    bits = values.view(np.uint32)
    for n in range(stop):
        ranks[n] = ranks[n] & ~_TOP | np.uint64(bits[n]) << _HALF
    return ranks[:stop]
