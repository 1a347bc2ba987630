"""Detects a column that gives the outcome away, and so cannot have been known before the play."""

import polars as pl

from longplay.guessing.columns import Column

LEAKING = 0.8
"""A rank correlation with the outcome that nothing known beforehand is likely to have."""
_FEWEST_ROWS = 30


def leaks(column: Column, outcome: pl.Series | None) -> bool:
    """Returns whether a column gives the outcome away by its size, its category or its mere presence.

    `outcome` rises with each row's listening time, or its signal.
    """
    if outcome is None:
        return False
    cells = column.cells
    kinds = cells if cells.n_unique() <= len(cells) / 10 else cells.is_not_null()
    ranked = pl.DataFrame({"kind": kinds, "rank": outcome.fill_null(0).rank()})
    mean_rank_of_kind = ranked.select(pl.col("rank").mean().over("kind")).to_series()
    return any(abs(correlation(values, outcome)) > LEAKING for values in (column.numbers, mean_rank_of_kind))


def correlation(values: pl.Series, outcome: pl.Series | None) -> float:
    """Returns the rank correlation of the values with the outcome. It is NaN where either is constant."""
    if outcome is None or len(values) < _FEWEST_ROWS:
        return 0
    both = pl.DataFrame({"values": values, "outcome": outcome}).fill_null(0)
    return float(both.select(pl.corr("values", "outcome", method="spearman")).item())
