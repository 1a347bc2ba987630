"""Checks and conversions of a notebook's arguments. A column is a list, an array, or a series of pandas or polars."""

from collections.abc import Collection, Mapping, Sized
from datetime import timedelta
from itertools import pairwise
from typing import Any

import numpy as np

from longplay.schemas.columns import Array, Floats
from longplay.schemas.errors import LongplayError

Column = Collection[Any]


def numbers(name: str, values: Column, low: float, high: float, rule: str) -> Floats:
    """Returns the column as floats from `low` to `high`, or raises an error that ends with `rule`."""
    try:
        given = np.asarray(values)
        column = given.astype(float)
    except (TypeError, ValueError):
        raise LongplayError(f"{name} holds more than numbers. {rule}") from None
    if column.ndim != 1 or given.dtype.kind in "mM":
        raise LongplayError(f"{name} is not one column of plain numbers. {rule}")
    check_values(name, column, (column >= low) & (column <= high), rule)
    return column


def check_values(name: str, column: Floats, is_valid: Array, rule: str) -> None:
    """Raises an error that names the first row that is not valid, if there is one."""
    if not is_valid.all():
        row = np.flatnonzero(~is_valid)[0]
        raise LongplayError(f"{name}, row {row}, is {column[row]:g}. {rule}")


def seconds(values: Column) -> Floats:
    """Returns a column of listening times, which may be timedeltas, as seconds."""
    rule = "Each must be the seconds of listening, and 0 if there was none."
    column = numbers("listen_s", _in_seconds(values), 0, 1e12, rule)
    return np.where(column >= 1e-6, column, 0.0)  # under a microsecond is no stream, as in the join


def _in_seconds(values: Column) -> Column:
    """Converts timedeltas to seconds. All else stays as it is."""
    try:
        given = np.asarray(values)
    except ValueError:
        return values
    if given.dtype.kind == "m" and np.datetime_data(given.dtype)[0] not in ("generic", "M", "Y"):
        return list(given / np.timedelta64(1, "s"))
    if given.dtype == object and given.ndim == 1:
        return [each.total_seconds() if isinstance(each, timedelta) else each for each in given]
    return given


def without_numpy(value: Any) -> Any:
    """Returns settings with numpy's numbers and arrays converted to Python's own."""
    if isinstance(value, Mapping):
        return {key: without_numpy(member) for key, member in value.items()}
    if isinstance(value, list):
        return list(map(without_numpy, value))
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def check_rows(**columns: Column) -> None:
    """Checks that these are columns of one length. Rows match by position, so pandas series must have equal indexes."""
    for name, column in columns.items():
        if not isinstance(column, Sized) or getattr(column, "ndim", 1) != 1:
            raise LongplayError(f"{name} is no column. Give a list, an array or a series, with a value for each row.")
    if len(set(map(len, columns.values()))) > 1:
        sizes = ", ".join(f"{name} has {len(column):,}" for name, column in columns.items())
        raise LongplayError(f"The columns differ in length: {sizes}. Give each one row for each impression.")
    indexes: dict[str, Any] = {name: getattr(column, "index", None) for name, column in columns.items()}
    for one, other in pairwise(name for name, index in indexes.items() if hasattr(index, "equals")):
        if not indexes[one].equals(indexes[other]):
            raise LongplayError(
                f"{one} and {other} have different indexes, and rows are matched by position. Take both from one data"
                f" frame, or align them with {other}.reindex({one}.index). If the order is right, pass .to_numpy()."
            )
