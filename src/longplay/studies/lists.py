"""This module divides impressions into the lists that are ranked."""

from typing import NamedTuple, Self

import numpy as np

from longplay.schemas.columns import Array, Ints
from longplay.studies.bootstrap import MIN_USERS
from longplay.studies.sample import Sample


class RankedLists(NamedTuple):
    number: Ints
    """The number of each impression's list, from 0."""
    are_decisions: bool
    """Whether each list is a decision. If not, each is all the impressions of one user."""

    @classmethod
    def of(cls, part: Sample) -> Self:
        own_decisions = -1 - np.arange(len(part))  # an impression that names no decision is one by itself
        slates = cls(number=numbered(np.where(part.decision != 0, part.decision, own_decisions)), are_decisions=True)
        if len(np.unique(part.user[slates.can_be_ranked])) >= MIN_USERS:
            return slates
        return cls(number=numbered(part.user), are_decisions=False)

    @property
    def can_be_ranked(self) -> Array:
        """A mask of the impressions that are in a list of two or more."""
        return np.asarray(np.bincount(self.number)[self.number] > 1)

    @property
    def starts(self) -> Ints:
        """For each impression, the row of the first in its list."""
        return np.unique(self.number, return_index=True)[1][self.number]


def numbered(keys: Ints) -> Ints:
    """Replaces each key with its rank among the distinct keys."""
    return np.unique(keys, return_inverse=True)[1]
