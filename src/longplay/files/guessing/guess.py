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
"""Only what is known before a play. A column such as `skipped` would hand every model the answer."""
_IDS = "impression(id)?", "(event|row|play|stream)?id"
_PROPENSITY = ".*propensity.*|pscore|(action|logging)?prob(ability)?"
_DATE_AND_TIME = "date_and_time"
"""A derived column of text, which later SQL cannot count with."""
_LAST_SLOT = 100
_FEWEST_OVERLAPS = 10


class Choice(NamedTuple):
    value: str | list[str]
    why: str = ""


@dataclass
class Guess:
    rows: int
    """How many were looked at."""
    settings: dict[str, Choice] = field(default_factory=dict)
    columns: dict[str, Choice] = field(default_factory=dict)
    """For `[log.columns]`."""
    missing: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """What is to be checked, other than the choice of one column."""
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
        """What stands for success in a log that has no listening time."""
        return self.signals[0] if self.signals and not self.played else None


def guess_settings(rows: pl.DataFrame) -> Guess:
    return _Guesser(rows).guess()


class _Guesser:
    def __init__(self, rows: pl.DataFrame) -> None:
        self._guess = Guess(len(rows))
        self._all = list(map(Column, rows))
        self._unassigned = [column for column in self._all if len(column.present)]
        self._outcome: pl.Series | None = None
        """For each row, a number that rises with its listening time, or else its first signal."""
        self._codes: list[Column] = []
        """Those that SQL must read as text, though they are mostly numbers."""
        self._why = ""
        """What is to be said of the column that was taken last."""

    def guess(self) -> Guess:
        guess = self._guess
        settings = self._guess.settings
        for pattern in _IDS:
            if "id" not in settings:
                self._first("id", pattern, lambda column: column.distinct > 0.9 * guess.rows)
        item = self._best("item", roles.item_fit)
        if item and any(roles.is_inside(each, item) for each in self._unassigned):
            collection = item
            item = self._best("item", partial(_fit_inside, item))
            self._unassigned.append(collection)
        user = self._best("user", roles.user_fit)
        time = self._time()
        self._played(time, item, user)
        self._filter(item, user)
        if item:
            self._item(item)
        signals = self._all_of(_SIGNALS, lambda column: column.is_flag)
        if signals and self._outcome is None:
            self._outcome = signals[0].numbers
        self._first("position", "position|pos|slot|rank", self._is_slot)
        self._first("propensity", _PROPENSITY, lambda column: column.mostly(column.numbers.is_between(0, 1)))
        self._first("candidates", "candidates?(ids|items|list)?", lambda column: True)
        context = self._all_of(_CONTEXT, self._is_context)
        codes = [each for each in context if not re.search("age|feature|context", each.letters) and each.is_whole]
        for key, columns, why in (
            ("signals", signals[:MAX_SIGNALS], "what the user did, which a reward may use"),
            ("context", context, "known before the play, so models may use it"),
            ("categorical", codes + self._codes, "numbers that are codes, not magnitudes"),
        ):
            settings.update({key: Choice([each.name for each in columns], why)} if columns else {})
        guess.missing = [key for key in ("item", "time") if key not in settings]
        guess.missing += [] if guess.played or signals else ["ms_played"]
        guess.needs = [each.name for each in self._all if len(each.present) and each not in self._unassigned]
        guess.unused = [each.name for each in self._all if each.name not in guess.needs]
        guess.settings = dict(sorted(settings.items(), key=lambda pair: pair[0] not in ("id", "user")))
        return guess

    def _best(
        self,
        role: str | None,
        fit: Callable[[Column], Fit | None],
        agree: Callable[[Column, Column], bool] = lambda a, b: a.follows_from(b) and b.follows_from(a),
    ) -> Column | None:
        """Takes the column that fits best. A close rival is named, unless the two `agree`, so that either would do."""
        fits = [(column, found) for column in self._unassigned if (found := fit(column))]
        if not fits:
            return None
        (best, own), *others = sorted(fits, key=lambda pair: -pair[1].points)
        close = (each for each, found in others if found.points + found.withheld >= own.points - roles.CLOSE)
        rivals = [each.name for each in close if not agree(best, each)]
        self._why = best.example + "".join(f". CHECK: {doubt}" for doubt in own.doubts)
        self._why += f". CHECK: it could also be {' or '.join(rivals[:3])}" * bool(rivals)
        if role:
            self._guess.settings[role] = Choice(best.name, self._why)
        self._unassigned.remove(best)
        return best

    def _first(self, role: str, pattern: str, fits: Callable[[Column], bool]) -> None:
        self._best(role, lambda column: Fit(0) if column.is_named(pattern) and fits(column) else None)

    def _all_of(self, pattern: str, fits: Callable[[Column], bool]) -> list[Column]:
        found = [column for column in self._unassigned if column.is_named(pattern) and fits(column)]
        self._unassigned = [column for column in self._unassigned if column not in found]
        return found

    def _filter(self, item: Column | None, user: Column | None) -> None:
        """A row with an empty user needs none: it becomes a dead letter."""
        tests = []
        reasons = []
        for role, column in ("item", item), ("user", user):
            if column and (column.null_words or (column is item and column.filled < 1)):
                words = column.null_words
                tests.append(is_not_among(column.name, words) if words else f"{column.sql} IS NOT NULL")
                reasons.append(f"{column.cells.null_count():,} of these rows have no {role}")
                reasons += [f"CHECK: {words[0]} is taken to say so"] if words else []
        if tests:
            self._guess.settings["filter"] = Choice(" AND ".join(tests), ". ".join(reasons))

    def _item(self, item: Column) -> None:
        """Songs of different artists share titles, and so do the episodes of different shows."""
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

    def _time(self) -> Column | None:
        def agree(a: Column, b: Column) -> bool:
            return roles.is_end(b) or ((a.times_ms - b.times_ms).abs() < 60_000).all()

        if time := self._best("time", roles.time_fit, agree):
            form = time.time_format if time.time_format is not None else "" if time.unit_ms == 1 else "%s"
            if time.time_format is None and time.numbers.is_between(*SPREADSHEET_DAYS).all():
                form = ""  # with a format, the reader would take them for seconds, and not say how to mend them
                self._guess.warnings.append(f"{time.name} seems to hold a spreadsheet's day numbers. Export dates.")
            why = "seconds" if time.time_format is None else "seconds since 1970" if form == "%s" else ""
            self._guess.settings.update({"time_format": Choice(form, why)} if form else {})
            if time.per_ms > 1:
                why = f"{time.name} counts {'micro' if time.per_ms == 1000 else 'nano'}seconds"
                self._guess.columns["time_ms"] = Choice(_milliseconds(time), why)
                self._guess.settings["time"] = self._guess.settings["time"]._replace(value="time_ms")
            elif time.time_format == "" and time.has_whole_days and not time.mostly(time.numbers.is_not_null()):
                return self._with_time_of_day(time)
        elif named := next((each for each in self._unassigned if each.is_named(roles.PLAIN_TIME)), None):
            self._guess.warnings.append(
                f"{named.name} has cells {named.example}, which are no times as they stand. If they are times, name it"
                ' as time, with a time_format such as "%m/%d/%y %H:%M". A zone must be UTC or an offset.'
            )
        return time

    def _with_time_of_day(self, date: Column) -> Column:
        if not (clock := next(filter(roles.is_time_of_day, self._unassigned), None)):
            return date
        self._unassigned.remove(clock)
        both = f"CAST(CAST({date.sql} AS DATE) AS VARCHAR) || ' ' || {clock.sql}"
        self._guess.columns[_DATE_AND_TIME] = Choice(both, f"{date.example}, and {clock.example}")
        self._guess.settings["time"] = Choice(_DATE_AND_TIME)
        return Column((date.cells + " " + clock.cells).alias(_DATE_AND_TIME))

    def _played(self, time: Column | None, item: Column | None, user: Column | None) -> None:
        ends = (
            each for each in self._unassigned if time and roles.is_end(each) and each.time_format == time.time_format
        )
        end = next(ends, None) if time and time.time_format != "%Y%m%d" and time.name != _DATE_AND_TIME else None
        span_ms = end.times_ms - time.times_ms if time and end else None

        def fit(column: Column) -> Fit | None:
            found = roles.played_fit(column, item, user, span_ms)
            is_a_length = not re.search(roles.HEARD, column.letters) and self._share()
            return None if found and (is_a_length or (found.points < 0 and (end or self._share()))) else found

        if played := self._best(None, fit, lambda a, b: ((a.lengths_ms - b.lengths_ms).abs() <= 1000).all()):
            self._length(played)
        elif share := self._share():
            self._share_of_length(*share)
        elif time and end:
            self._unassigned.remove(end)
            why = f"CHECK that it played all the while from {time.name} to {end.name}"
            span = f"{_milliseconds(end)} - {_milliseconds(time)}"
            self._guess.columns["play_span"] = Choice(span, why)
            self._outcome = span_ms
            self._guess.settings["seconds_played" if time.time_format else "ms_played"] = Choice("play_span")
        if time and self._outcome is not None:
            self._place_in_time(time, played, user)

    def _length(self, played: Column) -> None:
        settings = self._guess.settings
        columns = self._guess.columns
        why = self._why
        self._outcome = played.lengths_ms
        why += ". CHECK the unit: it is guessed from the size of the numbers" * (played.unit_ms is None)
        if not re.search(roles.HEARD, played.letters):
            why += ". CHECK that this is how long it was played, and not the item's length"
        if played.is_clock and played.cells.str.contains(MINUTES_AND_SECONDS).any():
            why += ". CHECK the unit: 3:20 is read as minutes and seconds"
            columns["played_clock"] = Choice(_minutes_and_seconds(played.sql), why)
            settings["seconds_played"] = Choice("played_clock")
        elif (unit_s := played.likely_unit_ms / 1000) not in (0.001, 1):
            seconds = f"{played.sql} * {unit_s:.0f}" if unit_s > 1 else f"{played.sql} / {1 / unit_s:.1f}"
            columns["played_seconds"] = Choice(seconds, why)
            settings["seconds_played"] = Choice("played_seconds")
        else:
            settings["ms_played" if played.likely_unit_ms == 1 else "seconds_played"] = Choice(played.name, why)

    def _share(self) -> tuple[Column, Column] | None:
        """A share that was played, and the item's length."""
        numeric = [each for each in self._unassigned if each.mostly(each.numbers >= 0) and not each.is_flag]
        shares = (each for each in numeric if each.has_word("ratio|pct|percent|percentage|fraction"))
        share = next((each for each in shares if re.search(f"{roles.HEARD}|complet|progress", each.letters)), None)
        length = next((each for each in numeric if each is not share and each.has_word("duration|length")), None)
        return (share, length) if share and length else None

    def _share_of_length(self, share: Column, length: Column) -> None:
        is_percent = share.has_word("pct|percent|percentage") and (share.numbers > 2).any()
        whole = 100 if is_percent or share.mostly(share.numbers > 5) else 1
        seconds = f"{share.sql} * {length.sql} * {length.likely_unit_ms} / {1000.0 * whole}"
        why = f"CHECK the units: {whole} is taken for the whole item"
        self._guess.columns["played_seconds"] = Choice(seconds, why)
        self._outcome = share.numbers * length.lengths_ms / whole
        self._guess.settings["seconds_played"] = Choice("played_seconds")
        self._unassigned = [each for each in self._unassigned if each not in (share, length)]

    def _place_in_time(self, time: Column, played: Column | None, user: Column | None) -> None:
        """One person plays one thing at a time. That tells their history from a crowd's, and an end from a start."""
        assert self._outcome is not None, "only for rows that have a listening time"
        settings = self._guess.settings
        columns = self._guess.columns
        as_start, as_end = (_overlaps(time.times_ms, self._outcome, user, is_end) for is_end in (False, True))
        # A play's record is written when it ends, so a time beside the reason for that is the end. Spotify's `ts` is.
        says_why = time.is_named("ts|timestamp") and any(
            each.is_named("reasonend|endreason|spotify.*") for each in self._all
        )
        is_end = (
            roles.is_end(time) or as_start >= max(_FEWEST_OVERLAPS, 4 * as_end) or (says_why and as_end <= as_start)
        )
        if user is None and self._guess.rows > 1 and 10 * (as_end if is_end else as_start) <= self._guess.rows:
            settings["user"] = Choice("listener")
            columns["listener"] = Choice(
                "'me'", "CHECK: plays hardly overlap, so this is taken for one person's history"
            )
        can_count = settings.get("time_format", ("%s",))[0] == "%s" and time.name != _DATE_AND_TIME
        if is_end and played and not played.is_clock and can_count:
            unit = played.likely_unit_ms / (1000 if "time_format" in settings else 1)
            length = played.sql if unit == 1 else f"{played.sql} * {unit:g}"
            why = (
                f"{time.name} is when the play ended"
                if roles.is_end(time)
                else f"CHECK: {time.name} seems to be its end"
            )
            columns["play_start"] = Choice(f"{_milliseconds(time)} - COALESCE({length}, 0)", why)
            settings["time"] = settings["time"]._replace(value="play_start")
        elif is_end:
            self._guess.warnings.append(f"{time.name} is when each play ended, and is used as its start.")

    def _is_slot(self, column: Column) -> bool:
        """Later slots are played less, if anything. A playhead rises with the listening time."""
        slots = column.numbers
        if correlation(slots, self._outcome) > LEAKING / 2 or leaks(column, self._outcome):
            why = "it follows the outcome, as a playhead does"
        elif not column.mostly(column.cells.str.contains(r"^\d+([.,]0)?$")) or 100 * (slots > _LAST_SLOT).sum() > len(
            slots
        ):
            why = f"its values are not whole numbers up to {_LAST_SLOT}"
        else:
            return True
        self._guess.warnings.append(f"{column.name} is left out: {why}. If it is the slot on the screen, set position.")
        return False

    def _is_context(self, column: Column) -> bool:
        if found := leaks(column, self._outcome):
            self._guess.warnings.append(
                f"{column.name} is left out: it all but gives the outcome away. If it is known before the play, add it"
                " to context."
            )
        return not found


