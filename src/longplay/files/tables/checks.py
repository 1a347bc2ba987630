"""Checks and types the cells of a table's rows. A bad row becomes one dead letter that names its column."""

import msgspec
import polars as pl

from longplay.config.log_settings import Played
from longplay.files.tables.numbers import clock_ms, is_present, numbers
from longplay.files.tables.table import KEPT, PLACE, Reject
from longplay.files.tables.times import TimeReader
from longplay.schemas import events
from longplay.schemas.events import RULES
from longplay.schemas.results import Cause
from longplay.validation.rejected import Rejected

_TIME_RULE = "It must be a date such as 2026-03-01 20:15:00, milliseconds since 1970, or as time_format says."
_PLAYED_RULE = "It must be a number such as 1234.5, 0 or more, or hours, minutes and seconds as in 0:03:20, or empty."
_ROUNDED_RULE = "A spreadsheet, or a column of floats, has rounded it. Export the column as text."
_ROUNDED = r"^\d([.,]\d+)?(E\+\d\d|e\+(1[5-9]|[2-9]\d))$"
"""An id in scientific notation. A small e counts only past a float's digits, since R writes the id 100000 as 1e+05."""


class Checker:
    """Checks the cells of one chunk. Rows that the filter left out are typed too, but are never rejected."""

    def __init__(self, chunk: pl.DataFrame, reject: Reject) -> None:
        self._chunk = chunk
        self._reject = reject
        self.kept = chunk.get_column(KEPT, default=pl.repeat(True, len(chunk), eager=True))
        """Whether each row has passed the filter."""
        self.good = pl.repeat(True, len(chunk), eager=True)
        """Whether each row has passed all checks so far."""

    def reject(self, bad: pl.Series, column: str, field: str | None, rule: str, cause: Cause = "invalid_field") -> None:
        """Makes a dead letter of each row for which `bad` is true or null."""
        bad = bad.fill_null(True) & self.good & self.kept
        if not bad.any():
            return
        self.good &= ~bad
        for row in self._chunk.filter(bad).drop(KEPT, strict=False).iter_rows(named=True):
            place = row.pop(PLACE)
            cell = row[column]
            if cell is None:
                rejected = Rejected("missing_field", field, f"{column} is empty. {rule}")
            else:
                rejected = Rejected(cause, field, f"{column} is {cell[:100]}. {rule}")
            self._reject(place, rejected, msgspec.json.encode(row))

    def ids(self, column: str, field: str) -> pl.Series:
        ids = self._chunk.get_column(column)
        self.reject(ids.str.len_chars() > events.MAX_ID_LENGTH, column, field, RULES[field])
        self.reject(ids.str.contains(_ROUNDED), column, field, _ROUNDED_RULE)
        return ids

    def numbers(self, column: str, field: str, low: float, high: float, rule: str) -> pl.Series:
        """Returns a column as numbers, with null for an empty cell, and rejects the rows that are out of range."""
        cells = self._chunk.get_column(column)
        values = numbers(cells)
        self._reject_outside(values, low, high, column, field, rule)
        return values

    def times(self, column: str, reader: TimeReader, latest_ms: int) -> pl.Series:
        cells = self._chunk.get_column(column)
        seconds = events.LOOKS_LIKE_SECONDS
        time_ms = reader.read(cells)
        self.reject(time_ms < 0, column, "time", _TIME_RULE)
        self.reject(cells.str.contains(r"^\d(\.\d{1,5})?E\+\d\d$"), column, "time", _ROUNDED_RULE)
        if not reader.has_unit:
            early = time_ms.is_between(seconds.start, seconds.stop, "left")
            if early.any():
                rule = 'That looks like seconds. If it is, set time_format = "%s".'
                self.reject(early & numbers(cells).is_not_null(), column, "time", rule)
        self.reject(time_ms > latest_ms, column, "time", f"That is in the future. {_TIME_RULE}", "future_time")
        return time_ms

    def played_ms(self, settings: Played) -> pl.Series:
        if not settings.played:
            return pl.zeros(len(self._chunk), eager=True)
        cells = self._chunk.get_column(settings.played)
        played_ms = numbers(cells) * (1 if settings.ms_played else 1000)
        if played_ms.null_count() > cells.null_count():
            played_ms = played_ms.fill_null(clock_ms(cells))
        self._reject_outside(played_ms, 0, events.MAX_PLAYED_MS, settings.played, "ms_played", _PLAYED_RULE)
        return played_ms.round(6).fill_null(0)

    def _reject_outside(self, values: pl.Series, low: float, high: float, column: str, field: str, rule: str) -> None:
        cells = self._chunk.get_column(column)
        bad = ~values.is_between(low, high)
        present = is_present(cells) if values.null_count() > cells.null_count() else cells.is_not_null()
        self.reject(present & bad, column, field, rule)

    def signals(self, settings: Played) -> dict[str, pl.Series]:
        rule = "It must be a number, true or false, or empty."
        columns = enumerate(dict.fromkeys(settings.signals))
        return {f"signal {n}": self.numbers(column, "signals", -1e300, 1e300, rule) for n, column in columns}
