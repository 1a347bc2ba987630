"""The sums behind the value of each policy on each metric."""

from collections.abc import Sequence
from typing import Self

from msgspec import Struct

from longplay.schemas.named_arrays import NamedArray
from longplay.shadow.estimates.observations import Observations
from longplay.shadow.estimates.sums import Sums, add_by_row, add_modelled, no_sums


class Values(Struct):
    """The `Sums` of each policy on each metric."""

    sums: NamedArray

    @classmethod
    def empty(cls, policies: Sequence[str], metrics: Sequence[str]) -> Self:
        return cls(no_sums(policy=policies, metric=metrics))

    def add(self, rows: Observations) -> None:
        add_by_row(self.sums.array, rows.weights, rows.metrics)
        add_modelled(self.sums.array, rows.weights, rows.metrics, rows.is_modelled, rows.predicted, rows.expected)

    def of(self, policy: str, metric: str) -> Sums:
        return Sums.of(self.sums.at(policy=policy, metric=metric))
