"""A table of any length: columns of text, null where empty, kept on disk in chunks."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from longplay.files.disk import Spool
from longplay.files.records import Places
from longplay.stages.intake.rejected import Rejected

PLACE, KEPT = "\0place", "\0kept"
"""Names that no file's column has: each row's file and line, and whether it passed the filter."""

CHUNK_ROWS = 16_384

Reject = Callable[[int, Rejected, bytes], None]
"""Takes a bad row's place, its fault and its cells."""


@dataclass
class Found:
    """How many cells passed a test, and the first of them."""

    count: int = 0
    cell: str = ""
    where: str = ""

    def __bool__(self) -> bool:
        return self.count > 0


Survey = Mapping[str, Found]


class Table:
    def __init__(self, spool: Spool, places: Places, chunks: Iterable[pl.DataFrame]) -> None:
        self._spool, self.places = spool, places
        self.columns: list[str] = []
        self._chunks = []
        for chunk in chunks:
            self.columns = [name for name in chunk.columns if name not in (PLACE, KEPT)]
            data = chunk.write_ipc(None, compression="lz4").getvalue()
            self._chunks.append((spool.append(data), len(data)))

    def followed_by(self, chunks: Iterable[pl.DataFrame]) -> "Table":
        """The next step's table, in the same file."""
        return Table(self._spool, self.places, chunks)

    def __iter__(self) -> Iterator[pl.DataFrame]:
        return (pl.read_ipc(self._spool.read(*chunk)) for chunk in self._chunks)

    def survey(self, names: Iterable[str], tests: Callable[[pl.Series], Mapping[str, pl.Series]]) -> dict[str, Survey]:
        """Try the cells of whole columns, so that what a column is taken for does not depend on where chunks end."""
        surveys: dict[str, defaultdict[str, Found]] = {name: defaultdict(Found) for name in names}
        for chunk in self if surveys else ():
            for name, survey in surveys.items():
                cells = chunk.get_column(name)
                for test, passed in tests(cells).items():
                    found, count = survey[test], int(passed.sum())
                    if count and not found:
                        row = passed.arg_true()[0]
                        found.cell, found.where = cells[row][:100], self.places.named(chunk[PLACE][row])
                    found.count += count
        return dict(surveys)


def tidy(cells: pl.Series) -> pl.Series:
    return cells.str.strip_chars().str.normalize("NFC").replace("", None)


def text_chunk(cells: Mapping[str, Sequence[str | None]], places: list[int]) -> pl.DataFrame:
    columns = [tidy(pl.Series(name, column, pl.String)) for name, column in cells.items()]
    return pl.DataFrame([*columns, pl.Series(PLACE, places, pl.Int64)])


def as_text(values: pl.Series) -> pl.Series:
    """Typed values as a CSV would have them. Lists are JSON."""
    if values.dtype.is_nested():
        wrapped = values.alias("v").to_frame().to_struct().struct.json_encode()
        return wrapped.str.strip_prefix('{"v":').str.strip_suffix("}").replace("null", None).alias(values.name)
    if values.dtype.is_float():
        return values.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    return tidy(values.cast(pl.String))
