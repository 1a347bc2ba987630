"""This module collects events into blocks for each quantity that is checked for drift, and turns changes into alerts.

Single events are too heavy-tailed to test, so the detector works on the means of blocks of events. A block is the
fewest whole `[shadow] period`s that hold enough events.
"""

from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple, Self

import numpy as np
from msgspec import Struct, field

from longplay.schemas.alerts import LISTEN_TIME_DRIFT, STREAM_RATE_DRIFT, VALUE_DRIFT, Alert
from longplay.schemas.columns import Floats, Ints
from longplay.schemas.named_arrays import NamedArray
from longplay.schemas.times import HOUR_MS, rfc3339
from longplay.shadow.drift.change_points import FEWEST_BLOCKS, Change, Splits
from longplay.shadow.drift.rhythm import HourlyMeans
from longplay.shadow.estimates.cells import cell_numbers
from longplay.shadow.estimates.estimators import MIN_ESS
from longplay.shadow.estimates.sums import WEIGHTED, Sums, add_weighted

BLOCK_IMPRESSIONS = 1000
BLOCK_STREAMS = 100
MAX_CHECKED_CELLS = 4096
"""The most co-clusters that are checked, over all groupings in the order of the settings."""
_MOST_WEIGHT = 100
"""The cap on importance weights. Larger ones could keep a block from ever reaching its effective sample size."""
_KEPT = 64
"""How many blocks a series keeps."""
_NEVER_MERGED = 16
"""How many of the newest blocks are never merged."""
_LONGEST_MERGED_MS = 1.5 * HOUR_MS
"""How long a merged block may be."""


class Series(Struct):
    """The recent blocks and the hourly history of one quantity, such as the stream rate."""

    blocks: Floats = field(default_factory=lambda: np.empty((0, 3)))
    """A row for each block: its end time, its mean, and the standard error of the mean."""
    steady: int = 0
    """How many of the last blocks came after the last change."""
    hours: HourlyMeans = field(default_factory=HourlyMeans)

    def add(self, end_ms: int, mean: float, se: float) -> Change | None:
        """Adds a block, and returns the change that it reveals, if any. Later tests start from the new level."""
        self.hours.add(end_ms, mean)
        self.blocks = np.vstack([self.blocks, (end_ms, mean, se)])
        self.steady += 1
        if len(self.blocks) > _KEPT:
            self._make_room()
        if self.steady < FEWEST_BLOCKS:
            return None
        # The oldest block is taken to be as long as the next.
        edges_ms = np.append(2 * self.blocks[0, 0] - self.blocks[1, 0], self.blocks[:, 0])[-self.steady - 1 :]
        _, means, errors = self.blocks[-self.steady :].T
        if change := Splits(edges_ms, means, errors, self.hours).change():
            self.steady = int(np.count_nonzero(edges_ms > change.since_ms)) - 1  # the first may straddle the change
        return change

    def _make_room(self) -> None:
        """Merges the shortest pair of older blocks, so that short blocks still span days, or else drops the oldest."""
        ends_ms = self.blocks[:-_NEVER_MERGED, 0]
        merged_ms = ends_ms[2:] - ends_ms[:-2]
        gone = int(merged_ms.argmin()) + 1 if merged_ms.min() <= _LONGEST_MERGED_MS else 0
        if gone:
            pair = self.blocks[gone : gone + 2]
            shares = np.diff(ends_ms[gone - 1 : gone + 2]) / merged_ms.min()
            first_error, second_error = shares * pair[:, 2]
            pair[1, 1] = shares @ pair[:, 1]
            pair[1, 2] = np.hypot(first_error, second_error)
            if gone + 1 >= len(self.blocks) - self.steady:
                self.steady -= 1
        self.blocks = np.delete(self.blocks, gone, axis=0)
        self.steady = min(self.steady, _KEPT)


class ClosedBlock(NamedTuple):
    """The sums of a block that has just closed, and its place in a table of series."""

    row: int
    column: int
    sums: Sums


class Blocks(Struct):
    """A table of series, such as one for each policy and metric."""

    sums: Floats
    """The running sums of the block that is still open, by row and column."""
    series: dict[str, Series] = {}
    """The series that have closed at least one block, by name."""

    @classmethod
    def empty(cls, rows: int, columns: int) -> Self:
        return cls(np.zeros((rows, columns, WEIGHTED)))

    def add(self, targets: Ints, values: Floats, weights: Floats | None = None) -> None:
        """Adds each value to the open block of its target. Targets are numbered row by row, and -1 is skipped."""
        weights = np.ones(len(values)) if weights is None else weights
        add_weighted(self.sums.reshape(-1, 1, 1, WEIGHTED), targets, weights[None], values[None])

    def close(self, least: int) -> Iterator[ClosedBlock]:
        """Closes and yields each block that has `least` events and a large enough effective sample."""
        for row, column in np.argwhere(self.sums[..., 0] >= least).tolist():
            sums = Sums.of(self.sums[row, column])
            if sums.ess >= MIN_ESS:
                self.sums[row, column] = 0
                yield ClosedBlock(row=row, column=column, sums=sums)

    def change(self, name: str, sums: Sums, time_ms: int) -> Change | None:
        """Adds a closed block to the series `name`, and returns the change that it reveals, if any."""
        return self.series.setdefault(name, Series()).add(time_ms, sums.wr / sums.w, sums.se)


