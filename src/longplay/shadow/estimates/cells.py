"""SNIPS in each co-cluster, to show for whom a policy wins or loses.

The estimates are of single slots, and not of whole decisions. So they carry no verdict.
"""

from collections.abc import Sequence
from typing import Self

import numpy as np
from msgspec import Struct

from longplay.schemas.columns import Floats, Ints
from longplay.schemas.named_arrays import NamedArray
from longplay.schemas.summary import CellEstimates
from longplay.shadow.estimates.sums import WEIGHTED, SumColumns, Sums, add_weighted

MAX_TABLES = 100
"""The limit on groupings × policies × metrics, in one learning agent. Each table may have 64 × 64 cells."""
MAX_REPORTED = 2000
"""The most cells in a summary, over all tables."""


def cell_numbers(cells: Ints, items: int) -> Ints:
    """Returns the number of each impression's co-cluster, or -1 where a side is unknown."""
    user, item = cells.T
    return np.where((user | item) < 0, -1, user * items + item)


class CellSums(Struct):
    """The sums of one grouping, by user cluster, item cluster, policy and metric."""

    sums: NamedArray

    @classmethod
    def empty(cls, shape: tuple[int, int], policies: Sequence[str], metrics: Sequence[str]) -> Self:
        users, items = shape
        return cls(
            NamedArray.zeros(
                (WEIGHTED,), user_cluster=range(users), item_cluster=range(items), policy=policies, metric=metrics
            )
        )

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of user clusters and of item clusters."""
        return len(self.sums.labels("user_cluster")), len(self.sums.labels("item_cluster"))

    def add(self, cells: Ints, weights: Floats, metrics: Floats) -> None:
        """Adds impressions to their co-clusters. Each array has a row for each impression."""
        users, items = self.shape
        by_number = self.sums.array.reshape(users * items, *self.sums.array.shape[2:])
        targets = cell_numbers(cells, items)
        add_weighted(by_number, targets, np.ascontiguousarray(weights.T), np.ascontiguousarray(metrics.T))

    def estimates(self, policy: str, metric: str, most: int) -> CellEstimates:
        """Returns the estimates of the `most` co-clusters with the most impressions."""
        _, items = self.shape
        table = self.sums.at(policy=policy, metric=metric).reshape(-1, WEIGHTED)
        columns = SumColumns.of(table)
        known = np.flatnonzero(columns.ww > 0)
        largest = known[np.argsort(-columns.n[known], kind="stable")[:most]]
        targets = np.sort(largest)
        cells = [Sums.of(entry) for entry in table[targets]]
        return CellEstimates(
            user=(targets // items).tolist(),
            item=(targets % items).tolist(),
            n=[int(each.n) for each in cells],
            snips=[round(each.wr / each.w, 6) for each in cells],
            lift=[round(each.wr / each.w - each.r / each.n, 6) for each in cells],
            se=[round(each.se, 6) for each in cells],
            ess=[round(each.ess, 1) for each in cells],
        )
