"""An array as it stands in MessagePack: its type, its shape and its content."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from longplay.schemas.columns import Array, objects, offsets_of
from longplay.schemas.dictionary_coding import dictionary_coded, dictionary_decoded

StoredArray = tuple[str, tuple[int, ...], Any]
"""An array's type, its shape, and either its content or a reference to that."""
StoreBytes = Callable[[memoryview], object]
"""A function that may put an array's bytes elsewhere. It returns either those or a reference to them."""
LoadBytes = Callable[[Any], bytearray]
"""A function that gives the bytes for what a `StoreBytes` returned."""

_OBJECTS = "O"
_CODED_WORDS = "W"
_CODED_ROWS = "D"
"""Format 2 coded any long column of `bytes`, whose rows need not end where a word does."""


def stored_array(array: Array, store: StoreBytes) -> StoredArray:
    if array.dtype == object:
        return _OBJECTS, array.shape, array.tolist()
    if array.dtype == np.uint64 and array.ndim == 1 and (coded := dictionary_coded(array)):
        return _CODED_WORDS, array.shape, (store(_bytes_of(coded.codes)), store(_bytes_of(coded.dictionary)))
    return array.dtype.str, array.shape, store(_bytes_of(array))


def read_array(stored: StoredArray, load: LoadBytes) -> Array:
    dtype, shape, content = stored
    if dtype == _OBJECTS:
        return objects(content)
    if dtype == _CODED_WORDS:
        codes, dictionary = content
        return dictionary_decoded(load(codes), load(dictionary))
    if dtype == _CODED_ROWS:
        row_bytes, codes, dictionary = content
        data = dictionary_decoded(codes, dictionary).tobytes()
        offsets = offsets_of(np.frombuffer(row_bytes, np.int64)).tolist()
        return objects([data[start:stop] for start, stop in pairwise(offsets)])
    return np.frombuffer(load(content), dtype).reshape(shape)


def _bytes_of(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
