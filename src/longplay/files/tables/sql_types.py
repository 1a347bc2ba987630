"""Decides the type that a table's column has in SQL, from all of its cells."""

import json
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import polars as pl

from longplay.config.log_settings import LogSettings
from longplay.files.tables.features import is_named, members
from longplay.files.tables.numbers import CLOCK, is_present, is_truth, numbers
from longplay.files.tables.table import PLACE, Table
from longplay.files.tables.times import ZONED, date_reader, dates_ms

CLOCK_TEXT = "text, which CAST(… AS TIME) makes comparable"
LIST = "a list"
_MEMBER = r'"[^"\\]*"|-?[0-9][0-9.e+-]*|true|false|null'
_PLAIN_LIST = rf"^\[(({_MEMBER})(, ?({_MEMBER}))*)?\]$"
"""A list in JSON whose members can be cut out as they stand. Most lists of JSON and Parquet come so."""


class Typing(NamedTuple):
    """The type that a column has in SQL."""

    kind: str
    """The type in the words that messages use, such as "a number"."""
    convert: Callable[[pl.Series], pl.Series]
    """A function from the column's text to values of the type."""
    has_zone: bool = False
    """Whether it holds times that say which zone they are in."""


def typing_of(table: Table, name: str, log: LogSettings, is_label: bool, splits_lists: bool) -> Typing:
    """Returns the type of most of a column's cells. A column of labels is text unless all its cells agree.

    Without `splits_lists` a list stays its text, which takes far less time.
    """
    is_declared = name == log.candidate_column or is_named(name, log.lists + log.vectors)
    if not (is_declared or _holds_lists(table, name)):
        return _plain_typing(table, name, log.time_format, is_label)
    if not splits_lists:
        return Typing(LIST, lambda text: text)
    chunks = (pl.DataFrame([lists_in(chunk.get_column(name)), chunk[PLACE]]) for chunk in table)
    of_members = table.followed_by(_one_member_a_row(chunk) for chunk in chunks)
    return Typing(LIST, partial(_typed_lists, _plain_typing(of_members, "member", log.time_format, is_label=True)))


def lists_in(text: pl.Series) -> pl.Series:
    """Returns the `members` of each cell as text.

    >>> lists_in(pl.Series(['[7, null, "a"]', "a|b", "[]", None])).to_list()
    [['7', None, 'a'], ['a', 'b'], [], None]
    """
    member = pl.element()
    unquoted = pl.when(member != "null").then(member.str.strip_chars('"'))
    lists = text.str.extract_all(_MEMBER).list.eval(unquoted)
    is_other = is_present(text) & ~text.str.contains(_PLAIN_LIST).fill_null(True)
    if is_other.any():
        cells = text.filter(is_other).unique()
        listed = [[each if isinstance(each, str) else json.dumps(each) for each in members(cell)] for cell in cells]
        rows = text.replace_strict(cells, pl.int_range(len(cells), eager=True), default=None)
        lists = pl.Series(listed, dtype=lists.dtype).gather(rows).zip_with(is_other, lists)
    return pl.select(pl.when(is_present(text)).then(lists).alias(text.name)).to_series()


def _holds_lists(table: Table, name: str) -> bool:
    """Returns whether a column has cells, and all are in square brackets."""
    has_any = False
    for text in table.column(name):
        is_list = text.str.starts_with("[") & text.str.ends_with("]")
        if (is_present(text) & ~is_list).any():
            return False
        has_any |= is_list.any()
    return has_any


def _one_member_a_row(chunk: pl.DataFrame) -> pl.DataFrame:
    return chunk.select(PLACE, member=pl.first()).explode("member", empty_as_null=False, keep_nulls=False)


def _typed_lists(member: Typing, text: pl.Series) -> pl.Series:
    lists = lists_in(text)
    if member.kind == "empty":
        return lists
    sizes = lists.list.len().fill_null(0).cast(pl.Int64)
    values = member.convert(lists.explode(empty_as_null=False, keep_nulls=False))
    rows = pl.DataFrame({"stop": sizes.cum_sum(), "size": sizes})
    own = pl.lit(values).implode().list.slice(pl.col("stop") - pl.col("size"), pl.col("size"))
    return rows.select(pl.when(lists.is_not_null()).then(own)).to_series()


def _plain_typing(table: Table, name: str, time_format: str | None, is_label: bool) -> Typing:
    survey = table.survey([name], _tests)[name]
    cells = survey["cell"].count

    def fits(count: int) -> bool:
        return count > 0 and (count == cells if is_label else 2 * count > cells)

    if not survey["any"]:
        return Typing("empty", lambda text: pl.repeat(None, len(text), eager=True))
    if fits(survey["truth"].count):
        return Typing("true or false", lambda text: numbers(text).cast(pl.Boolean))
    if fits(survey["number"].count) and not survey["code"]:
        kind = pl.Int64 if survey["integer"].count == survey["number"].count else pl.Float64
        return Typing("a number", lambda text: text.set(~is_present(text), None).cast(kind, strict=False))
    if survey["date"] or time_format:
        read = date_reader(table, name, time_format)
        times = table.survey([name], lambda text: {"date": read(text).is_not_null(), "zone": text.str.contains(ZONED)})
        if fits(times[name]["date"].count):
            return Typing("a time", lambda text: read(text).cast(pl.Datetime("ms")), bool(times[name]["zone"]))
    return Typing(CLOCK_TEXT if fits(survey["clock"].count) else "text", lambda text: text)


def _tests(text: pl.Series) -> dict[str, pl.Series]:
    integer = text.cast(pl.Int64, strict=False).is_not_null()
    return {
        "any": text.is_not_null(),
        "cell": is_present(text),
        "truth": is_truth(text),
        "number": text.cast(pl.Float64, strict=False).is_not_nan(),
        "integer": integer,
        "code": text.str.contains(r"^0\d+$|^\d{19,}$") & (text.str.starts_with("0") | ~integer),
        "date": dates_ms(text).is_not_null(),
        "clock": text.str.contains(CLOCK),
    }
