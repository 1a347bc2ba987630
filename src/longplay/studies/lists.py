"""This module divides impressions into the lists that are ranked."""

from typing import Literal, NamedTuple, Self

import numpy as np

from longplay.schemas.columns import Array, Ints
from longplay.schemas.events import MAX_CARDS
from longplay.studies.bootstrap import MIN_USERS
from longplay.studies.sample import Sample


class RankedLists(NamedTuple):
    number: Ints
    """The number of each impression's list, from 0."""
    kind: Literal["users", "decisions", "shelves"]
    """What a list is: all the impressions of one user, a decision, or a shelf of a page."""

    @classmethod
    def of(cls, part: Sample) -> Self:
        """An impression that says nothing of a ranker is a list by itself, and so is never ranked."""
        is_rankable = part.is_rankable
        alone = -1 - np.arange(len(part))
        shelf = numbered(part.decision)
        has_pages = part.cards is not None and part.cards.page.any()
        if part.cards is not None:
            cards_before = np.where(part.cards.page != 0, part.cards.number - part.position, 0)
            shelf = shelf * MAX_CARDS + cards_before
        number = numbered(np.where(is_rankable & (part.decision != 0), shelf, alone))
        slates = cls(number=number, kind="shelves" if has_pages else "decisions")
        if len(np.unique(part.user[slates.can_be_ranked])) >= MIN_USERS:
            return slates
        return cls(number=numbered(np.where(is_rankable, numbered(part.user), alone)), kind="users")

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
