"""Reads JSON objects as the rows of a table. An object inside one gives columns, named as in `track.id`."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import polars as pl

from longplay.files.files import LogFile
from longplay.files.json_values import json_values, taking_out, unwrapping_cure
from longplay.files.tables import table
from longplay.files.tables.header import Wanted, folded
from longplay.files.tables.table import ReadContext, Reject
from longplay.schemas.errors import LongplayError
from longplay.validation.rejected import Rejected

_MAX_COLUMNS = 10_000
_VALUES_LOOKED_AT = 100

Row = dict[str, Any]


class InnerRows(NamedTuple):
    """The first rows that a file would have if a list of objects were taken out of it, and the advice to do so."""

    rows: pl.DataFrame
    cure: str


def json_chunks(file: LogFile, wanted: Wanted, first: int, reading: ReadContext) -> Iterator[pl.DataFrame]:
    """Yields the wanted columns of a file as text. A row's place is `first` plus the number of its line."""
    header = _header(file)
    if not header and (cure := unwrapping_cure(file.path)):  # it is all on one line, which is too long for a row
        raise LongplayError(f"{file.path} has no row that can be read. {cure}")
    if missing := {folded(name): name for name in wanted.names if folded(name) not in map(folded, header)}:
        cures = dict(wanted.cures)
        for inner in inner_rows(file):
            cures |= {missing[key]: inner.cure for key in map(folded, inner.rows.columns) if key in missing}
        wanted = wanted._replace(cures=cures)
    indexes = wanted.among(header or wanted.names, file.path)
    keys = {name: header[index] for name, index in indexes.items()} if header else {}
    cells: dict[str, list[str | None]] = {name: [] for name in keys or wanted.names}
    places: list[int] = []
    for place, row in _rows(file, first, reading.reject):
        for name, column in cells.items():
            value = row.get(keys.get(name, name))
            column.append(value if value is None or type(value) is str else cell_text(value))
        places.append(place)
        if len(places) >= table.CHUNK_ROWS // 4:
            yield table.text_chunk(cells, places)
            cells = {name: [] for name in cells}
            places = []
    yield table.text_chunk(cells, places)


def inner_rows(file: LogFile) -> Iterator[InnerRows]:
    """Yields the rows that each list of objects among a file's first values would give.

    If the file has several values, each row keeps the keys around its list, such as the user whose plays it holds.
    """
    values = [row for _, row in islice(_rows(file, 0, lambda *_: None, is_flat=False), _VALUES_LOOKED_AT)]
    keeps_outer = len(values) > 1
    lists: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for value in values:
        for keys, members in _lists_of_objects(value):
            outer = _flat(value) if keeps_outer else {}
            outer.pop(".".join(keys), None)
            lists[keys] += [outer | _flat(member) for member in members[:_VALUES_LOOKED_AT]]
    for keys, rows in lists.items():
        names = list(dict.fromkeys(name for row in rows for name in row if name[:1] > "\0"))[:_MAX_COLUMNS]
        cells = {name: [_cell(row.get(name)) for row in rows] for name in names}
        chunk = table.text_chunk(cells, [0] * len(rows))
        yield InnerRows(rows=chunk.drop(table.PLACE), cure=taking_out(keys, file.path, keeps_outer))


def _lists_of_objects(row: Row, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], list[Row]]]:
    for key, value in row.items():
        if isinstance(value, dict):
            yield from _lists_of_objects(value, (*keys, key))
        elif isinstance(value, list) and value and all(isinstance(member, dict) for member in value):
            yield (*keys, key), value


def _cell(value: object) -> str | None:
    return value if value is None or isinstance(value, str) else cell_text(value)


def _header(file: LogFile) -> list[str]:
    """Returns the keys of all rows. Exports leave out keys that are null, so the whole file must be read for that."""
    keys: Row = {}
    for _, row in _rows(file, 0, lambda *_: None):
        if len(keys) < _MAX_COLUMNS:
            keys.update(row)
    return list(keys)


def _rows(file: LogFile, first: int, reject: Reject, is_flat: bool = True) -> Iterator[tuple[int, Row]]:
    """Yields each row with its place, and rejects each value that is no object."""
    for line, value in json_values(file):
        try:
            row = json.loads(value.decode())
            if not isinstance(row, dict):
                raise ValueError("It is another kind of value")
            if b"\\ud" in value or b"\\uD" in value:
                json.dumps(row, ensure_ascii=False).encode()  # half of a surrogate pair is no text
            yield first + line, _flat(row) if is_flat and value.count(b"{") > 1 else row
        except (ValueError, RecursionError) as error:
            message = f"This is not a JSON object in UTF-8: {error}. Write one a line, or one array of them."
            reject(first + line, Rejected("invalid_json", None, message), value)


def _flat(row: Row, prefix: str = "") -> Row:
    flat: Row = {}
    for key, value in row.items():
        if isinstance(value, dict):
            flat.update(_flat(value, f"{prefix}{key}."))
        else:
            flat[prefix + key] = value
    return flat


def cell_text(value: object) -> str | None:
    """Returns a JSON value other than a string as the text of a cell, or None for NaN."""
    if isinstance(value, float):
        return None if math.isnan(value) else repr(value).removesuffix(".0")
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value).lower()
