"""Evaluates `[log] filter` and `[log.columns]`, which are SQL expressions of one row each, with polars."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import NamedTuple

import polars as pl

from longplay.config.log_settings import LogSettings
from longplay.files.tables.catalogue import FeatureTable
from longplay.files.tables.checks import Checker
from longplay.files.tables.header import check_names
from longplay.files.tables.numbers import CLOCK, is_present, is_truth, numbers
from longplay.files.tables.table import KEPT, PLACE, ReadContext, Reject, Survey, Table, as_text
from longplay.files.tables.times import date_reader, dates_ms
from longplay.schemas.errors import SettingsError

SQL_CURE = """In SQL, text stands in 'single quotes', and a column's name may stand in "double quotes"."""
_QUOTED = r"""'[^']*'|"[^"]*\""""
_ONE_ROW = "It may use only the cells of one row: no subquery, window or aggregate"
_CLOCK_TEXT = "text, which CAST(… AS TIME) makes comparable"


class _Expression(NamedTuple):
    """One expression, and the setting that holds it, as messages name that."""

    setting: str
    sql: str


class _Typing(NamedTuple):
    """The type that a column has in SQL."""

    kind: str
    """The type in the words that messages use, such as "a number"."""
    convert: Callable[[pl.Series], pl.Series]
    """A function from the column's text to values of the type."""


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
        self._new_inputs: dict[str, list[str]] = {}
        """For each step, the inputs that no step before it uses."""
        known: set[str] = set()
        for name, (setting, sql) in self._steps.items():
            with _explained(setting, sql, {}):
                if re.search(r"(?i)\b(select|over)\b", re.sub(_QUOTED, "", sql)):
                    raise pl.exceptions.SQLInterfaceError(_ONE_ROW)
                roots = dict.fromkeys(pl.sql_expr(_with_names_quoted(sql)).meta.root_names())
            self._new_inputs[name] = [root for root in roots if root not in known]
            self.inputs += self._new_inputs[name]
            known.update(self.inputs, [name])

    def apply(
        self, table: Table, sides: Sequence[FeatureTable], is_label: Callable[[str], bool], reading: ReadContext
    ) -> Table:
        """Returns the table with the derived columns as text, and with `KEPT`."""
        if not self._steps:
            return table
        surveys = table.survey([name for name in self.inputs if name in table.columns], self._tests)
        typings = {name: self._typing(table, name, survey, is_label(name)) for name, survey in surveys.items()}
        joined = {name: self._joined(name, sides, is_label) for name in self.inputs if name not in surveys}
        kinds = {name: typing.kind for name, typing in typings.items()}
        kinds |= {name: column.kind for name, column in joined.items()}
        reading.warnings.extend(self._compared_as_text(name for name, kind in kinds.items() if kind == _CLOCK_TEXT))
        return table.followed_by(self._evaluated(chunk, typings, joined, kinds, reading.reject) for chunk in table)

    def _compared_as_text(self, names: Iterable[str]) -> Iterator[str]:
        """Yields a warning for each expression that compares the order of one of these columns of clock times."""
        for name, (setting, sql) in product(names, self._steps.values()):
            column = rf'"?\b{re.escape(name)}"?'
            order = r"(<=|>=|<(?!>)|(?<!<)>|\b(not\s+)?between\b)"
            if re.search(rf"(?i){column}\s*{order}|{order}\s*{column}(?!\w)", sql):
                yield (
                    f"{setting} compares {name} as text, in which 9:00:00 is above 10:00:00. Compare it as in"
                    f" CAST({quoted_name(name)} AS TIME) > TIME '00:01:00'."
                )

    def _joined(self, name: str, sides: Sequence[FeatureTable], is_label: Callable[[str], bool]) -> _Joined:
        """Returns the typed column that SQL calls `name`, from the table of users or of items."""
        found = {}
        for side in sides:
            if column := side.column(name):
                found[side] = column
        if len(found) > 1:
            raise SettingsError(f'[log] users and items both have "{name}". In SQL, write user.{name} or item.{name}.')
        [(side, column)] = found.items()
        survey = side.table.survey([column], self._tests)[column]
        typing = self._typing(side.table, column, survey, is_label(column))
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
        typings: dict[str, _Typing],
        joined: dict[str, _Joined],
        kinds: dict[str, str],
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
                # Beside a plain column, SQL refuses an aggregate.
                query = f'SELECT ({_with_names_quoted(sql)}\n) AS value, "{PLACE}" FROM self'
                values = typed.sql(query).to_series().alias(name)
                if name == KEPT and values.dtype not in (pl.Boolean, pl.Null):
                    raise pl.exceptions.SQLInterfaceError("It must be true or false for each row, as in x > 0")
                typed = typed.with_columns(values)
                chunk = chunk.with_columns(
                    values.cast(pl.Boolean).fill_null(False) if name == KEPT else as_text(values)
                )
        return chunk

    def _tests(self, text: pl.Series) -> dict[str, pl.Series]:
        integer = text.cast(pl.Int64, strict=False).is_not_null()
        return {
            "any": text.is_not_null(),
            "cell": is_present(text),
            "truth": is_truth(text),
            "number": text.cast(pl.Float64, strict=False).is_not_nan(),
            "integer": integer,
            "code": text.str.contains(r"^0\d+$|^\d{19,}$") & (text.str.starts_with("0") | ~integer),
            "date": dates_ms(text).is_not_null(),
            "clock": text.str.contains(CLOCK),
        }

    def _typing(self, table: Table, name: str, survey: Survey, is_label: bool) -> _Typing:
        """Returns the type of most of a column's cells. A column of labels is text unless all its cells agree."""
        cells = survey["cell"].count

        def fits(count: int) -> bool:
            return count > 0 and (count == cells if is_label else 2 * count > cells)

        if not survey["any"]:
            return _Typing("empty", lambda text: pl.repeat(None, len(text), eager=True))
        if fits(survey["truth"].count):
            return _Typing("true or false", lambda text: numbers(text).cast(pl.Boolean))
        if fits(survey["number"].count) and not survey["code"]:
            kind = pl.Int64 if survey["integer"].count == survey["number"].count else pl.Float64
            return _Typing("a number", lambda text: text.set(~is_present(text), None).cast(kind, strict=False))
        if survey["date"] or self._log.time_format:
            read = date_reader(table, name, self._log.time_format)
            readable = table.survey([name], lambda text: {"date": read(text).is_not_null()})[name]
            if fits(readable["date"].count):
                return _Typing("a time", lambda text: read(text).cast(pl.Datetime("ms")))
        return _Typing(_CLOCK_TEXT if fits(survey["clock"].count) else "text", lambda text: text)


