"""The candidates of many decisions, end to end, and what a policy knows of each."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from longplay.kernels.compiling import inlined, kernel
from longplay.schemas.columns import Array, Floats, Ints

Need = Literal["scores", "spread", "items"]

_LARGEST = 1e100
_NOTHING = np.empty(0)


class ItemRecord(NamedTuple):
    """Each candidate's impressions and rewards so far, in any context."""

    shown: Floats = _NOTHING
    earned: Floats = _NOTHING
    gain: Floats = _NOTHING
    """The importance-weighted reward, Σ reward / (K × propensity)."""
    steps: float = 0
    """The number of impressions of all items."""


_NO_RECORD = ItemRecord()


class Choices:
    """The input of an exploration strategy: the scores of a batch of decisions' candidates.

    `first` has the number of each decision's first candidate, and at the end the number of candidates.
    `spread` is the standard deviation of each score. Each method gives one value for each candidate.
    """

    def __init__(self, scores: Floats, first: Ints, spread: Floats = _NOTHING, items: ItemRecord = _NO_RECORD) -> None:
        self.first = first
        self.spread = spread
        self.items = items
        self.scores = np.empty(len(scores))
        self.size = np.empty(len(scores))
        """For each candidate, the number of candidates in its decision."""
        _clip_and_count(np.ascontiguousarray(scores, float), first, self.scores, self.size)
        self.slots: Ints | int = 1
        """For each candidate, how many slots of its shelf share ε."""

    def among(self, candidates: Array | None, first: Ints, slots: Ints | None) -> "Choices":
        """Returns the decisions of some slots, each among some of these candidates. None stands for all of them.

        `first` is that of the result, and `slots` says for each of its decisions how many slots share ε.
        """
        rows = slice(None) if candidates is None else candidates
        spread = self.spread[rows] if len(self.spread) else self.spread
        items = self.items
        if len(items.shown):
            items = items._replace(shown=items.shown[rows], earned=items.earned[rows], gain=items.gain[rows])
        choices = Choices(self.scores[rows], first, spread, items)
        if slots is not None:
            choices.slots = slots.repeat(first[1:] - first[:-1])
        return choices

    def total(self, values: Array) -> Floats:
        """Returns the sum of `values` over each candidate's decision."""
        return self._by_decision(_total, values)

    def share(self, weights: Array) -> Floats:
        """Returns each candidate's weight as a share of its decision's."""
        return weights / self.total(weights)

    def gap(self, values: Floats) -> Floats:
        """Returns how far each candidate's value is below the highest of its decision."""
        return self._by_decision(_gap, values)

    def greedy(self, values: Floats) -> Floats:
        """Shares a probability of 1 equally among the candidates with the highest value."""
        return self._by_decision(_greedy, values)

    def among_best(self, count: int) -> Floats:
        """Shares a probability of 1 among the best `count` places. Candidates that tie for the last share those."""
        starts = self.first[:-1]
        sizes = np.diff(self.first)
        ranked = self.scores[np.lexsort((-self.scores, starts.repeat(sizes)))]
        last = ranked[starts + np.minimum(count, sizes) - 1].repeat(sizes)
        above = self.scores > last
        places = np.minimum(count, self.size)
        places_left = places - self.total(above)
        return self.share(above + places_left * self.share(self.scores == last))

    def _by_decision(self, fill: Callable[[Floats, Ints, Floats], None], values: Array) -> Floats:
        found = np.empty(len(values))
        fill(np.ascontiguousarray(values, float), self.first, found)
        return found


@inlined
def _clipped(score: float) -> float:
    """Returns the score as a finite number. NaN fails both comparisons, and so is ranked last."""
    if score > _LARGEST:
        return _LARGEST
    return score if score > -_LARGEST else -_LARGEST


# These are compiled for the sake of a single decision, which numpy's cost for each call would dominate.
@kernel
def _clip_and_count(scores: Floats, first: Ints, clipped: Floats, sizes: Floats) -> None:
    for n in range(len(scores)):
        clipped[n] = _clipped(scores[n])
    for decision in range(len(first) - 1):
        for n in range(first[decision], first[decision + 1]):
            sizes[np.uint64(n)] = first[decision + 1] - first[decision]


@kernel
def _total(values: Floats, first: Ints, totals: Floats) -> None:
    for decision in range(len(first) - 1):
        total = 0.0
        for n in range(first[decision], first[decision + 1]):
            total += values[n]
        for n in range(first[decision], first[decision + 1]):
            totals[n] = total


@kernel
def _gap(values: Floats, first: Ints, gaps: Floats) -> None:
    for decision in range(len(first) - 1):
        highest = values[first[decision]]
        for n in range(first[decision], first[decision + 1]):
            highest = values[n] if values[n] > highest else highest
        for n in range(first[decision], first[decision + 1]):
            gaps[n] = highest - values[n]


@kernel
def _greedy(values: Floats, first: Ints, shares: Floats) -> None:
    for n in range(len(values)):
        shares[n] = values[n]
    for decision in range(len(first) - 1):
        greedy_in_place(shares, first[decision], first[decision + 1])


@inlined
def epsilon_greedy_probability(greedy: float, count: int, epsilon: float, floor: float) -> float:
    """Returns what `Rule(EpsilonGreedy(epsilon), floor)` gives one of `count` candidates, given its greedy share."""
    least = floor if floor < 1 / count else 1 / count
    rest = 1 - count * least if count * least < 1 else 0.0
    return least + rest * (epsilon * (1 / count) + (1 - epsilon) * greedy)


@inlined
def greedy_in_place(values: Floats, start: int, stop: int) -> None:
    """Replaces the values of one decision's candidates with their greedy probabilities."""
    own = range(np.uint64(start), np.uint64(stop))
    highest = -_LARGEST
    ties = 0
    for n in own:
        value = _clipped(values[n])
        values[n] = value
        highest = value if value > highest else highest
    for n in own:
        ties += values[n] == highest
    share = 1 / ties
    for n in own:
        values[n] = share if values[n] == highest else 0.0
