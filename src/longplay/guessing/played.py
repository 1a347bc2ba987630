"""Guesses the listening time, and what it shows about the rows' times and users."""

import re

import polars as pl

from longplay.guessing import roles
from longplay.guessing.columns import MINUTES_AND_SECONDS, Column
from longplay.guessing.draft import Choice, Draft
from longplay.guessing.repeats import RowKeys
from longplay.guessing.roles import Fit
from longplay.guessing.times import DATE_AND_TIME, PLAY_START, time_as_count

_FEWEST_OVERLAPS = 10


def assign_played(
    draft: Draft, time: Column | None, item: Column | None, user: Column | None, keys: RowKeys | None
) -> None:
    """Finds the listening time: in a column, or as a share of the item's length, or from a start and an end."""
    end = _find_end(draft, time) if time else None
    span_ms = end.times_ms - time.times_ms if time and end else None
    share_and_length = _find_share_and_length(draft)
    lengths = [each for each in draft.unassigned if roles.played_fit(each, item, user, span_ms)]
    totals = {each: total for each in lengths if keys and (total := keys.running_total(each))}

    def fit(column: Column) -> Fit | None:
        is_total = column in totals and totals[column].key is not None
        found = roles.played_fit(column, item, user, span_ms, is_total)
        if found is None:
            return None
        is_items_length = share_and_length and not re.search(roles.PLAYBACK, column.letters)
        has_better_source = found.points < 0 and (end or share_and_length)
        return None if is_items_length or has_better_source else found

    played = draft.take_best(fit, _lengths_agree)
    if played:
        _set_played_from_column(draft, played.column, played.why)
    elif share_and_length:
        share, length = share_and_length
        _set_played_from_share(draft, share, length)
    elif time and end:
        _set_played_from_span(draft, time, end)
    if time is None or draft.outcome is None or time.has_day_numbers:
        return
    if not (keys and played and played.column in totals):
        _check_overlaps(draft, time, draft.outcome, played.column if played else None, user)
        return
    # The rows of one play overlap one another, and so tell nothing of whose they are or of when they end.
    keys.assign_by_total(played.column, totals[played.column])
    if roles.is_end(time):
        _derive_start(draft, time, played.column)


def _find_end(draft: Draft, time: Column) -> Column | None:
    """Returns the column that says when each play ended, if SQL can subtract `time` from it."""
    if time.time_format == "%Y%m%d" or time.name == DATE_AND_TIME:
        return None
    for column in draft.unassigned:
        if roles.is_end(column) and column.time_format == time.time_format:
            return column
    return None


def _set_played_from_column(draft: Draft, played: Column, why: str) -> None:
    settings = draft.guess.settings
    columns = draft.guess.columns
    draft.outcome = played.lengths_ms
    unit_s = played.likely_unit_ms / 1000
    if played.unit_ms is None:
        why += ". CHECK the unit: it is guessed from the size of the numbers"
    if not re.search(roles.PLAYBACK, played.letters):
        why += ". CHECK that this is how long it was played, and not the item's length"
    if played.is_clock and played.cells.str.contains(MINUTES_AND_SECONDS).any():
        why += ". CHECK the unit: 3:20 is read as minutes and seconds"
        columns["played_clock"] = Choice(_minutes_and_seconds(played.sql), why)
        settings["seconds_played"] = Choice("played_clock")
    elif unit_s not in (0.001, 1):
        seconds = f"{played.sql} * {unit_s:.0f}" if unit_s > 1 else f"{played.sql} / {1 / unit_s:.1f}"
        columns["played_seconds"] = Choice(seconds, why)
        settings["seconds_played"] = Choice("played_seconds")
    else:
        settings["ms_played" if played.likely_unit_ms == 1 else "seconds_played"] = Choice(played.name, why)


def _find_share_and_length(draft: Draft) -> tuple[Column, Column] | None:
    """Returns the columns of the share that was played and of the item's length, if there are both."""
    numeric = [each for each in draft.unassigned if each.mostly(each.numbers >= 0) and not each.is_flag]
    shares = (each for each in numeric if each.has_word("ratio|pct|percent|percentage|fraction"))
    share = next((each for each in shares if re.search(f"{roles.PLAYBACK}|complet|progress", each.letters)), None)
    length = next((each for each in numeric if each is not share and each.has_word("duration|length")), None)
    return (share, length) if share and length else None


