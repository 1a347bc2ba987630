"""Reads dates and times as people write them. One that could be two dates is settled by its column, or refused."""

import re
from collections.abc import Callable
from datetime import UTC, datetime
from typing import NamedTuple

import polars as pl

from longplay.files.tables.table import Survey, Table
from longplay.schemas.errors import LongplayError, SettingsError
from longplay.schemas.events import LOOKS_LIKE_SECONDS
from longplay.schemas.times import epoch_ms

Reader = Callable[[pl.Series], pl.Series]
"""A function from cells to milliseconds since 1970, which gives null for a cell that is no time."""


class TimeReader(NamedTuple):
    read: Reader
    has_unit: bool
    """Whether a count that would be a recent time in seconds is known to be an early one in milliseconds."""


class _NoCount(NamedTuple):
    """A kind of time that is a number, but no count since 1970."""

    bounds: tuple[int, int]
    cure: str


ZONED = r"(?i):\d\d([.,]\d+)?\s*([ap]m)?\s*(z|utc|gmt|(utc|gmt)?[-+]\d\d?(:?\d\d)?)$"
"""The end of a time that says which zone it is in."""
DAY_NUMBERS_CURE = "Format them as dates, and save the sheet again."
PACKED_DATES = 19_700_101, 21_001_231
_DAY_NUMBERS = "a spreadsheet's day numbers"
SPREADSHEET_DAYS = 36_000, 73_000
_NOT_COUNTS = {
    "dates with no marks": _NoCount(PACKED_DATES, 'Set time_format = "%Y%m%d".'),
    "dates and minutes with no marks": _NoCount((1970_01_01_0000, 2100_12_31_2359), 'Set time_format = "%Y%m%d%H%M".'),
    "dates and times with no marks": _NoCount(
        (1970_01_01_000000, 2100_12_31_235959), 'Set time_format = "%Y%m%d%H%M%S".'
    ),
    _DAY_NUMBERS: _NoCount(SPREADSHEET_DAYS, DAY_NUMBERS_CURE),
}
"""The kinds of time that a column holds if all its numbers lie within their bounds. No log has such milliseconds."""
_YEAR_1990_S = 631_152_000
_FEW = 1000

_ISO_FORMATS = "%Y-%m-%dT%H:%M:%S%.f%#z", "%Y-%m-%dT%H:%M:%S%.f", "%Y-%m-%dT%H:%M%#z", "%Y-%m-%dT%H:%M", "%Y-%m-%d"
_MONTHS = "january february march april may june july august september october november december"
_MONTH_OF = {name[:size]: month for month, name in enumerate(_MONTHS.split(), 1) for size in (3, 4, 9)}
_YEAR_LAST = r"^(\d\d?)[-/.](\d\d?)[-/.]\d{4}\b"
_SPELLED = re.compile(
    r"""(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\s+)?
    (?P<a>\d{4}|\d\d?|[a-z]+) [-/.\s]+ (?P<b>\d\d?|[a-z]+) [-/.,\s]+ (?P<c>\d{4}|\d\d?)
    (?: (?:t|,?\s+) (?P<hour>\d\d?):(?P<minute>\d\d) (?::(?P<second>\d\d) (?:[.,](?P<part>\d+))? )?
        \s*(?P<half>[ap]m)? \s*(?:z|utc|gmt)?
        \s*(?:(?P<sign>[-+])(?P<zone_hours>[01]?\d)(?::?(?P<zone_minutes>[0-5]\d))?)? )?""",
    re.VERBOSE,
)


def date_reader(table: Table, name: str, time_format: str | None) -> Reader:
    """Returns a reader of dates that are spelled out. A time with no zone is UTC."""
    if time_format and time_format != "%s":
        return lambda text: _formatted(text, time_format).fill_null(_iso(text))
    day_first = _is_day_first(table.survey([name], _order_tests)[name], name)
    return lambda text: dates_ms(text, day_first)


