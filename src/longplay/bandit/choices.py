"""The candidates of many decisions, end to end, and what a policy knows of each."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from longplay.kernel import inlined, kernel
from longplay.schemas.columns import Array, Floats, Ints

Need = Literal["scores", "spread", "items"]

_LARGEST = 1e100
_NOTHING = np.empty(0)


class ItemRecord(NamedTuple):
    """How each candidate has done, in any context."""

    shown: Floats = _NOTHING
    earned: Floats = _NOTHING
    gain: Floats = _NOTHING
    """Σ reward / (K × propensity)."""
    steps: float = 0
    """How many impressions there were of all items."""


_NO_RECORD = ItemRecord()


class Choices:
    """`first` has the number of each decision's first candidate, and at the end the number of candidates.

    `spread` is the standard deviation of each score. Each method gives one value for each candidate.
    """

    def __init__(self, scores: Floats, first: Ints, spread: Floats = _NOTHING, items: ItemRecord = _NO_RECORD) -> None:
        self.first, self.spread, self.items = first, spread, items
        self.scores, self.size = np.empty(len(scores)), np.empty(len(scores))
        """`size` is how many candidates its decision has."""
        _tidy(np.ascontiguousarray(scores, float), first, self.scores, self.size)

    def total(self, values: Array) -> Floats:
        """Returns the sum of `values` over each candidate's decision."""
        return self._by_decision(_total, values)

    def share(self, weights: Array) -> Floats:
        return weights / self.total(weights)

    def gap(self, values: Floats) -> Floats:
        """Returns how far each candidate's value is below the highest of its decision."""
        return self._by_decision(_gap, values)

    def greedy(self, values: Floats) -> Floats:
        """Shares a probability of 1 equally among the candidates with the highest value."""
        return self._by_decision(_greedy, values)

    def among_best(self, count: int) -> Floats:
        """Shares a probability of 1 among the best `count` places. Candidates that tie for the last share those."""
        starts, sizes = self.first[:-1], np.diff(self.first)
        ranked = self.scores[np.lexsort((-self.scores, starts.repeat(sizes)))]
        last = ranked[starts + np.minimum(count, sizes) - 1].repeat(sizes)
        above, places = self.scores > last, np.minimum(count, self.size)
        return self.share(above + (places - self.total(above)) * self.share(self.scores == last))

    def _by_decision(self, fill: Callable[[Floats, Ints, Floats], None], values: Array) -> Floats:
        fill(np.ascontiguousarray(values, float), self.first, found := np.empty(len(values)))
        return found


# These are compiled for the sake of a single decision, which numpy's cost for each call would dominate.
@kernel
def _tidy(scores: Floats, first: Ints, clipped: Floats, sizes: Floats) -> None:
    """NaN is ranked last."""
    for n in range(len(scores)):
        clipped[n] = _LARGEST if scores[n] > _LARGEST else scores[n] if scores[n] > -_LARGEST else -_LARGEST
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


@inlined
def _highest(values: Floats, start: int, stop: int) -> float:
    highest: float = values[start]
    for n in range(start + 1, stop):
        highest = values[np.uint64(n)] if values[np.uint64(n)] > highest else highest
    return highest


@kernel
def _gap(values: Floats, first: Ints, gaps: Floats) -> None:
    for decision in range(len(first) - 1):
        highest = _highest(values, first[decision], first[decision + 1])
        for n in range(first[decision], first[decision + 1]):
            gaps[n] = highest - values[n]


@kernel
def _greedy(values: Floats, first: Ints, shares: Floats) -> None:
    for decision in range(len(first) - 1):
        highest, ties = _highest(values, first[decision], first[decision + 1]), 0
        for n in range(first[decision], first[decision + 1]):
            ties += values[np.uint64(n)] == highest
        for n in range(first[decision], first[decision + 1]):
            shares[np.uint64(n)] = 1 / ties if values[np.uint64(n)] == highest else 0.0
