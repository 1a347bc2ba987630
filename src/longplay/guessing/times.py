"""Guesses which column says when a row was shown, and how it is to be read."""

import polars as pl

from longplay.files.span import by_day, far_rows
from longplay.files.tables.times import DAY_NUMBERS_CURE
from longplay.guessing import roles
from longplay.guessing.columns import Column
from longplay.guessing.draft import Choice, Draft

PLAY_START = "play_start"
"""The name of the column that is derived from the end of a play and its length."""
DATE_AND_TIME = "date_and_time"
"""The name of the column that is derived from a date and a time of day. It is text, so SQL cannot count with it."""


def assign_time(draft: Draft) -> Column | None:
    """Chooses the time's column, and the settings that are needed to read it."""
    settings = draft.guess.settings
    time = draft.assign("time", roles.time_fit, _times_agree)
    if time is None:
        _warn_of_unread_time(draft)
        return None
    _set_time_format(draft, time)
    _warn_of_far_times(draft, time)
    if time.per_ms > 1:
        unit = "microseconds" if time.per_ms == 1000 else "nanoseconds"
        draft.guess.columns["time_ms"] = Choice(time_as_count(time), f"{time.name} counts {unit}")
        settings["time"] = settings["time"]._replace(value="time_ms")
    elif time.time_format == "" and time.has_whole_days and not time.mostly(time.numbers.is_not_null()):
        return _with_time_of_day(draft, time)
    return time


def _warn_of_unread_time(draft: Draft) -> None:
    named = next((each for each in draft.unassigned if each.ends_in(roles.PLAIN_TIME)), None)
    if named:
        draft.guess.warnings.append(
            f"{named.name} has cells {named.example}, which are no times as they stand. If they are times, name it"
            ' as time, with a time_format such as "%m/%d/%y %H:%M". A zone must be UTC or an offset.'
        )


def _set_time_format(draft: Draft, time: Column) -> None:
    settings = draft.guess.settings
    if time.time_format is not None:
        if time.time_format:
            why = "seconds since 1970" if time.time_format == "%s" else ""
            settings["time_format"] = Choice(time.time_format, why)
    elif time.has_day_numbers:
        # With a format, the reader would take them for seconds, and not say how to mend them.
        draft.guess.warnings.append(f"{time.name} seems to hold a spreadsheet's day numbers. {DAY_NUMBERS_CURE}")
    elif time.unit_ms != 1:
        settings["time_format"] = Choice("%s", "seconds")


def _with_time_of_day(draft: Draft, date: Column) -> Column:
    """Returns the dates joined with the column that has the time of day, or alone if there is none."""
    clock = next(filter(roles.is_time_of_day, draft.unassigned), None)
    if clock is None:
        return date
    draft.unassigned.remove(clock)
    both = f"CAST(CAST({date.sql} AS DATE) AS VARCHAR) || ' ' || {clock.sql}"
    draft.guess.columns[DATE_AND_TIME] = Choice(both, f"{date.example}, and {clock.example}")
    draft.guess.settings["time"] = Choice(DATE_AND_TIME)
    return Column((date.cells + " " + clock.cells).alias(DATE_AND_TIME))


def _warn_of_far_times(draft: Draft, time: Column) -> None:
    times_ms = time.times_ms.cast(pl.Int64, strict=False).alias("time")
    times_ms = times_ms.filter(times_ms >= 0)
    far = far_rows(by_day(times_ms.to_frame().with_row_index("place")))
    if far is None:
        return
    # The rest of the file may reach beyond the span of these rows, so each bound lies halfway across its gap.
    tests = []
    if len(before := times_ms.filter(times_ms < far.start_ms).sort()):
        tests.append(f"{time.sql} > {time.literal((before[-1] + far.start_ms) // 2)}")
    if len(after := times_ms.filter(times_ms >= far.stop_ms).sort()):
        tests.append(f"{time.sql} < {time.literal((after[0] + far.stop_ms) // 2)}")
    cure = f"If their times are not real, add to the filter: {' AND '.join(tests)}"
    draft.guess.warnings.append(f"{time.name} has the date {far.described()} {cure}")


def _times_agree(best: Column, rival: Column) -> bool:
    return roles.is_end(rival) or ((best.times_ms - rival.times_ms).abs() < 60_000).all()


def time_as_count(time: Column) -> str:
    """Returns SQL for a time as a count of milliseconds. One in seconds stays so."""
    count = f"CAST({time.sql} AS BIGINT)"
    return f"{count} / {time.per_ms}" if time.per_ms > 1 else count
