"""The slots that each card stands for, against hand-worked values."""

import numpy as np
import pytest
from pytest import approx

from longplay.schemas.packed import Examples
from longplay.schemas.packing import decode, encode
from longplay.schemas.shelves import Cards
from longplay.shadow.rollouts.asked_slots import AskedSlots


def cards(*rows):
    """Each row is a decision, a time in seconds, a position, and how many cards of the decision have that time."""
    made = Examples.none(0, None)
    made.decision, seconds, made.position, made.slots = np.array(rows).T.copy()
    made.time_ms = 1000 * seconds
    return made


def slate(decision, size):
    return [(decision, decision, position, size if size > 1 else 0) for position in range(1, size + 1)]


def test_a_lone_impression_is_one_slot():
    assert AskedSlots().add(cards(*slate(1, 4), (0, 2, 3, 0), (7, 2, -1, 0)))[4:].tolist() == [1, 1]


def test_a_pages_cards_share_the_slots_that_it_was_asked_for():
    made = cards(*slate(1, 2), *slate(2, 3))
    count = np.array([2, 2, 3, 3, 3])
    made.cards = Cards(page=made.decision, number=made.position, count=count, asked=np.array([8, 8, 3, 3, 3]))
    assert AskedSlots().add(made).tolist() == [4, 4, 1, 1, 1]


def test_a_short_slate_counts_as_the_longest_recent_one():
    assert AskedSlots().add(cards(*slate(1, 4), *slate(2, 2), *slate(3, 1))).tolist() == [1, 1, 1, 1, 2, 2, 4]


def test_the_longest_is_forgotten_after_a_thousand_slates():
    found = AskedSlots().add(cards(*slate(1, 4), *(row for n in range(2, 1004) for row in slate(n, 1))))
    assert found[4:].tolist() == [4] * 1000 + [1] * 2


def test_cards_that_are_logged_one_by_one_count_once_and_an_id_that_comes_again_later_is_another_slate():
    first = [(1, 0, 1, 0), (1, 1, 2, 0), (1, 2, 3, 0)]
    second = [(2, 3, 1, 0), (2, 4, 2, 0)]
    assert AskedSlots().add(cards(*first, *second, (2, 14, 1, 0))).tolist() == [1, 1, 1, 3, 0, 3]


@pytest.mark.parametrize("batch", [10**6, 997])
def test_each_slate_counts_once_when_far_more_are_open_than_the_table_holds(batch):
    random = np.random.default_rng(0)
    decisions = random.integers(1, 2**62, 20_000)
    rows = [(decision, n // 5000, position, 3) for n, decision in enumerate(decisions) for position in (1, 2, 3)]
    asked = AskedSlots()
    total = 0
    for start in range(0, len(rows), batch):
        total += asked.add(cards(*rows[start : start + batch])).sum()
        asked = decode(encode(asked), AskedSlots)
    assert total == approx(60_000)