def time_reader(table: Table, name: str, time_format: str | None) -> TimeReader:
    """Returns a reader of dates and of counts since 1970: milliseconds, or with the format %s seconds."""
    dates = date_reader(table, name, time_format)
    unit_ms = 1000 if time_format == "%s" else 1
    if time_format not in (None, "%s"):
        return TimeReader(dates, has_unit=True)
    survey = table.survey([name], _count_tests)[name]
    _refuse_other_numbers(survey, name, time_format)

    def read(text: pl.Series) -> pl.Series:
        counted = (text.cast(pl.Float64, strict=False) * unit_ms).round(3).floor().cast(pl.Int64, strict=False)
        return counted if counted.null_count() == text.null_count() else counted.fill_null(dates(text))

    # Times that count from a log's own start are spread over all before that, where no seconds since 1970 lie.
    has_gap = survey["milliseconds"].count or (survey["seconds"].count and not survey["old seconds"].count)
    counts_from_own_start = 10 * survey["early"].count > survey["number"].count and not has_gap
    return TimeReader(read, has_unit=bool(time_format) or counts_from_own_start)


def _refuse_other_numbers(survey: Survey, name: str, time_format: str | None) -> None:
    """Raises an error if all the numbers of a column are times of another kind than `time_format` says."""
    numbers = survey["number"].count
    if numbers <= 1:
        return
    for what, kind in _NOT_COUNTS.items():
        found = survey[what]
        if found.count == numbers and not (time_format and what == _DAY_NUMBERS):
            raise LongplayError(f"{found.where}: {name} holds {what}, such as {found.cell}. {kind.cure}")
    # Later seconds are refused row by row, but old ones could be milliseconds for all that one row can tell.
    old = survey["old seconds"]
    if not time_format and old and survey["seconds"].count == numbers:
        raise LongplayError(f'{old.where}: {name} holds seconds, such as {old.cell}. Set time_format = "%s".')


def dates_ms(text: pl.Series, day_first: bool = True) -> pl.Series:
    """Reads dates in ISO 8601 or as people spell them, as milliseconds since 1970. Any other cell gives null."""
    times = _iso(text)
    if times.null_count() == text.null_count():
        return times
    left = times.is_null() & text.str.contains(r"\d{4}[-/.]|[-/., ]\d{4}").fill_null(False)
    if not left.any():
        return times
    spelled = {cell: _spelled(cell, day_first) for cell in text.filter(left).unique()}
    return times.fill_null(text.replace_strict(spelled, default=None, return_dtype=pl.Int64))


def _iso(text: pl.Series) -> pl.Series:
    """Reads dates in ISO 8601. A column mostly has the form of its first cell, so that is tried first."""
    first_form = _iso_form_of_first(text) if len(text) > _FEW else None
    if first_form:
        times = _formatted(text, first_form)
        if times.null_count() == text.null_count() and text.str.contains(r"^\d{4}-\d\d-\d\d").all():
            return times
    iso = text.str.replace(r"^(\d{4}-\d\d-\d\d) ", "${1}T")
    iso = iso.set(~iso.str.contains(r"^\d{4}-\d\d-\d\d").fill_null(True), None)
    times = pl.repeat(None, len(text), dtype=pl.Int64, eager=True).alias(text.name)
    for form in _ISO_FORMATS:
        if times.null_count() > iso.null_count():
            times = times.fill_null(_formatted(iso, form))
    return times


def _iso_form_of_first(text: pl.Series) -> str | None:
    first = text.drop_nulls()[:1]
    for form_with_t in _ISO_FORMATS:
        for form in (form_with_t, form_with_t.replace("T", " ")):
            if _formatted(first, form).count():
                return form
    return None


def _formatted(text: pl.Series, form: str) -> pl.Series:
    if "%Z" in form and not re.search(r"%[:#]*z", form):  # polars skips the name, and so takes every zone for UTC
        raise SettingsError(
            f'time_format is "{form}", but a name such as EST does not say which zone it is. If all times are in UTC,'
            " write UTC in place of %Z. Otherwise export them with their offsets, as in -05:00."
        )
    try:
        return text.str.to_datetime(form, strict=False, time_zone="UTC", time_unit="ms", cache=False).dt.epoch("ms")
    except pl.exceptions.PolarsError as error:
        problem = str(error).splitlines()[0]
        raise SettingsError(f'time_format is "{form}": {problem}. Write one such as "%d/%m/%Y %H:%M".') from None


