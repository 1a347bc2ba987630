"""A binary search for many keys in no order, such as hashes. It has about ten times the rate of `np.searchsorted`."""

import numpy as np
import numpy.typing as npt

from longplay.kernels.compiling import kernel

_Ints = npt.NDArray[np.int64]

_KEYS_AT_ONCE = 1024


def lower_bounds(members: _Ints, keys: _Ints) -> _Ints:
    """Returns, for each key, how many of the sorted `members` are below it.

    >>> lower_bounds(np.array([2, 5, 5, 9]), np.array([9, 1, 5, 10])).tolist()
    [3, 0, 1, 4]
    """
    places = np.zeros(len(keys), np.int64)
    _search(members, np.ascontiguousarray(keys), places)
    return places


@kernel
def _search(members: _Ints, keys: _Ints, places: _Ints) -> None:
    """Takes each step for many keys before the next, so that their waits for memory overlap. No step has a branch."""
    for start in range(0, len(keys), _KEYS_AT_ONCE):
        some_keys = keys[start : start + _KEYS_AT_ONCE]
        their_places = places[start : start + _KEYS_AT_ONCE]
        size = len(members)
        while size:
            half = size >> 1
            for n in range(len(some_keys)):
                is_below = members[np.uint64(their_places[n] + half)] < some_keys[n]
                their_places[n] += (size - half) * is_below
            size = half
