"""Dictionary coding of a column of hashed features, whose 8-byte entries repeat from candidate to candidate.

zstd would find the same repeats, in over twice the time.
"""

from itertools import pairwise
from typing import Any

import numpy as np

from longplay.kernels.compiling import kernel
from longplay.schemas.columns import Array, Objects, lengths, objects

_FEWEST_ROWS = 32
_SHORTEST_BYTES = 512
"""Smaller columns, and shorter rows such as those outside the sample, have too few repeats to gain from it."""
_CODES = 2**16
_SLOT_BITS = 17
_MIX = np.uint64(0x9E3779B97F4A7C15)


def dictionary_coded(column: list[Any]) -> tuple[memoryview, memoryview, bytes] | None:
    """The size of each row, the code of each entry, and the dictionary. None where that would save little."""
    if len(column) < _FEWEST_ROWS or type(column[0]) is not bytes or set(map(type, column)) != {bytes}:
        return None
    sizes = lengths(column)
    if (size := int(sizes.sum())) % 8 or size < _SHORTEST_BYTES * len(column):
        return None
    entries = np.frombuffer(b"".join(column), np.uint64)
    dictionary = np.zeros(min(size // 20, _CODES - 1), np.uint64)
    codes = np.empty(len(entries), np.uint16)
    if not (count := _encode(entries, np.zeros(2**_SLOT_BITS, np.uint16), dictionary, codes)):
        return None
    keys_then_values = dictionary[:count].view(np.uint32).reshape(-1, 2).T.tobytes()
    return sizes.data, codes.data, keys_then_values


def dictionary_decoded(sizes: bytes, codes: bytes, dictionary: bytes) -> Objects:
    entries = np.frombuffer(dictionary, np.uint32).reshape(2, -1).T.copy().view(np.uint64)[:, 0]
    numbers = np.frombuffer(codes, np.uint16)
    if numbers.max() >= len(entries):
        raise ValueError("a code is not in its dictionary")
    _decode(entries, numbers, decoded := np.empty(len(numbers), np.uint64))
    data = decoded.data.cast("B")
    edges = [0, *np.cumsum(np.frombuffer(sizes, np.int64)).tolist()]
    return objects([data[start:stop].tobytes() for start, stop in pairwise(edges)])


@kernel
def _encode(entries: Array, slots: Array, dictionary: Array, codes: Array) -> int:
    """Returns how much of the dictionary it has filled, or 0 if that is too small. Code 0 marks a free slot."""
    count = 1
    for n, entry in enumerate(entries):
        slot = (entry * _MIX) >> np.uint64(64 - _SLOT_BITS)
        while slots[slot] and dictionary[slots[slot]] != entry:
            slot = (slot + np.uint64(1)) % np.uint64(2**_SLOT_BITS)
        if not slots[slot]:
            if count >= len(dictionary):
                return 0
            dictionary[count] = entry
            slots[slot] = count
            count = count + 1
        codes[n] = slots[slot]
    return count


@kernel
def _decode(dictionary: Array, codes: Array, entries: Array) -> None:
    """`dictionary[codes]`, which numpy is slow at for codes of two bytes."""
    for n, code in enumerate(codes):
        entries[n] = dictionary[code]