def _spelled(cell: str, day_first: bool) -> int | None:
    """Reads one date as people spell it, as milliseconds since 1970, or returns None.

    >>> _spelled("Mar 1, 2026 9:15 PM +01:00", True), _spelled("01.03.2026 20:15", True)
    (1772396100000, 1772396100000)
    """
    found = _SPELLED.fullmatch(cell.lower())
    if not found:
        return None
    a = found["a"]
    b = found["b"]
    c = found["c"]
    try:
        if len(a) == 4 and a.isdigit():
            year = a
            month = b
            day = c
        elif len(c) < 4:
            return None  # 01/02/03 has too many readings
        elif a.isalpha() or (b.isdigit() and (int(b) > 12 or (int(a) <= 12 and not day_first))):
            month = a
            day = b
            year = c
        else:
            day = a
            month = b
            year = c
        hour = int(found["hour"] or 0)
        minute = int(found["minute"] or 0)
        second = int(found["second"] or 0)
        if found["half"] == "am" and hour == 12:
            hour = 0
        elif found["half"] == "pm" and hour < 12:
            hour += 12
        time = datetime(int(year), _MONTH_OF.get(month) or int(month), int(day), hour, minute, second, tzinfo=UTC)
    except ValueError:
        return None
    fraction_ms = int((found["part"] or "")[:3].ljust(3, "0"))
    zone_minutes = 60 * int(found["zone_hours"] or 0) + int(found["zone_minutes"] or 0)
    ahead_ms = zone_minutes * (-60_000 if found["sign"] == "-" else 60_000)
    return epoch_ms(time) + fraction_ms - ahead_ms


def _order_tests(text: pl.Series) -> dict[str, pl.Series]:
    if not text.str.contains(_YEAR_LAST).any():
        return {}
    first = text.str.extract(_YEAR_LAST, 1).cast(pl.Int64, strict=False)
    second = text.str.extract(_YEAR_LAST, 2).cast(pl.Int64, strict=False)
    either = (first <= 12) & (second <= 12) & (first != second)
    return {
        "day_first": first.is_between(13, 31) & (second <= 12),
        "month_first": second.is_between(13, 31) & (first <= 12),
        "either": either,
        "undotted": either & ~text.str.contains(r"^\d+\."),
    }


def _is_day_first(survey: Survey, name: str) -> bool:
    """Returns whether a column's dates have the day before the month. It raises an error if that cannot be known."""
    day = survey["day_first"]
    month = survey["month_first"]
    either = survey["either"]
    if either and day and month:
        raise LongplayError(
            f'{day.where}: {name} is "{day.cell}", with the day first, but {month.where} has "{month.cell}". So'
            f' "{either.cell}" could be either date. Write all as in 2026-03-01, or set time_format.'
        )
    found = survey["undotted"]  # those who write dots put the day first
    if found and not day and not month:
        day_first = _format_of(found.cell, "d", "m")
        month_first = _format_of(found.cell, "m", "d")
        raise LongplayError(
            f'{found.where}: {name} is "{found.cell}", and no date in the column shows whether the day or the month is'
            f' first. Set time_format = "{day_first}" or "{month_first}".'
        )
    return not month


def _format_of(cell: str, first: str, second: str) -> str:
    """Returns the `time_format` of a cell, given the letters for its first two numbers.

    >>> _format_of("1/3/2026 8:15 PM", "m", "d")
    '%m/%d/%Y %I:%M %p'
    """
    cell, halves = re.subn(r"(?i)[ap]m", "%p", cell)
    cell = re.sub(r"(:\d\d(?:\.\d+)?\s?)(?:Z|[-+]\d\d:?\d\d)$", r"\1%#z", cell)
    parts = iter([first, second, "Y", "I" if halves else "H", "M", "S"])
    return re.sub(r"\d+", lambda _: f"%{next(parts, 'f')}", cell).replace(".%f", "%.f")


def _count_tests(text: pl.Series) -> dict[str, pl.Series]:
    counted = text.cast(pl.Float64, strict=False)
    return {
        **{what: counted.is_between(*kind.bounds) for what, kind in _NOT_COUNTS.items()},
        "number": counted.is_not_null(),
        "early": counted.is_between(1, _YEAR_1990_S),
        "seconds": counted.is_between(_YEAR_1990_S, LOOKS_LIKE_SECONDS.stop),
        "milliseconds": counted >= 1000 * _YEAR_1990_S,
        "old seconds": counted.is_between(_YEAR_1990_S, LOOKS_LIKE_SECONDS.start, "left"),
    }
