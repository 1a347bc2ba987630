"""The partition of each key, as Kafka's Java producer chooses it. aiokafka's own takes 4 to 10 µs a key."""

from collections.abc import Sequence

import numpy as np

from longplay.kernel import kernel
from longplay.schemas.columns import Ints

_SEED, _MIX, _WORD = 0x9747B28C, 0x5BD1E995, 0xFFFFFFFF


def partitions_of(keys: Sequence[bytes], count: int) -> list[int]:
    stops = np.cumsum([len(key) for key in keys], dtype=np.int64)
    numbers: list[int] = ((_murmur2(b"".join(keys), stops) & 0x7FFFFFFF) % count).tolist()
    return numbers


@kernel
def _murmur2(keys: bytes, stops: Ints) -> Ints:
    hashes, start = np.empty(len(stops), np.int64), 0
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
        hashes[n], start = state ^ state >> 15, stop
    return hashes
