"""Scores how well a column fits a role, with points for its name and for its cells. None is no fit at all."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

from longplay.guessing.columns import Column
from longplay.guessing.names import COLLECTIONS, CREATORS, ID, ITEMS, OTHER_PLAY, PARENTS, PEOPLE

CLOSE = 1.0
"""A column within this many points of the best is its rival."""
_IN_PART = 3.2
"""The points of a name that has a user's or an item's among other words."""
ONLY_IN_PART = "only a part of its name says so"

_NAME = "name|title|label"
MAKERS = f".*({CREATORS}|{PARENTS})({_NAME}|id)?"
PLAYBACK = "(?<!dis)play(?!list|er|head)|listen(?!er)|watch|stream|dwell|(?<!pre)(?<!re)view(?!er)|heard"
_AMOUNT = "is|has|n|num|number|count|total|per|of|in"
_LENGTH = "duration|length|time|len"
_NO_LENGTH = f"count|counter|ratio|rate|speed|pct|percent|percentage|fraction|share|rank|index|is|has|{ID}"
_OTHER_LENGTH = (
    "since|until|before|after|position|pos|offset|start|started|end|ended|pause|paused|buffer|buffering|seek|load|idle"
    "|ad|ads|avg|average|mean|max|remaining|stay|latency|delay|startup|to|median|lifetime|daily"
    f"|weekly|monthly|predicted|pred|prediction|expected|estimated|est|{OTHER_PLAY}"
)
_SUM = "total|cumulative|session"
_OTHER_TIME = (
    "release|birth|upload|publish|updated|modified|received|ingest|insert|load|collector|server|etl|expir|regist|signup"
    "|joined|first|last|offline|export|session|subscri|trial"
)
_END = ".*(end|ended|stop|stopped|finish|finished)(time|timestamp|tstamp|ts|at|date|datetime)?(ms|utc)?"
PLAIN_TIME = "(event)?(time|ts|timestamp|tstamp|datetime)(ms|s|utc)?"
_TIME_OF_DAY = r"(?i)^([01]?\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d+)?)?\s*([ap]m)?$"
_FEWEST_ROWS = 5


class Fit(NamedTuple):
    points: float
    doubts: tuple[str, ...] = ()
    """The reasons against the column, as the user is to read them."""
    withheld: float = 0
    """The points that the column lacks, and that later rows might give it."""


def user_fit(column: Column) -> Fit | None:
    names = {
        f".*({CREATORS}).*": 0,
        f"({PEOPLE})({ID})?|uid": 5,
        f".*({PEOPLE})(pseudo)?({ID})": 4.2,
        f".*({PEOPLE})(name)?|(login|email)": 3,
        "(device|anonymous|distinct|client)id": 2.5,
    }
    points = _points(column, names)
    if not (points or column.has_word(CREATORS)) and column.holds(f"({PEOPLE})({ID})|uid"):
        points = _IN_PART
    # An export of one account may name it after the service.
    if not points and column.is_constant and column.is_named(".+id(entifier|number)?") and not item_fit(column):
        points = 1
    if not points:
        return None
    fit = _with_cells(column, points, "user")
    if fit and column.filled < 0.99:
        gaps = f"{1 - column.filled:.0%} of its cells are empty, and those rows will not be used"
        return fit._replace(doubts=(*fit.doubts, gaps))
    return fit


def item_fit(column: Column) -> Fit | None:
    points = _points(
        column,
        {
            f"item({ID})?|iid": 6,
            f".*({ITEMS})({ID})|isrc": 5,
            f"{ITEMS}": 4.5,
            f".*({COLLECTIONS})({ID})": 4.2,
            f".*({ITEMS})({_NAME})": 3.5,
            f"title|fulltitle|{COLLECTIONS}": 3,
            f".*({COLLECTIONS})({_NAME})": 2.2,
        },
    )
    if not points and (column.holds(f"({ITEMS})({ID})|iid") or column.ends_in(f"({ITEMS})s?")):
        points = 0 if column.is_flag or column.has_word(_AMOUNT) else _IN_PART
    return _with_cells(column, points, "item") if points else None


def is_inside(column: Column, item: Column) -> bool:
    """Returns whether `item` is a collection, such as a show, and `column` names the things in it."""
    is_collection = item.is_named(f".*({COLLECTIONS})({ID}|{_NAME})?")
    is_thing = column.is_named(f"title|fulltitle|.*({ITEMS})({_NAME})")
    return is_collection and is_thing and column.filled > 0.9 and not column.follows_from(item)


def is_title(column: Column) -> bool:
    """Returns whether a column holds names, which two items may share."""
    spaced = 5 * column.present.str.contains(" ", literal=True).sum() > len(column.present)
    return column.is_named(f".*({_NAME})") or (spaced and not column.is_named(f".*({ID})"))


def time_fit(column: Column) -> Fit | None:
    if column.time_format is None:
        if column.has_day_numbers and column.has_word("time|timestamp|datetime|date|day|ts|at|on|when|start|started"):
            is_a_length = column.unit_ms or (column.has_word("time") and re.search(PLAYBACK, column.letters))
            return None if is_a_length else Fit(0)
        if column.is_named(PLAIN_TIME) and column.mostly(column.numbers >= 0) and not column.is_flag:
            return Fit(0, doubts=("its numbers are small, so they are taken to count from the log's own start",))
        return None
    names = {_END: 2, ".*(shown|impression|start|began).*": 5.5, PLAIN_TIME: 4, ".*(time|date|at).*": 3}
    points = _points(column, names) or 1
    if re.search(_OTHER_TIME, column.letters):
        points -= 3
    points += column.filled * 2
    points += column.distinct / len(column.cells)
    if column.has_whole_days:
        doubt = "it has only whole days, so a user's plays of one item on one day become one"
        return Fit(points - 1.5, doubts=(doubt,))
    return Fit(points)


def is_time_of_day(column: Column) -> bool:
    is_named = column.is_named("(event|start|local)?(time(ofday)?|hour|clock)(utc|local)?")
    return is_named and column.mostly(column.cells.str.contains(_TIME_OF_DAY))


def is_end(column: Column) -> bool:
    return column.time_format is not None and column.is_named(_END)


def played_fit(
    column: Column, item: Column | None, user: Column | None, span_ms: pl.Series | None, is_total: bool = False
) -> Fit | None:
    """Scores a column as the listening time. `span_ms` is each row's time from its start to its end.

    `is_total` says that it rises through the rows of each play, so that being a total does not speak against it.
    """
    names_playback = re.search(PLAYBACK, column.letters) is not None
    names_length = column.unit_ms is not None or column.has_word(_LENGTH) or column.is_named(".*(duration|length|time)")
    if not (names_playback or names_length):
        return None
    if column.has_word(_NO_LENGTH) or column.is_named(".*(count|id|(?<!du)ratio)"):
        return None
    longest = 1e9 / min(column.unit_ms or 1, 1)
    if not (column.is_clock or column.mostly(column.numbers.is_between(0, longest))):
        return None
    if column.is_flag and not names_length:
        return None
    if column.time_format is not None and not column.unit_ms:
        return None
    is_bare = column.is_named("(duration|length|elapsed)?(in)?(ms|millis(econds)?|s|secs?|seconds|mins?|minutes)?")
    if not (names_playback or is_bare):
        return None

    points = 0.0
    if names_playback:
        points += 3
    if names_length:
        points += 1.5
    if column.unit_ms:
        points += 0.5
    points += column.filled
    doubts_of_name = []
    if column.has_word(_OTHER_LENGTH) or (column.has_word(_SUM) and not is_total):
        points -= 3.5
        doubts_of_name.append("its name suggests another span of time")
    doubts_of_cells = [] if is_total else list(_doubts_of_length(column, item, user, span_ms))
    points -= 2 * len(doubts_of_cells)
    return Fit(points, doubts=(*doubts_of_name, *doubts_of_cells))


def _doubts_of_length(
    column: Column, item: Column | None, user: Column | None, span_ms: pl.Series | None
) -> Iterator[str]:
    """Yields the reasons that a column's cells give against taking it for the listening time."""
    lengths_ms = column.lengths_ms.drop_nulls()
    if _is_nearly_constant(lengths_ms):
        yield "it is nearly constant"
    elif item and _is_fixed_for(column, item):
        yield f"it is the same in each row of one {item.name}, as an item's length is"
    elif user and _is_fixed_for(column, user):
        yield f"it is the same in each row of one {user.name}, as a user's total is"
    elif _keeps_one_direction(column, user):
        yield "it goes one way from row to row, as a running total does"
    if column.is_clock and 2 * (lengths_ms > 7_200_000).sum() > len(lengths_ms):
        yield "it is mostly over two hours, as a time of day is"
    if span_ms is not None and 4 * (column.lengths_ms > 1.5 * span_ms + 60_000).sum() > len(lengths_ms):
        yield "it is often far above the time from start to end"


