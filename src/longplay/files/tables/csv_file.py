"""CSV and TSV as spreadsheets save them: with any separator, and with titles above the header."""

import csv
import io
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import msgspec
import polars as pl

from longplay.files.files import LogFile, opened
from longplay.files.tables import table
from longplay.files.tables.header import Wanted, folded
from longplay.files.tables.table import Reject
from longplay.schemas.errors import LongplayError
from longplay.schemas.events import MAX_EVENT_BYTES
from longplay.stages.intake.rejected import Rejected

_SEPARATORS = "\t;|,"
_BLANK = " \t\r\n\xa0-"
"""A row of dashes is a rule under the header, or says that the columns have no units."""
_HEADER_WITHIN = 50


class Layout(NamedTuple):
    separator: str
    skipped: int
    """The lines above the header."""


def find_layout(path: Path, wanted: Wanted) -> Layout:
    """The header is the first line that has the most wanted names, and then the most cells that could be names."""
    with opened(path) as binary, io.TextIOWrapper(binary, "utf-8-sig", newline="") as file:
        lines = list(islice(file, _HEADER_WITHIN))
    names, scores = set(map(folded, wanted.names)), {}
    for skipped, line in enumerate(lines):
        for rank, separator in enumerate(_SEPARATORS):
            with suppress(csv.Error):
                cells = next(csv.reader(lines[skipped:], delimiter=separator, skipinitialspace=True))
                # Commas in a line that has tabs or semicolons are as likely to be in a list or a number.
                plain = not any(other in cell for cell in cells for other in _SEPARATORS[:rank])
                words = {folded(cell) for cell in cells if any(map(str.isalpha, cell))}
                if line.strip(_SEPARATORS + ' "\r\n'):
                    matches = len(names.intersection(map(folded, cells)))
                    scores[Layout(separator, skipped)] = matches, len(words) * plain, len(cells) > 1
    if not scores:
        raise LongplayError(f"{path} is empty. It needs a header, and then its rows.")
    return max(scores, key=scores.__getitem__)


def csv_chunks(file: LogFile, wanted: Wanted, first: int, reject: Reject) -> Iterator[pl.DataFrame]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_EVENT_BYTES))  # one cell may hold all of a row's candidates
    separator, skipped = find_layout(file.path, wanted)
    with opened(file.path) as binary, io.TextIOWrapper(binary, "utf-8-sig", newline="") as text:
        reader = csv.reader(islice(text, skipped, None), delimiter=separator, skipinitialspace=True, strict=True)
        try:
            header = next(reader)
        except csv.Error as error:
            raise LongplayError(f"{file.path}, line {skipped + 1}: {error}. Check the quotes on that line.") from None
        columns = wanted.among(header, file.path)
        picked, before = list(columns.values()), first + skipped
        width = max(column for column, name in enumerate(header) if name.strip()) + 1
        rows: list[list[str]] = []
        places: list[int] = []
        while True:
            place = before + reader.line_num + 1
            try:
                cells = next(reader, None)
            except csv.Error as error:
                problem = f"{error}. Check the quotes on that line."
                if before + reader.line_num > place:  # then there is no knowing where the next row starts
                    raise LongplayError(f"{file.path}, line {place - first}: {problem}") from None
                reject(place, Rejected("bad_row", None, f"The row cannot be read: {problem}"), b"")
                continue
            if cells is None or len(rows) == table.CHUNK_ROWS:
                by_column = zip(*rows, strict=True) if rows else [()] * len(columns)
                yield table.text_chunk(dict(zip(columns, by_column, strict=True)), places)
                rows, places = [], []
            if cells is None:
                return
            # A header comes again where files were joined, and its first cell may have a byte-order mark.
            if not any(cell.strip(_BLANK) for cell in cells) or (width > 1 and cells[1:] == header[1:]):
                continue
            if len(cells) < width or (len(cells) > len(header) and any(map(str.strip, cells[len(header) :]))):
                problem = f"The header has {len(header)} cells, and this row has {len(cells)}."
                cure = f"Quote cells that hold {separator!r}." if len(cells) > width else "Write empty cells too."
                reject(place, Rejected("bad_row", None, f"{problem} {cure}"), msgspec.json.encode(cells))
                continue
            rows.append([cells[column] for column in picked])
            places.append(place)
