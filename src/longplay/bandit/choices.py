"""The candidates of many decisions, end to end, and what a policy knows of each."""

from typing import Literal, NamedTuple

import numpy as np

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
        self.scores: Floats = np.minimum(np.fmax(scores, -_LARGEST), _LARGEST)  # NaN comes last
        self.first, self.spread, self.items = first, spread, items
        self._starts, self._sizes = first[:-1], first[1:] - first[:-1]
        self.size: Ints = self._sizes.repeat(self._sizes)
        """How many candidates its decision has."""

    def total(self, values: Array) -> Floats:
        """The sum of `values` over its decision."""
        sums: Floats = np.add.reduceat(values, self._starts, dtype=float)
        return sums.repeat(self._sizes)

    def share(self, weights: Array) -> Floats:
        return weights / self.total(weights)

    def gap(self, values: Floats) -> Floats:
        """How far its value is below the highest of its decision."""
        best: Floats = np.maximum.reduceat(values, self._starts)
        return best.repeat(self._sizes) - values

    def greedy(self, values: Floats) -> Floats:
        """1, shared equally among the highest."""
        return self.share(self.gap(values) == 0)

    def among_best(self, count: int) -> Floats:
        """1, shared equally among `count` places. Candidates that tie for the last places share those."""
        ranked = self.scores[np.lexsort((-self.scores, self._starts.repeat(self._sizes)))]
        last = ranked[self._starts + np.minimum(count, self._sizes) - 1].repeat(self._sizes)
        above, places = self.scores > last, np.minimum(count, self.size)
        return self.share(above + (places - self.total(above)) * self.share(self.scores == last))
