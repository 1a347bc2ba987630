"""A guess at `[log]`, from the names of a table's columns and the cells of its first rows."""

import re
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

import polars as pl

from longplay.schemas.events import LOOKS_LIKE_SECONDS, MAX_SIGNALS
from longplay.streams.logs.files import LogFile
from longplay.streams.logs.tables.header import Wanted, folded
from longplay.streams.logs.tables.numbers import CLOCK, any_numbers, is_present
from longplay.streams.logs.tables.reading import read_chunks
from longplay.streams.logs.tables.table import PLACE
from longplay.streams.logs.tables.times import PACKED_DATES, dates_ms

# Each role's patterns are for folded names, the surest first.
_PEOPLE = "user|listener|viewer|customer|member|subscriber|account|profile|visitor"
_THINGS = "item|track|song|video|content|playlist|episode|movie|media|album|product|article"
_HEARD = "play|listen|watch|stream|dwell|view|heard"
_NAMES = {
    "id": ["impression(id)?", "(event|row|play|stream)?id"],
    "user": [f"({_PEOPLE})(id|key|hash)?|uid", f".*({_PEOPLE})(id|key|hash|name)"],
    "item": [
        *(f".*{thing}(id|uri|key)|{thing}" for thing in _THINGS.split("|")),
        f"iid|isrc|.*({_THINGS})(name|title)|title",
    ],
    "time": [".*(shown|impression|start).*", "(event)?(time|ts|timestamp|datetime)(ms|utc)?", ".*(time|date|at).*"],
    "played": [
        f"(?!.*(count|ratio|pct|percent|id$|^is)).*({_HEARD}).*",
        "(duration|length)?(ms|s|secs?|seconds|minutes)?",
    ],
    "position": ["position|pos|slot|rank"],
    "propensity": [".*propensity.*|pscore|(action|logging)?prob(ability)?"],
    "candidates": ["candidates?(ids|items|list)?"],
}
_SIGNALS = "(is|was|has)?(liked?|saved?|shared?|click(ed)?|follow(ed)?|skip(ped)?|completed?|finished|longview)"
_CONTEXT = (
    "(context|userfeature).*|(user|conn)?(country|age|gender|language|locale|region|plan)|device(type)?|platform|os"
    "|hour(ofday)?|weekday|dayofweek|tab|surface|shuffle|reasonstart"
)
"""Only what is known before a play. A column such as `skipped` would hand every model the answer."""
_SPOTIFY_EXPORTS = {"ts", "ms_played", "spotify_track_uri"}, {"endTime", "msPlayed", "trackName"}
_UNITS = {"ms|msecs?|millis|milliseconds?": 1, "s|secs?|seconds?": 1000, "mins?|minutes?": 60_000}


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

    @property
    def played(self) -> str | None:
        choice = self.settings.get("ms_played") or self.settings.get("seconds_played")
        return str(choice.value) if choice else None

    @property
    def only_signal(self) -> str | None:
        """What stands for success in a log that has no listening time."""
        return self.settings["signals"].value[0] if "signals" in self.settings and not self.played else None


def guess_settings(file: LogFile) -> Guess:
    with closing(read_chunks(file, Wanted(list(file.partition), others=True), 0, lambda *_: None)) as chunks:
        return _Guesser(next(chunks).drop(PLACE)).guess()


