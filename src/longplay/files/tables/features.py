"""Columns as features: magnitudes, categories or lists."""

import difflib
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from fnmatch import fnmatchcase
from itertools import repeat
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import polars as pl

from longplay.config.log_settings import LogSettings
from longplay.files.files import files_in
from longplay.files.records import Places
from longplay.files.tables.header import Wanted, folded
from longplay.files.tables.numbers import is_present, is_truth, numbers
from longplay.files.tables.reading import read_table
from longplay.files.tables.table import PLACE, Survey, Table
from longplay.schemas.errors import LongplayError, SettingsError
from longplay.stages.intake.rejected import Rejected, check_nesting

_LIKE_A_NUMBER = r"^[-+]?[\d.,' \x{a0}\x{202f}]*\d\s?%?$"
_DOTTED_DATE = r"^\d+\.\d\d?\.\d+$"

_QUOTED = r"""'([^']*)'|"([^"]*)"|"""
_MEMBERS = {True: re.compile(_QUOTED + r"([^,\s][^,]*)"), False: re.compile(_QUOTED + r"(\S+)")}
"""By whether the list has commas."""

_Convert = Callable[[pl.Series], list[Any]]


def is_named(name: str, patterns: Sequence[str]) -> bool:
    return any(folded(name) == folded(p) or fnmatchcase(name.casefold(), p.casefold()) for p in patterns)


def members(cell: str) -> list[Any]:
    """A list in a cell, as JSON, Python, numpy or a person writes it. Only JSON can hold more than text.

    >>> members("a, b c"), members("['a', 'b']"), members("[1 2]"), members('["a, b", 7]')
    (['a', 'b c'], ['a', 'b'], ['1', '2'], ['a, b', '7'])
    """
    if cell[0] + cell[-1] not in ("[]", "{}"):
        mark = next((mark for mark in ",|;" if mark in cell), ",")
        return [member for part in cell.split(mark) if (member := part.strip())]
    with suppress(ValueError, RecursionError, Rejected):
        if isinstance(listed := json.loads(cell), list):
            # Python reads more than can be stored, such as half of a surrogate pair.
            check_nesting(stored := msgspec.json.encode(listed))
            msgspec.json.decode(stored)
            return [m if isinstance(m, str | dict) else _spelled(m) for m in listed if m is not None]
    return ["".join(groups).strip() for groups in _MEMBERS["," in cell].findall(cell[1:-1])]


def _spelled(member: object) -> str:
    return str(member) if type(member) is int else json.dumps(member).removesuffix(".0")


class Features:
    """Converts columns to features. The type of each column is inferred from all of its cells."""

    def __init__(self, table: Table, names: Sequence[str], log: LogSettings, prefix: str = "") -> None:
        surveys = table.survey([name for name in names if not is_named(name, log.lists + log.categorical)], _tests)
        self.names, self._prefix = names, prefix
        self._converters = {
            name: _converter(name, surveys[name])
            if name in surveys
            else (_lists if is_named(name, log.lists) else pl.Series.to_list)
            for name in names
        }

    def rows(self, chunk: pl.DataFrame) -> Iterator[dict[str, Any]]:
        columns = {self._prefix + name: convert(chunk.get_column(name)) for name, convert in self._converters.items()}
        return named_rows(columns, len(chunk))


def named_rows(columns: dict[str, list[Any]], count: int) -> Iterator[dict[str, Any]]:
    for row in zip(*columns.values(), strict=True) if columns else repeat((), count):
        yield {name: value for name, value in zip(columns, row, strict=True) if value is not None}


class FeatureTable:
    """The features of each user or item, as JSON. It is held in memory."""

    def __init__(self, path: Path, key: str, log: LogSettings, prefix: str = "") -> None:
        self._path, self._key, places = path, key, Places()
        self.features: dict[str, bytes] = {}

        def refuse(place: int, rejected: Rejected, value: bytes) -> NoReturn:
            raise LongplayError(f"{places.named(place)}: {rejected}")

        def is_label(name: str) -> bool:
            return name == key or is_named(name, log.lists + log.categorical)

        with ExitStack() as stack:
            table = read_table(files_in(path), Wanted([key], others=True), is_label, log.decimal, places, refuse, stack)
            self.names = [name for name in table.columns if name != key]
            features = Features(table, self.names, log, prefix)
            for chunk in table:
                for id, place, row in zip(chunk.get_column(key), chunk[PLACE], features.rows(chunk), strict=True):
                    if id is None or id in self.features:
                        problem = "is empty" if id is None else f'"{id}" is there for the second time'
                        raise LongplayError(f"{places.named(place)}: {key} {problem}. Keep one row for each.")
                    self.features[id] = msgspec.json.encode(row)

    def check_overlap(self, table: Table, column: str) -> None:
        def tests(ids: pl.Series) -> dict[str, pl.Series]:
            return {"any": ids.is_not_null(), "known": pl.Series([id in self.features for id in ids], dtype=pl.Boolean)}

        survey = table.survey([column], tests)[column]
        if survey["any"] and not survey["known"]:
            raise LongplayError(
                f'{self._path} has no {self._key} of the log, such as "{survey["any"].cell}". Write ids alike in both.'
            )


def check_spelling(log: LogSettings, columns: Collection[str]) -> None:
    """A misspelled name would leave a column of codes to be read as magnitudes."""
    unnamed = [column for column in columns if not is_named(column, log.lists + log.categorical)]
    for setting, patterns in ("categorical", log.categorical), ("lists", log.lists):
        for pattern in patterns:
            near = difflib.get_close_matches(pattern, unnamed, n=1, cutoff=0.8)
            if near and not any(is_named(column, [pattern]) for column in columns):
                raise SettingsError(f'[log] {setting} names "{pattern}", which is no column. Did you mean "{near[0]}"?')


def _lists(text: pl.Series) -> list[Any]:
    return [cell and [str(member) for member in members(cell)] for cell in text]


def _tests(text: pl.Series) -> dict[str, pl.Series]:
    present, number = is_present(text), text.cast(pl.Float64, strict=False).is_not_null()
    return {
        "cell": present,
        "stray": present & ~number,
        "like_a_number": present & (number | (text.str.contains(_LIKE_A_NUMBER) & ~text.str.contains(_DOTTED_DATE))),
        "truth": is_truth(text),
    }


def _converter(name: str, survey: Survey) -> _Convert:
    cells, stray = survey["cell"].count, survey["stray"]
    if not stray:
        return lambda text: numbers(text).to_list()
    # One "n.a." or a percent sign must not quietly turn a magnitude into thousands of categories.
    if 10 * stray.count <= cells or (stray.count == 1 and cells > 2) or survey["like_a_number"].count == cells:
        raise LongplayError(
            f'{stray.where}: {name} is "{stray.cell}", in what looks like a column of numbers. Write numbers as in'
            " 1234.5, or name the column in [log] categorical or lists."
        )
    if survey["truth"].count == cells:
        return lambda text: text.str.to_lowercase().set(~is_present(text), None).to_list()
    return pl.Series.to_list
