"""This module makes one observation of all the slots of a decision, since those are one draw.

Its weight is the product of its slots' weights, and its metric is their sum. That assumes nothing about position, or
about what cards do to each other.
"""

from typing import NamedTuple

import numpy as np
from msgspec import Struct, field

from longplay.kernels.compiling import kernel
from longplay.schemas.columns import Array, Floats, Ints
from longplay.schemas.events import MAX_SLOTS, MIN_PROPENSITY
from longplay.schemas.shelves import Cards
from longplay.shadow.estimates.observations import Observations

WINDOW_MS = 10_000
"""The slots of a decision are those shown within this time of its first."""
REMEMBERED_SLATES = 1000
"""A decision is taken to have been asked for as many slots as the longest of so many before it."""
_AMONG_SLATES = 10
"""So many decisions after one of the longest, a lone slot is still taken for part of a slate."""
_SLOTS, _TOP, _SINCE = range(3)
"""The entries of `OpenSlates.longest`."""


class Decisions(NamedTuple):
    """Whole decisions, in the order of their first slots."""

    observations: Observations
    """A row for each decision. Its metrics are divided by `asked`, so a short shelf gains nothing."""
    slots: Ints
    """How many slots each decision has."""
    asked: Ints
    """How many slots each is taken to have been asked for."""
    unfilled: Floats
    """The share of those slots that each lacks, and that may have been lost. A page says how many cards it has."""
    incomplete: Floats
    """A row for each decision that is left out for a missing slot, with a 1 for each policy that is being evaluated."""

    @classmethod
    def of_single_slots(cls, observations: Observations) -> "Decisions":
        counted = observations.is_counted & observations.is_evaluated
        observations = observations if counted.all() else observations[counted]
        ones = np.ones(len(observations), np.int64)
        return cls(
            observations=observations,
            slots=ones,
            asked=ones,
            unfilled=np.zeros(len(ones)),
            incomplete=np.zeros((0, observations.weights.shape[1])),
        )


