"""Reads CSV and TSV. polars reads the lines that are plainly one row each, and Python's reader the few others.

polars alone would give no line numbers, fill a short row in silence, and let one stray quote swallow many rows.
"""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import msgspec
import polars as pl

from longplay.files.files import LogFile, opened
from longplay.files.tables import table
from longplay.files.tables.csv_layout import find_layout
from longplay.files.tables.header import Wanted
from longplay.files.tables.table import PLACE, ReadContext, text_chunk, tidy
from longplay.schemas.errors import LongplayError
from longplay.schemas.events import MAX_EVENT_BYTES
from longplay.validation.rejected import Rejected

_BLANK = " \t\r\n\xa0-"
"""The characters of a blank row. One of dashes is a rule under the header, or says that the columns have no units."""
_ROW_CHARACTERS = 64
_COUNTED_BY_PATTERN = 60
"""A pattern that counts a row's cells is five times as fast as counting them apart, but grows with their number."""
_QUOTES_CURE = "Check the quotes on that line. If this file quotes no cell, set [log] quoting = false."
_QUOTED_CELL = re.compile(r'\s*"([^"]|"")*"\s*').fullmatch
_LIKE_A_TIME = re.compile(r"(\D*\d){8}").match
_DIGITS = re.compile(r"[\d.]+").sub


