"""Pairs vectors once the catalogue has supplied one side or both, as `features.vectors` does for those of an event."""

import numpy as np

from longplay.features.scan import CANDIDATE
from longplay.features.store.known_vectors import PRODUCT, vector_starting_with
from longplay.kernels.compiling import inlined, kernel
from longplay.schemas.columns import Array, Ints
from longplay.schemas.events import LARGEST_FEATURE
from longplay.schemas.lists import WordLists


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
    old = np.ascontiguousarray(features.words)
    halves = words.view(np.uint32)
    _pair(old.view(np.uint32), old.view(np.float32), features.offsets, keys, halves, words.view(np.float32), offsets)
    return WordLists(words=words[: offsets[-1]], offsets=offsets)


@inlined
def _dimensions(halves: Array, at: int, stop: int, keys: Array) -> int:
    """Returns the length of the vector that starts at this word, or 0 if none does."""
    count = 0
    while at + count < stop and count + 1 < len(keys) and halves[2 * (at + count)] == keys[count + 1]:
        count += 1
    return count


@kernel
def _pair(
    halves: Array, values: Array, offsets: Ints, keys: Array, new_halves: Array, new_values: Array, new_offsets: Ints
) -> None:
    """Word n has its key in `halves[2 * n]` and its value in `values[2 * n + 1]`. `keys` has the product's first."""
    done = 0
    new_offsets[0] = 0
    for row in range(len(offsets) - 1):
        start = offsets[row]
        stop = offsets[row + 1]

        # 1. Find the context's vector, and whether some candidate has one to go with it.
        vector = start
        dimensions = 0
        candidates_start = start
        while candidates_start < stop and not halves[2 * candidates_start] & CANDIDATE:
            if halves[2 * candidates_start] == keys[1]:
                vector = candidates_start
                dimensions = _dimensions(halves, vector, stop, keys)
            candidates_start += 1
        is_paired = False
        for at in range(candidates_start, stop if dimensions else candidates_start):
            is_paired = _dimensions(halves, at, stop, keys) == dimensions
            if is_paired:
                break

        # 2. Copy the row. A candidate that has its product from the event keeps that. None gets two, even if another
        # of its features has the vector's key by chance, since there is room for one.
        lacks_product = False
        for at in range(start, stop):
            if is_paired and vector <= at < vector + dimensions:
                continue
            if halves[2 * at] & CANDIDATE:
                lacks_product = is_paired
            elif halves[2 * at] == keys[0]:
                lacks_product = False
            elif lacks_product and _dimensions(halves, at, stop, keys) == dimensions:
                lacks_product = False
                product = 0.0
                for n in range(dimensions):
                    product += np.float64(values[2 * (vector + n) + 1]) * values[2 * (at + n) + 1]
                new_halves[2 * done] = keys[0]
                new_values[2 * done + 1] = min(max(product, -LARGEST_FEATURE), LARGEST_FEATURE)
                done += 1
            new_halves[2 * done] = halves[2 * at]
            new_halves[2 * done + 1] = halves[2 * at + 1]
            done += 1
        new_offsets[row + 1] = done
