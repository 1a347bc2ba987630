"""The sums behind the value of each policy on each metric."""

from typing import Self

from msgspec import Struct

from longplay.schemas.columns import Floats
from longplay.shadow.estimates.observations import Observations
from longplay.shadow.estimates.sums import Renaming, Sums, add_by_row, add_modelled, copy_by_name, no_sums


class Values(Struct):
    sums: Floats
    """By policy and metric."""

    @classmethod
    def empty(cls, policies: int, metrics: int) -> Self:
        return cls(no_sums(policies, metrics))

    def renamed(self, policies: Renaming, metrics: Renaming) -> "Values":
        return Values(copy_by_name(self.sums, no_sums(len(policies[1]), len(metrics[1])), policies, metrics))

    def add(self, rows: Observations) -> None:
        add_by_row(self.sums, rows.weights, rows.metrics)
        add_modelled(self.sums, rows.weights, rows.metrics, rows.is_modelled, rows.predicted, rows.expected)

    def of(self, policy: int, metric: int) -> Sums:
        return Sums(*self.sums[policy, metric].tolist())
