"""A catalogue has the hashed features of items, so that a candidate can be given by its id alone."""

import numpy as np

from longplay.features.scan import CANDIDATE
from longplay.kernels.compiling import kernel
from longplay.schemas.columns import Ints, Words
from longplay.schemas.lists import WordLists


class HashedCatalogue:
    """`items` has a row for each item, which is the hash of its id and then its features.

    >>> from longplay.features.hashing import hash_candidate
    >>> jazz, unknown = hash_candidate("a", {"genre": "jazz"}), hash_candidate("b", {})
    >>> bare = WordLists.of([unknown + hash_candidate("a", {})])
    >>> HashedCatalogue(WordLists.of([jazz])).filled(bare).as_bytes() == [unknown + jazz]
    True
    """

    def __init__(self, items: WordLists) -> None:
        ids = items.words[items.offsets[:-1]]
        order = np.argsort(ids)
        self._items = items[order]
        self._ids = ids[order]
        bits = len(ids).bit_length()
        self._shift = np.uint64(63 - bits)
        self._buckets = np.searchsorted(self._ids >> self._shift, np.arange(2 ** (bits + 1) + 1, dtype=np.uint64))
        """Where the ids start that have each value of the top bits. Most such buckets hold one id or none."""

    def filled(self, features: WordLists) -> WordLists:
        """Returns the same rows, in which each candidate that had no features of its own has its item's."""
        found = np.empty(len(features.words), np.int64)
        offsets = np.zeros(len(features.offsets), np.int64)
        items = self._items
        _look_up(features.words, features.offsets, self._ids, self._buckets, self._shift, items.offsets, found, offsets)
        words = np.empty(offsets[-1], np.uint64)
        _fill(features.words, found, items.words, items.offsets, words)
        return WordLists(words=words, offsets=offsets)


@kernel
def _look_up(
    words: Words,
    offsets: Ints,
    ids: Words,
    buckets: Ints,
    shift: np.uint64,
    item_offsets: Ints,
    found: Ints,
    new_offsets: Ints,
) -> None:
    """Puts in `found` the item of each bare id, or -1 for any other word. Works out where each row will then stop."""
    flag = np.uint64(CANDIDATE)
    size = 0
    for row in range(len(offsets) - 1):
        stop = offsets[row + 1]
        for at in range(offsets[row], stop):
            found[at] = -1
            if words[at] & flag and (at + 1 == stop or words[at + 1] & flag):
                bucket = np.int64(words[at] >> shift)
                for item in range(buckets[bucket], buckets[bucket + 1]):
                    if ids[item] == words[at]:
                        found[at] = item
            size += 1 if found[at] < 0 else item_offsets[found[at] + 1] - item_offsets[found[at]]
        new_offsets[row + 1] = size


@kernel
def _fill(words: Words, found: Ints, item_words: Words, item_offsets: Ints, filled: Words) -> None:
    done = 0
    for at in range(len(words)):
        if found[at] < 0:
            filled[done] = words[at]
            done += 1
            continue
        for n in range(item_offsets[found[at]], item_offsets[found[at] + 1]):
            filled[np.uint64(done)] = item_words[np.uint64(n)]
            done += 1
