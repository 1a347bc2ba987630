"""A guess at `[log]`, from the names of a table's columns and the cells of its first rows."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import polars as pl

from longplay.files.guessing import roles
from longplay.files.guessing.columns import MINUTES_AND_SECONDS, Column
from longplay.files.guessing.leaks import LEAKING, correlation, leaks
from longplay.files.guessing.roles import Fit
from longplay.files.tables.sql import is_not_among
from longplay.files.tables.times import SPREADSHEET_DAYS
from longplay.schemas.events import MAX_SIGNALS

_SIGNALS = (
    "(is|was|has)?(liked?|saved?|shared?|(comment|forward|click|follow)(ed)?|skip(ped)?|completed?|finished|longview)"
)
_CONTEXT = (
    "(context|userfeature).*|(user|conn)?(country|age|gender|language|locale|region|plan)|device(type)?|platform|os"
    "|hour(ofday)?|weekday|dayofweek|tab|surface|shuffle|reasonstart"
)
"""The names of what is known before a play. A column such as `skipped` would hand every model the answer."""
_IDS = "impression(id)?", "(event|row|play|stream)?id"
_PROPENSITY = ".*propensity.*|pscore|(action|logging)?prob(ability)?"
_DATE_AND_TIME = "date_and_time"
"""The name of the column that is derived from a date and a time of day. It is text, so SQL cannot count with it."""
_LAST_SLOT = 100
_FEWEST_OVERLAPS = 10


class Choice(NamedTuple):
    """The guessed value of a setting, and the comment that is written beside it."""

    value: str | list[str]
    why: str = ""


class _Pick(NamedTuple):
    """The column that fits a role best, and the comment on that choice."""

    column: Column
    why: str


@dataclass
class Guess:
    """The guessed settings of a table, and what the user must be told about them."""

    rows: int
    """The number of rows that were looked at."""
    settings: dict[str, Choice] = field(default_factory=dict)
    columns: dict[str, Choice] = field(default_factory=dict)
    """The derived columns, for `[log.columns]`."""
    missing: list[str] = field(default_factory=list)
    """The required settings that no column fits."""
    unused: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """The things to be checked, other than the choice of one column."""
    needs: list[str] = field(default_factory=list)
    """The columns that these settings read."""
    suggested: dict[str, str] = field(default_factory=dict)
    """The paths of tables that fit `users` and `items`."""

    @property
    def played(self) -> str | None:
        choice = self.settings.get("ms_played") or self.settings.get("seconds_played")
        return str(choice.value) if choice else None

    @property
    def signals(self) -> list[str]:
        return list(self.settings["signals"].value) if "signals" in self.settings else []

    @property
    def only_signal(self) -> str | None:
        """The signal that stands for success in a log that has no listening time."""
        return self.signals[0] if self.signals and not self.played else None


def guess_settings(rows: pl.DataFrame) -> Guess:
    return _Guesser(rows).guess()


def _are_one_to_one(first: Column, second: Column) -> bool:
    return first.follows_from(second) and second.follows_from(first)


class _Guesser:
    """The state of one guess. Roles are given out in turn, and a column that has one is not offered to the next."""

    def __init__(self, rows: pl.DataFrame) -> None:
        self._guess = Guess(len(rows))
        self._all = list(map(Column, rows))
        self._unassigned = [column for column in self._all if len(column.present)]
        self._outcome: pl.Series | None = None
        """For each row, a number that rises with its listening time, or else its first signal."""
        self._codes: list[Column] = []
        """The columns that SQL must read as text, though they are mostly numbers."""

    def guess(self) -> Guess:
        guess = self._guess
        for pattern in _IDS:
            if "id" not in guess.settings:
                self._assign_by_name("id", pattern, lambda column: column.distinct > 0.9 * guess.rows)
        item = self._assign_item()
        user = self._assign("user", roles.user_fit)
        time = self._assign_time()
        self._assign_played(time, item, user)
        self._add_filter(item, user)
        if item:
            self._tell_titles_apart(item)
        signals = self._take_all(_SIGNALS, lambda column: column.is_flag)
        if signals and self._outcome is None:
            self._outcome = signals[0].numbers
        self._assign_by_name("position", "position|pos|slot|rank", self._is_slot)
        self._assign_by_name("propensity", _PROPENSITY, lambda column: column.mostly(column.numbers.is_between(0, 1)))
        self._assign_by_name("candidates", "candidates?(ids|items|list)?", lambda column: True)
        context = self._take_all(_CONTEXT, self._is_context)
        codes = [each for each in context if not re.search("age|feature|context", each.letters) and each.is_whole]
        self._set_list("signals", signals[:MAX_SIGNALS], "what the user did, which a reward may use")
        self._set_list("context", context, "known before the play, so models may use it")
        self._set_list("categorical", codes + self._codes, "numbers that are codes, not magnitudes")

        guess.missing = [key for key in ("item", "time") if key not in guess.settings]
        if not (guess.played or signals):
            guess.missing.append("ms_played")
        guess.needs = [each.name for each in self._all if len(each.present) and each not in self._unassigned]
        guess.unused = [each.name for each in self._all if each.name not in guess.needs]
        # The id and the user are written first.
        guess.settings = dict(sorted(guess.settings.items(), key=lambda pair: pair[0] not in ("id", "user")))
        return guess

    def _take_best(self, fit: Callable[[Column], Fit | None], agree: Callable[[Column, Column], bool]) -> _Pick | None:
        """Takes the column that fits best. A close rival is named, unless the two `agree`, so that either would do."""
        fits: dict[Column, Fit] = {}
        for column in self._unassigned:
            if found := fit(column):
                fits[column] = found
        if not fits:
            return None
        best, *others = sorted(fits, key=lambda column: -fits[column].points)
        rivals = []
        for other in others:
            is_close = fits[other].points + fits[other].withheld >= fits[best].points - roles.CLOSE
            if is_close and not agree(best, other):
                rivals.append(other.name)
        why = best.example
        for doubt in fits[best].doubts:
            why += f". CHECK: {doubt}"
        if rivals:
            why += f". CHECK: it could also be {' or '.join(rivals[:3])}"
        self._unassigned.remove(best)
        return _Pick(best, why)

    def _assign(
        self, role: str, fit: Callable[[Column], Fit | None], agree: Callable[[Column, Column], bool] = _are_one_to_one
    ) -> Column | None:
        """Sets the setting `role` to the column that fits best, and returns that column."""
        pick = self._take_best(fit, agree)
        if pick is None:
            return None
        self._guess.settings[role] = Choice(pick.column.name, pick.why)
        return pick.column

    def _assign_by_name(self, role: str, pattern: str, fits: Callable[[Column], bool]) -> None:
        """Sets the setting `role` to the first column that has such a name, and that fits."""
        self._assign(role, lambda column: Fit(0) if column.is_named(pattern) and fits(column) else None)

    def _set_list(self, key: str, columns: list[Column], why: str) -> None:
        if columns:
            self._guess.settings[key] = Choice([column.name for column in columns], why)

    def _take_all(self, pattern: str, fits: Callable[[Column], bool]) -> list[Column]:
        found = [column for column in self._unassigned if column.is_named(pattern) and fits(column)]
        self._unassigned = [column for column in self._unassigned if column not in found]
        return found

    def _assign_item(self) -> Column | None:
        """Chooses the item's column. If the best names a collection, one that names the things in it is preferred."""
        best = self._assign("item", roles.item_fit)
        if best is None or not any(roles.is_inside(each, best) for each in self._unassigned):
            return best
        item = self._assign("item", partial(_fit_inside, best))
        self._unassigned.append(best)
        return item

    def _add_filter(self, item: Column | None, user: Column | None) -> None:
        """Filters out the rows that have no item, or a word such as NULL for their user.

        A row with an empty user needs no filter: it becomes a dead letter.
        """
        tests = []
        reasons = []
        for role, column in {"item": item, "user": user}.items():
            if column is None:
                continue
            gaps = f"{column.cells.null_count():,} of these rows have no {role}"
            if column.null_words:
                tests.append(is_not_among(column.name, column.null_words))
                reasons.append(f"{gaps}. CHECK: {column.null_words[0]} is taken to say so")
            elif column is item and column.filled < 1:
                tests.append(f"{column.sql} IS NOT NULL")
                reasons.append(gaps)
        if tests:
            self._guess.settings["filter"] = Choice(" AND ".join(tests), ". ".join(reasons))

    def _tell_titles_apart(self, item: Column) -> None:
        """Puts the artist or the show before an item that is named by its title.

        Songs of different artists share titles, and so do the episodes of different shows.
        """
        settings = self._guess.settings
        makers = [each for each in self._unassigned if each.is_named(roles.MAKERS)]
        is_shared = not item.is_named(".*(id|uri|url|isrc)") and any(
            "artist" in each.letters and not each.follows_from(item) for each in makers
        )
        if makers and (roles.is_title(item) or is_shared):
            maker = max(makers, key=lambda each: (each.filled > 0.9, "artist" in each.letters, -each.distinct))
            self._unassigned.remove(maker)
            both = f"COALESCE(CAST({maker.sql} AS VARCHAR) || ' - ', '') || CAST({item.sql} AS VARCHAR)"
            self._guess.columns["full_item"] = Choice(both, "two items may have one title")
            settings["item"] = settings["item"]._replace(value="full_item")
            self._codes += [each for each in (maker, item) if each.mostly(each.numbers.is_not_null())]
        elif item.is_named(".*(name|title|label)"):
            settings["item"] = Choice(item.name, f"{settings['item'].why}. CHECK: items that share a title become one")

    def _assign_time(self) -> Column | None:
        """Chooses the time's column, and the settings that are needed to read it."""
        settings = self._guess.settings
        time = self._assign("time", roles.time_fit, _times_agree)
        if time is None:
            self._warn_of_unread_time()
            return None
        self._set_time_format(time)
        if time.per_ms > 1:
            unit = "microseconds" if time.per_ms == 1000 else "nanoseconds"
            self._guess.columns["time_ms"] = Choice(_time_as_count(time), f"{time.name} counts {unit}")
            settings["time"] = settings["time"]._replace(value="time_ms")
        elif time.time_format == "" and time.has_whole_days and not time.mostly(time.numbers.is_not_null()):
            return self._with_time_of_day(time)
        return time

    def _warn_of_unread_time(self) -> None:
        named = next((each for each in self._unassigned if each.is_named(roles.PLAIN_TIME)), None)
        if named:
            self._guess.warnings.append(
                f"{named.name} has cells {named.example}, which are no times as they stand. If they are times, name it"
                ' as time, with a time_format such as "%m/%d/%y %H:%M". A zone must be UTC or an offset.'
            )

    def _set_time_format(self, time: Column) -> None:
        settings = self._guess.settings
        if time.time_format is not None:
            if time.time_format:
                why = "seconds since 1970" if time.time_format == "%s" else ""
                settings["time_format"] = Choice(time.time_format, why)
        elif time.numbers.is_between(*SPREADSHEET_DAYS).all():
            # With a format, the reader would take them for seconds, and not say how to mend them.
            self._guess.warnings.append(f"{time.name} seems to hold a spreadsheet's day numbers. Export dates.")
        elif time.unit_ms != 1:
            settings["time_format"] = Choice("%s", "seconds")

    def _with_time_of_day(self, date: Column) -> Column:
        """Returns the dates joined with the column that has the time of day, or alone if there is none."""
        clock = next(filter(roles.is_time_of_day, self._unassigned), None)
        if clock is None:
            return date
        self._unassigned.remove(clock)
        both = f"CAST(CAST({date.sql} AS DATE) AS VARCHAR) || ' ' || {clock.sql}"
        self._guess.columns[_DATE_AND_TIME] = Choice(both, f"{date.example}, and {clock.example}")
        self._guess.settings["time"] = Choice(_DATE_AND_TIME)
        return Column((date.cells + " " + clock.cells).alias(_DATE_AND_TIME))

    def _assign_played(self, time: Column | None, item: Column | None, user: Column | None) -> None:
        """Finds the listening time: in a column, or as a share of the item's length, or from a start and an end."""
        end = self._find_end(time) if time else None
        span_ms = end.times_ms - time.times_ms if time and end else None
        share_and_length = self._find_share_and_length()

        def fit(column: Column) -> Fit | None:
            found = roles.played_fit(column, item, user, span_ms)
            if found is None:
                return None
            is_items_length = share_and_length and not re.search(roles.PLAYBACK, column.letters)
            has_better_source = found.points < 0 and (end or share_and_length)
            return None if is_items_length or has_better_source else found

        played = self._take_best(fit, _lengths_agree)
        if played:
            self._set_played_from_column(played.column, played.why)
        elif share_and_length:
            share, length = share_and_length
            self._set_played_from_share(share, length)
        elif time and end:
            self._set_played_from_span(time, end)
        if time and self._outcome is not None:
            self._check_overlaps(time, self._outcome, played.column if played else None, user)

    def _find_end(self, time: Column) -> Column | None:
        """Returns the column that says when each play ended, if SQL can subtract `time` from it."""
        if time.time_format == "%Y%m%d" or time.name == _DATE_AND_TIME:
            return None
        for column in self._unassigned:
            if roles.is_end(column) and column.time_format == time.time_format:
                return column
        return None

    def _set_played_from_column(self, played: Column, why: str) -> None:
        settings = self._guess.settings
        columns = self._guess.columns
        self._outcome = played.lengths_ms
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

    def _find_share_and_length(self) -> tuple[Column, Column] | None:
        """Returns the columns of the share that was played and of the item's length, if there are both."""
        numeric = [each for each in self._unassigned if each.mostly(each.numbers >= 0) and not each.is_flag]
        shares = (each for each in numeric if each.has_word("ratio|pct|percent|percentage|fraction"))
        share = next((each for each in shares if re.search(f"{roles.PLAYBACK}|complet|progress", each.letters)), None)
        length = next((each for each in numeric if each is not share and each.has_word("duration|length")), None)
        return (share, length) if share and length else None

    def _set_played_from_share(self, share: Column, length: Column) -> None:
        is_percent = share.has_word("pct|percent|percentage") and (share.numbers > 2).any()
        whole = 100 if is_percent or share.mostly(share.numbers > 5) else 1
        seconds = f"{share.sql} * {length.sql} * {length.likely_unit_ms} / {1000.0 * whole}"
        why = f"CHECK the units: {whole} is taken for the whole item"
        self._guess.columns["played_seconds"] = Choice(seconds, why)
        self._outcome = share.numbers * length.lengths_ms / whole
        self._guess.settings["seconds_played"] = Choice("played_seconds")
        self._unassigned = [each for each in self._unassigned if each not in (share, length)]

    def _set_played_from_span(self, time: Column, end: Column) -> None:
        self._unassigned.remove(end)
        why = f"CHECK that it played all the while from {time.name} to {end.name}"
        self._guess.columns["play_span"] = Choice(f"{_time_as_count(end)} - {_time_as_count(time)}", why)
        self._outcome = end.times_ms - time.times_ms
        self._guess.settings["seconds_played" if time.time_format else "ms_played"] = Choice("play_span")

    def _check_overlaps(self, time: Column, lengths_ms: pl.Series, played: Column | None, user: Column | None) -> None:
        """Decides whether the log is one person's, and whether its times are the ends of plays.

        One person plays one thing at a time. That tells their history from a crowd's, and an end from a start.
        """
        overlaps_if_start = _count_overlaps(time.times_ms, lengths_ms, user, is_end=False)
        overlaps_if_end = _count_overlaps(time.times_ms, lengths_ms, user, is_end=True)
        # A play's record is written when it ends, so a time beside the reason for that is the end. Spotify's `ts` is.
        has_end_reason = any(each.is_named("reasonend|endreason|spotify.*") for each in self._all)
        is_end = (
            roles.is_end(time)
            or overlaps_if_start >= max(_FEWEST_OVERLAPS, 4 * overlaps_if_end)
            or (time.is_named("ts|timestamp") and has_end_reason and overlaps_if_end <= overlaps_if_start)
        )
        overlaps = overlaps_if_end if is_end else overlaps_if_start
        if user is None and self._guess.rows > 1 and 10 * overlaps <= self._guess.rows:
            why = "CHECK: plays hardly overlap, so this is taken for one person's history"
            self._guess.settings["user"] = Choice("listener")
            self._guess.columns["listener"] = Choice("'me'", why)
        if is_end:
            self._derive_start(time, played)

    def _derive_start(self, end: Column, played: Column | None) -> None:
        """Sets the time to the end less the listening time, or warns if SQL cannot subtract the two."""
        settings = self._guess.settings
        time_format = settings.get("time_format")
        can_count = (time_format is None or time_format.value == "%s") and end.name != _DATE_AND_TIME
        if played is None or played.is_clock or not can_count:
            self._guess.warnings.append(f"{end.name} is when each play ended, and is used as its start.")
            return
        unit = played.likely_unit_ms / (1 if time_format is None else 1000)
        length = played.sql if unit == 1 else f"{played.sql} * {unit:g}"
        why = f"{end.name} is when the play ended" if roles.is_end(end) else f"CHECK: {end.name} seems to be its end"
        self._guess.columns["play_start"] = Choice(f"{_time_as_count(end)} - COALESCE({length}, 0)", why)
        settings["time"] = settings["time"]._replace(value="play_start")

    def _is_slot(self, column: Column) -> bool:
        """Returns whether a column that is named like a position holds the slot on the screen, and warns if not.

        Later slots are played less, if anything. A playhead rises with the listening time.
        """
        slots = column.numbers
        is_mostly_whole = column.mostly(column.cells.str.contains(r"^\d+([.,]0)?$"))
        is_often_too_high = 100 * (slots > _LAST_SLOT).sum() > len(slots)
        if correlation(slots, self._outcome) > LEAKING / 2 or leaks(column, self._outcome):
            why = "it follows the outcome, as a playhead does"
        elif not is_mostly_whole or is_often_too_high:
            why = f"its values are not whole numbers up to {_LAST_SLOT}"
        else:
            return True
        self._guess.warnings.append(f"{column.name} is left out: {why}. If it is the slot on the screen, set position.")
        return False

    def _is_context(self, column: Column) -> bool:
        """Returns whether a column can have been known before the play, and warns if not."""
        if leaks(column, self._outcome):
            self._guess.warnings.append(
                f"{column.name} is left out: it all but gives the outcome away. If it is known before the play, add it"
                " to context."
            )
            return False
        return True


