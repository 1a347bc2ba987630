"""Puts together what belongs to one decision. The shards of the join each see only some of its slots.

Both functions need all the impressions of each millisecond.
"""

import numpy as np
from msgspec import structs

from longplay.schemas.impressions import Impressions

_MIX = 0x1E3779B97F4A7C15


def with_shelves_once(impressions: Impressions) -> Impressions:
    """Gives the cards of each shelf one candidate set again, so that it is looked up and scored once."""
    cards = impressions.cards
    if cards is None:
        return impressions
    rows = np.flatnonzero(cards.page)
    cards_before = (cards.number - impressions.position)[rows]
    # After a crash, intake may have read a page again with another sample, and for only some of the shards.
    is_cut = impressions.dropped_candidates[rows] > 0
    keys = cards.page[rows] + (2 * cards_before + is_cut) * _MIX
    _, firsts, shelf = np.unique(keys, return_index=True, return_inverse=True)
    source = np.arange(len(impressions))
    source[rows] = rows[firsts][shelf]
    return structs.replace(impressions, candidate_sets=impressions.candidate_sets[source])


def with_slate_sizes(impressions: Impressions) -> Impressions:
    """Fills in `slots` for slates. Those are the impressions that have one `decision` and one time."""
    rows = np.flatnonzero((impressions.decision != 0) & ~impressions.candidate_sets.is_card)
    if len(rows) < 2:
        return impressions
    keys = impressions.decision[rows] + impressions.time_ms[rows] * _MIX
    _, slate, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    if len(sizes) == len(rows):
        return impressions
    slots = np.zeros(len(impressions), np.int64) if impressions.slots is None else impressions.slots.copy()
    slots[rows] = np.where(sizes > 1, sizes, 0)[slate]
    return structs.replace(impressions, slots=slots)
