"""CSV, TSV and Parquet as one kind of table: columns of text, null where empty, with each row's line."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import polars as pl

from longplay.schemas.errors import LongplayError, suggest

LINE = "\0line"
"""A name that no file's column has. In Parquet it counts rows, from 1."""

_BATCH_ROWS = 50_000


class TextTable(NamedTuple):
    frame: pl.DataFrame
    ragged: list[tuple[int, str, list[str]]]
    """The line, the problem and the cells of each row that does not fit the header."""


def read_text_table(path: Path, needed: Iterable[str], others: bool = False) -> TextTable:
    """The `needed` columns under those very names, and with `others` all other named ones."""
    try:
        if path.suffix.lower() == ".parquet":
            return TextTable(_read_parquet(path, list(needed), others), [])
        return _read_csv(path, list(needed), others)
    except UnicodeDecodeError:
        raise LongplayError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from None
    except OSError as error:
        raise LongplayError(f"{path} cannot be read: {error.strerror or error}. Check the path.") from None


def _read_parquet(path: Path, needed: list[str], others: bool) -> pl.DataFrame:
    try:
        scan = pl.scan_parquet(path.resolve(), glob=False)
        schema = scan.collect_schema()
        header = schema.names()
        columns = []
        for name, place in _places(path, header, needed, others).items():
            column, kind = pl.nth(place), schema[header[place]]
            if kind.is_nested() or kind == pl.Duration:
                if kind != pl.List:
                    raise LongplayError(f'{path}: the column "{name}" has the type {kind}. Store numbers or text.')
                column = column.cast(pl.List(pl.String)).list.join(",")
            columns.append(_tidy((column.fill_nan(None) if kind.is_float() else column).cast(pl.String)).alias(name))
        return scan.select(*columns, pl.int_range(1, pl.len() + 1).alias(LINE)).collect()
    except pl.exceptions.PolarsError as error:
        raise LongplayError(f"{path} cannot be read as Parquet: {error}. Export it again.") from None


def _read_csv(path: Path, needed: list[str], others: bool) -> TextTable:
    with path.open(encoding="utf-8-sig", newline="") as file:
        delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
        last_line = 0
        try:
            header = next((cells for cells in reader if "".join(cells).strip()), None)
            if header is None:
                raise LongplayError(f"{path} is empty. It needs a header, and then its rows.")
            places, last_line = _places(path, header, needed, others), reader.line_num
            width = max(place for place, name in enumerate(header) if name.strip()) + 1
            schema = {**dict.fromkeys(places, pl.String), LINE: pl.Int64}
            frames, rows, ragged = [], [], []
            for cells in reader:
                line, last_line = last_line + 1, reader.line_num
                if not any(map(str.strip, cells)):
                    continue
                if len(cells) < width or any(map(str.strip, cells[len(header) :])):
                    problem = (
                        f"The row has {len(cells)} cells and the header {len(header)}. Quote cells that hold commas."
                    )
                    ragged.append((line, problem, cells))
                    continue
                rows.append([*map(cells.__getitem__, places.values()), line])
                if len(rows) == _BATCH_ROWS:
                    frames.append(pl.DataFrame(rows, schema, orient="row"))
                    rows = []
        except csv.Error as error:
            raise LongplayError(f"{path}, line {last_line + 1}: {error}. Check the quotes on that line.") from None
    frame = pl.concat([*frames, pl.DataFrame(rows, schema, orient="row")])
    return TextTable(frame.with_columns(_tidy(pl.nth(place)) for place in range(len(places))), ragged)


def _tidy(text: pl.Expr) -> pl.Expr:
    return text.str.strip_chars().replace("", None)


def _places(path: Path, header: Sequence[str], needed: list[str], others: bool) -> dict[str, int]:
    """Where each column is. Letter case and stray spaces matter only where two columns differ in nothing else."""
    names, places = [name.strip() for name in header], {}
    for name in needed:
        found = [place for place, known in enumerate(names) if known == name]
        found = found or [place for place, known in enumerate(names) if known.casefold() == name.strip().casefold()]
        if len(found) > 1:
            raise LongplayError(f'{path} has {len(found)} columns named "{name}". Rename all but one.')
        if not found:
            cure = f"{suggest(name, filter(None, names))} Name the columns under [log] in the settings."
            if sum(map(bool, names)) == 1 or any(";" in known or "\t" in known for known in names):
                cure = (
                    f'Its first line reads "{",".join(names)[:80]}". That line must be the header, with commas between'
                    " the names, or tabs in a .tsv file."
                )
            raise LongplayError(f'{path} has no column "{name}". {cure}')
        places[name] = found[0]
    for place, name in enumerate(names):
        if others and name and place not in places.values() and places.setdefault(name, place) != place:
            raise LongplayError(f'{path} has two columns named "{name}". Rename one.')
    return places