def _set_played_from_share(draft: Draft, share: Column, length: Column) -> None:
    is_percent = share.has_word("pct|percent|percentage") and (share.numbers > 2).any()
    whole = 100 if is_percent or share.mostly(share.numbers > 5) else 1
    seconds = f"{share.sql} * {length.sql} * {length.likely_unit_ms} / {1000.0 * whole}"
    why = f"CHECK the units: {whole} is taken for the whole item"
    draft.guess.columns["played_seconds"] = Choice(seconds, why)
    draft.outcome = share.numbers * length.lengths_ms / whole
    draft.guess.settings["seconds_played"] = Choice("played_seconds")
    draft.unassigned = [each for each in draft.unassigned if each not in (share, length)]


def _set_played_from_span(draft: Draft, time: Column, end: Column) -> None:
    draft.unassigned.remove(end)
    why = f"CHECK that it played all the while from {time.name} to {end.name}"
    draft.guess.columns["play_span"] = Choice(f"{time_as_count(end)} - {time_as_count(time)}", why)
    draft.outcome = end.times_ms - time.times_ms
    draft.guess.settings["seconds_played" if time.time_format else "ms_played"] = Choice("play_span")


def _check_overlaps(
    draft: Draft, time: Column, lengths_ms: pl.Series, played: Column | None, user: Column | None
) -> None:
    """Decides whether the log is one person's, and whether its times are the ends of plays.

    One person plays one thing at a time. That tells their history from a crowd's, and an end from a start.
    """
    overlaps_if_start = _count_overlaps(time.times_ms, lengths_ms, user, is_end=False)
    overlaps_if_end = _count_overlaps(time.times_ms, lengths_ms, user, is_end=True)
    # A play's record is written when it ends, so a time beside the reason for that is the end. Spotify's `ts` is.
    has_end_reason = any(each.is_named("reasonend|endreason|spotify.*") for each in draft.columns)
    is_end = (
        roles.is_end(time)
        or overlaps_if_start >= max(_FEWEST_OVERLAPS, 4 * overlaps_if_end)
        or (time.is_named("ts|timestamp") and has_end_reason and overlaps_if_end <= overlaps_if_start)
    )
    overlaps = overlaps_if_end if is_end else overlaps_if_start
    if user is None and draft.guess.rows > 1 and 10 * overlaps <= draft.guess.rows:
        why = "CHECK: plays hardly overlap, so this is taken for one person's history"
        draft.guess.settings["user"] = Choice("listener")
        draft.guess.columns["listener"] = Choice("'me'", why)
    if is_end:
        _derive_start(draft, time, played)


def _derive_start(draft: Draft, end: Column, played: Column | None) -> None:
    """Sets the time to the end less the listening time, or warns if SQL cannot subtract the two."""
    settings = draft.guess.settings
    time_format = settings.get("time_format")
    can_count = (time_format is None or time_format.value == "%s") and end.name != DATE_AND_TIME
    if played is None or played.is_clock or not can_count:
        draft.guess.warnings.append(f"{end.name} is when each play ended, and is used as its start.")
        return
    unit = played.likely_unit_ms / (1 if time_format is None else 1000)
    length = played.sql if unit == 1 else f"{played.sql} * {unit:g}"
    why = f"{end.name} is when the play ended" if roles.is_end(end) else f"CHECK: {end.name} seems to be its end"
    draft.guess.columns[PLAY_START] = Choice(f"{time_as_count(end)} - COALESCE({length}, 0)", why)
    settings["time"] = settings["time"]._replace(value=PLAY_START)


def _lengths_agree(best: Column, rival: Column) -> bool:
    return ((best.lengths_ms - rival.lengths_ms).abs() <= 1000).all()


def _count_overlaps(times_ms: pl.Series, lengths_ms: pl.Series, user: Column | None, is_end: bool) -> int:
    """Counts the plays that would begin well before the same user's last has ended."""
    slack_ms = 60_000 if (times_ms % 60_000 == 0).all() else 5000
    plays = pl.DataFrame({"time": times_ms, "length": lengths_ms.fill_null(0), "user": user.cells if user else ""})
    time = pl.col("time")
    length = pl.col("length")
    if user:  # rows of one moment, such as a play and its like, are no plays that overlap
        plays = plays.group_by("user", "time").agg(length.max())
    overlap = (length if is_end else length.shift()) - time.diff()
    return int(plays.sort("time").select((overlap > slack_ms).over("user").sum()).item())


def _minutes_and_seconds(column: str) -> str:
    """Returns SQL that makes 3:20 into 200, and leaves any other cell for the reader to take or refuse."""
    minutes = f"TRY_CAST(SPLIT_PART({column}, ':', 1) AS DOUBLE)"
    seconds = f"TRY_CAST(SPLIT_PART({column}, ':', 2) AS DOUBLE)"
    total = f"COALESCE(CAST({minutes} * 60 + {seconds} AS VARCHAR), {column})"
    return f"CASE WHEN {column} LIKE '%:%:%' THEN {column} ELSE {total} END"