def _fit_inside(collection: Column, column: Column) -> Fit | None:
    return roles.item_fit(column) if roles.is_inside(column, collection) else None


def _overlaps(times_ms: pl.Series, lengths_ms: pl.Series, user: Column | None, is_end: bool) -> int:
    """How many plays would begin well before the same user's last has ended."""
    slack_ms = 60_000 if (times_ms % 60_000 == 0).all() else 5000
    plays = pl.DataFrame({"time": times_ms, "length": lengths_ms.fill_null(0), "user": user.cells if user else ""})
    time = pl.col("time")
    length = pl.col("length")
    overlap = (length if is_end else length.shift()) - time.diff()
    return int(plays.sort("time").select((overlap > slack_ms).over("user").sum()).item())


def _milliseconds(time: Column) -> str:
    """SQL for a time as a count. One in seconds stays so."""
    return f"CAST({time.sql} AS BIGINT)" + f" / {time.per_ms}" * (time.per_ms > 1)


def _minutes_and_seconds(column: str) -> str:
    """SQL that makes 3:20 into 200, and leaves any other cell for the reader to take or refuse."""
    minutes, seconds = (f"TRY_CAST(SPLIT_PART({column}, ':', {part}) AS DOUBLE)" for part in (1, 2))
    total = f"COALESCE(CAST({minutes} * 60 + {seconds} AS VARCHAR), {column})"
    return f"CASE WHEN {column} LIKE '%:%:%' THEN {column} ELSE {total} END"
