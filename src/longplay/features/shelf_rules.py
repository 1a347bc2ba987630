"""Works out which of a shelf's candidates its rules allow in each slot. Servers and shadow evaluation both use this.

A candidate that is ruled out stays so. One number for each is therefore enough: the last slot that it may fill.
"""

import numpy as np

from longplay.features.scan import MAGNITUDE
from longplay.kernels.compiling import inlined, kernel
from longplay.schemas.columns import Array, Ints, Words
from longplay.schemas.events import MAX_SLOTS
from longplay.schemas.shelves import CARD, EXCLUDED, KIND_BITS, MAX_PER, PIN, SUBJECT_SHIFT

OPEN = MAX_SLOTS + 1
"""The last slot of a candidate that nothing has ruled out yet."""
PINNED = -1
"""The last slot of a pinned candidate, which no slot draws."""


@inlined
def kind_of(rule: np.uint64) -> int:
    return np.int64(rule) & (1 << KIND_BITS) - 1  # type: ignore[return-value]


@inlined
def number_of(rule: np.uint64) -> int:
    return np.int64(np.uint32(rule)) >> KIND_BITS  # type: ignore[return-value]


@inlined
def subject_of(rule: np.uint64) -> int:
    return np.int64(rule >> np.uint64(SUBJECT_SHIFT))  # type: ignore[return-value]


@inlined
def _name_of(word: np.uint64) -> int:
    """Returns the key of a feature's name, as `names.name_keys` does."""
    key = np.uint64(np.uint32(word)) if word & np.uint64(MAGNITUDE) else word >> np.uint64(32)
    return np.int64(key)  # type: ignore[return-value]


@inlined
def _has(words: Words, start: int, stop: int, word: np.uint64) -> bool:
    is_found = False
    for at in range(start + 1, stop):
        is_found |= words[np.uint64(at)] == word
    return is_found


@inlined
def take(rules: Words, words: Words, start: Ints, stop: Ints, last_slot: Array, taken: Ints, slot: int) -> int:
    """Rules out the last of the `taken` places after this slot, and all that share a value of which it is the last.

    `start`, `stop` and `last_slot` have a row for each of the shelf's candidates. It returns the number of a rule that
    the taken cards break, or -1.
    """
    place = taken[len(taken) - 1]
    last_slot[place] = min(last_slot[place], slot)
    broken = -1
    for rule in range(len(rules)):
        if kind_of(rules[rule]) != MAX_PER:
            continue
        for at in range(start[place] + 1, stop[place]):
            if _name_of(words[at]) != subject_of(rules[rule]):
                continue
            count = 0
            for other in taken:
                count += _has(words, start[other], stop[other], words[at])
            if count > number_of(rules[rule]):
                broken = rule
            if count >= number_of(rules[rule]):
                for other in range(len(last_slot)):
                    if last_slot[other] > slot and _has(words, start[other], stop[other], words[at]):
                        last_slot[other] = slot
    return broken


@inlined
def open_shelf(rules: Words, words: Words, start: Ints, stop: Ints, last_slot: Array, taken: Ints) -> tuple[int, int]:
    """Fills in `last_slot` as it is before the first draw, when only the pinned candidates are `taken`.

    It returns how many those are, and the number of a rule that they break, or -1.
    """
    for place in range(len(last_slot)):
        last_slot[place] = OPEN
    count = 0
    broken = -1
    for rule in rules:
        if kind_of(rule) == EXCLUDED:
            last_slot[subject_of(rule)] = min(last_slot[subject_of(rule)], 0)
        elif kind_of(rule) == PIN:
            last_slot[subject_of(rule)] = PINNED
            taken[count] = subject_of(rule)
            count += 1
            broken = max(broken, take(rules, words, start, stop, last_slot, taken[:count], 0))
    return count, broken


@kernel
def replay_shelves(
    rules: Words, offsets: Ints, words: Words, first: Ints, start: Ints, stop: Ints, last_slot: Array, taken: Ints
) -> None:
    """Fills in `last_slot` for all candidates of some sets, by the cards that were logged. `taken` is scratch."""
    for row in range(len(offsets) - 1):
        own_rules = rules[offsets[row] : offsets[row + 1]]
        own_start = start[first[row] : first[row + 1]]
        own_stop = stop[first[row] : first[row + 1]]
        own_last = last_slot[first[row] : first[row + 1]]
        count, broken = open_shelf(own_rules, words, own_start, own_stop, own_last, taken)
        if broken >= 0:  # a server refuses such pins, so no policy would have shown any of the cards
            for place in range(len(own_last)):
                own_last[place] = 0
            continue
        for rule in own_rules:
            if kind_of(rule) == CARD and own_last[subject_of(rule)] != PINNED:
                taken[count] = subject_of(rule)
                count += 1
                take(own_rules, words, own_start, own_stop, own_last, taken[:count], number_of(rule))
