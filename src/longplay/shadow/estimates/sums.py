"""The sums that every estimate is made from. They grow in event order, and those of two logs add up."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from longplay.kernels.compiling import kernel
from longplay.schemas.columns import Array, Floats, Ints
from longplay.schemas.named_arrays import Label, NamedArray


class Sums(NamedTuple):
    """Sums over some impressions. w is the importance weight, π(logged item) / propensity, and r is a metric."""

    n: float
    w: float
    ww: float
    r: float
    wr: float
    wwr: float
    wwrr: float
    modelled: float = 0.0
    """How many of the impressions had a reward model. The next two sums are over those."""
    predicted: float = 0.0
    """The sum of what the model expects of the policy, which is Σ π(a) r̂(a) over all candidates."""
    residual: float = 0.0
    """The sum of the model's weighted errors, w (r − r̂(logged item))."""

    @classmethod
    def of(cls, entry: Floats) -> Self:
        """Reads one entry of a table, which has the sums in the order of these fields. It may lack the last three."""
        return cls(*entry.tolist())

    @property
    def logged(self) -> float | None:
        """The mean of what really happened."""
        return self.r / self.n if self.n else None

    @property
    def ess(self) -> float:
        """The effective sample size."""
        return self.w / self.ww * self.w if self.ww else 0.0

    @property
    def se(self) -> float:
        """The standard error of SNIPS."""
        snips = self.wr / self.w
        squares = self.wwrr - 2 * snips * self.wwr + snips * snips * self.ww
        # What is left of a constant metric is rounding.
        return float(squares**0.5 / self.w) if squares > 1e-11 * self.wwrr else 0.0


WEIGHTED = Sums._fields.index("modelled")
"""How many of the sums need no reward model."""


class SumColumns(NamedTuple):
    """Some of the `Sums` of each row of a table, as columns."""

    n: Floats
    ww: Floats
    r: Floats

    @classmethod
    def of(cls, table: Floats) -> Self:
        n, _w, ww, r, *_ = table.T
        return cls(n=n, ww=ww, r=r)


@kernel
def add_weighted(sums: Floats, targets: Ints, weights: Floats, metrics: Floats) -> None:
    """Adds each impression to `sums[its target, policy, metric]`. A target out of range is skipped, as is any NaN."""
    for i in range(len(targets)):
        target = targets[i]
        if not 0 <= target < len(sums):
            continue
        for p in range(len(weights)):
            for m in range(len(metrics)):
                w = weights[p, i]
                r = metrics[m, i]
                if not np.isnan(w * r):
                    for k, term in enumerate((1.0, w, w * w, r, w * r, w * w * r, w * r * w * r)):
                        sums[target, p, m, k] += term


@kernel
def add_modelled(
    sums: Floats, weights: Floats, metrics: Floats, is_modelled: Array, predicted: Floats, expected: Floats
) -> None:
    """Adds to `sums[policy, metric]`, from the columns of `Observations`. Any NaN is skipped."""
    for i in range(len(weights)):
        for p in range(len(sums)):
            for m in range(metrics.shape[1]):
                residual = weights[i, p] * (metrics[i, m] - predicted[i, m])
                if is_modelled[i, m] and not np.isnan(residual + expected[i, p, m]):
                    sums[p, m, WEIGHTED] += 1
                    sums[p, m, WEIGHTED + 1] += expected[i, p, m]
                    sums[p, m, WEIGHTED + 2] += residual


def add_by_row(sums: Floats, weights: Floats, metrics: Floats) -> None:
    """Adds to `sums[policy, metric]`, from arrays that have a row for each observation."""
    targets = np.zeros(len(weights), np.int64)
    add_weighted(sums[None], targets, np.ascontiguousarray(weights.T), np.ascontiguousarray(metrics.T))


def add_unweighted(sums: Floats, metrics: Floats) -> None:
    """Adds what really happened to `sums[metric]`. `metrics` has a row for each observation."""
    add_by_row(sums[None], np.ones((len(metrics), 1)), metrics)


def no_sums(**axes: Sequence[Label]) -> NamedArray:
    """Returns a table with these axes, which has empty `Sums` in each entry."""
    return NamedArray.zeros((len(Sums._fields),), **axes)
