"""Pairs vectors once the catalogue has supplied one side or both, as `features.vectors` does for those of an event."""

import numpy as np

from longplay.features.scan import CANDIDATE
from longplay.features.vectors import vector_keys
from longplay.kernels.compiling import inlined, kernel
from longplay.schemas.columns import Array, Ints
from longplay.schemas.events import LARGEST_FEATURE, MAX_DIMENSIONS
from longplay.schemas.lists import WordLists


def paired(features: WordLists, candidates: int, name: str) -> WordLists:
    """Gives each candidate its dot product with the context's vector of this name, which is then left out.

    Vectors of different lengths have no product.
    """
    words = np.empty(len(features.words) + candidates, np.uint64)
    offsets = np.empty(len(features.offsets), np.int64)
    old = np.ascontiguousarray(features.words)
    keys = vector_keys(name, MAX_DIMENSIONS)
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

        # 2. Copy the row. A candidate that has its product from the event keeps that.
        for at in range(start, stop):
            if is_paired and vector <= at < vector + dimensions:
                continue
            if is_paired and _dimensions(halves, at, stop, keys) == dimensions and halves[2 * at - 2] != keys[0]:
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
