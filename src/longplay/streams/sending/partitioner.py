"""This module chooses the partitions of keyed records, a batch at a time."""

from collections.abc import Sequence

import numpy as np

from longplay.kernels.compiling import kernel
from longplay.schemas.columns import Ints

# The constants of Kafka's murmur2.
_SEED = 0x9747B28C
_MIX = 0x5BD1E995
_WORD = 0xFFFFFFFF


def partitions_of(keys: Sequence[bytes], count: int) -> list[int]:
    """Returns each key's partition, as Kafka's Java producer chooses it. aiokafka's own takes 4 to 10 µs a key."""
    stops = np.cumsum([len(key) for key in keys], dtype=np.int64)
    hashes = np.empty(len(keys), np.int64)
    _murmur2(b"".join(keys), stops, hashes)
    numbers: list[int] = ((hashes & 0x7FFFFFFF) % count).tolist()
    return numbers


@kernel
def _murmur2(keys: bytes, stops: Ints, hashes: Ints) -> None:
    """Writes the murmur2 hash of each key to `hashes`. The keys are joined, and `stops` says where each ends."""
    start = 0
    for n, stop in enumerate(stops):
        state = _SEED ^ (stop - start)
        for at in range(start, stop, 4):
            word = 0
            for byte in range(min(4, stop - at)):
                word |= int(keys[at + byte]) << 8 * byte
            if at + 4 <= stop:
                word = word * _MIX & _WORD
                state = (state * _MIX ^ (word ^ word >> 24) * _MIX) & _WORD
            else:
                state = (state ^ word) * _MIX & _WORD
        state = (state ^ state >> 13) * _MIX & _WORD
        hashes[n] = state ^ state >> 15
        start = stop
