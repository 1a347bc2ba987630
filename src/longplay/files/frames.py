"""Makes a data frame of polars or pandas, or an Arrow table, stand for a log's file."""

import json
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from longplay.files.files import Format, LogFile
from longplay.files.tables.json_file import cell_text
from longplay.files.tables.typed_file import allow_offset_zones
from longplay.schemas.errors import LongplayError
from longplay.schemas.events import plain_json


def is_frame(value: object) -> bool:
    if isinstance(value, pl.DataFrame | pl.LazyFrame) or _is_pandas(value):
        return True
    return hasattr(value, "__arrow_c_stream__") and hasattr(value, "schema")


def frame_file(frame: Any, name: str) -> LogFile:
    """Returns a frame as a log's file, which messages call `name`."""
    allow_offset_zones()
    try:
        if isinstance(frame, pl.LazyFrame):
            table = frame.collect()
        elif _is_pandas(frame):
            table = _from_pandas(frame, name)
        else:
            table = pl.DataFrame(frame)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, TypeError, ValueError) as error:
        raise LongplayError(f"{name} cannot be read as a table: {error}. Give it plain columns.") from None
    return LogFile(path=Path(name), format=Format.FRAME, partition={}, frame=table)


def _is_pandas(value: object) -> bool:
    return hasattr(type(value), "iloc") and hasattr(type(value), "columns")


def _from_pandas(frame: Any, name: str) -> pl.DataFrame:
    """Converts a pandas frame without pyarrow, which polars would need. An index that has a name becomes a column."""
    levels = [level for level in frame.index.names if level is not None and level not in frame.columns]
    if levels:
        frame = frame.reset_index(levels)
    if frame.columns.has_duplicates:
        raise LongplayError(
            f'{name} has two columns named "{frame.columns[frame.columns.duplicated()][0]}". Rename one.'
        )
    return pl.DataFrame([_column(values).alias(str(label)) for label, values in frame.items()])


def _column(values: Any) -> pl.Series:
    if getattr(values.dtype, "tz", None) is not None:
        values = values.dt.tz_convert(None)
    if isinstance(values.dtype, np.dtype) and values.dtype.kind in "biuf":
        return pl.Series(values.to_numpy())
    if isinstance(values.dtype, np.dtype) and values.dtype.kind in "mM":
        return pl.Series(values.dt.as_unit("us").to_numpy())
    cells = values.astype(object).where(values.notna(), None).tolist()
    cells = [cell.to_pytimedelta() if hasattr(cell, "to_pytimedelta") else cell for cell in cells]
    if not _are_alike(cells):
        return _as_text(cells)
    try:
        return pl.Series(cells, dtype=None if cells else pl.String)
    except OverflowError:
        return _as_text(cells)


def _are_alike(cells: list[object]) -> bool:
    kinds = {type(cell) for cell in cells if cell is not None}
    return len(kinds) <= 1 and kinds <= {str, int, float, bool, bytes, datetime, date, timedelta}


def _as_text(cells: list[Any]) -> pl.Series:
    """Returns mixed values, lists and arrays as the text that a file of JSON would give."""
    plain = (cell if cell is None or isinstance(cell, str) else _plain(cell) for cell in cells)
    return pl.Series(
        [cell if cell is None or isinstance(cell, str) else cell_text(cell) for cell in plain], dtype=pl.String
    )


def _plain(cell: object) -> Any:
    """Converts a cell to the values of JSON. What JSON cannot hold, such as an interval, becomes its own text."""
    try:
        return json.loads(plain_json(cell))
    except TypeError:
        return str(cell)
