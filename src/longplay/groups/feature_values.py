"""The values of a feature as keys, clusters of them, and the names of those.

A number's key is 0 or more, and keeps its order. A category's is a hash below `ABSENT`.
"""

import struct

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from longplay.groups.clusters import Clusters
from longplay.groups.levels import equal_shares
from longplay.schemas.columns import Ints, Objects
from longplay.schemas.labels import value_label

ABSENT = -1
_MOST_LABELS = 2000

Labels = dict[int, str]
"""The text of some categories, by their keys."""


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
    numbers = keys >= 0
    present = keys != ABSENT
    if 2 * streams[numbers].sum() > streams[present].sum():
        labels = np.arange(numbers.sum()) if numbers.sum() <= count else equal_shares(streams[numbers], count)
        return Clusters(int(labels[-1]) + 1, keys[numbers], labels, ranges=True)
    places = np.argsort(np.argsort(-streams[present], kind="stable"))
    return Clusters(min(max(len(places), 1), count), keys[present], np.minimum(places, count - 1))


def add_labels(labels: Labels, features: list[tuple[str, Ints]], raw_features: Objects) -> None:
    """Notes the categories that are new, in order of arrival, while there is room. Each feature comes with its keys."""
    if len(labels) >= _MOST_LABELS:
        return
    firsts = (
        (row, key, name)
        for name, keys in features
        for key, row in np.column_stack(np.unique(keys, return_index=True)).tolist()
        if key < ABSENT and key not in labels
    )
    for row, key, name in sorted(firsts):
        if len(labels) < _MOST_LABELS:
            labels.setdefault(key, value_label(msgspec.json.decode(raw_features[row])[name]))


def lone_members(clusters: Clusters) -> list[int]:
    """The keys that have a cluster to themselves. Only they need a label."""
    keys: list[int] = clusters.members[np.array(clusters.sizes())[clusters.labels] == 1].tolist()
    return keys


def cluster_names(clusters: Clusters, labels: Labels) -> list[str | None]:
    """Each cluster's value or range, as far as that is known."""
    names: list[str | None] = []
    for number in range(clusters.count):
        keys = clusters.members[clusters.labels == number]
        if len(keys) > 1:
            names.append(f"{_number(keys[0])} to {_number(keys[-1])}" if clusters.ranges else f"{len(keys):,} others")
        else:
            names.append(next((_number(key) if key >= 0 else labels.get(key) for key in keys.tolist()), None))
    return names


def _number(key: int) -> str:
    """
    >>> _number(_key(-2.5)), _number(_key(0)), _number(_key(1999))
    ('-2.5', '0', '1999')
    """
    [size] = struct.unpack("<d", struct.pack("<q", abs(int(key) - 2**62) << 1))
    return f"{size if key >= 2**62 else -size:.10g}"
