"""This module estimates how much each slot adds to what its item earns, so that no ranker gets the credit for that.

In the position-based model an impression earns its slot's effect times its item's appeal. A logger puts its favourites
first, so a slot's plain mean has both. Items that the logger scored alike have a like appeal, and reach different slots
only by what else was on offer. So slots are compared within bins of that score. Eager users tend to get high scores for
every item, so there are also bins of each list's mean score.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from longplay.schemas.columns import Array, Floats, Ints
from longplay.schemas.study import SCORE
from longplay.studies.bootstrap import Bootstrap
from longplay.studies.lists import numbered

_SLOTS = 32
"""The most effects that are estimated. Positions that have fewer impressions than that share one."""
_SCORE_BINS = 20
_LIST_BINS = 8
_MOST_CORRELATION = 0.99
"""Above this correlation of bins and slots, too few like items are in different slots to tell the two apart."""
_ROUNDS = 1000
_LARGEST_STEP = 5.0
"""The most by which a resample moves the logarithm of an effect. A larger step says only that nothing is known."""


class SlotEffects:
    """The effects of the slots of some impressions, in every resample. `scores` are by ranker.

    With `is_used`, only those impressions tell the effects.
    """

    def __init__(
        self,
        position: Ints,
        lists: Ints,
        scores: Mapping[str, Floats],
        bootstrap: Bootstrap,
        is_used: Array | None = None,
    ) -> None:
        self._bootstrap = bootstrap
        self._rows = slice(None) if is_used is None else is_used
        self.slot = np.zeros(len(position), np.int64)
        """The number of each impression's slot, from 0. It is 0 for one that is not used."""
        position = position[self._rows]
        lists = numbered(lists[self._rows])
        scores = {name: each[self._rows] for name, each in scores.items()}
        slots = _bins(position, _SLOTS)
        self.slot[self._rows] = slots
        self.positions = [int(position[slots == slot].min()) for slot in range(slots.max() + 1)]
        """The first position of each slot."""
        correlations = {}
        for name, each in scores.items():
            own, of_list = _score_bins(each, lists)
            correlations[name] = _correlation(slots, numbered(own * _LIST_BINS + of_list))
        self.inseparable = {name for name, value in correlations.items() if value > _MOST_CORRELATION}
        """The rankers whose scores all but give the slot."""
        usable = [name for name in scores if name not in self.inseparable]
        logged = [name for name in usable if name.startswith(SCORE)]
        self.control = max(logged or usable, key=correlations.__getitem__, default=None)
        """The ranker within whose bins the slots are compared. It is the one that is most like the logger."""
        self._factors = [slots, *(_score_bins(scores[self.control], lists) if self.control else ())]

    def of(self, metric: Floats) -> Floats:
        """Returns the effects on a metric, by draw and slot. That of the average impression is 1.

        They are those of a Poisson regression on the slot and the bins. Each resample takes one Newton step from there.
        """
        metric = metric[self._rows]
        sizes = [int(factor.max()) + 1 for factor in self._factors]
        cells, cell = np.unique(np.ravel_multi_index(self._factors, sizes), return_inverse=True)
        levels = np.unravel_index(cells, sizes)
        counts = np.bincount(cell)
        effects, expected = _fitted(levels, counts, np.bincount(cell, metric).astype(float))

        design = np.hstack([np.eye(size)[level] for size, level in zip(sizes, levels, strict=True)])
        information = design.T @ (expected[:, None] * design)
        residuals = metric - (expected / counts)[cell]
        users = self._bootstrap.users[self._rows]
        pairs = zip(self._factors, sizes, strict=True)
        gradients = np.hstack([self._bootstrap.sums(users, factor, size, residuals) for factor, size in pairs])
        steps = gradients @ np.linalg.pinv(information, 1e-10, hermitian=True)[:, : sizes[0]]
        draws = effects * np.exp(np.clip(steps, -_LARGEST_STEP, _LARGEST_STEP))
        shares = np.bincount(self._factors[0]) / len(metric)
        return quotient_or_zero(draws, (draws @ shares)[:, None])


def _fitted(levels: Sequence[Ints], counts: Ints, earned: Floats) -> tuple[Floats, Floats]:
    """Returns the effects of the first factor, and what each cell is expected to earn, by proportional fitting.

    `levels` has each cell's level of each factor.
    """
    effects = np.ones(levels[0].max() + 1)
    expected = counts.astype(float)
    totals = [np.bincount(level, earned).astype(float) for level in levels]
    for _ in range(_ROUNDS):
        for factor, level in enumerate(levels):
            change = quotient_or_zero(totals[factor], np.bincount(level, expected).astype(float))
            expected *= change[level]
            if factor == 0:
                effects *= change
    return effects, expected


def _score_bins(scores: Floats, lists: Ints) -> tuple[Ints, Ints]:
    """Returns each impression's bin by its own score, and by those of its list."""
    own = _bins(scores, _SCORE_BINS)
    return own, _bins((np.bincount(lists, own) / np.bincount(lists))[lists], _LIST_BINS)


def quotient_or_zero(above: Floats, below: Floats) -> Floats:
    quotient: Floats = np.divide(above, below, out=np.zeros_like(above), where=below > 0)
    return quotient


def _bins(values: Array, count: int) -> Ints:
    """Numbers the quantile of each value, from 0 and with no gap. Equal values share one, and NaN is the lowest.

    >>> _bins(np.array([7, 1, 1, 1, 9, 8]), 2).tolist()
    [1, 0, 0, 0, 1, 1]
    """
    values = np.nan_to_num(values, nan=-np.inf)
    lower = np.searchsorted(np.sort(values), values)
    return numbered(lower * count // len(values))


def _correlation(slot: Ints, bins: Ints) -> float:
    """Returns the highest correlation that a function of the slot has with one of the bin.

    >>> round(_correlation(np.array([0, 0, 1, 1]), np.array([1, 1, 0, 0])), 6)
    1.0
    >>> round(_correlation(np.array([0, 0, 1, 1]), np.array([0, 1, 0, 1])), 6)
    0.0
    """
    table = np.zeros((slot.max() + 1, bins.max() + 1))
    np.add.at(table, (slot, bins), 1)
    scaled = table / np.sqrt(np.outer(table.sum(axis=1), table.sum(axis=0)))
    singular_values = np.linalg.svd(scaled, compute_uv=False)
    return float(singular_values[1]) if len(singular_values) > 1 else 0.0
