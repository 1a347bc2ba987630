"""This module counts the different users of each bucket, in a fixed space and without keeping any id.

Each bucket has a HyperLogLog sketch. A user who raises one of its registers counts for 1 / the chance that a new user
had of doing so, which is unbiased at any size (the martingale estimator, or HIP). It is nearly exact for a few users.
"""

from typing import Self

import numpy as np
from msgspec import Struct

from longplay.kernels.compiling import kernel
from longplay.schemas.columns import Array, Floats, Ints
from longplay.schemas.rollout import BUCKETS
from longplay.shadow.rollouts.buckets import mixed

_REGISTER_BITS = 5
_REGISTERS = 1 << _REGISTER_BITS
"""A full bucket's count is off by about 15%, and so that of half the buckets by 0.2%."""
_HIGHEST_RANK = 32


class DistinctUsers(Struct):
    """The sketches of all buckets."""

    key: int
    """The key of the users' hashes. Sketches with different keys have independent errors."""
    registers: Array

    @classmethod
    def empty(cls, key: int) -> Self:
        return cls(key=key, registers=np.zeros((BUCKETS, _REGISTERS), np.uint8))

    def add(self, buckets: Ints, user_hashes: Ints) -> Floats:
        """Returns what each row adds to the number of its bucket's users. That is 0 for a user who has come before."""
        key = mixed(np.array([self.key]), np.uint64(1))
        hashes = (mixed(user_hashes, key) >> np.uint64(64 - _REGISTER_BITS - _HIGHEST_RANK)).astype(np.int64)
        added = np.zeros(len(buckets))
        _add(self.registers, buckets, hashes, added)
        return added


@kernel
def _add(registers: Array, buckets: Ints, hashes: Ints, added: Floats) -> None:
    for i in range(len(buckets)):
        bucket = buckets[i]
        register = hashes[i] & (_REGISTERS - 1)
        rank = 1
        while rank < _HIGHEST_RANK and (hashes[i] >> (_REGISTER_BITS + rank - 1)) & 1:
            rank += 1
        if rank > registers[bucket, register]:
            chances = 0.0
            for each in range(_REGISTERS):
                chances += 1 / (1 << registers[bucket, each])
            added[i] = _REGISTERS / chances
            registers[bucket, register] = rank
