"""How well a column fits a role: points for its name, and points for its cells. None is no fit at all."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

from longplay.files.guessing.columns import Column

CLOSE = 1.0
"""A column within this many points of the best is its rival."""

_ID = "id|ids|identifier|key|hash|uid|uuid|guid|uri|url|idnumber|number|no|code"
_NAME = "name|title|label"
_PEOPLE = "user|listener|viewer|customer|member|subscriber|account|profile|visitor|person"
_THINGS = "item|track|song|recording|video|episode|chapter|content|movie|film|media|asset|article|clip"
_HOMES = "album|release|podcast|show|series|audiobook|book|channel"
"""An item belongs to one of these, but may be played from many playlists."""
_COLLECTIONS = f"playlist|station|product|{_HOMES}"
_CREATORS = "artist|author|creator|performer|uploader|owner"
MAKERS = f".*({_CREATORS}|{_HOMES})({_NAME}|id)?"
HEARD = "(?<!dis)play(?!list|er|head)|listen(?!er)|watch|stream|dwell|(?<!pre)(?<!re)view(?!er)|heard"
_LENGTH = "duration|length|time|len"
_NO_LENGTH = f"count|counter|ratio|rate|speed|pct|percent|percentage|fraction|share|rank|index|is|has|{_ID}"
_OTHER_LENGTH = (
    "since|until|before|after|position|pos|offset|start|started|end|ended|pause|paused|buffer|buffering|seek|load|idle"
    "|ad|ads|avg|average|mean|max|remaining|stay|latency|delay|startup|total|cumulative|to"
)
_OTHER_TIME = (
    "release|birth|upload|publish|updated|modified|received|ingest|insert|load|collector|server|etl|expir|regist|signup"
    "|joined|first|last|offline|export|session|subscri|trial"
)
_END = ".*(end|ended|stop|stopped|finish|finished)(time|timestamp|tstamp|ts|at|date|datetime)?(ms|utc)?"
_FEWEST = 5


class Fit(NamedTuple):
    points: float
    doubts: tuple[str, ...] = ()
    """What speaks against it in the data."""


def user_fit(column: Column) -> Fit | None:
    names = {
        f".*({_CREATORS}).*": 0,
        f"({_PEOPLE})({_ID})?|uid": 5,
        f".*({_PEOPLE})(pseudo)?({_ID})": 4.2,
        f".*({_PEOPLE})(name)?|(login|email)": 3,
        "(device|anonymous|distinct|client)id": 2.5,
    }
    points = _points(column, names)
    # An export of one account may name it after the service.
    if not points and column.is_constant and column.is_named(".+id(entifier|number)?") and not item_fit(column):
        points = 1
    if not points or not (fit := _with_cells(column, points, "user")):
        return None
    gaps = f"{1 - column.filled:.0%} of its cells are empty, and those rows will be dead letters"
    return Fit(fit.points, fit.doubts + (gaps,) * (column.filled < 0.99))


def item_fit(column: Column) -> Fit | None:
    points = _points(
        column,
        {
            f"item({_ID})?|iid": 6,
            f".*({_THINGS})({_ID})|isrc": 5,
            f"{_THINGS}": 4.5,
            f".*({_COLLECTIONS})({_ID})": 4.2,
            f".*({_THINGS})({_NAME})": 3.5,
            f"title|fulltitle|{_COLLECTIONS}": 3,
            f".*({_COLLECTIONS})({_NAME})": 2.2,
        },
    )
    return _with_cells(column, points, "item") if points else None


def is_inside(column: Column, item: Column) -> bool:
    """Whether `item` is a collection, such as a show, and `column` names the things in it."""
    is_collection = item.is_named(f".*({_COLLECTIONS})({_ID}|{_NAME})?")
    is_thing = column.is_named(f"title|fulltitle|.*({_THINGS})({_NAME})")
    return is_collection and is_thing and column.filled > 0.9 and not column.follows_from(item)


def is_title(column: Column) -> bool:
    """Whether it holds names, which two items may share."""
    spaced = 5 * column.present.str.contains(" ", literal=True).sum() > len(column.present)
    return column.is_named(f".*({_NAME})") or (spaced and not column.is_named(f".*({_ID})"))


def time_fit(column: Column) -> Fit | None:
    plain = "(event)?(time|ts|timestamp|tstamp|datetime)(ms|s|utc)?"
    if column.time_format is None:
        counts = column.is_named(plain) and column.mostly(column.numbers >= 0) and not column.is_flag
        return (
            Fit(0, ("its numbers are small, so they are taken to count from the log's own start",)) if counts else None
        )
    points = (
        _points(column, {_END: 2, ".*(shown|impression|start|began).*": 5.5, plain: 4, ".*(time|date|at).*": 3}) or 1
    )
    points -= 3 * bool(re.search(_OTHER_TIME, column.letters))
    whole_days = (column.times_ms % 86_400_000 == 0).all()
    doubts = ("it has only whole days, so a user's plays of one item on one day become one",) * whole_days
    return Fit(points + column.filled * 2 + column.distinct / len(column.cells) - 1.5 * whole_days, doubts)


def is_end(column: Column) -> bool:
    return column.time_format is not None and column.is_named(_END)


def played_fit(column: Column, item: Column | None, span_ms: pl.Series | None) -> Fit | None:
    """`span_ms` is each row's time from its start to its end."""
    heard = re.search(HEARD, column.letters) is not None
    timed = column.unit_ms is not None or column.has_word(_LENGTH) or column.is_named(".*(duration|length|time)")
    if column.has_word(_NO_LENGTH) or column.is_named(".*(count|id|(?<!du)ratio)") or not (heard or timed):
        return None
    if not (column.is_clock or column.mostly(column.numbers.is_between(0, 1e9))) or (column.is_flag and not timed):
        return None
    if column.time_format is not None and not column.unit_ms:
        return None
    bare = column.is_named("(duration|length)?(in)?(ms|millis(econds)?|s|secs?|seconds|mins?|minutes)?")
    other = column.has_word(_OTHER_LENGTH)
    if not (heard or bare):
        return None
    doubts = tuple(_doubts_of_length(column, item, span_ms))
    points = 3 * heard + 1.5 * timed + 0.5 * bool(column.unit_ms) + column.filled - 3.5 * other - 2 * len(doubts)
    return Fit(points, ("its name suggests another span of time",) * other + doubts)


