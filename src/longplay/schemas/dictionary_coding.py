"""Dictionary coding of hashed features, whose 8-byte words repeat from candidate to candidate.

zstd would find the same repeats in over twice the time, at each of the three topics that features pass through. The
sizing in docs/speed.md rests on that.
"""

from typing import NamedTuple

import numpy as np

from longplay.kernels.compiling import kernel
from longplay.schemas.columns import Array, Words

_FEWEST_WORDS = 2048
"""Fewer words have too few repeats to gain from a dictionary."""
_CODES = 2**16
_SLOT_BITS = 17
_MIX = np.uint64(0x9E3779B97F4A7C15)


class CodedWords(NamedTuple):
    codes: Array
    """Each word's index in the dictionary, in two bytes."""
    dictionary: Array
    """The lower halves of the different words, and then their upper halves. zstd compresses those better apart."""


def dictionary_coded(words: Words) -> CodedWords | None:
    """Returns None where a dictionary would save little."""
    if len(words) < _FEWEST_WORDS:
        return None
    dictionary = np.zeros(min(len(words) * 2 // 5, _CODES - 1), np.uint64)
    codes = np.empty(len(words), np.uint16)
    count = _encode(words, np.zeros(2**_SLOT_BITS, np.uint16), dictionary, codes)
    if not count:
        return None
    return CodedWords(codes=codes, dictionary=dictionary[:count].view(np.uint32).reshape(-1, 2).T.ravel())


def dictionary_decoded(codes: bytes | bytearray, dictionary: bytes | bytearray) -> Words:
    different = np.frombuffer(dictionary, np.uint32).reshape(2, -1).T.copy().view(np.uint64)[:, 0]
    indexes = np.frombuffer(codes, np.uint16)
    if indexes.max() >= len(different):
        raise ValueError("a code is not in its dictionary")
    words = np.empty(len(indexes), np.uint64)
    _decode(different, indexes, words)
    return words


@kernel
def _encode(words: Words, slots: Array, dictionary: Words, codes: Array) -> int:
    """Returns how much of the dictionary it has filled, or 0 if that is too small. Code 0 marks a free slot."""
    count = 1
    for n, word in enumerate(words):
        slot = (word * _MIX) >> np.uint64(64 - _SLOT_BITS)
        while slots[slot] and dictionary[slots[slot]] != word:
            slot = (slot + np.uint64(1)) % np.uint64(2**_SLOT_BITS)
        if not slots[slot]:
            if count >= len(dictionary):
                return 0
            dictionary[count] = word
            slots[slot] = count
            count += 1
        codes[n] = slots[slot]
    return count


@kernel
def _decode(dictionary: Words, codes: Array, words: Words) -> None:
    """Fills `words` with `dictionary[codes]`, which numpy is slow at for codes of two bytes."""
    for n, code in enumerate(codes):
        words[n] = dictionary[code]
