"""The rows of log tables, checked and typed by `[log]`. A bad row becomes one dead letter that names its column."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import polars as pl

from longplay.schemas import events
from longplay.schemas.errors import LongplayError, SettingsError
from longplay.schemas.events import RULES
from longplay.schemas.log_settings import LogSettings
from longplay.schemas.results import Cause, DeadLetter
from longplay.stages.door import Rejected
from longplay.streams.table_files import LINE, read_text_table
from longplay.streams.table_values import dates_ms, is_absent, labels, numbers

FILE = "\0file"


class TableRows(NamedTuple):
    text: pl.DataFrame
    """The good rows as they were written, with `FILE` and `LINE`."""
    typed: pl.DataFrame
    """The same rows under the names of the events' fields."""
    signals: pl.DataFrame
    dead_letters: list[DeadLetter]


class _Checker:
    def __init__(self, paths: Sequence[Path], text: pl.DataFrame, dead_letters: list[DeadLetter]) -> None:
        self._paths, self._text, self.dead_letters = paths, text, dead_letters
        self.good = pl.repeat(True, len(text), eager=True)

    def reject(self, bad: pl.Series, column: str, field: str, rule: str, cause: Cause = "invalid_field") -> None:
        bad = bad.fill_null(True) & self.good
        self.good &= ~bad
        for row in self._text.filter(bad).iter_rows(named=True):
            file, line, cell = row.pop(FILE), row.pop(LINE), row[column]
            message = f"{column} is empty. {rule}" if cell is None else f"{column} is {cell[:100]}. {rule}"
            letter = Rejected("missing_field" if cell is None else cause, field, message).letter(
                msgspec.json.encode(row)
            )
            self.dead_letters.append(msgspec.structs.replace(letter, file=str(self._paths[file]), line=line))

    def ids(self, column: str, field: str) -> pl.Series:
        ids = labels(self._text[column])
        self.reject(ids.str.len_chars() > events.MAX_ID_LENGTH, column, field, RULES[field])
        return ids

    def numbers(self, column: str, field: str, low: float, high: float, rule: str) -> pl.Series:
        """Null where the cell is empty."""
        values = numbers(self._text[column])
        self.reject(~is_absent(self._text[column]) & ~values.is_between(low, high), column, field, rule)
        return values

    def times(self, column: str, latest_ms: int) -> pl.Series:
        cells, seconds = self._text[column], events.LOOKS_LIKE_SECONDS
        counted = cells.cast(pl.Float64, strict=False)
        # A whole column within the first day of 1970 that starts far from 0 is 20260301, or a spreadsheet's day number.
        for low, high in (19_700_101, 21_001_231), (36_000, 73_000):
            if counted.count() > 1 and counted.is_between(low, high).all():
                raise LongplayError(
                    f"{self._paths[0]}: {column} holds dates such as {cells.drop_nulls()[0]}. {RULES['time']}"
                )
        like_seconds = counted.is_between(seconds.start, seconds.stop, "left").fill_null(False)
        self.reject(like_seconds, column, "time", f"That looks like seconds. {RULES['time']}")
        time_ms = dates_ms(cells).fill_null(counted.floor().cast(pl.Int64, strict=False))
        self.reject(time_ms < 0, column, "time", RULES["time"])
        self.reject(time_ms > latest_ms, column, "time", f"That is in the future. {RULES['time']}", "future_time")
        return time_ms


def read_rows(paths: Sequence[Path], log: LogSettings, latest_ms: int, offered: pl.Series | None) -> TableRows:
    """`offered` has the only items that may have been shown."""
    played = log.ms_played or log.seconds_played
    named = log.item, log.time, log.id, log.user, played, log.position, log.propensity, *log.context, *log.signals
    if not played and not log.signals:
        raise SettingsError(
            f"{paths[0]} is a table, so [log] must say which columns hold what. Set item, time, user, and ms_played or"
            " seconds_played."
        )
    frames, dead_letters = [], []
    for number, path in enumerate(paths):
        frame, ragged = read_text_table(path, dict.fromkeys(filter(None, named)))
        frames.append(frame.with_columns(pl.lit(number).alias(FILE)))
        for line, problem, cells in ragged:
            letter = Rejected("bad_row", None, problem).letter(msgspec.json.encode(cells))
            dead_letters.append(msgspec.structs.replace(letter, file=str(path), line=line))
    text = pl.concat(frames)

    check = _Checker(paths, text, dead_letters)
    typed = {"time": check.times(log.time, latest_ms), "item": check.ids(log.item, "item")}
    for field, column in ("id", log.id), ("user", log.user):
        if column:
            typed[field] = check.ids(column, field)
    if offered is not None:
        rule = f'It is not in {log.items}, so candidates = "all" leaves it out. Add it there.'
        check.reject(~typed["item"].is_in(offered.implode()), log.item, "item", rule)
    if log.propensity:
        typed["propensity"] = check.numbers(log.propensity, "propensity", events.MIN_PROPENSITY, 1, RULES["propensity"])
    if log.position:
        position = check.numbers(log.position, "position", 0, events.MAX_POSITION, RULES["position"])
        check.reject((position != position.floor()).fill_null(False), log.position, "position", RULES["position"])
        typed["position"] = position.cast(pl.Int64, strict=False)
    if played:
        unit_ms, rule = 1 if log.ms_played else 1000, "It must be a number such as 1234.5, 0 or more, or empty."
        amount = check.numbers(played, "ms_played", 0, events.MAX_PLAYED_MS / unit_ms, rule)
        typed["ms_played"] = (amount * unit_ms).round(6)
    rule = "It must be a number, true or false, or empty."
    signals = [check.numbers(column, "signals", -1e300, 1e300, rule) for column in dict.fromkeys(log.signals)]
    tables = text, pl.DataFrame(typed), pl.DataFrame([text[LINE], *signals])
    good_text, good_typed, good_signals = (table.filter(check.good) for table in tables)
    return TableRows(good_text, good_typed, good_signals, dead_letters)
