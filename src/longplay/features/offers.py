"""What each of some examples was chosen from. A shelf is scored once, and each card draws on what its rules leave."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from longplay.features.batch import FeatureBatch
from longplay.features.named import read_named
from longplay.features.shelf_rules import PINNED, replay_shelves
from longplay.kernels.compiling import kernel
from longplay.schemas.columns import Array, Ints, Objects, objects
from longplay.schemas.events import MAX_SLOTS
from longplay.schemas.impressions import Impressions
from longplay.schemas.packed import Examples


class Offered(NamedTuple):
    """The candidates that were on offer for each impression, end to end."""

    first: Ints
    """Where each impression's start, and at the end their number."""
    candidates: Ints | None
    """The number of each among the candidates of the sets. It is None if those are the same."""
    shown: Ints
    """Where each impression's own item is among them."""
    is_allowed: Array | None = None
    """Whether the rules allowed that item. No policy would show one that they did not, and `shown` is then any."""


class Offers:
    """The candidate sets of some examples, unpacked for the models."""

    def __init__(self, examples: Examples) -> None:
        self._examples = examples
        self._sets, rows = examples.candidate_sets.in_order()
        self.slots = None if examples.slots is None else np.maximum(examples.slots, 1)
        """How many slots share each example's exploration."""
        position = examples.position[rows]
        self.named = None if examples.named is None else examples.named[rows]
        """The packed `NamedImpression` of each set."""
        if (shelves := self._sets.shelves) is not None:
            is_shelf = shelves.rules.sizes > 0
            position = np.where(is_shelf, 1, position)
            if any(shelves.named):
                self.named = shelves.named if self.named is None else np.where(is_shelf, shelves.named, self.named)
        self.batch = FeatureBatch.of_lists(self._sets.features)._replace(
            position=position, history=self._sets.history, scores=self._sets.scores, time_ms=examples.time_ms[rows]
        )
        """It has a row for each shelf, and for each example that is on none."""

    @property
    def set_sizes(self) -> Ints:
        """How many candidates each example's set holds."""
        return np.diff(self.batch.first)[self._sets.number]

    @cached_property
    def shown(self) -> FeatureBatch:
        """Each example's context and its own item."""
        examples = self._examples
        if self._sets.shelves is None:
            return self.batch.only(examples.chosen)
        shown = self.batch.only(examples.chosen, self._sets.number)
        return shown._replace(position=examples.position, time_ms=examples.time_ms)

    @cached_property
    def offered(self) -> Offered:
        """What the rules left for each example. The examples must have all their candidates."""
        batch = self.batch
        sets = self._sets
        examples = self._examples
        if sets.shelves is None:
            return Offered(first=batch.first, candidates=None, shown=batch.first[:-1] + examples.chosen)
        rules = sets.shelves.rules
        last_slot = np.empty(len(batch.start), np.int8)
        taken = np.empty(2 * MAX_SLOTS, np.int64)
        words = sets.features.words
        replay_shelves(rules.words, rules.offsets, words, batch.first, batch.start, batch.stop, last_slot, taken)
        slot = np.where(rules.sizes[sets.number] > 0, examples.position, 1)
        first = np.empty(len(slot) + 1, np.int64)
        candidates = np.empty(int(self.set_sizes.sum()), np.int64)
        shown = np.empty(len(slot), np.int64)
        is_allowed = np.empty(len(slot), bool)
        chosen = np.ascontiguousarray(examples.chosen)
        _list_offered(last_slot, batch.first, sets.number, slot, chosen, first, candidates, shown, is_allowed)
        return Offered(first=first, candidates=candidates[: first[-1]], shown=shown, is_allowed=is_allowed)


def named_by_impression(rows: Impressions | Examples) -> Objects | None:
    """Returns the column `named`, in which each card has its shelf's cell as if that were its own."""
    sets = rows.candidate_sets
    if sets.shelves is None or not any(sets.shelves.named):
        return rows.named
    cells = objects([b""] * len(sets)) if rows.named is None else rows.named.copy()
    shelves = [read_named(cell) if cell else None for cell in sets.shelves.named]
    for row, number in enumerate(sets.number.tolist()):
        if shelf := shelves[number]:
            cells[row] = shelf.of_card(int(rows.position[row]), float(rows.propensity[row])).packed()
    return cells


@kernel
def _list_offered(
    last_slot: Array,
    set_first: Ints,
    set_number: Ints,
    slot: Ints,
    chosen: Ints,
    first: Ints,
    candidates: Ints,
    shown: Ints,
    is_allowed: Array,
) -> None:
    count = 0
    first[0] = 0
    for row in range(len(slot)):
        own = set_first[set_number[row]] + chosen[row]
        is_pinned = last_slot[own] == PINNED
        is_allowed[row] = is_pinned or last_slot[own] >= slot[row]
        shown[row] = count
        for candidate in range(set_first[set_number[row]], set_first[set_number[row] + 1]):
            if candidate == own and is_allowed[row]:
                shown[row] = count
            candidates[np.uint64(count)] = candidate
            count += not is_pinned and last_slot[np.uint64(candidate)] >= slot[row]
        if count == first[row]:  # it is pinned, or the rules left nothing
            candidates[count] = own
            count += 1
        first[row + 1] = count
