"""This module shares the slots that a page or a slate was asked for among its cards.

A rollout divides what was earned by those slots, as a verdict does, so a policy gains nothing by showing fewer cards.
"""

import numpy as np
from msgspec import Struct

from longplay.kernels.compiling import inlined, kernel
from longplay.schemas.columns import Floats, Ints
from longplay.schemas.packed import Examples
from longplay.shadow.estimates.slates import REMEMBERED_SLATES, WINDOW_MS

_ENTRIES = 4096
_PROBES = 8
_DECISION, _FIRST_MS, _CARDS, _ASKED = range(4)
"""The columns of `AskedSlots.slates`."""


class AskedSlots(Struct):
    """The recent slates, whose other cards may yet come."""

    slates: Ints | None = None
    """A hash table by decision, in which a new slate replaces an old one. It is None until the first slate."""
    longest: int = 1
    since_longest: int = 0
    """How many slates have come since the longest."""

    def add(self, examples: Examples) -> Floats:
        """Returns the slots that each example stands for. That is 1 for a lone one, and for a card of a full shelf."""
        asked = np.ones(len(examples))
        together = np.zeros(len(examples), np.int64) if examples.slots is None else examples.slots
        is_slate = (examples.decision != 0) & ((examples.position >= 0) | (together > 0))
        if (cards := examples.cards) is not None:
            is_card = cards.page != 0
            asked[is_card] = cards.asked[is_card] / cards.count[is_card]
            is_slate &= ~is_card
        if is_slate.any():
            if self.slates is None:
                self.slates = np.zeros((_ENTRIES, 4), np.int64)
            shares = np.zeros(np.count_nonzero(is_slate))
            self.longest, self.since_longest = _share_slots(
                slates=self.slates,
                longest=self.longest,
                since_longest=self.since_longest,
                decision=examples.decision[is_slate],
                time_ms=examples.time_ms[is_slate],
                together=np.maximum(together[is_slate], 1),
                shares=shares,
            )
            asked[is_slate] = shares
        return asked


@kernel
def _share_slots(
    slates: Ints, longest: int, since_longest: int, decision: Ints, time_ms: Ints, together: Ints, shares: Floats
) -> tuple[int, int]:
    """Fills `shares`, and returns `longest` and `since_longest`. `together` counts a slate's cards of one time.

    A slate's first cards share all its slots. One that is logged later adds a slot only if they are used up.
    """
    for i in range(len(decision)):
        slate = slates[_entry(slates, decision[i])]
        if slate[_DECISION] != decision[i] or time_ms[i] > slate[_FIRST_MS] + WINDOW_MS:
            since_longest += 1
            if since_longest > REMEMBERED_SLATES:
                longest = 1
            slate[_DECISION] = decision[i]
            slate[_FIRST_MS] = time_ms[i]
            slate[_CARDS] = 0
            slate[_ASKED] = max(longest, together[i])
        slate[_CARDS] += 1
        if slate[_CARDS] > slate[_ASKED]:
            shares[i] = 1
        elif time_ms[i] == slate[_FIRST_MS]:
            shares[i] = slate[_ASKED] / together[i]
        if slate[_CARDS] >= longest:
            longest = slate[_CARDS]
            since_longest = 0
    return longest, since_longest


@inlined
def _entry(slates: Ints, decision: int) -> int:
    """Returns the entry that has the decision, or else the oldest of those that could."""
    oldest = decision & (_ENTRIES - 1)
    for probe in range(_PROBES):
        entry = (decision + probe) & (_ENTRIES - 1)
        if slates[entry, _DECISION] == decision:
            return entry
        if slates[entry, _FIRST_MS] < slates[oldest, _FIRST_MS]:
            oldest = entry
    return oldest
