"""A hashed vector does not say where it starts or stops, so kernels know the catalogue's by a table of their keys."""

from functools import lru_cache

import numpy as np

from longplay.features.scan import name_key
from longplay.features.vectors import vector_keys
from longplay.kernels.compiling import inlined
from longplay.schemas.columns import Array
from longplay.schemas.events import MAX_DIMENSIONS

# The columns of the table. The keys of the other dimensions follow.
NAME = 0
PRODUCT = 1
FIRST_DIMENSION = 2


@lru_cache(4)
def vector_table(names: tuple[str, ...]) -> Array:
    """Returns a row of keys for each name, in the order of their first dimensions."""
    table = np.empty((len(names), FIRST_DIMENSION + MAX_DIMENSIONS), np.uint32)
    for row, name in enumerate(names):
        table[row, NAME] = name_key(name)
        table[row, PRODUCT:] = vector_keys(name, MAX_DIMENSIONS)
    return table[np.argsort(table[:, FIRST_DIMENSION], kind="stable")]


@inlined
def vector_starting_with(vectors: Array, key: int) -> int:
    """Returns the row of the vector whose first dimension has this key, or else -1."""
    low = 0
    high = len(vectors)
    while low < high:
        middle = (low + high) >> 1
        if vectors[middle, FIRST_DIMENSION] < key:
            low = middle + 1
        else:
            high = middle
    return low if low < len(vectors) and vectors[low, FIRST_DIMENSION] == key else -1