class ValueDrift(Struct):
    """Checks each policy's value on each metric. Only a fall raises an alert, since learning should lift it."""

    sums: NamedArray = field(default_factory=lambda: NamedArray.zeros((WEIGHTED,), policy=[], metric=[]))
    """The running sums of the blocks that are still open."""
    series: dict[str, Series] = {}
    """The series that have closed at least one block, by "policy/metric"."""

    def keep_only(self, policies: list[str], metrics: list[str]) -> None:
        """Drops the series of all other policies and metrics."""
        names = {f"{policy}/{metric}" for policy in policies for metric in metrics}
        self.series = {name: series for name, series in self.series.items() if name in names}

    def close_period(self, period: NamedArray, time_ms: int) -> Iterator[Alert]:
        """Adds a period's sums by policy and metric, and tests the blocks that are now full."""
        self.sums.array += period.array[..., :WEIGHTED]
        blocks = Blocks(self.sums.array, self.series)
        for row, column, sums in blocks.close(BLOCK_IMPRESSIONS):
            policy = self.sums.labels("policy")[row]
            metric = self.sums.labels("metric")[column]
            name = f"{policy}/{metric}"
            change = blocks.change(name, sums, time_ms)
            if change and not change.rose:
                what = f"The value of the policy {policy} on {metric} {_describe(change, '.3g')}."
                cure = (
                    "Its verdicts average over all its time, so look at the recent periods before you act on them. If"
                    " other policies fell too, the traffic has changed, or the groups that the metric rests on."
                )
                yield VALUE_DRIFT.alert(time_ms, f"{what} {cure}", about=name)


class TrafficDrift(Struct):
    """Checks the logged traffic itself: the stream rate, and each co-cluster's mean listening time."""

    rate: Blocks
    """The logged stream rate, which is checked for falls."""
    times: dict[str, Blocks] = {}
    """The listening time of each user cluster (row) and item cluster (column), by grouping."""
    uniform_rate: Blocks = field(default_factory=lambda: Blocks.empty(1, 1))
    """The estimated stream rate of a uniform policy. It is checked for rises, since learning lifts the logged rate."""

    def keep_only(self, groupings: Mapping[str, tuple[int, int]]) -> None:
        """Keeps the series of each grouping whose name and shape are unchanged, and starts the others empty."""
        old = self.times
        self.times = {}
        room = MAX_CHECKED_CELLS
        for name, shape in groupings.items():
            users, items = shape
            room -= users * items
            if room >= 0:
                same = name in old and old[name].sums.shape[:2] == shape
                self.times[name] = old[name] if same else Blocks.empty(users, items)

    def add(self, listen_s: Floats, cells: Mapping[str, Ints]) -> None:
        """Adds impressions to `rate`, and those that were streamed to `times`."""
        streamed = listen_s > 0
        self.rate.add(np.zeros(len(listen_s), np.int64), streamed.astype(float))
        for name, blocks in self.times.items():
            if name in cells:
                blocks.add(np.where(streamed, cell_numbers(cells[name], blocks.sums.shape[1]), -1), listen_s)

    def add_uniform(self, listen_s: Floats, propensity: Floats, candidates: Ints) -> None:
        """Adds impressions to `uniform_rate`, with importance weights. One with no propensity has the weight 1."""
        weights = 1 / np.where(propensity > 0, np.maximum(propensity * candidates, 1 / _MOST_WEIGHT), 1)
        self.uniform_rate.add(np.zeros(len(listen_s), np.int64), (listen_s > 0).astype(float), weights)

    def close_period(self, time_ms: int, fitted: Container[str]) -> Iterator[Alert]:
        """Tests the blocks that are now full.

        `fitted` names the groupings that are fitted to listening times. Their first fits rest on few streams, so the
        next ones move many members, and the means with them. A change in such a series' first week raises no alert.
        """
        yield from _rate_alerts(self.rate, time_ms, is_uniform=False)
        yield from _rate_alerts(self.uniform_rate, time_ms, is_uniform=True)
        for grouping, blocks in self.times.items():
            yield from _listen_time_alerts(blocks, grouping, time_ms, is_fitted=grouping in fitted)


def _rate_alerts(blocks: Blocks, time_ms: int, is_uniform: bool) -> Iterator[Alert]:
    """Yields an alert for a rise of the uniform policy's stream rate, or for a fall of the logged one."""
    for block in blocks.close(BLOCK_IMPRESSIONS):
        change = blocks.change("", block.sums, time_ms)
        if change and change.rose == is_uniform:
            how = ", weighted as if items were chosen at random," if is_uniform else ""
            what = f"The share of impressions that are streamed{how} {_describe(change, '.1%')}."
            cure = "Check for a new policy or release, and that impressions and stream ends are all still logged."
            yield STREAM_RATE_DRIFT.alert(time_ms, f"{what} {cure}", about="all")


def _listen_time_alerts(blocks: Blocks, grouping: str, time_ms: int, is_fitted: bool) -> Iterator[Alert]:
    for user, item, sums in blocks.close(BLOCK_STREAMS):
        name = f"{user}/{item}"
        change = blocks.change(name, sums, time_ms)
        if change is None or (is_fitted and blocks.series[name].hours.in_first_week(change.since_ms)):
            continue
        what = (
            f"In the grouping {grouping}, the mean stream of user cluster {user} and item cluster {item}"
            f" {_describe(change, ',.1f', ' s')}."
        )
        cure = (
            "Its rewards follow at the pace of [moments] half_life: shorten that if the change is here to stay. A"
            " regrouping that moved many members has the same effect, and needs nothing."
        )
        yield LISTEN_TIME_DRIFT.alert(time_ms, f"{what} {cure}", about=f"{grouping}/{name}")


def _describe(change: Change, form: str, unit: str = "") -> str:
    way = "rose" if change.rose else "fell"
    return f"{way} from {change.before:{form}}{unit} to {change.after:{form}}{unit} at about {rfc3339(change.since_ms)}"