def csv_chunks(file: LogFile, wanted: Wanted, first: int, reading: ReadContext) -> Iterator[pl.DataFrame]:
    """Yields the wanted columns of a file as text. A row's place is `first` plus the number of its line."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_EVENT_BYTES))  # one cell may hold all of a row's candidates
    separator, skipped = find_layout(file.path, wanted)
    with opened(file.path) as binary, io.TextIOWrapper(binary, "utf-8-sig") as text:
        reader = _reader(islice(text, skipped, None), separator, reading.quoting)
        try:
            header = next(reader)
        except csv.Error as error:
            raise LongplayError(f"{file.path}, line {skipped + 1}: {error}. {_QUOTES_CURE}") from None
        parser = _Parser(header, wanted.among(header, file.path), separator, reading)
        place = first + skipped + reader.line_num + 1
        size = _ROW_CHARACTERS * table.CHUNK_ROWS
        left = ""
        is_last = False
        while not is_last:
            more = text.read(size) + text.readline()
            is_last = len(more) < size
            # A first line of our own keeps polars from taking the file's for a byte-order mark, or for gzip's.
            lines = pl.read_lines(f"\n{left}{more}".encode()).to_series()[1:]
            chunk, used = parser.parse(lines, place, is_last)
            place += used
            left = "".join(f"{line}\n" for line in lines[used:])
            yield chunk


def _reader(lines: Iterator[str], separator: str, quoting: bool | None) -> Any:
    quote = None if quoting is False else '"'
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True, quotechar=quote)


class _Parser:
    """A parser of the lines below one file's header."""

    def __init__(self, header: list[str], columns: dict[str, int], separator: str, reading: ReadContext) -> None:
        self._header = header
        self._columns = columns
        self._separator = separator
        self._reading = reading
        self._width = max(column for column, name in enumerate(header) if name.strip()) + 1
        self._last_name = rf'[{separator}" ]{pl.escape_regex(header[self._width - 1])}[{separator}" ]*$'
        """A pattern for the lines that may be the header again."""
        self._has_warned = False

    def parse(self, lines: pl.Series, place: int, is_last: bool) -> tuple[pl.DataFrame, int]:
        """Returns the rows, and how many lines they took. A row that goes on past these lines is left for the next."""
        plain = self._plain(lines).to_numpy(writable=True)
        used = len(lines)
        done = 0
        rows: dict[int, list[str]] = {}
        texts = [] if plain.all() else lines.to_list()
        for start in (~plain).nonzero()[0].tolist():
            if start < done:
                continue
            row = self._row(texts, start, place + start, is_last)
            if row is None:
                plain[start:] = False
                used = start
                break
            cells, line_count = row
            done = start + line_count
            plain[start:done] = False
            if cells and self._is_usable(cells, place + start):
                rows[place + start] = cells
        chunk = text_chunk({name: [row[n] for row in rows.values()] for name, n in self._columns.items()}, list(rows))
        if plain.any():
            parsed = self._split(lines.filter(plain)).with_columns(pl.Series(PLACE, place + plain.nonzero()[0]))
            chunk = pl.concat([parsed, chunk]).sort(PLACE) if rows else parsed
        return chunk, used

    def _plain(self, lines: pl.Series) -> pl.Series:
        """Returns which lines are plainly one whole row each, and are neither blank nor like the header."""
        mark = rf"\x{{{ord(self._separator):x}}}"
        separators = len(self._header) - 1
        plain = ~lines.str.contains(rf'^[{mark}" \t\x{{a0}}-]*$') & ~lines.str.contains(self._last_name)
        if self._reading.quoting is False or not lines.str.contains('"', literal=True).any():
            return plain & (lines.str.count_matches(self._separator, literal=True) == separators)
        cell = rf'("([^"]|"")*"|[^"{mark}]*)'
        if separators <= _COUNTED_BY_PATTERN:
            return plain & lines.str.contains(f"^{cell}({mark}{cell}){{{separators}}}$")
        unquoted = lines.str.replace_all('"[^"]*"', "")
        plain &= lines.str.contains(f"^{cell}({mark}{cell})*$")
        return plain & (unquoted.str.count_matches(self._separator, literal=True) == separators)

    def _split(self, lines: pl.Series) -> pl.DataFrame:
        """Splits plain lines into the wanted columns."""
        names = list(map(str, range(len(self._header))))
        data = f"{self._separator.join(names)}\n{lines.str.join(chr(10)).item()}\n".encode()
        picked = [names[n] for n in sorted(set(self._columns.values()))] or names[:1]
        quote = None if self._reading.quoting is False else '"'
        cells = pl.read_csv(data, columns=picked, separator=self._separator, quote_char=quote, infer_schema=False)
        is_tidy = data.isascii() and not any(mark in data for mark in set(b' "\t\v\f') - {ord(self._separator)})
        columns = [cells[names[n]].alias(name) for name, n in self._columns.items()]
        if not is_tidy:
            columns = [tidy(column) for column in columns]
        return pl.DataFrame(columns)

    def _row(self, lines: list[str], start: int, place: int, is_last: bool) -> tuple[list[str], int] | None:
        """Returns the cells of the row at line `start` and its number of lines, or None if it needs more lines."""
        reader = _reader((f"{lines[n]}\n" for n in range(start, len(lines))), self._separator, self._reading.quoting)
        literal = self._as_unquoted(lines[start])
        try:
            cells = next(reader)
        except csv.Error as error:
            if "end of data" in str(error) and not is_last:
                return None
            if literal:
                return literal, 1
            if reader.line_num > 1:  # then there is no knowing where the next row starts
                raise LongplayError(f"{self._reading.places.named(place)}: {error}. {_QUOTES_CURE}") from None
            self._reading.reject(
                place, Rejected("bad_row", None, f"The row cannot be read: {error}. {_QUOTES_CURE}"), b""
            )
            return [], 1
        later_lines = [self._as_unquoted(line) for line in lines[start + 1 : start + reader.line_num]]
        if literal and any(_are_alike(literal, each) for each in later_lines if each):
            return literal, 1
        if literal and self._separator == "\t" and (len(cells) < self._width or (later_lines and all(later_lines))):
            return literal, 1
        # The last line of any cell in the first column has a row's number of cells, and so proves nothing alone.
        is_doubtful = any(later_lines if literal else later_lines[:-1]) or any(map(self._could_hold_rows, cells))
        if is_doubtful and not self._has_warned:
            self._has_warned = True
            self._reading.warnings.append(
                f"{self._reading.places.named(place)}: a quoted cell goes on for {reader.line_num:,} lines, some of"
                " which look like rows. If they are, set [log] quoting = false. If not, set it to true."
            )
        return cells, reader.line_num

    def _could_hold_rows(self, cell: str) -> bool:
        """Returns whether a cell has line breaks, and a row's separators for each of them."""
        return self._reading.quoting is None and cell.count(self._separator) >= cell.count("\n") * (self._width - 1) > 0

    def _as_unquoted(self, line: str) -> list[str] | None:
        """Returns a line's cells, if it could be a whole row of a file in which a quote is a letter like any other."""
        cells = line.split(self._separator)
        fits = self._reading.quoting is None and len(cells) == len(self._header) > 1
        return cells if fits and not any(map(_QUOTED_CELL, cells)) else None

    def _is_usable(self, cells: list[str], place: int) -> bool:
        header = self._header
        width = self._width
        # A header comes again where files were joined, and its first cell may have a byte-order mark.
        if not any(cell.strip(_BLANK) for cell in cells) or (width > 1 and cells[1:] == header[1:]):
            return False
        if len(cells) < width or (len(cells) > len(header) and any(map(str.strip, cells[len(header) :]))):
            problem = f"The header has {len(header)} cells, and this row has {len(cells)}."
            cure = f"Quote cells that hold {self._separator!r}." if len(cells) > width else "Write empty cells too."
            self._reading.reject(place, Rejected("bad_row", None, f"{problem} {cure}"), msgspec.json.encode(cells))
            return False
        return True


def _are_alike(row: Sequence[str], other: Sequence[str]) -> bool:
    """Returns whether two rows have a time of one form in one column.

    The pieces of a text that spans lines hardly ever do.
    """
    for cell, below in zip(row, other, strict=True):
        if _LIKE_A_TIME(cell) and _LIKE_A_TIME(below) and _DIGITS("0", cell) == _DIGITS("0", below):
            return True
    return False
