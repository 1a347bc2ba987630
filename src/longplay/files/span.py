"""Finds the rows that lie far outside a log's span, as undated ones do that count from 1970."""

from typing import NamedTuple

import numpy as np
import polars as pl

from longplay.schemas.times import DAY_MS, rfc3339

_SHORTEST_GAP_DAYS = 365
_GAP_IN_HALVES = 3
"""A gap that ends the span is at least this many times as long as the shortest stretch that holds half of the rows."""


class FarRows(NamedTuple):
    """The rows outside a log's span. The span runs from `start_ms` up to `stop_ms`, in whole days."""

    rows: int
    start_ms: int
    stop_ms: int
    example_ms: int
    """The day of one such row."""
    example_place: int

    def described(self) -> str:
        return (
            f"{_day(self.example_ms)}, far outside the rest of the log, which runs from {_day(self.start_ms)} to"
            f" {_day(self.stop_ms - 1)}. Rows that far out: {self.rows:,}."
        )


def by_day(rows: pl.DataFrame) -> pl.DataFrame:
    """Returns the number of rows on each day, and the first of their places. `rows` has "time" and "place"."""
    return rows.group_by(day=pl.col("time") // DAY_MS).agg(pl.col("place").min(), count=pl.len())


def far_rows(counts: pl.DataFrame) -> FarRows | None:
    """Returns the rows that a long gap parts from the rest. `counts` is one or more results of `by_day`."""
    counts = counts.group_by("day").agg(pl.col("place").min(), pl.col("count").sum()).sort("day")
    if len(counts) < 2:
        return None
    days = counts["day"].to_numpy()
    up_to = counts["count"].cast(pl.Int64).cum_sum().to_numpy()
    half_ends = np.searchsorted(up_to, up_to - counts["count"].to_numpy() + up_to[-1] / 2)
    half_ends = half_ends[half_ends < len(days)]
    half_days = days[half_ends] - days[: len(half_ends)]
    is_gap = np.diff(days, prepend=days[0]) > max(_SHORTEST_GAP_DAYS, _GAP_IN_HALVES * half_days.min())
    if not is_gap.any():
        return None
    stretches = np.cumsum(is_gap)
    # Undated rows come first, and may be the most. So the span is the last stretch that has a tenth of the rows.
    span = np.flatnonzero(10 * np.bincount(stretches, counts["count"].to_numpy()) >= up_to[-1])[-1]
    inside = days[stretches == span]
    far = counts.filter(stretches != span).sort("place")
    return FarRows(
        rows=int(far["count"].sum()),
        start_ms=int(inside[0]) * DAY_MS,
        stop_ms=int(inside[-1] + 1) * DAY_MS,
        example_ms=far["day"][0] * DAY_MS,
        example_place=far["place"][0],
    )


def _day(time_ms: int) -> str:
    return rfc3339(time_ms).partition("T")[0]
