"""Which cluster each user or item is in, and how clusters keep their numbers."""

from typing import Self

import numpy as np
from msgspec import Struct

from longplay.rewards.moments import UNKNOWN
from longplay.schemas.columns import Floats, Ints


class Clusters(Struct):
    """One side of a grouping. `members` are the hashes of ids, sorted."""

    count: int
    members: Ints
    labels: Ints

    @classmethod
    def empty(cls, count: int) -> Self:
        return cls(count, np.empty(0, np.int64), np.empty(0, np.int64))

    def of(self, hashes: Ints) -> Ints:
        """The cluster of each. A side with a single cluster has no strangers."""
        if self.count == 1:
            return np.zeros(len(hashes), np.int64)
        if not len(self.members):
            return np.full(len(hashes), UNKNOWN)
        at = np.minimum(np.searchsorted(self.members, hashes), len(self.members) - 1)
        return np.where(self.members[at] == hashes, self.labels[at], UNKNOWN)

    def sizes(self) -> list[int]:
        return [int(size) for size in np.bincount(self.labels, minlength=self.count)]

    def renumbered(self, old: "Clusters", weights: Ints) -> tuple["Clusters", Floats]:
        """The same clusters, numbered so that as much weight as possible keeps its old number.

        Also, for each, the weight that it kept as a share of all that was or is in it. Members
        who have come or gone are left out of that, since they have not moved.
        """
        from scipy.optimize import linear_sum_assignment  # slow to import, and most runs of a command never regroup

        before = old.of(self.members)
        known = before != UNKNOWN
        overlap = np.zeros((self.count, self.count))
        np.add.at(overlap, (self.labels[known], before[known]), weights[known])
        _, numbers = linear_sum_assignment(overlap, maximize=True)
        overlap = overlap[np.argsort(numbers)]
        either = overlap.sum(axis=0) + overlap.sum(axis=1) - overlap.diagonal()
        kept = np.divide(overlap.diagonal(), either, out=np.zeros(self.count), where=either > 0)
        return Clusters(self.count, self.members, numbers[self.labels].astype(np.int64)), np.minimum(kept, 1)