def _is_nearly_constant(values: pl.Series) -> bool:
    if len(values) < _FEWEST_ROWS:
        return False
    return values.quantile(0.9, "higher") <= 1.05 * values.quantile(0.1, "lower")  # type: ignore[operator]


def _is_fixed_for(column: Column, key: Column) -> bool:
    return len(key.present) >= key.distinct + _FEWEST_ROWS and key.distinct > 1 and column.follows_from(key)


def _keeps_one_direction(column: Column, user: Column | None) -> bool:
    """Returns whether a column mostly rises, or mostly falls, through each user's rows.

    A total may start again now and then, and the file may have its latest rows first.
    """
    rows = pl.DataFrame({"length": column.lengths_ms, "user": user.cells if user else ""})
    steps = rows.select(pl.col("length").diff().over("user")).to_series()
    rises = (steps > 0).sum()
    falls = (steps < 0).sum()
    return max(rises, falls) >= 3 * min(rises, falls) + 2 * _FEWEST_ROWS


def _points(column: Column, by_name: dict[str, float]) -> float:
    """Returns the points of the first pattern that matches the column's name, or 0."""
    return next((points for pattern, points in by_name.items() if column.is_named(pattern)), 0)


def _with_cells(column: Column, points: float, role: str) -> Fit | None:
    """Scores a column of users or of items, given the points for its name."""
    if column.time_format == "" or (column.is_flag and column.present.str.contains("(?i)^(true|false)$").all()):
        return None
    doubts = [ONLY_IN_PART] if points == _IN_PART else []
    points += 3 * column.filled
    withheld = 0.0
    if column.is_constant:
        withheld = 2.5
        doubts.append(f"it has one value, so this is one {role}'s log")
    if column.has_word(OTHER_PLAY):
        points -= 3
        doubts.append(f"its name suggests another {role} than the row's own")
    return Fit(points - withheld, doubts=tuple(doubts), withheld=withheld)
