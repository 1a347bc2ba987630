"""A guess at `[log]`, from the names of a table's columns and the cells of its first rows."""

import re
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

import polars as pl

from longplay.files.files import LogFile
from longplay.files.tables.header import Wanted, folded
from longplay.files.tables.numbers import CLOCK, any_numbers, is_present
from longplay.files.tables.reading import read_chunks
from longplay.files.tables.table import PLACE
from longplay.files.tables.times import PACKED_DATES, dates_ms
from longplay.schemas.events import LOOKS_LIKE_SECONDS, MAX_SIGNALS

# Each role's patterns are for names as `folded` normalises them, the surest first.
_PEOPLE = "user|listener|viewer|customer|member|subscriber|account|profile|visitor"
_THINGS = "item|track|song|video|content|playlist|episode|movie|media|album|product|article"
_HEARD = "play(?!list)|listen|watch|stream|dwell|(?<!pre)view|heard"
_NAMES = {
    "id": ["impression(id)?", "(event|row|play|stream)?id"],
    "user": [f"({_PEOPLE})(id|key|hash)?|uid", f".*({_PEOPLE})(id|key|hash|name)"],
    "item": [
        *(f".*{thing}(id|uri|key)|{thing}" for thing in _THINGS.split("|")),
        f"iid|isrc|.*({_THINGS})(name|title)|title",
    ],
    "time": [".*(shown|impression|start).*", "(event)?(time|ts|timestamp|datetime)(ms|utc)?", ".*(time|date|at).*"],
    "played": [
        f"(?!.*(count|(?<!du)ratio|pct|percent|id$|^is)).*({_HEARD}).*",
        "(duration|length)?(ms|s|secs?|seconds|minutes)?",
    ],
    "end": [".*(end|ended|stop|stopped|finish|finished)(time|timestamp|ts|at|date)?(ms|utc)?"],
    "position": ["position|pos|slot|rank"],
    "propensity": [".*propensity.*|pscore|(action|logging)?prob(ability)?"],
    "candidates": ["candidates?(ids|items|list)?"],
}
_SIGNALS = (
    "(is|was|has)?(liked?|saved?|shared?|(comment|forward|click|follow)(ed)?|skip(ped)?|completed?|finished|longview)"
)
_CONTEXT = (
    "(context|userfeature).*|(user|conn)?(country|age|gender|language|locale|region|plan)|device(type)?|platform|os"
    "|hour(ofday)?|weekday|dayofweek|tab|surface|shuffle|reasonstart"
)
"""Only what is known before a play. A column such as `skipped` would hand every model the answer."""
_SPOTIFY_EXPORTS = {"ts", "ms_played", "spotify_track_uri"}, {"endTime", "msPlayed", "trackName"}
_UNITS = {"ms|msecs?|millis|milliseconds?": 1, "s|secs?|seconds?": 1000, "mins?|minutes?": 60_000}
_MINUTES_AND_SECONDS = r"^\d+:[0-5]\d(\.\d+)?$"
_LAST_SLOT = 100
_FEWEST_ROWS = 30
_LEAKING = 0.8
"""A rank correlation with the outcome that nothing known beforehand is likely to have."""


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
    """Why a column was left out in spite of its name."""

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


def guess_settings(file: LogFile) -> Guess:
    with closing(read_chunks(file, Wanted(list(file.partition), others=True), 0, lambda *_: None)) as chunks:
        return _Guesser(next(chunks).drop(PLACE)).guess()


