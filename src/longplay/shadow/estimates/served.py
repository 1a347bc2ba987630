"""What really happened to the impressions of each policy that served some."""

import numpy as np
from msgspec import Struct

from longplay.schemas.columns import Floats, Objects
from longplay.schemas.summary import Observed, rounded
from longplay.shadow.estimates.intervals import value_bounds
from longplay.shadow.estimates.sums import Renaming, Sums, add_unweighted
from longplay.shadow.estimates.values import Values

MAX_NAMES = 20
MAX_RESULTS = 200
"""The names come from events, so both they and names × metrics have a limit."""


class ServedResults(Struct):
    values: dict[str, Values] = {}
    recent: list[str] = []
    """The policies that have served in this period."""
    turned_away: bool = False

    def rename(self, metrics: Renaming) -> None:
        kept = list(self.values.items())[: _room(len(metrics[1]))]
        self.values = {name: values.renamed(([name], [name]), metrics) for name, values in kept}

    def add(self, names: Objects, metrics: Floats) -> None:
        """`metrics` has a row for each impression."""
        for name in filter(None, dict.fromkeys(names)):
            if name not in self.values:
                if len(self.values) >= _room(metrics.shape[1]):
                    self.turned_away = True
                    continue
                self.values[name] = Values.empty(1, metrics.shape[1])
            if name not in self.recent:
                self.recent.append(name)
            add_unweighted(self.values[name].sums[0], metrics[names == np.array(name, object)])

    def close_period(self) -> None:
        """If a name found no room, forget those that have stopped serving."""
        if self.turned_away:
            self.values = {name: values for name, values in self.values.items() if name in self.recent}
        self.recent = []
        self.turned_away = False

    def results(self, metrics: list[str], alpha: float) -> dict[str, dict[str, Observed]]:
        """`alpha` is for all of them together."""
        each_alpha = alpha / max(_room(len(metrics)) * len(metrics), 1)
        return {
            name: {
                metric: _observed(Sums(*sums), each_alpha)
                for metric, sums in zip(metrics, values.sums[0].tolist(), strict=True)
            }
            for name, values in self.values.items()
        }


def _observed(sums: Sums, alpha: float) -> Observed:
    if not sums.n:
        return Observed(n=0, mean=None, lower=None, upper=None)
    lower, upper = value_bounds(sums, 1.0, alpha)
    return Observed(n=int(sums.n), mean=sums.logged, lower=rounded(lower), upper=rounded(upper))


def _room(metrics: int) -> int:
    return min(MAX_NAMES, MAX_RESULTS // max(metrics, 1))
