"""Pairs vectors once the catalogue has supplied one side or both, as `features.vectors` does for those of an event."""

import numpy as np

from longplay.features.scan import CANDIDATE
from longplay.features.store.known_vectors import PRODUCT, vector_starting_with
from longplay.kernels.compiling import inlined, kernel
from longplay.schemas.columns import Array, Ints, Words
from longplay.schemas.events import LARGEST_FEATURE
from longplay.schemas.lists import WordLists

_HALF = np.uint64(32)


def paired(features: WordLists, candidates: int, vectors: Array) -> WordLists:
    """Gives each candidate its dot products with the context's vectors, which are then left out.

    `vectors` is the catalogue's `vector_table`. Vectors of different lengths have no product.
    """
    if not len(vectors):
        return features
    is_in_a_context = np.zeros(len(vectors), bool)
    _find_in_contexts(np.ascontiguousarray(features.words).view(np.uint32), features.offsets, vectors, is_in_a_context)
    for vector in is_in_a_context.nonzero()[0].tolist():
        features = _with_products(features, candidates, vectors[vector, PRODUCT:])
    return features


@kernel
def _find_in_contexts(halves: Array, offsets: Ints, vectors: Array, is_found: Array) -> None:
    for row in range(len(offsets) - 1):
        for at in range(offsets[row], offsets[row + 1]):
            if halves[2 * at] & CANDIDATE:
                break
            vector = vector_starting_with(vectors, halves[2 * at])
            if vector >= 0:
                is_found[vector] = True


def _with_products(features: WordLists, candidates: int, keys: Array) -> WordLists:
    words = np.empty(len(features.words) + candidates, np.uint64)
    offsets = np.empty(len(features.offsets), np.int64)
    _pair(np.ascontiguousarray(features.words), features.offsets, keys, words, offsets)
    return WordLists(words=words[: offsets[-1]], offsets=offsets)


@inlined
def _key(words: Words, at: int) -> np.uint32:
    return np.uint32(words[np.uint64(at)])


@inlined
def _value(words: Words, at: int) -> float:
    return np.float64(np.uint32(words[np.uint64(at)] >> _HALF).view(np.float32))


@inlined
def _dimensions(words: Words, at: int, stop: int, keys: Array) -> int:
    """Returns the length of the vector that starts at this word, or 0 if none does."""
    most = min(stop - at, len(keys) - 1)
    count = 0
    while count < most and _key(words, at + count) == keys[np.uint64(count + 1)]:
        count += 1
    return count


@kernel
def _pair(words: Words, offsets: Ints, keys: Array, new_words: Words, new_offsets: Ints) -> None:
    """`keys` has the key of the product, and then those of the dimensions."""
    product_key = keys[0]
    first_key = keys[1]
    done = 0
    new_offsets[0] = 0
    for row in range(len(offsets) - 1):
        start = offsets[row]
        stop = offsets[row + 1]

        # 1. Find the context's vector, and whether some candidate has one to go with it.
        vector = start
        dimensions = 0
        candidates_start = start
        while candidates_start < stop and not _key(words, candidates_start) & CANDIDATE:
            if _key(words, candidates_start) == first_key:
                vector = candidates_start
                dimensions = _dimensions(words, vector, stop, keys)
            candidates_start += 1
        is_paired = False
        for at in range(candidates_start, stop if dimensions else candidates_start):
            is_paired = _dimensions(words, at, stop, keys) == dimensions
            if is_paired:
                break

        # 2. Copy the row. A candidate that has its product from the event keeps that. None gets two, even if another
        # of its features has the vector's key by chance, since there is room for one.
        for at in range(start, candidates_start):
            new_words[np.uint64(done)] = words[np.uint64(at)]
            done += not (is_paired and vector <= at < vector + dimensions)
        lacks_product = False
        at = candidates_start
        while at < stop:
            key = _key(words, at)
            if key == first_key and lacks_product and _dimensions(words, at, stop, keys) == dimensions:
                lacks_product = False
                product = 0.0
                for n in range(dimensions):
                    product += _value(words, vector + n) * _value(words, at + n)
                    new_words[np.uint64(done + 1 + n)] = words[np.uint64(at + n)]
                bits = np.float32(min(max(product, -LARGEST_FEATURE), LARGEST_FEATURE)).view(np.uint32)
                new_words[np.uint64(done)] = np.uint64(bits) << _HALF | np.uint64(product_key)
                done += 1 + dimensions
                at += dimensions
                continue
            lacks_product = is_paired if key & CANDIDATE else lacks_product and key != product_key
            new_words[np.uint64(done)] = words[np.uint64(at)]
            done += 1
            at += 1
        new_offsets[row + 1] = done