class _Guesser:
    def __init__(self, rows: pl.DataFrame) -> None:
        self._rows, self._guess = rows, Guess(len(rows))
        self._unassigned = {cells.name: present for cells in rows if len(present := cells.filter(is_present(cells)))}
        self._outcome: pl.Series | None = None
        """For each row, a number that rises with its listening time, or else its first signal."""

    def guess(self) -> Guess:
        guess, settings = self._guess, self._guess.settings
        self._take("id", lambda cells: cells.n_unique() > 0.9 * len(self._rows))
        if self._take("user") is None and self._is_spotify_export():
            settings["user"] = Choice("listener")
            guess.columns["listener"] = Choice("'me'", "this is one person's history")
        if (item := self._take("item")) is not None and (empty := self._rows[item.name].null_count()):
            settings["filter"] = Choice(f"{_sql(item.name)} IS NOT NULL", f"{empty:,} of these rows have no item")
        time = self._time()
        self._played(time)
        signals = self._take_all(_SIGNALS, _is_flag)
        if signals and self._outcome is None:
            self._outcome = any_numbers(self._rows[signals[0]])
        self._take("position", self._is_slot)
        self._take("propensity", lambda cells: _mostly(any_numbers(cells).is_between(0, 1)))
        self._take("candidates")
        context = self._take_all(_CONTEXT, self._is_context)
        codes = [c for c in context if not re.search("age|feature|context", folded(c)) and _is_code(self._rows[c])]
        for key, names, why in (
            ("signals", signals[:MAX_SIGNALS], "what the user did, which a reward may use"),
            ("context", context, "known before the play, so models may use it"),
            ("categorical", codes, "numbers that are codes, not magnitudes"),
        ):
            settings.update({key: Choice(names, why)} if names else {})
        guess.missing = [key for key in ("item", "time") if key not in settings]
        guess.missing += [] if guess.played or signals else ["ms_played"]
        guess.unused = [name for name in self._rows.columns if name in self._unassigned or self._is_empty(name)]
        return guess

    def _named(self, role: str) -> Iterator[pl.Series]:
        for pattern in _NAMES[role]:
            named = [cells for name, cells in self._unassigned.items() if re.fullmatch(pattern, _letters(name))]
            yield from sorted(named, key=lambda cells: -cells.n_unique()) if role == "time" else named

    def _find(self, role: str, fits: Callable[[pl.Series], bool]) -> pl.Series | None:
        found = next(filter(fits, self._named(role)), None)
        return found if found is None else self._unassigned.pop(found.name)

    def _take(self, role: str, fits: Callable[[pl.Series], bool] = lambda cells: True) -> pl.Series | None:
        if (cells := self._find(role, fits)) is not None:
            self._guess.settings[role] = Choice(cells.name, _example(cells))
        return cells

    def _take_all(self, pattern: str, fits: Callable[[pl.Series], bool]) -> list[str]:
        names = [
            name for name, cells in self._unassigned.items() if re.fullmatch(pattern, _letters(name)) and fits(cells)
        ]
        return [self._unassigned.pop(name).name for name in names]

    def _time(self) -> pl.Series | None:
        settings = self._guess.settings
        if (cells := self._take("time", lambda cells: _time_format(cells) is not None)) is None:
            dated = (cells for cells in self._unassigned.values() if _mostly(dates_ms(cells).is_not_null()))
            if (cells := next(dated, None)) is None:
                return None
            settings["time"] = Choice(self._unassigned.pop(cells.name).name, _example(cells))
        if form := _time_format(cells):
            settings["time_format"] = Choice(form, "seconds since 1970" if form == "%s" else "")
        return cells

    def _played(self, time: pl.Series | None) -> None:
        def fits(cells: pl.Series) -> bool:
            amounts = any_numbers(cells).is_between(0, 1e9).fill_null(False) | cells.str.contains(CLOCK)
            return _mostly(amounts) and (_unit_ms(cells.name) is not None or not _is_flag(cells))

        def is_clock(cells: pl.Series) -> bool:
            return _mostly(cells.str.contains(f"{CLOCK}|{_MINUTES_AND_SECONDS}"))

        if (cells := self._find("played", fits)) is None and (cells := self._find("played", is_clock)) is None:
            if time is not None:
                self._played_until_end(time)
            return
        settings, columns = self._guess.settings, self._guess.columns
        name, why, clock = cells.name, _example(cells), is_clock(cells)
        self._outcome = any_numbers(self._rows[name].str.replace_all(":", "", literal=True))
        if (unit_ms := 1000 if clock else _unit_ms(name)) is None:
            amounts = any_numbers(cells)
            unit_ms = 1 if (amounts.filter(amounts > 0) > 3600).sum() > (amounts > 0).sum() / 2 else 1000
            why += ". CHECK the unit: it is guessed from the size of the numbers"
        if not re.search(_HEARD, folded(name)):
            why += ". CHECK that this is how long it was played, and not the item's length"
        if clock and cells.str.contains(_MINUTES_AND_SECONDS).any():
            why += ". CHECK the unit: 3:20 is read as minutes and seconds"
            columns["played_clock"] = Choice(_minutes_and_seconds(_sql(name)), why)
            settings["seconds_played"] = Choice("played_clock")
        elif unit_ms > 1000:
            columns["played_seconds"] = Choice(f"{_sql(name)} * {unit_ms // 1000}", why)
            settings["seconds_played"] = Choice("played_seconds")
        else:
            settings["ms_played" if unit_ms == 1 else "seconds_played"] = Choice(name, why)
        if time is not None and not clock and "time_format" not in settings and self._is_end(time.name):
            played = _sql(name) if unit_ms == 1 else f"{_sql(name)} * {unit_ms}"
            start = f"CAST({_sql(time.name)} AS BIGINT) - COALESCE({played}, 0)"
            columns["play_start"] = Choice(start, f"{time.name} is when the play ended")
            settings["time"] = Choice("play_start")

    def _played_until_end(self, start: pl.Series) -> None:
        form = _time_format(start)
        if form == "%Y%m%d" or (end := self._find("end", lambda cells: _time_format(cells) == form)) is None:
            return
        key, span = "seconds_played" if form else "ms_played", f"CAST({_sql(end.name)} AS BIGINT)"
        why = f"CHECK that it played all the while from {start.name} to {end.name}"
        self._guess.columns["play_span"] = Choice(f"{span} - CAST({_sql(start.name)} AS BIGINT)", why)
        self._guess.settings[key] = Choice("play_span")
        began, ended = (any_numbers(c).fill_null(dates_ms(c)) for c in self._rows.select(start.name, end.name))
        self._outcome = ended - began

    def _is_slot(self, cells: pl.Series) -> bool:
        """Later slots are played less, if anything. A playhead rises with the listening time."""
        slots = any_numbers(self._rows[cells.name])
        if self._correlation(slots) > _LEAKING / 2 or self._leaks(cells.name):
            why = "it follows the outcome, as a playhead does"
        elif not _mostly(cells.str.contains(r"^\d+([.,]0)?$")) or (slots > _LAST_SLOT).sum() > len(cells) / 100:
            why = f"its values are not whole numbers up to {_LAST_SLOT}"
        else:
            return True
        self._guess.warnings.append(f"{cells.name} is left out: {why}. If it is the slot on the screen, set position.")
        return False

    def _is_context(self, cells: pl.Series) -> bool:
        if leaks := self._leaks(cells.name):
            self._guess.warnings.append(
                f"{cells.name} is left out: it all but gives the outcome away. If it is known before the play, add it"
                " to context."
            )
        return not leaks

    def _leaks(self, name: str) -> bool:
        """Whether its size, its category or its mere presence tells the outcome."""
        if self._outcome is None:
            return False
        cells = self._rows[name]
        kinds = cells if cells.n_unique() <= len(cells) / 10 else is_present(cells)
        ranked = pl.DataFrame({"kind": kinds, "rank": self._outcome.fill_null(0).rank()})
        usual = ranked.select(pl.col("rank").mean().over("kind")).to_series()
        return any(abs(self._correlation(values)) > _LEAKING for values in (any_numbers(cells), usual))

    def _correlation(self, values: pl.Series) -> float:
        """Returns the rank correlation with the outcome. It is NaN where either is constant."""
        if self._outcome is None or len(values) < _FEWEST_ROWS:
            return 0
        both = pl.DataFrame({"values": values, "outcome": self._outcome}).fill_null(0)
        return float(both.select(pl.corr("values", "outcome", method="spearman")).item())

    def _is_end(self, time: str) -> bool:
        return bool({"end", "ended"} & set(_words(time))) or (time == "ts" and self._is_spotify_export())

    def _is_spotify_export(self) -> bool:
        return any(names <= set(self._rows.columns) for names in _SPOTIFY_EXPORTS)

    def _is_empty(self, name: str) -> bool:
        return not is_present(self._rows[name]).any()


