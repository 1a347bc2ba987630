"""Finds the names of a page's hashed features, in its request and in the catalogue."""

import numpy as np

from longplay.features.batch import FeatureBatch
from longplay.features.names import ID, by_key, name_keys, sent_names
from longplay.features.store.store import FeatureStore, record_in_effect
from longplay.schemas.columns import Words
from longplay.schemas.events import Features
from longplay.schemas.impressions import FeatureName
from longplay.validation.candidates import read_candidate, read_context, split_candidates
from longplay.validation.shelves import CheckedShelf

_MOST_READ = 64
_MOST_NAMES = 4096
"""These two bound the work where every candidate has names of its own."""


def names_on_page(
    shelves: list[CheckedShelf], words: Words, batch: FeatureBatch, store: FeatureStore, user_hash: int, time_ms: int
) -> dict[int, FeatureName]:
    """Reads the context, and only the first candidate that has each other name. `words` are those of `batch`."""
    names: dict[int, FeatureName] = {}

    def add(*found: Features) -> int:
        sent = [name for features in found for name in sent_names(features)]
        names.update(by_key(sent))
        return len(sent)

    # The shelves' contexts differ in no name.
    count = add(read_context(shelves[0].candidate_set.context), record_in_effect(store.users, user_hash, time_ms))
    keys, places = np.unique(name_keys(words), return_index=True)
    owners = np.searchsorted(batch.start, places, "right") - 1
    read: set[int] = set()
    for key, candidate in zip(keys.tolist(), owners.tolist(), strict=True):
        if key == ID or key in names or candidate in read or candidate < 0:
            continue
        if len(read) == _MOST_READ or count > _MOST_NAMES:
            break
        read.add(candidate)
        shelf = int(np.searchsorted(batch.first, candidate, "right")) - 1
        text = split_candidates(shelves[shelf].candidate_set.candidates)[candidate - batch.first[shelf]]
        item = words.view(np.int64).item(batch.start[candidate])
        count += add(read_candidate(bytes(text)).features or {}, record_in_effect(store.items, item, time_ms))
    return names
