"""JSON objects as the rows of a table. An object inside one gives columns, named as in `track.id`."""

import json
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
    """Exports leave out keys that are null, so the header is known only once the whole file has been read."""
    keys: Row = {}
    for _, row in _rows(file, 0, lambda *_: None):
        if len(keys) < _MAX_COLUMNS:
            keys.update(row)
    header = list(keys)
    if cure := unwrapping_cure(file.path):
        if not header:  # it is all on one line, which is too long for a row
            raise LongplayError(f"{file.path} has no row that can be read. {cure}")
        wanted = wanted._replace(cures=dict.fromkeys(wanted.names, cure))
    columns = {name: header[n] for name, n in wanted.among(header or wanted.names, file.path).items() if header}
    cells: dict[str, list[str | None]] = {name: [] for name in columns or wanted.names}
    places: list[int] = []
    for place, row in _rows(file, first, reading.reject):
        for name, column in cells.items():
            value = row.get(columns.get(name, name))
            column.append(value if value is None or type(value) is str else cell_text(value))
        places.append(place)
        if len(places) >= table.CHUNK_ROWS // 4:
            yield table.text_chunk(cells, places)
            cells = {name: [] for name in cells}
            places = []
    yield table.text_chunk(cells, places)


def _rows(file: LogFile, first: int, reject: Reject) -> Iterator[tuple[int, Row]]:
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
        flat.update(_flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value})
    return flat


def cell_text(value: object) -> str | None:
    if isinstance(value, float):
        return repr(value).removesuffix(".0") if value == value else None
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value).lower()
