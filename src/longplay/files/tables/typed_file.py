"""Parquet, or a data frame, as a table of text. Its rows are counted from 1 in place of lines."""

import json
import os
from collections.abc import Iterator
from decimal import Decimal

import polars as pl

from longplay.files.files import LogFile, is_gzipped
from longplay.files.tables import table
from longplay.files.tables.header import Wanted
from longplay.files.tables.table import PLACE, ReadContext, as_text
from longplay.schemas.errors import LongplayError

_NOT_JSON = pl.Decimal, pl.Binary, pl.BaseExtension, pl.Map
"""Inside a list, polars writes these as text or not at all."""


def allow_offset_zones() -> None:
    """Or polars panics at a zone such as +05:30. A time is stored in UTC whatever its zone."""
    os.environ.setdefault("POLARS_IGNORE_TIMEZONE_PARSE_ERROR", "1")


def typed_chunks(file: LogFile, wanted: Wanted, first: int, reading: ReadContext) -> Iterator[pl.DataFrame]:
    if is_gzipped(file.path):
        raise LongplayError(f"{file.path} is Parquet inside gzip, which cannot be read in parts. Unpack it.")
    allow_offset_zones()
    try:
        if file.frame is None:
            scan = pl.scan_parquet(file.path.resolve(), glob=False, hive_partitioning=False)
        else:
            scan = file.frame.lazy()
        schema = scan.collect_schema()
        leaves = [leaf for n, name in enumerate(schema) for leaf in _leaves(name, pl.nth(n), schema[name])]
        columns = wanted.among([name for name, _ in leaves], file.path)
        rows = scan.select(pl.len()).collect().item()
        step = 4 * table.CHUNK_ROWS
        for start in range(0, max(rows, 1), step):
            part = scan.slice(start, step).select(leaves[n][1].alias(name) for name, n in columns.items()).collect()
            size = table.CHUNK_ROWS // (4 if any(kind.is_nested() for kind in part.dtypes) else 1)
            for row in range(0, max(len(part), 1), size):
                chunk = part.slice(row, size)
                places = pl.int_range(len(chunk), eager=True) + first + start + row + 1
                yield pl.DataFrame([*map(_text, chunk), places.alias(PLACE)])
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        kind = "Parquet" if file.frame is None else "a table"
        raise LongplayError(f"{file.path} cannot be read as {kind}: {error}. Export it again.") from None


def _leaves(name: str, column: pl.Expr, kind: object) -> Iterator[tuple[str, pl.Expr]]:
    """The fields of a struct are columns, named as in `track.id`."""
    if isinstance(kind, pl.Struct):
        for number, field in enumerate(kind.fields):
            yield from _leaves(f"{name}.{field.name}", column.struct[number], field.dtype)
    else:
        yield name, column


def _text(values: pl.Series) -> pl.Series:
    values = values.ext.storage()
    if isinstance(kind := values.dtype, pl.Datetime) and (kind.time_zone or "")[:1] in ("+", "-"):
        return as_text(values.to_physical().cast(pl.Datetime(kind.time_unit, "UTC")))
    if values.dtype == pl.Decimal:
        return as_text(values).str.replace(r"\.0+$", "")
    if values.dtype.is_nested() and _holds(values.dtype, _NOT_JSON):
        try:
            return _as_json(values, in_hex=False)
        except UnicodeDecodeError:
            return _as_json(values, in_hex=True)
    if values.dtype == pl.Duration:
        return _as_clock(values.dt.total_milliseconds())  # so that it is not taken for a number of another unit
    if values.dtype == pl.Binary:
        try:
            return as_text(values)
        except pl.exceptions.PolarsError:
            return values.bin.encode("hex")  # such as a UUID
    return as_text(values)


def _holds(kind: object, kinds: tuple[type, ...]) -> bool:
    if isinstance(kind, pl.Struct):
        return any(_holds(field.dtype, kinds) for field in kind.fields)
    return _holds(kind.inner, kinds) if isinstance(kind, pl.List | pl.Array) else isinstance(kind, kinds)


def _as_json(values: pl.Series, in_hex: bool) -> pl.Series:
    def plain(value: object) -> object:
        if isinstance(value, Decimal):
            return int(value) if value == int(value) else float(value)
        return (value.hex() if in_hex else value.decode()) if isinstance(value, bytes) else str(value)

    cells = [None if cell is None else json.dumps(cell, default=plain, ensure_ascii=False) for cell in values.to_list()]
    return pl.Series(values.name, cells, pl.String)


def _as_clock(ms: pl.Series) -> pl.Series:
    parts = (ms.abs() // 3_600_000, 1), (ms.abs() // 60_000 % 60, 2), (ms.abs() // 1000 % 60, 2), (ms.abs() % 1000, 3)
    sign = pl.when(ms < 0).then(pl.lit("-")).otherwise(pl.lit(""))
    clock = pl.format("{}{}:{}:{}.{}", sign, *(pl.lit(part.cast(pl.String).str.zfill(size)) for part, size in parts))
    return pl.select(clock.alias(ms.name)).to_series()
