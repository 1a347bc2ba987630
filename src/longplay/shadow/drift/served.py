"""This module finds falls in what each served policy really earns, and remembers each until it is over.

A fall of all traffic may be the doing of a rollout's treatment. One of the control alone cannot be, and is how the loss
of one platform's stream ends looks. So a ramp asks for the falls of its control.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from msgspec import Struct, field, structs

from longplay.schemas.columns import Floats, Ints, Objects
from longplay.schemas.times import DAY_MS, WEEK_MS
from longplay.shadow.drift.change_points import Change
from longplay.shadow.drift.rhythm import HourlyMeans
from longplay.shadow.drift.traffic import BLOCK_IMPRESSIONS, Blocks, Series
from longplay.shadow.estimates.served import MAX_NAMES

_RECENT_BLOCKS = 2, 4, 8, 16, 32
_SURE = 3.0
"""How many standard errors show that a fall is over."""


class _Latest(NamedTuple):
    """The last few blocks of a series, beside the level that they would have had before a fall."""

    mean: float
    se: float
    """The standard error of the gap between the mean and the old level."""
    old_level: float


class Fall(Struct):
    """A fall of one series from the level `before` to the level `after`."""

    before: float
    after: float
    since_ms: int
    found_ms: int
    usual: HourlyMeans
    """The series' history when the fall was found, which gives the old level at any hour of the week."""

    @classmethod
    def of(cls, change: Change, series: Series, time_ms: int) -> "Fall":
        usual = structs.replace(series.hours)
        return cls(before=change.before, after=change.after, since_ms=change.since_ms, found_ms=time_ms, usual=usual)

    def shared_by(self, series: Series) -> "Fall | None":
        """Returns the same fall in a part of the traffic, if that has fallen by at least half as much."""
        count = int(np.count_nonzero(series.blocks[:, 0] > self.since_ms))
        if not 0 < count < len(series.blocks):
            return None
        own = structs.replace(self, before=float(series.blocks[:-count, 1].mean()), usual=structs.replace(series.hours))
        latest = own._latest(series, count)
        if latest.mean >= self._midway * latest.old_level:
            return None
        return structs.replace(own, before=latest.old_level, after=latest.mean)

    def is_over(self, series: Series) -> bool:
        """Returns whether some run of the latest blocks is surely nearer to the old level than to the new."""
        for count in _RECENT_BLOCKS:
            if count >= len(series.blocks) or series.blocks[-count - 1, 0] < self.found_ms:
                break
            latest = self._latest(series, count)
            if latest.mean - _SURE * latest.se > self._midway * latest.old_level:
                return True
        return False

    @property
    def _midway(self) -> float:
        """The level half-way between the old and the new, as a share of the old."""
        return (1 + self.after / self.before) / 2

    def _latest(self, series: Series, count: int) -> _Latest:
        """Compares the last `count` blocks with the old level."""
        start_ms = series.blocks[-count - 1, 0]
        ends_ms, means, errors = series.blocks[-count:].T
        mean = float(np.average(means, weights=np.diff(ends_ms, prepend=start_ms)))
        se = math.sqrt(2 * np.sum(errors**2)) / count  # the old level is as uncertain as the new
        return _Latest(mean=mean, se=se, old_level=self._old_level(start_ms, ends_ms[-1]))

    def _old_level(self, start_ms: float, end_ms: float) -> float:
        """Returns the level in the same hours of the last week before the fall, or else of the last day."""
        for cycle_ms in WEEK_MS, DAY_MS:
            lag_ms = cycle_ms * math.ceil((end_ms - self.since_ms) / cycle_ms)
            [level] = self.usual.between(np.array([start_ms, end_ms]) - lag_ms)
            if not np.isnan(level):
                return float(level)
        return self.before


class ServedSeries(Struct):
    """The series of one policy, by what they measure."""

    blocks: dict[str, Blocks] = {}
    falls: dict[str, Fall] = {}
    is_recent: bool = False
    """Whether it has served in this period."""

    def add(self, targets: Ints, values: Mapping[str, Floats]) -> None:
        self.is_recent = True
        for quantity, column in values.items():
            self.blocks.setdefault(quantity, Blocks.empty(1, 1)).add(targets, column)

    def share(self, quantity: str, fall: Fall) -> None:
        """Takes on a fall of all traffic, which shows sooner there, if this policy has had its part in it."""
        if quantity not in self.blocks or quantity in self.falls:
            return
        series = self.blocks[quantity].series.get("")
        own = fall.shared_by(series) if series else None
        if own:
            self.falls[quantity] = own

    def close_period(self, time_ms: int, memory_ms: int) -> None:
        for quantity, blocks in self.blocks.items():
            for block in blocks.close(BLOCK_IMPRESSIONS):
                change = blocks.change("", block.sums, time_ms)
                fall = self.falls.get(quantity)
                if change and not change.rose:
                    if fall is None or fall.found_ms + memory_ms < time_ms:
                        self.falls[quantity] = Fall.of(change, blocks.series[""], time_ms)
                    else:
                        fall.found_ms = time_ms
                elif fall and fall.is_over(blocks.series[""]):
                    del self.falls[quantity]
        self.is_recent = False


class ServedDrift(Struct):
    """The series of each policy that has served, and their falls."""

    policies: dict[str, ServedSeries] = {}
    """The series of each policy, by the name in the impressions, which is "" for those with none."""
    overall: ServedSeries = field(default_factory=ServedSeries)
    """The series of all traffic, in which a fall shows sooner.

    Unlike `TrafficDrift.rate`, they leave out limited accounts, cover the goal's metrics, and are kept by every
    learning agent.
    """

    def keep_only(self, quantities: list[str]) -> None:
        for own in self.overall, *self.policies.values():
            own.blocks = {name: blocks for name, blocks in own.blocks.items() if name in quantities}
            own.falls = {name: fall for name, fall in own.falls.items() if name in quantities}

    def add(self, names: Objects, values: Mapping[str, Floats]) -> None:
        """Adds impressions to the series of the policies that served them.

        `values` has a column for each quantity. A NaN is skipped.
        """
        self.overall.add(np.zeros(len(names), np.int64), values)
        for name in dict.fromkeys(names):
            if name not in self.policies and len(self.policies) >= MAX_NAMES:
                continue
            targets = np.where(names == np.array(name, object), 0, -1)
            self.policies.setdefault(name, ServedSeries()).add(targets, values)

    def close_period(self, time_ms: int, memory_ms: int) -> None:
        """Looks for falls, and for their ends.

        After `memory_ms` a fall's level is the usual one, from which another fall is measured.
        """
        if len(self.policies) >= MAX_NAMES:
            self.policies = {name: own for name, own in self.policies.items() if own.is_recent}
        for own in self.overall, *self.policies.values():
            own.close_period(time_ms, memory_ms)
        while self.overall.falls:
            quantity, fall = self.overall.falls.popitem()
            for own in self.policies.values():
                own.share(quantity, fall)

    def falls(self, policy: str) -> dict[str, Fall]:
        """Returns a policy's falls. If no impression names it, it has those of the impressions that name none."""
        own = self.policies.get(policy) or self.policies.get("")
        return own.falls if own else {}
