"""This module says which bucket a user is in, and which buckets a rollout gives its treatment.

Servers and learners of different releases must agree on all of this, so it is part of the format.
"""

from functools import lru_cache

import numpy as np
from xxhash import xxh3_64_intdigest

from longplay.schemas.columns import Array, Ints
from longplay.schemas.rollout import BUCKETS, has_fixed_buckets

_MIX = np.uint64(0x9E3779B97F4A7C15)


def mixed(numbers: Ints, key: np.uint64 | Array) -> Array:
    """Hashes 64-bit numbers under a key. No two numbers get the same result."""
    words = numbers.astype(np.uint64) ^ key
    for _ in range(2):
        words = (words ^ words >> np.uint64(32)) * _MIX
    return np.asarray(words)


def fixed_buckets_of(user_hashes: Ints) -> Ints:
    """Returns the bucket that each user is in at all times, and in which their past is kept."""
    return _hashed_buckets(user_hashes, np.uint64(0))


def buckets_of(user_hashes: Ints, salt: str) -> Ints:
    """Returns the number that each user's bucket has in one rollout.

    A salt shuffles the fixed buckets. One that release 0.2 made hashes the users themselves, who so keep their arms.
    """
    if has_fixed_buckets(salt):
        return shuffle_of(salt)[fixed_buckets_of(user_hashes)]
    return _hashed_buckets(user_hashes, _key_of(salt))


@lru_cache(16)
def shuffle_of(salt: str) -> Ints:
    """Returns the number that a salt gives each fixed bucket."""
    numbers = np.argsort(mixed(np.arange(BUCKETS), _key_of(salt)))
    numbers.flags.writeable = False
    return numbers


def treated_buckets(share: float) -> int:
    """Returns how many of the lowest buckets get the new policy. So a larger share keeps those who are in."""
    return round(share * BUCKETS)


def _hashed_buckets(user_hashes: Ints, key: np.uint64) -> Ints:
    return ((mixed(user_hashes, key) >> np.uint64(16)) % np.uint64(BUCKETS)).astype(np.int64)


def _key_of(salt: str) -> np.uint64:
    return np.uint64(xxh3_64_intdigest(salt.encode()))