def quoted_name(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))


def is_not_among(name: str, words: Iterable[str]) -> str:
    """Returns SQL that keeps the rows whose cell is neither empty nor one of `words`, whatever its column's type.

    >>> print(is_not_among("user id", ["NULL", "NA"]))
    CAST("user id" AS VARCHAR) NOT IN ('NULL', 'NA')
    """
    listed = ", ".join(f"'{word}'" for word in words)
    return f"CAST({quoted_name(name)} AS VARCHAR) NOT IN ({listed})"


def _typed(chunk: pl.DataFrame, typings: dict[str, _Typing], reject: Reject) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Returns the rows whose cells are all of their column's type, and those columns, typed. It rejects the others."""
    check = Checker(chunk, reject)
    typed = chunk.select(PLACE)
    for name, (kind, convert) in typings.items():
        cells = chunk.get_column(name)
        values = convert(cells).alias(name)
        rule = f"It must be {kind}, like most of its column, for SQL to use it. Or name the column in categorical."
        check.reject(is_present(cells) & values.is_null(), name, None, rule)
        typed = typed.with_columns(values)
    return chunk.filter(check.good), typed.filter(check.good)


def _with_names_quoted(sql: str) -> str:
    """Quotes `user` and names such as `item.genre`, which here are names of columns.

    To SQL a bare `user` is a function, and `item.genre` has a table's name.
    """

    def quoted(found: re.Match[str]) -> str:
        return quoted_name(found[1].replace('"', "")) if found[1] else found[0]

    name = r"""\b((?:user|item)s?\.(?:\w+|"[^"]*")|user\b)"""
    return re.sub(f"(?i){_QUOTED}|{name}", quoted, sql)


@contextmanager
def _explained(setting: str, sql: str, kinds: dict[str, str]) -> Iterator[None]:
    """Turns an error of polars into one that names the setting, and the type that each column was taken for."""
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        problem = _ONE_ROW if "GROUP BY" in str(error) else str(error).splitlines()[0].rstrip(".")
        about = "".join(f" {name} is {kind}." for name, kind in kinds.items())
        raise SettingsError(f"{setting} is {sql!r}, which fails: {problem}.{about} {SQL_CURE}") from None
