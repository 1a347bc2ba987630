"""The sums that every estimate is made from. They grow in event order, and those of two logs add up."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from longplay.kernel import kernel
from longplay.schemas.columns import Floats, Ints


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
    """How many had a reward model. The next two are over those."""
    predicted: float = 0.0
    """Σ π(a) r̂(a), over all candidates."""
    residual: float = 0.0
    """w (r − r̂(logged item))."""

    @property
    def logged(self) -> float | None:
        """The mean of what really happened."""
        return self.r / self.n if self.n else None

    @property
    def ess(self) -> float:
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


@kernel
def add_weighted(sums: Floats, targets: Ints, weights: Floats, metrics: Floats) -> None:
    """Add each impression to `sums[its target, policy, metric]`. A target out of range is skipped, as is any NaN."""
    for i in range(len(targets)):
        target = targets[i]
        for p in range(len(weights) if 0 <= target < len(sums) else 0):
            for m in range(len(metrics)):
                w, r = weights[p, i], metrics[m, i]
                if not np.isnan(w * r):
                    for k, term in enumerate((1.0, w, w * w, r, w * r, w * w * r, w * r * w * r)):
                        sums[target, p, m, k] += term


@kernel
def add_modelled(
    sums: Floats, probabilities: Floats, first: Ints, shown: Ints, w: Floats, r: Floats, model: Floats
) -> None:
    """Add to one policy's sums on one metric. `probabilities` and `model` have a value for every candidate."""
    for i in range(len(shown)):
        predicted = 0.0
        for candidate in range(first[i], first[i + 1]):
            predicted += probabilities[candidate] * model[candidate]
        sums[WEIGHTED] += 1
        sums[WEIGHTED + 1] += predicted
        sums[WEIGHTED + 2] += w[i] * (r[i] - model[shown[i]])


Renaming = tuple[Sequence[Hashable], Sequence[Hashable]]
"""The names along one axis of a table: as they were stored, and as the settings have them now."""


def copy_by_name(old: Floats, new: Floats, *axes: Renaming) -> Floats:
    """Copy into `new` what `old` has under the same names, so that a new name disturbs no other."""
    sources = [[place for place, name in enumerate(before) if name in now] for before, now in axes]
    targets = [[now.index(name) for name in before if name in now] for before, now in axes]
    new[np.ix_(*targets)] = old[np.ix_(*sources)]
    return new
