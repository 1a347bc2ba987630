"""Reads JSON objects as the rows of a table. An object inside one gives columns, named as in `track.id`."""

import json
import math
from collections.abc import Iterator
from typing import Any

import polars as pl

from longplay.files.files import LogFile
from longplay.files.json_values import json_values, unwrapping_cure
from longplay.files.tables import table
from longplay.files.tables.header import Wanted
from longplay.files.tables.table import ReadContext, Reject
from longplay.schemas.errors import LongplayError
from longplay.validation.rejected import Rejected

_MAX_COLUMNS = 10_000

Row = dict[str, Any]


def json_chunks(file: LogFile, wanted: Wanted, first: int, reading: ReadContext) -> Iterator[pl.DataFrame]:
    """Yields the wanted columns of a file as text. A row's place is `first` plus the number of its line."""
    header = _header(file)
    if cure := unwrapping_cure(file.path):
        if not header:  # it is all on one line, which is too long for a row
            raise LongplayError(f"{file.path} has no row that can be read. {cure}")
        wanted = wanted._replace(cures=dict.fromkeys(wanted.names, cure))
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


def _header(file: LogFile) -> list[str]:
    """Returns the keys of all rows. Exports leave out keys that are null, so the whole file must be read for that."""
    keys: Row = {}
    for _, row in _rows(file, 0, lambda *_: None):
        if len(keys) < _MAX_COLUMNS:
            keys.update(row)
    return list(keys)


def _rows(file: LogFile, first: int, reject: Reject) -> Iterator[tuple[int, Row]]:
    """Yields each row with its place, and rejects each value that is no object."""
    for line, _, value in json_values(file):
        try:
            row = json.loads(value.decode())
            if not isinstance(row, dict):
                raise ValueError("It is another kind of value")
            if b"\\ud" in value or b"\\uD" in value:
                json.dumps(row, ensure_ascii=False).encode()  # half of a surrogate pair is no text
            yield first + line, _flat(row) if value.count(b"{") > 1 else row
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
