"""Fills a page's shelves in order, slot by slot. Each slot is drawn among the candidates that the rules leave it."""

from typing import NamedTuple

import numpy as np

from longplay.bandit.choices import Choices
from longplay.bandit.exploration import Rule
from longplay.features.batch import FeatureBatch
from longplay.features.shelf_rules import OPEN, kind_of, number_of, open_shelf, subject_of, take
from longplay.kernels.compiling import inlined, kernel
from longplay.schemas.columns import Array, Floats, Ints, Words
from longplay.schemas.events import MAX_SLOTS
from longplay.schemas.lists import WordLists
from longplay.schemas.shelves import PIN
from longplay.serving.draws import UNDRAWN, epsilon_greedy, pick

# The entries of `DrawnPage.at`.
_SHELF = 0
_SLOT = 1
_CARDS = 2
_TAKEN = 3
_BROKEN = 4
_START = 0, 0, 0, 0, -1


class DrawnPage(NamedTuple):
    """A page that is being filled. Candidates are numbered through all its shelves, as in its `FeatureBatch`."""

    cards: Ints
    """The candidate of each card. Those that are still to come are `UNDRAWN`, unless another policy has drawn them."""
    propensities: Floats
    sizes: Ints
    """How many cards each shelf has."""
    at: Ints
    """The present shelf and slot, the cards of the page and of that shelf, and the rule that its pins break, or -1."""
    slots: Ints
    rules: Words
    rule_offsets: Ints
    words: Words
    first: Ints
    start: Ints
    stop: Ints
    last_slot: Array
    taken: Ints
    left: Ints
    """The candidates among which the present slot is drawn."""

    @classmethod
    def empty(cls, features: WordLists, batch: FeatureBatch, rules: WordLists, slots: list[int]) -> "DrawnPage":
        return cls(
            cards=np.array([UNDRAWN] * sum(slots)),
            propensities=np.empty(sum(slots)),
            sizes=np.array([0] * len(slots)),
            at=np.array(_START),
            slots=np.array(slots),
            rules=rules.words,
            rule_offsets=rules.offsets,
            words=features.words,
            first=batch.first,
            start=batch.start,
            stop=batch.stop,
            last_slot=np.empty(len(batch.start), np.int8),
            taken=np.empty(MAX_SLOTS, np.int64),
            left=np.empty(len(batch.start), np.int64),
        )

    def again(self) -> "DrawnPage":
        """Returns a page with these cards, which `fill` then gives the probabilities of another policy."""
        return self._replace(
            propensities=np.empty_like(self.propensities), sizes=np.array([0] * len(self.sizes)), at=np.array(_START)
        )

    @property
    def broken_rule(self) -> tuple[int, int] | None:
        """The numbers of a shelf and of one of its rules, if its pins break that. The page is then unfinished."""
        return None if self.at[_BROKEN] < 0 else (self.at.item(_SHELF), self.at.item(_BROKEN))


def fill(page: DrawnPage, choices: Choices, rule: Rule, drawn_slots: Ints, draws: Floats) -> None:
    """Draws all cards. `drawn_slots` has the slots that share each shelf's ε, and `draws` a number for each card.

    The usual rule is worked out in one kernel, which gives the same numbers as `fill_by_any_rule`.
    """
    epsilon = rule.plain_epsilon
    if epsilon is None:
        fill_by_any_rule(page, choices, rule, drawn_slots, draws)
    else:
        scratch = np.empty((2, len(choices.scores)))
        _fill_epsilon_greedy(page, choices.scores, epsilon / drawn_slots, float(rule.floor), draws, *scratch)


def fill_by_any_rule(page: DrawnPage, choices: Choices, rule: Rule, drawn_slots: Ints, draws: Floats) -> None:
    while count := _next_draw(page):
        shelf = page.at.item(_SHELF)
        probabilities = rule(choices.among(page.left[:count], np.array([0, count]), drawn_slots[shelf : shelf + 1]))
        _add_drawn(page, *pick(probabilities, 0, count, draws[page.at[_CARDS]], _shown(page, count)))


