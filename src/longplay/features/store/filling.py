"""Gives contexts and candidates the catalogue's features. Under any one name, the event's own features win."""

from typing import NamedTuple

import numpy as np

from longplay.features.scan import CANDIDATE, MAGNITUDE
from longplay.features.store.known_vectors import FIRST_DIMENSION, NAME, vector_starting_with
from longplay.features.store.reading import features_in_effect
from longplay.kernels.compiling import inlined, kernel, number_at
from longplay.schemas.columns import Array, Ints
from longplay.schemas.events import MAX_CROSSES, MAX_DIMENSIONS, MAX_EVENT_FEATURES
from longplay.schemas.lists import WORD_BYTES, WordLists

_KEY = 2**32 - 1

# What is found for each set of features, which is a context or a candidate.
_STOP = 0
_ADDRESS = 1
_COUNT = 2


class FilledRows(NamedTuple):
    features: WordLists
    unknown: Ints
    """How many of each row's candidates came with no features, and are not in the catalogue."""
    is_too_large: Array
    """Whether each row would pass the limits of an event. Such a row is left as it was."""


def filled(
    features: WordLists, candidates: int, user_hashes: Ints, time_ms: Ints, users: Ints, items: Ints, vectors: Array
) -> FilledRows:
    """`candidates` is their number in all rows. `users` and `items` are the directories of the catalogue's tables."""
    words = features.words.view(np.int64)
    rows = len(features)
    found = np.empty((rows + candidates, 3), np.int64)
    unknown = np.empty(rows, np.int64)
    is_too_large = np.empty(rows, bool)
    size = find_sets(words, features.offsets, user_hashes, time_ms, users, items, found, unknown, is_too_large)
    new_words = np.empty(size, np.int64)
    offsets = np.empty(rows + 1, np.int64)
    fill_sets(words, features.offsets, found, vectors, new_words, offsets)
    new_features = WordLists(words=new_words[: offsets[-1]].view(np.uint64), offsets=offsets)
    return FilledRows(features=new_features, unknown=unknown, is_too_large=is_too_large)


@inlined
def _next_candidate(words: Ints, at: int, stop: int) -> int:
    while at < stop and not words[np.uint64(at)] & CANDIDATE:
        at += 1
    return at


@kernel
def find_sets(
    words: Ints,
    offsets: Ints,
    user_hashes: Ints,
    time_ms: Ints,
    users: Ints,
    items: Ints,
    found: Ints,
    unknown: Ints,
    is_too_large: Array,
) -> int:
    """Looks up each row's user, and then each of its candidates. Returns at least the words that the rows will have."""
    sets = 0
    total = 0
    for row in range(len(offsets) - 1):
        start = offsets[row]
        stop = offsets[row + 1]
        context = sets
        at = _next_candidate(words, start, stop)
        address, count = features_in_effect(users, user_hashes[row], time_ms[row])
        found[sets, _STOP] = at
        found[sets, _ADDRESS] = address
        found[sets, _COUNT] = count
        sets += 1
        size = stop - start + count
        context_size = at - start + count
        widest = 0
        unknown[row] = 0
        while at < stop:
            own_stop = _next_candidate(words, at + 1, stop)
            address, count = features_in_effect(items, words[at], time_ms[row])
            found[sets, _STOP] = own_stop
            found[sets, _ADDRESS] = address
            found[sets, _COUNT] = count
            sets += 1
            size += count
            widest = max(widest, own_stop - at - 1 + count)
            unknown[row] += own_stop == at + 1 and not address
            at = own_stop
        is_too_large[row] = size > stop - start and (size > MAX_EVENT_FEATURES or context_size * widest > MAX_CROSSES)
        if is_too_large[row]:
            size = stop - start
            for each in range(context, sets):
                found[each, _COUNT] = 0
        total += size
    return total


@inlined
def _name_of(word: int) -> int:
    """Returns the key of a feature's name, as `names.name_keys` does."""
    return word & _KEY if word & MAGNITUDE else word >> 32 & _KEY


@inlined
def _has_name(words: Ints, start: int, stop: int, name: int) -> bool:
    is_found = False
    for at in range(start, stop):
        is_found |= _name_of(words[np.uint64(at)]) == name
    return is_found


@inlined
def _dimensions(address: int, most: int, vectors: Array, vector: int) -> int:
    """Returns the length of the vector whose first dimension is at this address."""
    count = 1
    while count < min(most, MAX_DIMENSIONS):
        if number_at(address + WORD_BYTES * count) & _KEY != vectors[vector, FIRST_DIMENSION + count]:
            break
        count += 1
    return count


@kernel
def fill_sets(words: Ints, offsets: Ints, found: Ints, vectors: Array, new_words: Ints, new_offsets: Ints) -> None:
    each = 0
    done = 0
    new_offsets[0] = 0
    for row in range(len(offsets) - 1):
        start = offsets[row]
        is_context = True
        while is_context or start < offsets[row + 1]:
            stop = found[each, _STOP]
            for at in range(start, stop):
                new_words[np.uint64(done)] = words[np.uint64(at)]
                done += 1
            first_own = start if is_context else start + 1
            first_address = found[each, _ADDRESS]
            count = found[each, _COUNT]
            is_replaced = False
            feature_stop = 0 if first_own < stop else count  # a bare id has nothing with which to replace any
            for n in range(count):
                address = first_address + WORD_BYTES * n
                word = number_at(address)
                if n >= feature_stop:
                    is_replaced = _has_name(words, first_own, stop, _name_of(word))
                    vector = vector_starting_with(vectors, word & _KEY)
                    if vector >= 0:  # it stays or goes as a whole
                        is_replaced |= _has_name(words, first_own, stop, vectors[vector, NAME])
                        feature_stop = n + _dimensions(address, count - n, vectors, vector)
                new_words[np.uint64(done)] = word
                done += not is_replaced
            each += 1
            start = stop
            is_context = False
        new_offsets[row + 1] = done
