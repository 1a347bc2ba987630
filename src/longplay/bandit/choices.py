"""The candidates of many decisions, end to end, and what a policy knows of each."""

from typing import Literal, NamedTuple

import numpy as np

from longplay.kernel import kernel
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
        self.scores, self.size = _tidy(scores, first)
        """`size` is how many candidates its decision has."""

    def total(self, values: Array) -> Floats:
        """Returns the sum of `values` over each candidate's decision."""
        return _total(values.astype(float, copy=False), self.first)

    def share(self, weights: Array) -> Floats:
        return weights / self.total(weights)

    def gap(self, values: Floats) -> Floats:
        """Returns how far each candidate's value is below the highest of its decision."""
        return _gap(np.ascontiguousarray(values, float), self.first)

    def greedy(self, values: Floats) -> Floats:
        """Shares a probability of 1 equally among the candidates with the highest value."""
        return _greedy(np.ascontiguousarray(values, float), self.first)

    def among_best(self, count: int) -> Floats:
        """Shares a probability of 1 among the best `count` places. Candidates that tie for the last share those."""
        starts, sizes = self.first[:-1], np.diff(self.first)
        ranked = self.scores[np.lexsort((-self.scores, starts.repeat(sizes)))]
        last = ranked[starts + np.minimum(count, sizes) - 1].repeat(sizes)
        above, places = self.scores > last, np.minimum(count, self.size)
        return self.share(above + (places - self.total(above)) * self.share(self.scores == last))


# These are compiled for the sake of a single decision, which numpy's cost for each call would dominate.
@kernel
def _tidy(scores: Floats, first: Ints) -> tuple[Floats, Floats]:
    """Returns the scores clipped, with NaN ranked last, and the size of each candidate's decision."""
    return np.minimum(np.fmax(scores, -_LARGEST), _LARGEST), _total(np.ones(len(scores)), first)


@kernel
def _total(values: Floats, first: Ints) -> Floats:
    totals = np.empty(len(values))
    for decision in range(len(first) - 1):
        total = 0.0
        for n in range(first[decision], first[decision + 1]):
            total += values[n]
        totals[first[decision] : first[decision + 1]] = total
    return totals


@kernel
def _gap(values: Floats, first: Ints) -> Floats:
    gaps = np.empty(len(values))
    for decision in range(len(first) - 1):
        best = values[first[decision] : first[decision + 1]].max()
        for n in range(first[decision], first[decision + 1]):
            gaps[n] = best - values[n]
    return gaps


@kernel
def _greedy(values: Floats, first: Ints) -> Floats:
    best = np.where(_gap(values, first) == 0, 1.0, 0.0)
    return best / _total(best, first)
