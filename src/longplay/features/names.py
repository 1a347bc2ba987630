"""Every hashed feature carries a key of its name, and a batch can have the name for each such key."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from longplay.features.scan import CANDIDATE, MAGNITUDE, name_key
from longplay.features.vectors import vector_keys
from longplay.schemas.columns import Ints, Words
from longplay.schemas.events import Features, is_vector
from longplay.schemas.impressions import FeatureName, SentName

ID = 0
"""What `name_keys` gives for the id of a candidate. The key of a name is never 0."""
_LONG_NAME = 256
_cached_key = lru_cache(4096)(name_key)


def feature_keys(words: Words) -> Ints:
    """Returns the key by which models know each feature."""
    return words.view(np.uint32)[::2].astype(np.int64)


def name_keys(words: Words) -> Ints:
    """Returns the key of each feature's name.

    >>> from longplay.features.hashing import hash_candidate
    >>> words = np.frombuffer(hash_candidate("a", {"tags": ["x", "y"]}), np.uint64)
    >>> name_keys(words).tolist() == [ID, name_key("tags"), name_key("tags")]
    True
    """
    keys = feature_keys(words)
    of_categories = np.where(keys & CANDIDATE, ID, words.view(np.uint32)[1::2])
    return np.where(keys & MAGNITUDE, keys, of_categories)


def sent_names(features: Features) -> list[SentName]:
    """Returns the names of those that have a value."""
    return [
        SentName(name, len(value) if isinstance(value, list) and is_vector(value) else 0)
        for name, value in features.items()
        if value is not None and value != []
    ]


def by_key(sent: Iterable[SentName]) -> dict[int, FeatureName]:
    names = {}
    for each in sent:
        if each.dimensions:
            dot_product, *dimensions = vector_keys(each.name, each.dimensions).tolist()
            names[dot_product] = FeatureName(each.name, is_dot_product=True)
            names |= dict.fromkeys(dimensions, FeatureName(each.name))
        else:
            key = _cached_key(each.name) if len(each.name) < _LONG_NAME else name_key(each.name)
            names[key] = FeatureName(each.name)
    return names


def names_by_key(features: Features) -> dict[int, FeatureName]:
    return by_key(sent_names(features))
