"""`[log] filter` and `[log.columns]`: SQL expressions of one row each, which polars evaluates."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import polars as pl

from longplay.config.log_settings import LogSettings
from longplay.files.tables.checks import Checker
from longplay.files.tables.header import check_names
from longplay.files.tables.numbers import is_present, is_truth, numbers
from longplay.files.tables.table import KEPT, PLACE, Reject, Survey, Table, as_text
from longplay.files.tables.times import date_reader, dates_ms
from longplay.schemas.errors import SettingsError

SQL_CURE = """In SQL, text stands in 'single quotes', and a column's name may stand in "double quotes"."""
_QUOTED = r"""'[^']*'|"[^"]*\""""
_ONE_ROW = "It may use only the cells of one row: no subquery, window or aggregate"
_Typing = tuple[str, Callable[[pl.Series], pl.Series]]


class Expressions:
    def __init__(self, log: LogSettings) -> None:
        check_names(log.columns, "[log.columns]")
        self._log = log
        self._steps = {name: (f"[log.columns] {name}", sql) for name, sql in log.columns.items()}
        if log.filter:
            self._steps[KEPT] = "[log] filter", log.filter
        self.inputs: list[str] = []
        """The file's columns that they use. Each may also use the derived ones before it."""
        known: set[str] = set()
        for name, (setting, sql) in self._steps.items():
            with _explained(setting, sql, ""):
                if re.search(r"(?i)\b(select|over)\b", re.sub(_QUOTED, "", sql)):
                    raise pl.exceptions.SQLInterfaceError(_ONE_ROW)
                self.inputs += [
                    root for root in dict.fromkeys(pl.sql_expr(_with_user(sql)).meta.root_names()) if root not in known
                ]
            known.update(self.inputs, [name])

    def apply(self, table: Table, is_label: Callable[[str], bool], reject: Reject) -> Table:
        """Returns the table with the derived columns as text, and with `KEPT`."""
        if not self._steps:
            return table
        surveys = table.survey(self.inputs, self._tests)
        typings = {name: self._typing(table, name, survey, is_label(name)) for name, survey in surveys.items()}
        return table.followed_by(self._evaluated(chunk, typings, reject) for chunk in table)

    def _evaluated(self, chunk: pl.DataFrame, typings: dict[str, _Typing], reject: Reject) -> pl.DataFrame:
        check, typed = Checker(chunk, reject), chunk.select(PLACE)
        for name, (kind, convert) in typings.items():
            values = convert(cells := chunk.get_column(name)).alias(name)
            rule = f"It must be {kind}, like most of its column, for SQL to use it. Or name the column in categorical."
            check.reject(is_present(cells) & values.is_null(), name, None, rule)
            typed = typed.with_columns(values)
        chunk, typed = chunk.filter(check.good), typed.filter(check.good)
        kinds = "".join(f" {name} is {kind}." for name, (kind, _) in typings.items())
        for name, (setting, sql) in self._steps.items():
            with _explained(setting, sql, kinds):
                # Beside a plain column, SQL refuses an aggregate.
                values = (
                    typed.sql(f'SELECT ({_with_user(sql)}\n) AS value, "{PLACE}" FROM self').to_series().alias(name)
                )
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
        }

    def _typing(self, table: Table, name: str, survey: Survey, is_label: bool) -> _Typing:
        """A column has the type of most of its cells. One of labels is text unless all its cells agree."""
        cells = survey["cell"].count

        def fits(count: int) -> bool:
            return count > 0 and (count == cells if is_label else 2 * count > cells)

        if not survey["any"]:
            return "empty", lambda text: pl.repeat(None, len(text), eager=True)
        if fits(survey["truth"].count):
            return "true or false", lambda text: numbers(text).cast(pl.Boolean)
        if fits(survey["number"].count) and not survey["code"]:
            kind = pl.Int64 if survey["integer"].count == survey["number"].count else pl.Float64
            return "a number", lambda text: text.set(~is_present(text), None).cast(kind, strict=False)
        if survey["date"] or self._log.time_format:
            read = date_reader(table, name, self._log.time_format)
            if fits(table.survey([name], lambda text: {"date": read(text).is_not_null()})[name]["date"].count):
                return "a time", lambda text: read(text).cast(pl.Datetime("ms"))
        return "text", lambda text: text


def _with_user(sql: str) -> str:
    """In SQL a bare `user` is a function, and here it is the commonest name of a column."""
    return re.sub(rf"(?i){_QUOTED}|\b(user)\b", lambda found: f'"{found[1]}"' if found[1] else found[0], sql)


@contextmanager
def _explained(setting: str, sql: str, kinds: str) -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        problem = _ONE_ROW if "GROUP BY" in str(error) else str(error).splitlines()[0].rstrip(".")
        raise SettingsError(f"{setting} is {sql!r}, which fails: {problem}.{kinds} {SQL_CURE}") from None
