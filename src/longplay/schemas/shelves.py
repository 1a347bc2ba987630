"""The columns that the cards of a page have beside those of any impression.

The cards of a shelf share one candidate set, which has the shelf's rules and all its cards. So any one card tells what
its slot was drawn from, wherever the others are.
"""

from typing import Self, TypeVar

import numpy as np

from longplay.schemas.columns import Columns, Ints, Objects, objects
from longplay.schemas.lists import WordLists

Numbers = TypeVar("Numbers", int, Ints)

# The kinds of word in `ShelfColumns.rules`. Each word also has a subject and a number.
EXCLUDED = 1
"""The candidate at the place `subject` is on an earlier shelf, or is pinned on another."""
PIN = 2
"""The candidate at the place `subject` has the slot `number`."""
MAX_PER = 3
"""At most `number` cards may have one value of the feature whose name has the key `subject`."""
CARD = 4
"""The candidate at the place `subject` was shown in the slot `number`. These words come last, in the slots' order."""

KIND_BITS = 8
SUBJECT_SHIFT = 32


def rule_word(kind: int, subject: Numbers, number: Numbers) -> Numbers:
    return subject << SUBJECT_SHIFT | number << KIND_BITS | kind


class ShelfColumns(Columns):
    """This has a row for each candidate set. That of a set which is no shelf is empty."""

    rules: WordLists
    named: Objects
    """The shelf's packed `NamedImpression` if a policy asked for that, or else b"". Its cards have none."""

    @classmethod
    def absent(cls, sets: int) -> Self:
        rules = WordLists(words=np.empty(0, np.uint64), offsets=np.zeros(sets + 1, np.int64))
        return cls(rules=rules, named=objects([b""] * sets))


class Cards(Columns):
    """This has a row for each impression. That of one which is on no page is all 0."""

    page: Ints
    """A hash of the page's whole record. It tells apart two attempts at one page."""
    number: Ints
    """The card's number on its page, from 1. Its `position` is its slot on its shelf."""
    count: Ints
    """How many cards the page has."""
    asked: Ints
    """How many slots the page's shelves were asked for."""

    @classmethod
    def absent(cls, rows: int) -> Self:
        zeros = np.zeros(rows, np.int64)
        return cls(page=zeros, number=zeros, count=zeros, asked=zeros)
