"""Reads a table's columns as features: magnitudes, categories, lists or vectors."""

import difflib
import json
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import msgspec
import polars as pl

from longplay.config.log_settings import LogSettings
from longplay.files.records import Places
from longplay.files.tables.header import folded
from longplay.files.tables.numbers import are_integers, is_present, is_truth, numbers
from longplay.files.tables.table import PLACE, Survey, as_json
from longplay.schemas.errors import LongplayError, SettingsError
from longplay.validation.rejected import Rejected, check_nesting

_LIKE_A_NUMBER = r"^[-+]?[\d.,' \x{a0}\x{202f}]*\d\s?%?$"
_DOTTED_DATE = r"^\d+\.\d\d?\.\d+$"

_QUOTED = r"""'([^']*)'|"([^"]*)"|"""
_MEMBER_BETWEEN_COMMAS = re.compile(_QUOTED + r"([^,\s][^,]*)")
_MEMBER_BETWEEN_SPACES = re.compile(_QUOTED + r"(\S+)")

_Convert = Callable[[pl.Series], pl.Series]
"""A function that writes each cell of a column as JSON."""


def is_named(name: str, patterns: Sequence[str]) -> bool:
    return any(folded(name) == folded(p) or fnmatchcase(name.casefold(), p.casefold()) for p in patterns)


def members(cell: str) -> list[Any]:
    """Returns the members of a list in a cell, as JSON, Python, numpy or a person writes it.

    Only JSON can hold more than text.

    >>> members("a, b c"), members("['a', 'b']"), members("[1 2]"), members('["a, b", 7]')
    (['a', 'b c'], ['a', 'b'], ['1', '2'], ['a, b', '7'])
    """
    if cell[0] + cell[-1] not in ("[]", "{}"):
        mark = next((mark for mark in ",|;" if mark in cell), ",")
        return [member for member in map(str.strip, cell.split(mark)) if member]
    with suppress(ValueError, RecursionError, Rejected):
        listed = json.loads(cell)
        if isinstance(listed, list):
            # Python reads more than can be stored, such as half of a surrogate pair.
            stored = msgspec.json.encode(listed)
            check_nesting(stored)
            msgspec.json.decode(stored)
            return [m if isinstance(m, str | dict) else _spelled(m) for m in listed if m is not None]
    pattern = _MEMBER_BETWEEN_COMMAS if "," in cell else _MEMBER_BETWEEN_SPACES
    return ["".join(groups).strip() for groups in pattern.findall(cell[1:-1])]


def _spelled(member: object) -> str:
    return str(member) if type(member) is int else json.dumps(member).removesuffix(".0")


class Features:
    """Writes columns as the members of a JSON object. The type of each is inferred from all of its cells."""

    def __init__(self, names: Sequence[str], log: LogSettings, places: Places, prefix: str = "") -> None:
        self.names = names
        self._prefix = prefix
        self._lists = log.lists
        self._vectors = log.vectors
        labels = log.lists + log.vectors + log.categorical
        self._surveys = {name: Survey(_tests, places) for name in names if not is_named(name, labels)}
        self._converters: list[_Convert] = []

    def observe(self, chunk: pl.DataFrame) -> None:
        for name, survey in self._surveys.items():
            survey.add(chunk.get_column(name), chunk[PLACE])

    def settle(self) -> None:
        """Decides the type of each column. Call it once all cells have been observed."""
        for name in self.names:
            if name in self._surveys:
                self._converters.append(_converter(name, self._surveys[name]))
            elif is_named(name, self._vectors):
                self._converters.append(partial(_vectors, name))
            elif is_named(name, self._lists):
                self._converters.append(_lists)
            else:
                self._converters.append(as_json)

    def members(self, columns: Sequence[pl.Series], rows: int) -> pl.Series:
        """Returns each row's features as the text between the braces of a JSON object. An empty cell is left out."""
        parts = []
        for name, convert, cells in zip(self.names, self._converters, columns, strict=True):
            # A vector keeps its bare name, by which a user's pairs with an item's.
            key = name if is_named(name, self._vectors) else self._prefix + name
            parts.append(pl.lit(f"{msgspec.json.encode(key).decode()}:") + pl.lit(convert(cells)))
        if not parts:
            return pl.repeat("", rows, eager=True)
        return pl.select(pl.concat_str(parts, separator=",", ignore_nulls=True).fill_null("")).to_series()


def check_spelling(log: LogSettings, columns: Collection[str]) -> None:
    """Raises an error for a name in `[log] categorical`, `lists` or `vectors` that is nearly a column's.

    A misspelled name would leave a column of codes to be read as magnitudes.
    """
    unnamed = [column for column in columns if not is_named(column, log.lists + log.vectors + log.categorical)]
    for setting, patterns in {"categorical": log.categorical, "lists": log.lists, "vectors": log.vectors}.items():
        for pattern in patterns:
            near = difflib.get_close_matches(pattern, unnamed, n=1, cutoff=0.8)
            if near and not any(is_named(column, [pattern]) for column in columns):
                raise SettingsError(f'[log] {setting} names "{pattern}", which is no column. Did you mean "{near[0]}"?')


def _lists(text: pl.Series) -> pl.Series:
    lists = {cell: msgspec.json.encode(list(map(str, members(cell)))).decode() for cell in text.drop_nulls().unique()}
    return text.replace_strict(lists, default=None, return_dtype=pl.String)


def _vectors(name: str, text: pl.Series) -> pl.Series:
    def vector(cell: str) -> str:
        try:
            found = [float(part) for part in re.split(r"\s*[,;|]\s*|\s+", cell.strip("[]{}() \n")) if part]
            return json.dumps(found, allow_nan=False)
        except ValueError:
            raise LongplayError(
                f'{name} is "{cell[:80]}", and [log] vectors names it. Write finite numbers, as in [0.5, -1.2].'
            ) from None

    vectors = {cell: vector(cell) for cell in text.filter(is_present(text)).unique()}
    return text.replace_strict(vectors, default=None, return_dtype=pl.String)


def _tests(text: pl.Series) -> dict[str, pl.Series]:
    if are_integers(text):
        return dict.fromkeys(["cell", "like_a_number"], text.is_not_null())
    present = is_present(text)
    number = text.cast(pl.Float64, strict=False).is_not_null()
    if number.sum() == present.sum() == (number & present).sum():
        return dict.fromkeys(["cell", "like_a_number"], present)
    return {
        "cell": present,
        "stray": present & ~number,
        "like_a_number": present & (number | (text.str.contains(_LIKE_A_NUMBER) & ~text.str.contains(_DOTTED_DATE))),
        "truth": is_truth(text),
    }


def _converter(name: str, survey: Survey) -> _Convert:
    """Chooses whether a column is written as numbers, as true and false, or as categories."""
    cells = survey["cell"].count
    stray = survey["stray"]
    if not stray:
        return lambda text: as_json(numbers(text))
    # One "n.a." or a percent sign must not quietly turn a magnitude into thousands of categories.
    if 10 * stray.count <= cells or (stray.count == 1 and cells > 2) or survey["like_a_number"].count == cells:
        raise LongplayError(
            f'{stray.where}: {name} is "{stray.cell}", in what looks like a column of numbers. Write numbers as in'
            " 1234.5, or name the column in [log] categorical or lists."
        )
    if survey["truth"].count == cells:
        return lambda text: as_json(text.str.to_lowercase().set(~is_present(text), None))
    return as_json