def _letters(name: str) -> str:
    return re.sub(r"\W", "", folded(name))


def _words(name: str) -> list[str]:
    """
    >>> _words("msPlayed"), _words("Play time (MS)")
    (['ms', 'played'], ['play', 'time', 'ms'])
    """
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _unit_ms(name: str) -> int | None:
    return next((ms for unit, ms in _UNITS.items() for word in _words(name) if re.fullmatch(unit, word)), None)


def _time_format(cells: pl.Series) -> str | None:
    """Returns the `time_format` of these cells: empty if none is needed, and None if they are not times."""
    counts, seconds = any_numbers(cells), LOOKS_LIKE_SECONDS
    forms = {
        "": dates_ms(cells).is_not_null() | counts.is_between(1000 * seconds.start, 1000 * seconds.stop),
        "%s": counts.is_between(seconds.start, seconds.stop),
        "%Y%m%d": counts.is_between(*PACKED_DATES),
    }
    return next((form for form, fits in forms.items() if _mostly(fits)), None)


def _is_flag(cells: pl.Series) -> bool:
    return any_numbers(cells).is_in([0.0, 1.0]).fill_null(False).all()


def _is_code(cells: pl.Series) -> bool:
    return cells.filter(is_present(cells)).str.contains(r"^-?\d+([.,]0)?$").all()


def _mostly(passed: pl.Series) -> bool:
    return 2 * passed.sum() > len(passed)


def _example(cells: pl.Series) -> str:
    return f"such as {cells[0][:40]}"


def _minutes_and_seconds(column: str) -> str:
    """SQL that makes 3:20 into 200, and leaves any other cell for the reader to take or refuse."""
    minutes, seconds = (f"TRY_CAST(SPLIT_PART({column}, ':', {part}) AS DOUBLE)" for part in (1, 2))
    total = f"COALESCE(CAST({minutes} * 60 + {seconds} AS VARCHAR), {column})"
    return f"CASE WHEN {column} LIKE '%:%:%' THEN {column} ELSE {total} END"


def _sql(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))