class OpenSlates(Struct):
    """The slots of the decisions that may get more, and all impressions since the first of those."""

    waiting: list[Observations] = []
    longest: Ints = field(default_factory=lambda: np.array([1, 1, 0]))
    """The longest recent decision's number of slots and first position, and how many decisions have come since."""
    has_whole_weights: bool = False
    """Whether each slot comes with the weights of its whole decision, as those of a mixture do."""

    def add(self, slots: Observations) -> Decisions | None:
        """Returns some of the decisions that are complete. When each is returned changes no result."""
        if not self.waiting and not slots.decision.any():
            return Decisions.of_single_slots(slots)
        self.waiting.append(slots)
        if sum(map(len, self.waiting)) < 2 * len(self.waiting[0]):
            return None
        return self.close(int(slots.time_ms[-1]))

    def close(self, time_ms: int | None = None) -> Decisions | None:
        """Returns the decisions that can get no more slots by that time. With no time, it returns all as they are."""
        if not self.waiting:
            return None
        slots = Observations.concat(self.waiting)
        heads = np.empty(len(slots), np.int64)
        _find_heads(np.argsort(slots.decision, kind="stable"), slots.decision, slots.time_ms, heads)
        is_closed = np.ones(len(slots), bool)
        if time_ms is not None:
            is_open = (slots.decision != 0) & (slots.time_ms[heads] >= time_ms - WINDOW_MS)
            is_closed = heads < heads[is_open].min(initial=len(slots))
        self.waiting = [] if is_closed.all() else [slots[~is_closed]]
        rows = np.flatnonzero(is_closed)
        if not len(rows):
            return None
        order = np.lexsort((slots.position[rows], heads[rows]))
        return self._joined(slots, rows[order], heads)

    def _joined(self, slots: Observations, rows: Ints, heads: Ints) -> Decisions:
        """Makes one row of each decision's slots. `rows` are sorted by decision, and then by position."""
        starts = np.flatnonzero(np.diff(heads[rows], prepend=-1))
        sizes = np.diff(starts, append=len(rows))
        position = slots.position[rows]
        top = position[starts]
        is_in_place = position == np.repeat(top - starts, sizes) + np.arange(len(rows))
        evaluated = np.add.reduceat(slots.is_evaluated[rows].astype(np.int64), starts)
        is_whole = np.logical_and.reduceat(is_in_place, starts) & (evaluated == sizes)

        joined = slots[heads[rows[starts]]]
        cards = Cards.absent(len(starts)) if joined.cards is None else joined.cards
        is_page = cards.page != 0
        if is_page.any():  # a page is in no segment of a feature that differs among its cards, such as the shelf
            segments = slots.segments[rows]
            differs = np.minimum.reduceat(segments, starts) != np.maximum.reduceat(segments, starts)
            joined.segments = np.where(is_page[:, None] & differs, -1, joined.segments)
        is_whole &= np.where(is_page, (top == 1) & (sizes == cards.count), sizes <= MAX_SLOTS)
        asked = np.where(is_page, cards.asked, 1)
        is_slate = (joined.decision != 0) & ((top >= 0) | (sizes > 1)) & (evaluated > 0) & ~is_page
        _count_asked(is_slate, sizes, top, self.longest, is_whole, asked)
        weights = slots.weights[rows]
        is_evaluating = np.logical_and.reduceat(~np.isnan(weights), starts)
        several = asked > 1
        if several.any():
            if not self.has_whole_weights:
                joined.weights[several] = _products(weights, starts)[several]
            joined.metrics[several] = (np.add.reduceat(slots.metrics[rows], starts) / asked[:, None])[several]
            joined.rounding[several] = np.add.reduceat(slots.rounding[rows], starts)[several]
            # Neither the policies' distance nor a model's prediction is known for the slates that were not shown.
            joined.distances[several] = np.nan
            joined.predict_by_means(several)
        kept = is_whole & joined.is_counted
        return Decisions(
            observations=joined[kept],
            slots=sizes[kept],
            asked=asked[kept],
            unfilled=np.where(is_page, 0.0, 1 - sizes / asked)[kept],
            incomplete=is_evaluating[~is_whole & (evaluated > 0)].astype(float),
        )


def _products(weights: Floats, starts: Ints) -> Floats:
    """Multiplies each decision's weights. It adds logarithms, since a partial product may be out of a float's range."""
    with np.errstate(divide="ignore"):
        logs = np.add.reduceat(np.log(weights), starts)
    products: Floats = np.exp(np.minimum(logs, -np.log(MIN_PROPENSITY)))
    return products


@kernel
def _find_heads(by_decision: Ints, decision: Ints, time_ms: Ints, heads: Ints) -> None:
    """Finds the row of each slot's first. An id that comes again after the window starts another decision."""
    head = -1
    for row in by_decision:
        if head < 0 or not decision[row] or decision[row] != decision[head] or time_ms[row] > time_ms[head] + WINDOW_MS:
            head = row
        heads[row] = head


@kernel
def _count_asked(is_slate: Array, sizes: Ints, top: Ints, longest: Ints, is_whole: Array, asked: Ints) -> None:
    """Fills `asked`, clears `is_whole` where the first slots are missing, and keeps `longest` up to date."""
    for n in range(len(sizes)):
        if not is_slate[n]:
            continue
        # Positions count from 0 or from 1, as the longest decision's do. Among single slots, one may stand anywhere.
        if sizes[n] > 1 or (longest[_SLOTS] > 1 and longest[_SINCE] < _AMONG_SLATES):
            highest_top = longest[_TOP] if sizes[n] < longest[_SLOTS] else 1
            is_whole[n] &= 0 <= top[n] <= highest_top
        longest[_SINCE] += 1
        if is_whole[n] and (sizes[n] >= longest[_SLOTS] or longest[_SINCE] > REMEMBERED_SLATES):
            longest[_SLOTS] = sizes[n]
            longest[_TOP] = top[n]
            longest[_SINCE] = 0
        asked[n] = longest[_SLOTS]
