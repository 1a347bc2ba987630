"""Writes SQL, and respells the parts of a user's SQL that polars would read in another way than they are meant."""

import re
from collections.abc import Iterable

import polars as pl

from longplay.files.tables.times import ZONED, dates_ms

QUOTED = r"""'[^']*'|"[^"]*\""""
_ZONE = r"\bat\s+time\s+zone\s*'[^']*'"
_LOCAL_TIME = r"'\d{4}-\d\d-\d\d(?:[ T][\d:.]+)?'(?:\s*::\s*timestamp|\s+as\s+timestamp)?[\s)]*"


def quoted_name(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))


def is_not_among(column: str, words: Iterable[str]) -> str:
    """Returns SQL that keeps the rows whose cell is neither empty nor one of `words`, whatever its column's type.

    >>> print(is_not_among(quoted_name("user id"), ["NULL", "NA"]))
    CAST("user id" AS VARCHAR) NOT IN ('NULL', 'NA')
    """
    listed = ", ".join(f"'{word}'" for word in words)
    return f"CAST({column} AS VARCHAR) NOT IN ({listed})"


def columns_in(sql: str) -> list[str]:
    """Returns the names of the columns that an expression uses."""
    # Polars cannot parse AT TIME ZONE until it knows the types.
    plain = re.sub(f"(?i)({QUOTED})|{_ZONE}", r"\1", with_names_quoted(sql))
    return list(dict.fromkeys(pl.sql_expr(plain).meta.root_names()))


def with_names_quoted(sql: str) -> str:
    """Quotes `user` and names such as `item.genre`, which here are names of columns.

    To SQL a bare `user` is a function, and `item.genre` has a table's name.
    """

    def quoted(found: re.Match[str]) -> str:
        return quoted_name(found[1].replace('"', "")) if found[1] else found[0]

    name = r"""\b((?:user|item)s?\.(?:\w+|"[^"]*")|user\b)"""
    return re.sub(f"(?i){QUOTED}|{name}", quoted, sql)


def with_literals_in_utc(sql: str) -> str:
    """Writes each time that has an offset in UTC, as the columns are. Polars would drop the offset.

    >>> print(with_literals_in_utc("ts < '2026-03-01T20:00-08:00'"))
    ts < '2026-03-02 04:00:00.000+00:00'
    """

    def in_utc(found: re.Match[str]) -> str:
        text = pl.Series([found[0][1:-1].strip()])
        if found[0][0] != "'" or not text.str.contains(rf"^\d{{4}}.*{ZONED}").item():
            return found[0]
        time = dates_ms(text).cast(pl.Datetime("ms", "UTC")).cast(pl.String).item()
        return f"'{time}'" if time else found[0]

    return re.sub(QUOTED, in_utc, sql)


def with_zones_from_utc(sql: str) -> str:
    """Makes `AT TIME ZONE` give a zone's clock time. Polars would take a time in UTC for that zone's already.

    A literal with no offset is local, and two conversions in a row say for themselves where they start.

    >>> print(with_zones_from_utc("ts AT TIME ZONE 'Asia/Tokyo'"))
    ts ::TIMESTAMPTZ AT TIME ZONE 'Asia/Tokyo'
    """

    def from_utc(found: re.Match[str]) -> str:
        is_kept = not found["zone"] or found["local"] or found["more"] or found["zone"].upper().endswith("'UTC'")
        return found[0] if is_kept else f"::TIMESTAMPTZ {found[0]}"

    conversion = rf"(?P<local>{_LOCAL_TIME})?(?P<zone>{_ZONE})(?P<more>(?:[\s)]*{_ZONE})*)"
    return re.sub(f"(?i){conversion}|{QUOTED}", from_utc, sql)
