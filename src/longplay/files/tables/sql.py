"""Evaluates `[log] filter` and `[log.columns]`, which are SQL expressions of one row each, with polars."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import product
from typing import NamedTuple

import polars as pl

from longplay.config.log_settings import LogSettings
from longplay.files.tables.catalogue import FeatureTable
from longplay.files.tables.checks import Checker
from longplay.files.tables.header import check_names
from longplay.files.tables.numbers import is_present
from longplay.files.tables.sql_text import (
    QUOTED,
    columns_in,
    quoted_name,
    with_literals_in_utc,
    with_names_quoted,
    with_zones_from_utc,
)
from longplay.files.tables.sql_types import CLOCK_TEXT, LIST, Typing, typing_of
from longplay.files.tables.table import KEPT, PLACE, ReadContext, Reject, Table, as_text
from longplay.schemas.errors import SettingsError

SQL_CURE = """In SQL, text stands in 'single quotes', and a column's name may stand in "double quotes"."""
_ONE_ROW = "It may use only the cells of one row: no subquery, window, aggregate or UNNEST"
_OF_LISTS = r"(?i)\[|\b(array\w*|any|some|all|cardinality)\s*\("
"""The ways in which SQL looks into a list."""
_POLARS_ERRORS = pl.exceptions.PolarsError, pl.exceptions.PanicException


class _Expression(NamedTuple):
    """One expression, and the setting that holds it, as messages name that."""

    setting: str
    sql: str


class _Joined(NamedTuple):
    """A column of the table of users or of items."""

    key: str
    ids: pl.Series
    values: pl.Series
    kind: str

    def of(self, ids: pl.Series) -> pl.Series:
        """Returns the value for each id, or null where the table lacks that id."""
        rows = pl.int_range(len(self.ids), eager=True)
        return self.values.gather(ids.replace_strict(self.ids, rows, default=None, return_dtype=pl.Int64))


class Expressions:
    """The derived columns of a log in their order, and then its filter."""

    def __init__(self, log: LogSettings) -> None:
        check_names(log.columns, "[log.columns]")
        self._log = log
        self._steps = {name: _Expression(f"[log.columns] {name}", sql) for name, sql in log.columns.items()}
        if log.filter:
            self._steps[KEPT] = _Expression("[log] filter", log.filter)
        self.inputs: list[str] = []
        """The columns that the steps use, of the log or of its users and items. A step may also use earlier steps."""
        self._used: dict[str, list[str]] = {}
        """For each step, the columns that it uses."""
        self._new_inputs: dict[str, list[str]] = {}
        """For each step, the inputs that no step before it uses."""
        self._uses_lists = any(re.search(_OF_LISTS, re.sub(QUOTED, "", sql)) for _, sql in self._steps.values())
        known: set[str] = set()
        for name, (setting, sql) in self._steps.items():
            with _explained(setting, sql, {}):
                if re.search(r"(?i)\b(select|over)\b|\bunnest\s*\(", re.sub(QUOTED, "", sql)):
                    raise pl.exceptions.SQLInterfaceError(_ONE_ROW)
                self._used[name] = columns_in(sql)
            self._new_inputs[name] = [root for root in self._used[name] if root not in known]
            self.inputs += self._new_inputs[name]
            known.update(self.inputs, [name])

    def apply(
        self, table: Table, sides: Sequence[FeatureTable], is_label: Callable[[str], bool], reading: ReadContext
    ) -> Table:
        """Returns the table with the derived columns as text, and with `KEPT`."""
        if not self._steps:
            return table
        own = [name for name in self.inputs if name in table.columns]
        typings = {name: typing_of(table, name, self._log, is_label(name), self._uses_lists) for name in own}
        joined = {name: self._joined(name, sides, is_label) for name in self.inputs if name not in own}
        kinds = {name: typing.kind for name, typing in typings.items()}
        kinds |= {name: column.kind for name, column in joined.items()}
        reading.warnings.extend(self._taken_for_text(kinds))
        local = self._of_local_times(typings)
        chunks = (self._evaluated(chunk, typings, joined, kinds, local, reading.reject) for chunk in table)
        return table.followed_by(chunks)

    def _of_local_times(self, typings: dict[str, Typing]) -> set[str]:
        """Returns the steps in which `AT TIME ZONE` says where a time was recorded.

        Those are the steps from which `[log] time` is derived, unless they use times that have a zone already.
        """
        steps = {self._log.time}
        for name, used in reversed(self._used.items()):
            if name in steps:
                steps.update(used)
        zoned = {name for name, typing in typings.items() if typing.has_zone}
        return {name for name, used in self._used.items() if name in steps and zoned.isdisjoint(used)}

    def _taken_for_text(self, kinds: dict[str, str]) -> Iterator[str]:
        """Yields a warning for each expression that treats a clock time or a list as text, and hardly means to."""
        for (name, kind), (setting, sql) in product(kinds.items(), self._steps.values()):
            column = rf'"?\b{re.escape(name)}"?'
            order = r"(<=|>=|<(?!>)|(?<!<)>|\b(not\s+)?between\b)"
            if kind == CLOCK_TEXT and re.search(rf"(?i){column}\s*{order}|{order}\s*{column}(?!\w)", sql):
                yield (
                    f"{setting} compares {name} as text, in which 9:00:00 is above 10:00:00. Compare it as in"
                    f" CAST({quoted_name(name)} AS TIME) > TIME '00:01:00'."
                )
            if kind == LIST and re.search(rf"(?i)\blength\s*\(\s*{column}\s*\)", sql):
                yield f"{setting} counts the letters of {name}. ARRAY_LENGTH({quoted_name(name)}) counts its members."

    def _joined(self, name: str, sides: Sequence[FeatureTable], is_label: Callable[[str], bool]) -> _Joined:
        """Returns the typed column that SQL calls `name`, from the table of users or of items."""
        found = {}
        for side in sides:
            if column := side.column(name):
                found[side] = column
        if len(found) > 1:
            raise SettingsError(f'[log] users and items both have "{name}". In SQL, write user.{name} or item.{name}.')
        [(side, column)] = found.items()
        typing = typing_of(side.table, column, self._log, is_label(column), self._uses_lists)
        parts = []
        for chunk in side.table:
            _, typed = _typed(chunk, {column: typing}, side.reading.reject)
            parts.append(typed.get_column(column))
        return _Joined(
            key=side.key,
            ids=pl.Series(list(side.ids), dtype=pl.String),
            values=pl.concat(parts).alias(name),
            kind=typing.kind,
        )

    def _evaluated(
        self,
        chunk: pl.DataFrame,
        typings: dict[str, Typing],
        joined: dict[str, _Joined],
        kinds: dict[str, str],
        local: set[str],
        reject: Reject,
    ) -> pl.DataFrame:
        chunk, typed = _typed(chunk, typings, reject)
        for name, (setting, sql) in self._steps.items():
            for root in self._new_inputs[name]:
                if root not in joined:
                    continue
                key = joined[root].key
                if key not in chunk.columns:
                    raise SettingsError(f"{setting} uses {root}, which is found by {key}. Derive {key} before it.")
                typed = typed.with_columns(joined[root].of(chunk.get_column(key)))
            with _explained(setting, sql, kinds):
                query = with_names_quoted(sql if name in local else with_zones_from_utc(sql))
                used = typed.select(PLACE, *map(typed.get_column, self._used[name]))
                values = _values(query, used, chunk).alias(name)
                if name == KEPT and values.dtype not in (pl.Boolean, pl.Null):
                    raise pl.exceptions.SQLInterfaceError("It must be true or false for each row, as in x > 0")
                typed = typed.with_columns(values)
                chunk = chunk.with_columns(
                    values.cast(pl.Boolean).fill_null(False) if name == KEPT else as_text(values)
                )
        return chunk


