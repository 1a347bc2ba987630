"""Parquet as a table of text. Its rows are counted from 1 in place of lines."""

from collections.abc import Iterator

import polars as pl

from longplay.files.files import LogFile, is_gzipped
from longplay.files.tables import table
from longplay.files.tables.header import Wanted
from longplay.files.tables.table import PLACE, Reject, as_text
from longplay.schemas.errors import LongplayError


def parquet_chunks(file: LogFile, wanted: Wanted, first: int, reject: Reject) -> Iterator[pl.DataFrame]:
    if is_gzipped(file.path):
        raise LongplayError(f"{file.path} is Parquet inside gzip, which cannot be read in parts. Unpack it.")
    try:
        scan = pl.scan_parquet(file.path.resolve(), glob=False, hive_partitioning=False)
        schema = scan.collect_schema()
        leaves = [leaf for n, name in enumerate(schema) for leaf in _leaves(name, pl.nth(n), schema[name])]
        columns = wanted.among([name for name, _ in leaves], file.path)
        rows, step = scan.select(pl.len()).collect().item(), 16 * table.CHUNK_ROWS
        for start in range(0, max(rows, 1), step):
            part = scan.slice(start, step).select(leaves[n][1].alias(name) for name, n in columns.items()).collect()
            for row in range(0, max(len(part), 1), table.CHUNK_ROWS):
                chunk = part.slice(row, table.CHUNK_ROWS)
                places = pl.int_range(len(chunk), eager=True) + first + start + row + 1
                yield pl.DataFrame([*map(_text, chunk), places.alias(PLACE)])
    except pl.exceptions.PolarsError as error:
        raise LongplayError(f"{file.path} cannot be read as Parquet: {error}. Export it again.") from None


def _leaves(name: str, column: pl.Expr, kind: object) -> Iterator[tuple[str, pl.Expr]]:
    """The fields of a struct are columns, named as in `track.id`."""
    if isinstance(kind, pl.Struct):
        for number, field in enumerate(kind.fields):
            yield from _leaves(f"{name}.{field.name}", column.struct[number], field.dtype)
    else:
        yield name, column


def _text(values: pl.Series) -> pl.Series:
    if values.dtype == pl.Duration:
        return _as_clock(values.dt.total_milliseconds())  # so that it is not taken for a number of another unit
    if values.dtype == pl.Binary:
        try:
            return as_text(values)
        except pl.exceptions.PolarsError:
            return values.bin.encode("hex")  # such as a UUID
    return as_text(values)


def _as_clock(ms: pl.Series) -> pl.Series:
    parts = (ms.abs() // 3_600_000, 1), (ms.abs() // 60_000 % 60, 2), (ms.abs() // 1000 % 60, 2), (ms.abs() % 1000, 3)
    sign = pl.when(ms < 0).then(pl.lit("-")).otherwise(pl.lit(""))
    clock = pl.format("{}{}:{}:{}.{}", sign, *(pl.lit(part.cast(pl.String).str.zfill(size)) for part, size in parts))
    return pl.select(clock.alias(ms.name)).to_series()
