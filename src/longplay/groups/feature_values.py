"""Clusters the values of a feature by their keys, which `FeatureValue` gives, and names the clusters."""

import numpy as np

from longplay.groups.clusters import Clusters
from longplay.groups.levels import equal_shares
from longplay.schemas.columns import Categories, Ints
from longplay.schemas.impressions import FeatureValues
from longplay.schemas.labels import ABSENT, FeatureValue, number_label

_MOST_LABELS = 2000

Labels = dict[int, str]
"""The text of some categories, by their keys."""


def value_keys(feature_values: FeatureValues, column: str, rows: int) -> Ints:
    """Returns the key of each impression's value in that column."""
    values = feature_values.get(column) or Categories.absent(rows)
    return values.mapped(lambda value: value.key, ABSENT, np.int64)


def cluster_values(keys: Ints, streams: Ints, count: int) -> Clusters:
    """Returns at most `count` clusters of the values with these keys. `streams` has each value's number of streams.

    Where most streams have a number, the clusters are ranges with equal shares of the streams. Otherwise each value is
    a cluster, and the rarest share the last.
    """
    numbers = keys >= 0
    present = keys != ABSENT
    if 2 * streams[numbers].sum() > streams[present].sum():
        labels = np.arange(numbers.sum()) if numbers.sum() <= count else equal_shares(streams[numbers], count)
        return Clusters(count=int(labels[-1]) + 1, members=keys[numbers], labels=labels, ranges=True)
    ranks = np.argsort(np.argsort(-streams[present], kind="stable"))
    return Clusters(count=min(max(len(ranks), 1), count), members=keys[present], labels=np.minimum(ranks, count - 1))


def add_labels(labels: Labels, columns: list[Categories[FeatureValue]]) -> None:
    """Notes the categories that are new, in order of arrival, while there is room."""
    if len(labels) >= _MOST_LABELS:
        return
    new = []
    for column in columns:
        codes, first_rows = np.unique(column.codes, return_index=True)
        for code, row in zip(codes.tolist(), first_rows.tolist(), strict=True):
            if code >= 0 and column.values[code].key < ABSENT and column.values[code].key not in labels:
                new.append((row, column.values[code]))
    for _, value in sorted(new, key=lambda pair: (pair[0], pair[1].key)):
        if len(labels) < _MOST_LABELS:
            labels.setdefault(value.key, value.label)


def lone_members(clusters: Clusters) -> list[int]:
    """Returns the keys that have a cluster to themselves. Only they need a label."""
    is_alone = np.array(clusters.sizes())[clusters.labels] == 1
    keys: list[int] = clusters.members[is_alone].tolist()
    return keys


def cluster_names(clusters: Clusters, labels: Labels) -> list[str | None]:
    """Returns each cluster's value or range, as far as that is known."""
    members = [clusters.members[clusters.labels == number].tolist() for number in range(clusters.count)]
    return [_cluster_name(keys, clusters.ranges, labels) for keys in members]


def _cluster_name(keys: list[int], is_range: bool, labels: Labels) -> str | None:
    if not keys:
        return None
    if len(keys) == 1:
        return number_label(keys[0]) if keys[0] >= 0 else labels.get(keys[0])
    return f"{number_label(keys[0])} to {number_label(keys[-1])}" if is_range else f"{len(keys):,} others"
