"""The streams that are clustered, which cluster each user or item is in, and how clusters keep their numbers."""

from typing import NamedTuple, Self

import numpy as np
from msgspec import Struct, structs

from longplay.kernels.searching import lower_bounds
from longplay.rewards.moments import UNKNOWN
from longplay.schemas.columns import Floats, Ints, is_in


class Clusters(Struct):
    """One side of a grouping. `members` are keys, sorted: the hashes of ids, or the values of a feature."""

    count: int
    members: Ints
    labels: Ints
    ranges: bool = False
    """Whether the members are numbers (see `groups.feature_values`). Any other number goes with the next above it."""

    @classmethod
    def empty(cls, count: int) -> Self:
        return cls(count=count, members=np.empty(0, np.int64), labels=np.empty(0, np.int64))

    def of(self, keys: Ints) -> Ints:
        """Returns the cluster of each key, or `UNKNOWN`. If there is a single cluster, every key is in it."""
        if self.count == 1:
            return np.zeros(len(keys), np.int64)
        if not len(self.members):
            return np.full(len(keys), UNKNOWN)
        at = np.minimum(lower_bounds(self.members, keys), len(self.members) - 1)
        is_known = keys >= 0 if self.ranges else self.members[at] == keys
        return np.where(is_known, self.labels[at], UNKNOWN)

    def of_id(self, key: int) -> int:
        """Returns the cluster of one id's hash, as `of` would, but makes no arrays."""
        if self.count == 1:
            return 0
        at = int(self.members.searchsorted(key))
        return int(self.labels[at]) if at < len(self.members) and self.members[at] == key else UNKNOWN

    def without(self, keys: Ints) -> Self:
        """Returns the clusters without these members, whose keys must be sorted."""
        kept = ~is_in(self.members, keys)
        return structs.replace(self, members=self.members[kept], labels=self.labels[kept])

    def sizes(self) -> list[int]:
        return [int(size) for size in np.bincount(self.labels, minlength=self.count)]

    def renumbered(self, old: "Clusters", weights: Ints) -> tuple["Clusters", Floats]:
        """Returns the same clusters, numbered so that as much weight as possible keeps its old number.

        It also returns, for each, the weight that it kept as a share of all that was or is in it. Members
        who have come or gone are left out of that, since they have not moved.
        """
        from scipy.optimize import linear_sum_assignment  # slow to import, and most runs of a command never regroup

        before = old.of(self.members)
        count = self.count
        known = before != UNKNOWN
        overlap = np.zeros((count, max(count, old.count)))
        np.add.at(overlap, (self.labels[known], before[known]), weights[known])
        _, numbers = linear_sum_assignment(overlap[:, :count], maximize=True)
        overlap = overlap[np.argsort(numbers)]
        either = overlap.sum(axis=0)[:count] + overlap.sum(axis=1) - overlap.diagonal()
        kept = np.divide(overlap.diagonal(), either, out=np.zeros(count), where=either > 0)
        return structs.replace(self, labels=numbers[self.labels].astype(np.int64)), np.minimum(kept, 1)


Sides = tuple[Clusters, Clusters]
"""The two sides of a grouping: the clusters of users, and those of items."""


class Streams(NamedTuple):
    """The input of a grouping method, in order of time. Users and items are numbered from 0, in order of key."""

    users: Ints
    items: Ints
    listen_s: Floats
    user_keys: Ints
    item_keys: Ints

    @classmethod
    def of(cls, user_keys: Ints, item_keys: Ints, listen_s: Floats) -> Self:
        """Builds the input from each stream's user key, item key and listening time."""
        user_keys, users = np.unique(user_keys, return_inverse=True)
        item_keys, items = np.unique(item_keys, return_inverse=True)
        return cls(users=users, items=items, listen_s=listen_s, user_keys=user_keys, item_keys=item_keys)

    def first(self, count: int) -> Self:
        """Returns the first `count` streams, with their users and items numbered afresh."""
        return self.of(self.user_keys[self.users[:count]], self.item_keys[self.items[:count]], self.listen_s[:count])