@kernel
def _fill_epsilon_greedy(
    page: DrawnPage, scores: Floats, epsilons: Floats, floor: float, draws: Floats, own: Floats, probabilities: Floats
) -> None:
    count = _next_draw(page)
    while count:
        for n in range(count):
            own[n] = scores[page.left[n]]
        epsilon = epsilons[page.at[_SHELF]]
        draw = draws[page.at[_CARDS]]
        place, propensity = epsilon_greedy(own, count, epsilon, floor, draw, _shown(page, count), probabilities)
        _add_drawn(page, place, propensity)
        count = _next_draw(page)


@kernel
def _next_draw(page: DrawnPage) -> int:
    """Goes on to the next slot that is drawn, and returns how many candidates are `left` for it. At the end that is 0.

    Pinned cards are added on the way. A slot for which nothing is left is skipped, so later pinned cards move up.
    """
    at = page.at
    while at[_SHELF] < len(page.slots):
        shelf = at[_SHELF]
        if at[_SLOT] == 0:
            _open(page, shelf)
            if at[_BROKEN] >= 0:
                return 0
        while at[_SLOT] < page.slots[shelf]:
            at[_SLOT] += 1
            pinned = _pinned_to(page, shelf, at[_SLOT])
            if pinned >= 0:
                _add(page, page.first[shelf] + pinned, 1.0)
                continue
            count = 0
            for candidate in range(page.first[shelf], page.first[shelf + 1]):
                page.left[count] = candidate
                count += page.last_slot[candidate] == OPEN
            if count:
                return count
        at[_SHELF] += 1
        at[_SLOT] = 0
    return 0


@kernel
def _shown(page: DrawnPage, count: int) -> int:
    """Returns the place of the slot's card among the `count` that are `left`, if another policy has drawn it."""
    card = page.cards[page.at[_CARDS]]
    if card != UNDRAWN:
        for place in range(count):
            if page.left[place] == card:
                return place
    return UNDRAWN


@kernel
def _add_drawn(page: DrawnPage, place: int, propensity: float) -> None:
    """Adds the candidate at this place among those that were `left`, and rules out what it forbids."""
    shelf = page.at[_SHELF]
    first = page.first[shelf]
    last = page.first[shelf + 1]
    _add(page, page.left[place], propensity)
    page.taken[page.at[_TAKEN]] = page.left[place] - first
    page.at[_TAKEN] += 1
    taken = page.taken[: page.at[_TAKEN]]
    rules = page.rules[page.rule_offsets[shelf] : page.rule_offsets[shelf + 1]]
    last_slot = page.last_slot[first:last]
    take(rules, page.words, page.start[first:last], page.stop[first:last], last_slot, taken, 0)


@inlined
def _open(page: DrawnPage, shelf: int) -> None:
    """Applies a shelf's pins, and rules out the items that earlier shelves have."""
    first = page.first[shelf]
    last = page.first[shelf + 1]
    rules = page.rules[page.rule_offsets[shelf] : page.rule_offsets[shelf + 1]]
    last_slot = page.last_slot[first:last]
    taken, broken = open_shelf(rules, page.words, page.start[first:last], page.stop[first:last], last_slot, page.taken)
    page.at[_TAKEN] = taken
    page.at[_BROKEN] = broken
    for card in range(page.at[_CARDS]):
        item = page.words[page.start[page.cards[card]]]
        for candidate in range(np.uint64(first), np.uint64(last)):
            if page.words[np.uint64(page.start[candidate])] == item:
                page.last_slot[candidate] = 0


@inlined
def _pinned_to(page: DrawnPage, shelf: int, slot: int) -> int:
    """Returns the place of the candidate that is pinned to this slot, or -1."""
    place = -1
    for rule in page.rules[page.rule_offsets[shelf] : page.rule_offsets[shelf + 1]]:
        if kind_of(rule) == PIN and number_of(rule) == slot:
            place = subject_of(rule)
    return place


@inlined
def _add(page: DrawnPage, candidate: int, propensity: float) -> None:
    page.cards[page.at[_CARDS]] = candidate
    page.propensities[page.at[_CARDS]] = propensity
    page.at[_CARDS] += 1
    page.sizes[page.at[_SHELF]] += 1
