"""Reads files of any format as one table, with its numbers and ids spelled in one way."""

from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import ExitStack

import polars as pl

from longplay.files.disk import Spool
from longplay.files.files import Format, LogFile
from longplay.files.tables.csv_file import csv_chunks
from longplay.files.tables.csv_layout import find_layout
from longplay.files.tables.header import USUAL_CURE, Wanted, folded
from longplay.files.tables.json_file import json_chunks
from longplay.files.tables.numbers import respelling
from longplay.files.tables.table import ReadContext, Table
from longplay.files.tables.typed_file import typed_chunks

_READERS = {
    Format.PARQUET: typed_chunks,
    Format.FRAME: typed_chunks,
    Format.JSON_ARRAY: json_chunks,
    Format.JSON_LINES: json_chunks,
}
_MAY_BE_MIXED = "If the log mixes kinds of file, name only those of one kind."
_MIXED = "The files before it have that, so the log mixes kinds of file. Name only those of one kind."


def read_chunks(file: LogFile, wanted: Wanted, reading: ReadContext) -> Generator[pl.DataFrame]:
    """Yields the wanted cells of one file as they were written. There is at least one chunk."""
    partition = {folded(name): value for name, value in file.partition.items()}
    constants = {name: partition[folded(name)] or None for name in wanted.names if folded(name) in partition}
    wanted = wanted._replace(names=[name for name in wanted.names if name not in constants])
    read = _READERS.get(file.format, csv_chunks)
    first_place = reading.places.add(file.path)
    for chunk in read(file, wanted, first_place, reading):
        yield chunk.with_columns(pl.lit(value, pl.String).alias(name) for name, value in constants.items())


def read_table(
    files: Sequence[LogFile], wanted: Wanted, is_label: Callable[[str], bool], reading: ReadContext, stack: ExitStack
) -> Table:
    """Reads the files as one table. Each must have the columns that were read from the first.

    `is_label` tells the columns of ids, categories and lists from those that may hold numbers.
    """
    table = Table(Spool(stack), reading.places)
    columns = wanted
    if len(files) > 1:
        cures = {name: f"{wanted.cures.get(name, USUAL_CURE)} {_MAY_BE_MIXED}" for name in wanted.names}
        columns = wanted._replace(cures=cures)
    for file in files:
        own = table.followed_by(read_chunks(file, columns, reading))
        if file.format not in _READERS:  # it is CSV, whose numbers may have any spelling
            semicolons = find_layout(file.path, columns).separator == ";"
            unlabelled = [name for name in own.columns if not is_label(name)]
            changes = respelling(own, unlabelled, wanted.amounts, semicolons, reading.decimal)
            for name in _integers_as_floats(own, list(filter(is_label, own.columns)), semicolons):
                changes[name] = _without_decimal_zero
            if changes:
                own = own.followed_by(_changed(chunk, changes) for chunk in own)
        table.extend(own)
        columns = Wanted(own.columns, cures=dict.fromkeys(own.columns, _MIXED))
    return table


def _changed(chunk: pl.DataFrame, changes: dict[str, Callable[[pl.Series], pl.Series]]) -> pl.DataFrame:
    return chunk.with_columns(change(chunk.get_column(name)).alias(name) for name, change in changes.items())


def _without_decimal_zero(text: pl.Series) -> pl.Series:
    return text.str.head(-len(".0"))


def _integers_as_floats(table: Table, names: Collection[str], semicolons: bool) -> list[str]:
    """Returns the columns whose cells are all like 7.0. A column of integers that has gaps is often exported so."""
    pattern = r"^-?\d+[.,]0$" if semicolons else r"^-?\d+\.0$"
    first = next(iter(table))
    likely = [name for name in names if first.get_column(name).str.contains(pattern).all()]
    surveys = table.survey(likely, lambda text: {"other": ~text.str.contains(pattern)})
    return [name for name, survey in surveys.items() if not survey["other"]]
