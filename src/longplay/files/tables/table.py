"""A table of any length: columns of text, null where empty, kept on disk in chunks."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from longplay.files.disk import Spool, StoredFrame
from longplay.files.records import Places
from longplay.validation.rejected import Rejected

# No file's column has a name that starts with a null character.
PLACE = "\0place"
"""The name of the column that has each row's file and line."""
KEPT = "\0kept"
"""The name of the column that says whether each row has passed the filter."""

CHUNK_ROWS = 65_536

Reject = Callable[[int, Rejected, bytes], None]
"""A function that takes a bad row's place, its fault and its cells."""


Tests = Callable[[pl.Series], Mapping[str, pl.Series]]
"""A function that says which cells pass each of some named tests. A test that no cell passes may be left out."""


class ReadContext(NamedTuple):
    """The state and the settings that the readers of all the files of a table share."""

    places: Places
    reject: Reject
    warnings: list[str]
    decimal: str | None = None
    quoting: bool | None = None


@dataclass
class Found:
    """The number of cells that have passed a test, and the first of them."""

    count: int = 0
    cell: str = ""
    where: str = ""

    def __bool__(self) -> bool:
        return self.count > 0


class Survey(defaultdict[str, Found]):
    """The results of tests on a whole column, so that what it is taken for does not depend on where chunks end."""

    def __init__(self, tests: Tests, places: Places) -> None:
        super().__init__(Found)
        self._tests = tests
        self._places = places

    def add(self, cells: pl.Series, places: pl.Series) -> None:
        for test, passed in self._tests(cells).items():
            found = self[test]
            count = int(passed.sum())
            if count and not found:
                row = passed.arg_true()[0]
                found.cell = cells[row][:100]
                found.where = self._places.named(places[row])
            found.count += count


class Table:
    def __init__(self, spool: Spool, places: Places, chunks: Iterable[pl.DataFrame] = ()) -> None:
        self._spool = spool
        self.places = places
        self.columns: list[str] = []
        self._chunks: list[StoredFrame] = []
        for chunk in chunks:
            self.columns = [name for name in chunk.columns if name not in (PLACE, KEPT)]
            self._chunks.append(StoredFrame.of(chunk, spool))

    def followed_by(self, chunks: Iterable[pl.DataFrame]) -> "Table":
        """Returns a new table of these chunks, which is kept in the same temporary file."""
        return Table(self._spool, self.places, chunks)

    def extend(self, other: "Table") -> None:
        self.columns = other.columns
        self._chunks = self._chunks + other._chunks

    def __iter__(self) -> Iterator[pl.DataFrame]:
        return map(StoredFrame.read, self._chunks)

    def column(self, name: str) -> Iterator[pl.Series]:
        return (stored.read([name]).to_series() for stored in self._chunks)

    def survey(self, names: Iterable[str], tests: Tests) -> dict[str, Survey]:
        """Runs the tests on every cell of these columns."""
        surveys = {name: Survey(tests, self.places) for name in names}
        if not surveys:
            return surveys
        for stored in self._chunks:
            chunk = stored.read([*surveys, PLACE])
            for name, survey in surveys.items():
                survey.add(chunk.get_column(name), chunk[PLACE])
        return surveys


def tidy(cells: pl.Series) -> pl.Series:
    """Strips the cells, normalises their Unicode, and makes the empty ones null."""
    cells = cells.str.strip_chars()
    sizes = cells.str.len_bytes()
    is_ascii = sizes.sum() == cells.str.len_chars().sum()
    if not is_ascii:
        cells = cells.str.normalize("NFC")
    return cells.set((sizes == 0).fill_null(False), None) if sizes.min() == 0 else cells


def text_chunk(cells: Mapping[str, Sequence[str | None]], places: list[int]) -> pl.DataFrame:
    columns = [tidy(pl.Series(name, column, pl.String)) for name, column in cells.items()]
    return pl.DataFrame([*columns, pl.Series(PLACE, places, pl.Int64)])


def as_text(values: pl.Series) -> pl.Series:
    """Returns typed values as the text that a CSV would have. Lists are JSON."""
    if values.dtype.is_nested():
        return as_json(values)
    if values.dtype.is_integer():
        return values.cast(pl.String)
    if values.dtype.is_float():
        return values.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    return tidy(values.cast(pl.String))


def as_json(values: pl.Series) -> pl.Series:
    """Returns each value as JSON text. A null stays null."""
    if values.dtype == pl.String and not values.str.contains(r'["\\\x00-\x1f]').any():
        return pl.select(pl.concat_str(pl.lit('"'), values, pl.lit('"')).alias(values.name)).to_series()
    wrapped = values.alias("v").to_frame().to_struct().struct.json_encode()
    text = wrapped.str.strip_prefix('{"v":').str.strip_suffix("}").alias(values.name)
    return text.set(values.is_null(), None) if values.has_nulls() else text
