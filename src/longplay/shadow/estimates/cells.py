"""SNIPS in each co-cluster, to show for whom a policy wins or loses."""

from typing import Self

import numpy as np
from msgspec import Struct

from longplay.schemas.columns import Floats, Ints
from longplay.schemas.summary import CellEstimates
from longplay.shadow.estimates.sums import WEIGHTED, Renaming, Sums, add_weighted, copy_by_name

MAX_TABLES = 100
"""The limit on groupings × policies × metrics, in one learning agent. Each table may have 64 × 64 cells."""
MAX_REPORTED = 2000
"""The most cells in a summary, over all tables."""


def cell_numbers(cells: Ints, items: int) -> Ints:
    """The number of each impression's co-cluster, or -1 where a side is unknown."""
    user, item = cells.T
    return np.where((user | item) < 0, -1, user * items + item)


class CellSums(Struct):
    """One grouping's sums, by co-cluster, policy and metric."""

    items: int
    sums: Floats

    @classmethod
    def empty(cls, users: int, items: int, policies: int, metrics: int) -> Self:
        return cls(items, np.zeros((users * items, policies, metrics, WEIGHTED)))

    def take_over(self, old: "CellSums", policies: Renaming, metrics: Renaming) -> None:
        if (old.items, len(old.sums)) == (self.items, len(self.sums)):
            copy_by_name(np.moveaxis(old.sums, 0, 2), np.moveaxis(self.sums, 0, 2), policies, metrics)

    def add(self, cells: Ints, weights: Floats, metrics: Floats) -> None:
        """Each array has a row for each impression."""
        targets = cell_numbers(cells, self.items)
        add_weighted(self.sums, targets, np.ascontiguousarray(weights.T), np.ascontiguousarray(metrics.T))

    def estimates(self, policy: int, metric: int, most: int) -> CellEstimates:
        """Returns the estimates of the `most` co-clusters with the most impressions."""
        table = self.sums[:, policy, metric]
        columns = Sums(*table.T)
        known = np.flatnonzero(np.asarray(columns.ww) > 0)
        targets = np.sort(known[np.argsort(-np.asarray(columns.n)[known], kind="stable")[:most]])
        cells = [Sums(*row) for row in table[targets].tolist()]
        return CellEstimates(
            user=(targets // self.items).tolist(),
            item=(targets % self.items).tolist(),
            n=[int(each.n) for each in cells],
            snips=[round(each.wr / each.w, 6) for each in cells],
            lift=[round(each.wr / each.w - each.r / each.n, 6) for each in cells],
            se=[round(each.se, 6) for each in cells],
            ess=[round(each.ess, 1) for each in cells],
        )
