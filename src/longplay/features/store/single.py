"""Looks up one decision, with the results of `FeatureStore.look_up`.

For one row, making small arrays and calling kernels costs several times the look-up itself. So one kernel runs the same
steps in scratch arrays. Threads can share those, since it keeps Python's lock.
"""

import numpy as np
from msgspec import Struct

from longplay.features.store.affinities import SCRATCH, affinities_into
from longplay.features.store.filling import fill_sets, find_sets
from longplay.features.store.known_vectors import vector_table
from longplay.features.store.pairing import paired
from longplay.features.store.store import FeatureStore
from longplay.kernels.compiling import eight_bytes, exclusive_kernel
from longplay.schemas.columns import Array, Floats, Ints
from longplay.schemas.history import History
from longplay.schemas.lists import WORD_BYTES, WordLists

_MOST_WORDS = 2**13
"""A decision with more words than this takes the general path, which lets other threads run."""
_room = np.empty((2, _MOST_WORDS), np.int64), np.empty((_MOST_WORDS + 1, 3), np.int64), np.empty(1, bool), *SCRATCH
"""The scratch arrays of `_look_up`, from `spans` on."""


class LookedUpAlone(Struct, gc=False):
    features: bytes
    history: History | None
    is_too_large: bool


class SingleLookUp:
    """A reader of a store that no longer changes. Any thread may call it."""

    def __init__(self, store: FeatureStore) -> None:
        self.store = store
        self._has_catalogue = store.has_catalogue
        self._names = store.history_names
        self._vectors = vector_table(store.vectors)
        self._arguments = self._vectors, store.users.directory, *store.history_source, *_room

    def __call__(self, features: bytes, candidates: int, user_hash: int, time_ms: int) -> LookedUpAlone:
        """`features` are those of a context and of so many `candidates`."""
        words = np.empty(_MOST_WORDS if self._has_catalogue else 0, np.int64)
        values = np.empty((candidates, len(self._names)), np.float32)
        numbers = np.empty(3, np.int64)
        size = _look_up(features, user_hash, time_ms, words, values, numbers, *self._arguments)
        if size < 0:
            found = self.store.look_up(WordLists.of([features]), np.array([user_hash]), np.array([time_ms]))
            return LookedUpAlone(found.features.words.tobytes(), found.history, bool(found.is_too_large[0]))
        if self._has_catalogue:
            features = self._paired(words[:size], candidates).tobytes()
        if not self._names:
            return LookedUpAlone(features, None, False)
        history = History(names=self._names, values=values, first=numbers[:2], user_cluster=numbers[2:])
        return LookedUpAlone(features, history, False)

    def _paired(self, words: Ints, candidates: int) -> Array:
        if not self.store.vectors:
            return words
        row = WordLists(words=words.view(np.uint64), offsets=np.array([0, len(words)]))
        return paired(row, candidates, self._vectors).words


@exclusive_kernel
def _look_up(
    features: bytes,
    user_hash: int,
    time_ms: int,
    new_words: Ints,
    values: Array,
    numbers: Ints,
    vectors: Array,
    users: Ints,
    most_plays: int,
    keep_ms: int,
    categories: Ints,
    play_table: Ints,
    items: Ints,
    user_clusters: Ints,
    item_clusters: Ints,
    spans: Ints,
    found: Ints,
    is_too_large: Array,
    plays: Ints,
    slots: Array,
    sums: Floats,
    entries: Ints,
) -> int:
    """Fills in `new_words`, unless that is empty, and returns their count. It returns -1 for a row that is too large.

    `numbers` gets `History.first`, and then the user's cluster.
    """
    size = len(features) // WORD_BYTES
    if size > _MOST_WORDS:
        return -1
    words = spans[0, :size]
    offsets = spans[1, :2]
    new_offsets = spans[1, 2:4]
    user_hashes = spans[1, 4:5]
    times_ms = spans[1, 5:6]
    unknown = spans[1, 6:7]
    for n in range(size):
        words[n] = eight_bytes(features, WORD_BYTES * n)
    offsets[0] = 0
    offsets[1] = size
    user_hashes[0] = user_hash
    times_ms[0] = time_ms
    if len(new_words):
        most = find_sets(words, offsets, user_hashes, times_ms, users, items, found, unknown, is_too_large)
        if is_too_large[0] or most > len(new_words):
            return -1
        fill_sets(words, offsets, found, vectors, new_words, new_offsets)
        words = new_words
        offsets = new_offsets
    if most_plays:
        for candidate in range(values.shape[0]):
            for column in range(values.shape[1]):
                values[candidate, column] = 0
        numbers[0] = 0
        numbers[1] = len(values)
        affinities_into(
            most_plays,
            keep_ms,
            categories,
            play_table,
            items,
            user_clusters,
            item_clusters,
            0,
            1,
            words,
            offsets,
            user_hashes,
            times_ms,
            numbers[:2],
            plays,
            slots,
            sums,
            entries,
            values,
            numbers[2:],
        )
    return int(offsets[1])
