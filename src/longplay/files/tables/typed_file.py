"""Reads Parquet, or a data frame, as a table of text. Its rows are counted from 1 in place of lines."""

import json
import os
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

import polars as pl

from longplay.files.files import LogFile, is_gzipped
from longplay.files.tables import table
from longplay.files.tables.header import Wanted
from longplay.files.tables.table import PLACE, ReadContext, as_text
from longplay.schemas.errors import LongplayError
from longplay.schemas.times import HOUR_MS

_NOT_JSON = pl.Decimal, pl.Binary, pl.BaseExtension, pl.Map
"""The types that polars writes as text, or not at all, when they are inside a list."""


class _Leaf(NamedTuple):
    """A column that is no struct, or a field of a struct."""

    name: str
    values: pl.Expr


def allow_offset_zones() -> None:
    """Keeps polars from panicking at a zone such as +05:30. A time is stored in UTC whatever its zone."""
    os.environ.setdefault("POLARS_IGNORE_TIMEZONE_PARSE_ERROR", "1")


def typed_chunks(file: LogFile, wanted: Wanted, first: int, reading: ReadContext) -> Iterator[pl.DataFrame]:
    """Yields the wanted columns of a file as text. A row's place is `first` plus its number."""
    if is_gzipped(file.path):
        raise LongplayError(f"{file.path} is Parquet inside gzip, which cannot be read in parts. Unpack it.")
    allow_offset_zones()
    try:
        if file.frame is None:
            scan = pl.scan_parquet(file.path.resolve(), glob=False, hive_partitioning=False)
        else:
            scan = file.frame.lazy()
        schema = scan.collect_schema()
        leaves: list[_Leaf] = []
        for index, name in enumerate(schema):
            leaves += _leaves(name, pl.nth(index), schema[name])
        indexes = wanted.among([leaf.name for leaf in leaves], file.path)
        columns = [leaves[index].values.alias(name) for name, index in indexes.items()]
        rows = scan.select(pl.len()).collect().item()
        step = 4 * table.CHUNK_ROWS
        for start in range(0, max(rows, 1), step):
            part = scan.slice(start, step).select(columns).collect()
            size = table.CHUNK_ROWS // (4 if any(kind.is_nested() for kind in part.dtypes) else 1)
            for row in range(0, max(len(part), 1), size):
                chunk = part.slice(row, size)
                places = pl.int_range(len(chunk), eager=True) + first + start + row + 1
                yield pl.DataFrame([*map(_text, chunk), places.alias(PLACE)])
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        kind = "Parquet" if file.frame is None else "a table"
        raise LongplayError(f"{file.path} cannot be read as {kind}: {error}. Export it again.") from None


def _leaves(name: str, column: pl.Expr, kind: object) -> Iterator[_Leaf]:
    """Yields the column itself, or the fields of a struct as columns that are named as in `track.id`."""
    if isinstance(kind, pl.Struct):
        for number, field in enumerate(kind.fields):
            yield from _leaves(f"{name}.{field.name}", column.struct[number], field.dtype)
    else:
        yield _Leaf(name, column)


def _text(values: pl.Series) -> pl.Series:
    values = values.ext.storage()
    kind = values.dtype
    if isinstance(kind, pl.Datetime) and (kind.time_zone or "")[:1] in ("+", "-"):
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
    if isinstance(kind, pl.List | pl.Array):
        return _holds(kind.inner, kinds)
    return isinstance(kind, kinds)


def _as_json(values: pl.Series, in_hex: bool) -> pl.Series:
    def plain(value: object) -> object:
        if isinstance(value, Decimal):
            return int(value) if value == int(value) else float(value)
        if isinstance(value, bytes):
            return value.hex() if in_hex else value.decode()
        return str(value)

    cells = [None if cell is None else json.dumps(cell, default=plain, ensure_ascii=False) for cell in values.to_list()]
    return pl.Series(values.name, cells, pl.String)


def _as_clock(ms: pl.Series) -> pl.Series:
    """Returns lengths of time as text such as 0:03:20.000."""

    def padded(part: pl.Series, digits: int) -> pl.Expr:
        return pl.lit(part.cast(pl.String).str.zfill(digits))

    length_ms = ms.abs()
    sign = pl.when(ms < 0).then(pl.lit("-")).otherwise(pl.lit(""))
    hours = padded(length_ms // HOUR_MS, 1)
    minutes = padded(length_ms // 60_000 % 60, 2)
    seconds = padded(length_ms // 1000 % 60, 2)
    milliseconds = padded(length_ms % 1000, 3)
    clock = pl.format("{}{}:{}:{}.{}", sign, hours, minutes, seconds, milliseconds)
    return pl.select(clock.alias(ms.name)).to_series()