def _doubts_of_length(column: Column, item: Column | None, span_ms: pl.Series | None) -> Iterator[str]:
    lengths_ms = column.lengths_ms.drop_nulls()
    if len(lengths_ms) >= _FEWEST and lengths_ms.quantile(0.9, "higher") <= 1.05 * lengths_ms.quantile(0.1, "lower"):  # type: ignore[operator]
        yield "it is nearly constant"
    elif item and len(item.present) >= item.distinct + _FEWEST and item.distinct > 1 and column.follows_from(item):
        yield f"it is the same in each row of one {item.name}, as an item's length is"
    if column.is_clock and 2 * (lengths_ms > 7_200_000).sum() > len(lengths_ms):
        yield "it is mostly over two hours, as a time of day is"
    if span_ms is not None and 4 * (column.lengths_ms > 1.5 * span_ms + 60_000).sum() > len(lengths_ms):
        yield "it is often far above the time from start to end"


def _points(column: Column, by_name: dict[str, float]) -> float:
    return next((points for pattern, points in by_name.items() if column.is_named(pattern)), 0)


def _with_cells(column: Column, points: float, role: str) -> Fit | None:
    if column.time_format == "" or (column.is_flag and column.present.str.contains("(?i)^(true|false)$").all()):
        return None
    doubts = (f"it has one value, so this is one {role}'s log",) * column.is_constant
    return Fit(points + 3 * column.filled - 2.5 * column.is_constant, doubts)
