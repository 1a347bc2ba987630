"""This module estimates how much each slot adds to what its item earns, so that no ranker gets the credit for that.

In the position-based model an impression earns its slot's effect times its item's appeal. A logger puts its favourites
first, so a slot's plain mean has both. Items that the logger scored alike have a like appeal, and reach different slots
only by what else was on offer. So slots are compared within bins of that score.
"""

from collections.abc import Mapping

import numpy as np

from longplay.schemas.columns import Array, Floats, Ints
from longplay.schemas.study import SCORE
from longplay.studies.bootstrap import Bootstrap

_SLOTS = 32
"""The most effects that are estimated. Positions that have fewer impressions than that share one."""
_BINS = 20
_MOST_CORRELATION = 0.99
"""Above this correlation of bins and slots, too few like items are in different slots to tell the two apart."""
_MOST_ROUNDS = 500
_TOLERANCE = 1e-5


class SlotEffects:
    """The effects of the slots of some impressions, in every resample. `scores` are by ranker."""

    def __init__(self, position: Ints, scores: Mapping[str, Floats], bootstrap: Bootstrap) -> None:
        self._bootstrap = bootstrap
        self.slot = _bins(position, _SLOTS)
        """The number of each impression's slot, from 0."""
        self.positions = [int(position[self.slot == slot].min()) for slot in range(self.slot.max() + 1)]
        """The first position of each slot."""
        correlations = {name: _correlation(self.slot, _bins(each, _BINS)) for name, each in scores.items()}
        self.inseparable = {name for name, value in correlations.items() if value > _MOST_CORRELATION}
        """The rankers whose scores all but give the slot."""
        usable = [name for name in scores if name not in self.inseparable]
        logged = [name for name in usable if name.startswith(SCORE)]
        self.control = max(logged or usable, key=correlations.__getitem__, default=None)
        """The ranker within whose bins the slots are compared. It is the one that is most like the logger."""
        self._bin = _bins(scores[self.control], _BINS) if self.control else np.zeros(len(position), np.int64)

    def of(self, metric: Floats) -> Floats:
        """Returns the effects on a metric, by draw and slot. That of the average impression is 1.

        They are fitted by iterative proportional fitting, which finds the estimates of a Poisson regression.
        """
        bootstrap = self._bootstrap
        users = bootstrap.users
        slots = len(self.positions)
        bins = int(self._bin.max()) + 1
        cells = self.slot * bins + self._bin
        counts = bootstrap.sums(users, cells, slots * bins, np.ones(len(metric))).reshape(-1, slots, bins)
        by_slot = bootstrap.sums(users, self.slot, slots, metric)
        by_bin = bootstrap.sums(users, self._bin, bins, metric)
        shares = counts.sum(axis=2) / counts.sum(axis=(1, 2))[:, None]
        effects = np.ones_like(by_slot)
        for _ in range(_MOST_ROUNDS):
            before = effects
            appeal = quotient_or_zero(by_bin, np.einsum("dsb,ds->db", counts, effects))
            effects = quotient_or_zero(by_slot, np.einsum("dsb,db->ds", counts, appeal))
            effects = quotient_or_zero(effects, (shares * effects).sum(axis=1, keepdims=True))
            if np.abs(effects - before).max() < _TOLERANCE:
                break
        return effects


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
    return np.unique(lower * count // len(values), return_inverse=True)[1]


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
