"""What really happened to the impressions of each policy that served some."""

import numpy as np
from msgspec import Struct, field

from longplay.schemas.columns import Array, Floats, Objects
from longplay.schemas.named_arrays import NamedArray
from longplay.schemas.summary import Observed, rounded
from longplay.shadow.estimates.intervals import value_bounds
from longplay.shadow.estimates.sums import Sums, add_unweighted, no_sums

MAX_NAMES = 20
"""The limit on the names of served policies. They come from events, so there could be any number."""
MAX_RESULTS = 200
"""The limit on those names × metrics."""


class ServedResults(Struct):
    """The sums of what really happened, for each policy that the impressions name."""

    sums: NamedArray = field(default_factory=lambda: no_sums(served_policy=[], metric=[]))
    recent: list[str] = []
    """The policies that have served in this period."""
    turned_away: bool = False
    """Whether a policy has found no room in this period."""
    later_slots: dict[str, int] = {}
    """How many of each policy's impressions were not the first of their page or slate."""

    @property
    def policies(self) -> list[str]:
        return self.sums.labels("served_policy")

    def add(self, names: Objects, metrics: Floats, is_later_slot: Array) -> None:
        """Adds impressions to the policies that served them. `metrics` has a row for each impression."""
        for name in filter(None, dict.fromkeys(names)):
            if name not in self.policies:
                if len(self.policies) >= most_served_policies(metrics.shape[1]):
                    self.turned_away = True
                    continue
                self.sums.follow({"served_policy": [*self.policies, name]})
            if name not in self.recent:
                self.recent.append(name)
            is_own = names == np.array(name, object)
            add_unweighted(self.sums.at(served_policy=name), metrics[is_own])
            if later := int(np.count_nonzero(is_later_slot[is_own])):
                self.later_slots[name] = self.later_slots.get(name, 0) + later

    def close_period(self) -> None:
        """Forgets the policies that have stopped serving, if another has found no room."""
        if self.turned_away:
            self.sums.follow({"served_policy": [name for name in self.policies if name in self.recent]})
            self.later_slots = {name: count for name, count in self.later_slots.items() if name in self.recent}
        self.recent = []
        self.turned_away = False

    def results(self, alpha: float) -> dict[str, dict[str, Observed]]:
        """Returns what was observed, by policy and metric. `alpha` is for all the intervals together."""
        metrics = self.sums.labels("metric")
        each_alpha = alpha / max(most_served_policies(len(metrics)) * len(metrics), 1)
        results = {}
        for name in self.policies:
            own = {metric: Sums.of(self.sums.at(served_policy=name, metric=metric)) for metric in metrics}
            later = self.later_slots.get(name, 0)
            first_share = 1 - later / max([later + 1, *(sums.n for sums in own.values())])
            results[name] = {metric: _observed(sums, first_share, each_alpha) for metric, sums in own.items()}
        return results


def _observed(sums: Sums, first_share: float, alpha: float) -> Observed:
    """The slots of a decision may all earn the same, so the interval is that of one impression for each decision."""
    if not sums.n:
        return Observed(n=0, mean=None, lower=None, upper=None)
    lower, upper = value_bounds(Sums(*(first_share * each for each in sums)), 1.0, alpha)
    return Observed(n=int(sums.n), mean=sums.logged, lower=rounded(lower), upper=rounded(upper))


def most_served_policies(metrics: int) -> int:
    """Returns how many policies have room beside so many metrics."""
    return min(MAX_NAMES, MAX_RESULTS // max(metrics, 1))
