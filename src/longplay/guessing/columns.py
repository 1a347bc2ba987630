"""A column of a log's first rows, and what its name and its cells show."""

import re
from functools import cached_property

import polars as pl

from longplay.files.tables.numbers import CLOCK, any_numbers, clock_ms, is_null_word
from longplay.files.tables.sql_text import quoted_name
from longplay.files.tables.times import PACKED_DATES, SPREADSHEET_DAYS, dates_ms
from longplay.guessing import names
from longplay.schemas.events import LOOKS_LIKE_SECONDS
from longplay.schemas.times import DAY_MS, HOUR_MS, rfc3339

MINUTES_AND_SECONDS = r"^(\d+):([0-5]\d(?:\.\d+)?)$"
_DAY_NUMBER_OF_1970 = 25_569
_MS_BY_UNIT = {
    "ns|nanos|nanoseconds?": 1e-6,
    "us|usecs?|micros|microseconds?": 1e-3,
    "ms|msecs?|millis|milliseconds?": 1,
    "s|secs?|seconds?": 1000,
    "mins?|minutes?": 60_000,
    "hrs|hours": HOUR_MS,
}


class Column:
    """One column of the sampled rows. `cells` has a value for each row, and null where there is none."""

    def __init__(self, cells: pl.Series) -> None:
        null_word = is_null_word(cells)
        self.name = cells.name
        self.cells = cells.set(null_word, None)
        self.present = self.cells.drop_nulls()
        self.null_words: list[str] = cells.filter(null_word).unique().sort().to_list()
        """The cells, such as NULL, that are taken to say that there is no value."""
        self.letters = names.letters(self.name)
        """The name in small letters, with nothing between its words."""
        self.words = names.words(self.name)
        self._spellings = names.spellings(self.name)
        self._parts = list(names.parts(self.name))

    def is_named(self, pattern: str) -> bool:
        """Returns whether the pattern matches the name's letters, with or without its type and its path."""
        return any(re.fullmatch(pattern, spelling) for spelling in self._spellings)

    def holds(self, pattern: str) -> bool:
        """Returns whether the pattern matches the name, or a part of it that has other words around it."""
        return self.is_named(pattern) or any(re.fullmatch(pattern, part) for part, _ in self._parts)

    def ends_in(self, pattern: str) -> bool:
        """Returns whether the pattern matches the name, or its last words."""
        return self.is_named(pattern) or any(re.fullmatch(pattern, part) for part, is_last in self._parts if is_last)

    def has_word(self, pattern: str) -> bool:
        return any(re.fullmatch(pattern, word) for word in self.words)

    def mostly(self, passed: pl.Series) -> bool:
        """Returns whether over half of the cells that have a value have passed a test."""
        return 2 * passed.sum() > len(self.present)

    @property
    def sql(self) -> str:
        return quoted_name(self.name)

    @property
    def example(self) -> str:
        return f"such as {self.present[0][:40]}"

    @property
    def filled(self) -> float:
        """The share of the cells that have a value."""
        return len(self.present) / len(self.cells)

    @cached_property
    def distinct(self) -> int:
        return self.present.n_unique()

    @property
    def repeats(self) -> int:
        """The number of rows that have the value of an earlier one."""
        return len(self.present) - self.distinct

    @property
    def is_constant(self) -> bool:
        return self.distinct == 1 and len(self.present) > 2

    @cached_property
    def numbers(self) -> pl.Series:
        return any_numbers(self.cells)

    @property
    def is_flag(self) -> bool:
        return int(self.numbers.is_in([0.0, 1.0]).sum()) == len(self.present)

    @property
    def is_list(self) -> bool:
        return self.present.str.contains(r"(?s)^\[.*\]$").all()

    @property
    def is_whole(self) -> bool:
        return self.present.str.contains(r"^-?\d+([.,]0)?$").all()

    @cached_property
    def is_clock(self) -> bool:
        """Whether most cells are written as a clock shows them, such as 1:03:20 or 3:20."""
        return self.mostly(self.cells.str.contains(f"{CLOCK}|{MINUTES_AND_SECONDS}"))

    @property
    def unit_ms(self) -> float | None:
        """The unit of a column of lengths of time, in milliseconds, if its name or the form of its cells gives it."""
        if self.is_clock:
            return 1000
        for word in reversed(self.words):
            for unit, unit_ms in _MS_BY_UNIT.items():
                if re.fullmatch(unit, word):
                    return unit_ms
        return None

    @cached_property
    def likely_unit_ms(self) -> float:
        """The unit in milliseconds. If nothing gives it, it is guessed from the size of the numbers."""
        if self.unit_ms:
            return self.unit_ms
        is_too_large_for_seconds = 2 * (self.numbers > 3600).sum() > (self.numbers > 0).sum()
        return 1 if is_too_large_for_seconds else 1000

    @cached_property
    def lengths_ms(self) -> pl.Series:
        minutes = self.cells.str.extract(MINUTES_AND_SECONDS, 1).cast(pl.Float64, strict=False)
        seconds = self.cells.str.extract(MINUTES_AND_SECONDS, 2).cast(pl.Float64, strict=False)
        clock = clock_ms(self.cells).fill_null(1000 * (60 * minutes + seconds))
        return (self.numbers * self.likely_unit_ms).fill_null(clock)

    @cached_property
    def per_ms(self) -> int:
        """The number of its units in a millisecond, if it counts microseconds or nanoseconds since 1970, or else 1."""
        first = 1000 * LOOKS_LIKE_SECONDS.start
        last = 1000 * LOOKS_LIKE_SECONDS.stop
        for per_ms in (10**3, 10**6):
            if self.mostly(self.numbers.is_between(per_ms * first, per_ms * last)):
                return per_ms
        return 1

    @cached_property
    def time_format(self) -> str | None:
        """The `[log] time_format` of the cells. It is empty if none is needed, and None if they are no times."""
        counts = self.numbers / self.per_ms
        seconds = LOOKS_LIKE_SECONDS
        forms = {
            "": dates_ms(self.cells).is_not_null() | counts.is_between(1000 * seconds.start, 1000 * seconds.stop),
            "%s": counts.is_between(seconds.start, seconds.stop),
            "%Y%m%d": counts.is_between(*PACKED_DATES),
        }
        return next((form for form, fits in forms.items() if self.mostly(fits)), None)

    @property
    def has_day_numbers(self) -> bool:
        """Whether all cells could be the numbers as which a spreadsheet keeps dates."""
        return self.numbers.is_between(*SPREADSHEET_DAYS).sum() == len(self.present)

    @cached_property
    def times_ms(self) -> pl.Series:
        if self.has_day_numbers:
            return (self.numbers - _DAY_NUMBER_OF_1970) * DAY_MS
        if self.time_format == "%Y%m%d":
            return self.cells.str.to_datetime("%Y%m%d", strict=False).dt.epoch("ms").cast(pl.Float64)
        return (self.numbers * self._count_ms / self.per_ms).fill_null(dates_ms(self.cells))

    def literal(self, time_ms: int) -> str:
        """Returns the day of a time as SQL that can be compared with this column."""
        day_ms = time_ms - time_ms % DAY_MS
        day = rfc3339(day_ms).partition("T")[0]
        if not self.mostly(self.numbers.is_not_null()):
            return f"'{day}'"
        return day.replace("-", "") if self.time_format == "%Y%m%d" else str(day_ms * self.per_ms // self._count_ms)

    @property
    def _count_ms(self) -> int:
        """The milliseconds that `per_ms` of its units stand for, if it counts time."""
        return 1 if self.time_format == "" or self.unit_ms == 1 else 1000

    @property
    def has_whole_days(self) -> bool:
        return (self.times_ms % DAY_MS == 0).all()

    def follows_from(self, other: "Column") -> bool:
        """Returns whether this column has one value for each value of the other."""
        return pl.DataFrame({"own": self.cells, "other": other.cells}).n_unique() == other.cells.n_unique()
