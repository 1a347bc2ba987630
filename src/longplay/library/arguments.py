"""Columns from a notebook: lists, arrays, or the series of pandas and polars."""

from collections.abc import Collection, Sized
from typing import Any

import numpy as np

from longplay.schemas.columns import Floats
from longplay.schemas.errors import LongplayError

Column = Collection[Any]


def numbers(name: str, values: Column, low: float, high: float, rule: str) -> Floats:
    try:
        given = np.asarray(values)
        column = given.astype(float)
    except (TypeError, ValueError):
        raise LongplayError(f"{name} holds more than numbers. {rule}") from None
    if column.ndim != 1 or given.dtype.kind in "mM":
        raise LongplayError(f"{name} is not one column of plain numbers. {rule}")
    for row in np.flatnonzero(~((column >= low) & (column <= high)))[:1]:
        raise LongplayError(f"{name}, row {row}, is {column[row]:g}. {rule}")
    return column


def seconds(values: Column) -> Floats:
    column = numbers("listen_s", values, 0, 1e12, "Each must be the seconds of listening, and 0 if there was none.")
    return np.where(column >= 1e-6, column, 0.0)  # as the join has it


def check_lengths(**columns: Sized) -> None:
    for name, column in columns.items():
        if not isinstance(column, Sized):
            raise LongplayError(f"{name} is no column. Give a list, an array or a series, with a value for each row.")
    if len(set(map(len, columns.values()))) > 1:
        sizes = ", ".join(f"{name} has {len(column):,}" for name, column in columns.items())
        raise LongplayError(f"The columns differ in length: {sizes}. Give each one row for each impression.")