def _values(sql: str, typed: pl.DataFrame, text: pl.DataFrame) -> pl.Series:
    """Evaluates an expression over typed columns. `text` has the cells as they were written.

    SQL converts between types where polars refuses to. So a time also has the zone UTC if the expression needs one, and
    a list is its text if the expression needs text, as LIKE does.
    """
    times = [each for each in typed if each.dtype == pl.Datetime]
    lists = [each for each in typed if each.dtype == pl.List]
    if times or re.search(r"(?i)timestamp|datetime", sql):
        sql = with_literals_in_utc(sql)
    # Beside a plain column, SQL refuses an aggregate.
    query = f'SELECT ({sql}\n) AS value, "{PLACE}" FROM self'
    try:
        return typed.sql(query).to_series()
    except _POLARS_ERRORS:
        zoned = [each.dt.convert_time_zone("UTC") for each in times]
        written = [text.get_column(each.name) if each.name in text.columns else as_text(each) for each in lists]
        for columns in filter(None, [zoned, written, zoned + written]):
            with suppress(*_POLARS_ERRORS):
                return typed.with_columns(columns).sql(query).to_series()
        raise


def _typed(chunk: pl.DataFrame, typings: dict[str, Typing], reject: Reject) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Returns the rows whose cells are all of their column's type, and those columns, typed. It rejects the others."""
    check = Checker(chunk, reject)
    typed = chunk.select(PLACE)
    for name, (kind, convert, _) in typings.items():
        cells = chunk.get_column(name)
        values = convert(cells).alias(name)
        rule = f"It must be {kind}, like most of its column, for SQL to use it. Or name the column in categorical."
        check.reject(is_present(cells) & values.is_null(), name, None, rule)
        typed = typed.with_columns(values)
    return chunk.filter(check.good), typed.filter(check.good)


@contextmanager
def _explained(setting: str, sql: str, kinds: dict[str, str]) -> Iterator[None]:
    """Turns an error of polars into one that names the setting, and the type that each column was taken for."""
    try:
        yield
    except _POLARS_ERRORS as error:
        problem = _ONE_ROW if "GROUP BY" in str(error) else str(error).splitlines()[0].rstrip(".")
        about = "".join(f" {name} is {kind}." for name, kind in kinds.items())
        raise SettingsError(f"{setting} is {sql!r}, which fails: {problem}.{about} {SQL_CURE}") from None