class _Guesser:
    def __init__(self, rows: pl.DataFrame) -> None:
        self._rows, self._guess = rows, Guess(len(rows))
        self._left = {cells.name: present for cells in rows if len(present := cells.filter(is_present(cells)))}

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
        self._take("position", lambda cells: _mostly(cells.str.contains(r"^\d+([.,]0)?$")))
        self._take("propensity", lambda cells: _mostly(any_numbers(cells).is_between(0, 1)))
        self._take("candidates")
        signals = self._take_all(_SIGNALS, _is_flag)
        context = self._take_all(_CONTEXT, lambda cells: True)
        codes = [c for c in context if not re.search("age|feature|context", folded(c)) and _is_code(self._rows[c])]
        for key, names, why in (
            ("signals", signals[:MAX_SIGNALS], "what the user did, which a reward may use"),
            ("context", context, "known before the play, so models may use it"),
            ("categorical", codes, "numbers that are codes, not magnitudes"),
        ):
            settings.update({key: Choice(names, why)} if names else {})
        guess.missing = [key for key in ("item", "time") if key not in settings]
        guess.missing += [] if guess.played or signals else ["ms_played"]
        guess.unused = [name for name in self._rows.columns if name in self._left or self._is_empty(name)]
        return guess

    def _named(self, role: str) -> Iterator[pl.Series]:
        for pattern in _NAMES[role]:
            named = [cells for name, cells in self._left.items() if re.fullmatch(pattern, _letters(name))]
            yield from sorted(named, key=lambda cells: -cells.n_unique()) if role == "time" else named

    def _find(self, role: str, fits: Callable[[pl.Series], bool]) -> pl.Series | None:
        found = next(filter(fits, self._named(role)), None)
        return found if found is None else self._left.pop(found.name)

    def _take(self, role: str, fits: Callable[[pl.Series], bool] = lambda cells: True) -> pl.Series | None:
        if (cells := self._find(role, fits)) is not None:
            self._guess.settings[role] = Choice(cells.name, _example(cells))
        return cells

    def _take_all(self, pattern: str, fits: Callable[[pl.Series], bool]) -> list[str]:
        names = [name for name, cells in self._left.items() if re.fullmatch(pattern, _letters(name)) and fits(cells)]
        return [self._left.pop(name).name for name in names]

    def _time(self) -> pl.Series | None:
        settings = self._guess.settings
        if (cells := self._take("time", lambda cells: _time_format(cells) is not None)) is None:
            dated = (cells for cells in self._left.values() if _mostly(dates_ms(cells).is_not_null()))
            if (cells := next(dated, None)) is None:
                return None
            settings["time"] = Choice(self._left.pop(cells.name).name, _example(cells))
        if form := _time_format(cells):
            settings["time_format"] = Choice(form, "seconds since 1970" if form == "%s" else "")
        return cells

    def _played(self, time: pl.Series | None) -> None:
        def fits(cells: pl.Series) -> bool:
            amounts = any_numbers(cells).is_between(0, 1e9).fill_null(False) | cells.str.contains(CLOCK)
            return _mostly(amounts) and (_unit_ms(cells.name) is not None or not _is_flag(cells))

        if (cells := self._find("played", fits)) is None:
            return
        settings, columns = self._guess.settings, self._guess.columns
        name, why, clock = cells.name, _example(cells), _mostly(cells.str.contains(CLOCK))
        if (unit_ms := 1000 if clock else _unit_ms(name)) is None:
            amounts = any_numbers(cells)
            unit_ms = 1 if (amounts.filter(amounts > 0) > 3600).sum() > (amounts > 0).sum() / 2 else 1000
            why += ". CHECK the unit: it is guessed from the size of the numbers"
        if not re.search(_HEARD, folded(name)):
            why += ". CHECK that this is how long it was played, and not the item's length"
        if unit_ms > 1000:
            columns["played_seconds"] = Choice(f"{_sql(name)} * {unit_ms // 1000}", why)
            settings["seconds_played"] = Choice("played_seconds")
        else:
            settings["ms_played" if unit_ms == 1 else "seconds_played"] = Choice(name, why)
        if time is not None and not clock and "time_format" not in settings and self._is_end(time.name):
            played = _sql(name) if unit_ms == 1 else f"{_sql(name)} * {unit_ms}"
            start = f"CAST({_sql(time.name)} AS BIGINT) - COALESCE({played}, 0)"
            columns["play_start"] = Choice(start, f"{time.name} is when the play ended")
            settings["time"] = Choice("play_start")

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
    """Empty where none is needed, and None where these are no times."""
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


def _sql(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))
