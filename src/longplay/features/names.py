"""Every hashed feature carries a key of its name, and a batch can have the name for each such key."""

import numpy as np

from longplay.features.scan import CANDIDATE, MAGNITUDE, name_key
from longplay.features.vectors import vector_keys
from longplay.schemas.columns import Ints, Words
from longplay.schemas.events import Features, is_vector
from longplay.schemas.impressions import FeatureName

ID = 0
"""What `name_keys` gives for the id of a candidate. The key of a name is never 0."""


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


def names_by_key(features: Features) -> dict[int, FeatureName]:
    names = {}
    for name, value in features.items():
        if isinstance(value, list) and is_vector(value):
            dot_product, *dimensions = vector_keys(name, len(value)).tolist()
            names[dot_product] = FeatureName(name, is_dot_product=True)
            names |= dict.fromkeys(dimensions, FeatureName(name))
        else:
            names[name_key(name)] = FeatureName(name)
    return names
