"""Files of any format as one table, with its numbers and ids spelled in one way."""

from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import ExitStack

import polars as pl

from longplay.files.disk import Spool
from longplay.files.files import Format, LogFile
from longplay.files.records import Places
from longplay.files.tables.csv_file import csv_chunks, find_layout
from longplay.files.tables.header import Wanted, folded
from longplay.files.tables.json_file import json_chunks
from longplay.files.tables.numbers import respelling
from longplay.files.tables.parquet_file import parquet_chunks
from longplay.files.tables.table import PLACE, Reject, Table

_READERS = {Format.PARQUET: parquet_chunks, Format.JSON_ARRAY: json_chunks, Format.JSON_LINES: json_chunks}


def read_chunks(file: LogFile, wanted: Wanted, first: int, reject: Reject) -> Generator[pl.DataFrame]:
    """The cells as they were written. There is at least one chunk."""
    partition = {folded(name): value for name, value in file.partition.items()}
    constants = {name: partition[folded(name)] or None for name in wanted.names if folded(name) in partition}
    wanted = wanted._replace(names=[name for name in wanted.names if name not in constants])
    for chunk in _READERS.get(file.format, csv_chunks)(file, wanted, first, reject):
        yield chunk.with_columns(pl.lit(value, pl.String).alias(name) for name, value in constants.items())


def read_table(
    files: Sequence[LogFile],
    wanted: Wanted,
    is_label: Callable[[str], bool],
    decimal: str | None,
    places: Places,
    reject: Reject,
    stack: ExitStack,
) -> Table:
    """`is_label` tells the columns of ids, categories and lists from those that may hold numbers."""

    def chunks() -> Iterator[pl.DataFrame]:
        columns = wanted
        for file in files:
            for chunk in read(file, columns):
                columns = Wanted([name for name in chunk.columns if name != PLACE])  # all must have those of the first
                yield chunk

    def read(file: LogFile, columns: Wanted) -> Iterator[pl.DataFrame]:
        written = read_chunks(file, columns, places.add(file.path), reject)
        if file.format in _READERS:
            yield from written
            return
        with ExitStack() as own:
            table = Table(Spool(own), places, written)
            semicolons = find_layout(file.path, columns).separator == ";"
            unlabelled = [name for name in table.columns if not is_label(name)]
            respelled = respelling(table, unlabelled, wanted.amounts, semicolons, decimal)
            floats = _integers_as_floats(table, list(filter(is_label, table.columns)), semicolons)
            for chunk in table:
                yield respelled(chunk).with_columns(chunk.get_column(name).str.head(-2) for name in floats)

    return Table(Spool(stack), places, chunks())


def _integers_as_floats(table: Table, names: Collection[str], semicolons: bool) -> list[str]:
    """A column of integers that has gaps is often exported as floats, and 7.0 is then 7."""
    pattern = r"^-?\d+[.,]0$" if semicolons else r"^-?\d+\.0$"
    surveys = table.survey(names, lambda text: {"other": ~text.str.contains(pattern)})
    return [name for name, survey in surveys.items() if not survey["other"]]