def _times_agree(best: Column, rival: Column) -> bool:
    return roles.is_end(rival) or ((best.times_ms - rival.times_ms).abs() < 60_000).all()


def _lengths_agree(best: Column, rival: Column) -> bool:
    return ((best.lengths_ms - rival.lengths_ms).abs() <= 1000).all()


def _fit_inside(collection: Column, column: Column) -> Fit | None:
    return roles.item_fit(column) if roles.is_inside(column, collection) else None


def _count_overlaps(times_ms: pl.Series, lengths_ms: pl.Series, user: Column | None, is_end: bool) -> int:
    """Counts the plays that would begin well before the same user's last has ended."""
    slack_ms = 60_000 if (times_ms % 60_000 == 0).all() else 5000
    plays = pl.DataFrame({"time": times_ms, "length": lengths_ms.fill_null(0), "user": user.cells if user else ""})
    time = pl.col("time")
    length = pl.col("length")
    overlap = (length if is_end else length.shift()) - time.diff()
    return int(plays.sort("time").select((overlap > slack_ms).over("user").sum()).item())


def _time_as_count(time: Column) -> str:
    """Returns SQL for a time as a count of milliseconds. One in seconds stays so."""
    count = f"CAST({time.sql} AS BIGINT)"
    return f"{count} / {time.per_ms}" if time.per_ms > 1 else count


def _minutes_and_seconds(column: str) -> str:
    """Returns SQL that makes 3:20 into 200, and leaves any other cell for the reader to take or refuse."""
    minutes = f"TRY_CAST(SPLIT_PART({column}, ':', 1) AS DOUBLE)"
    seconds = f"TRY_CAST(SPLIT_PART({column}, ':', 2) AS DOUBLE)"
    total = f"COALESCE(CAST({minutes} * 60 + {seconds} AS VARCHAR), {column})"
    return f"CASE WHEN {column} LIKE '%:%:%' THEN {column} ELSE {total} END"
