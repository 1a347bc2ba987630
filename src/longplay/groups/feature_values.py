"""The values of a feature as keys, and clusters of them.

A number's key is 0 or more, and keeps its order. A category's is a hash below `ABSENT`.
"""

import struct

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from longplay.groups.clusters import Clusters
from longplay.groups.levels import equal_shares
from longplay.schemas.columns import Ints, Objects

ABSENT = -1


def feature_keys(raw_features: Objects, name: str) -> Ints:
    """The key of one feature in each of `Impressions.raw_features`."""
    keys = {text: _key(msgspec.json.decode(text or b"{}").get(name)) for text in set(raw_features)}
    return np.fromiter(map(keys.__getitem__, raw_features), np.int64, len(raw_features))


def _key(value: object) -> int:
    if value is None or value == []:
        return ABSENT
    if isinstance(value, float | int) and not isinstance(value, bool):
        [size] = struct.unpack("<q", struct.pack("<d", abs(value)))
        return int(2**62 + (size >> 1 if value > 0 else -(size >> 1)))
    members = value if isinstance(value, list) else [str(value).lower() if isinstance(value, bool) else value]
    return ABSENT - 1 - (xxh3_64_intdigest(msgspec.json.encode(sorted(set(members)))) >> 2)


def cluster_values(keys: Ints, streams: Ints, count: int) -> Clusters:
    """Where most streams have a number, ranges with equal shares of them.

    Otherwise each value is a cluster, and the rarest share the last.
    """
    numbers, present = keys >= 0, keys != ABSENT
    if 2 * streams[numbers].sum() > streams[present].sum():
        labels = np.arange(numbers.sum()) if numbers.sum() <= count else equal_shares(streams[numbers], count)
        return Clusters(int(labels[-1]) + 1, keys[numbers], labels, ranges=True)
    places = np.argsort(np.argsort(-streams[present], kind="stable"))
    return Clusters(min(max(len(places), 1), count), keys[present], np.minimum(places, count - 1))
