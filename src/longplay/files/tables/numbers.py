"""Numbers as people write them: 1234.5, 1,234.5, 1.234,5 and 1 234,5."""

from collections.abc import Callable, Container, Iterable
from functools import partial
from itertools import product

import polars as pl

from longplay.files.tables.table import Found, Table
from longplay.schemas.errors import LongplayError

CLOCK = r"^([0-9]{1,6}):([0-5][0-9]):([0-5][0-9](?:[.,][0-9]+)?)$"
"""A length of time, as in 0:03:20. With one colon it could be in minutes or in hours."""


def _in_any_case(*words: str) -> list[str]:
    return list({"".join(letters) for word in words for letters in product(*zip(word, word.upper(), strict=True))})


_ABSENT = _in_any_case("na", "n/a", "#n/a", "nan", "null", "none", "-", "\\n")
_TRUTHS = {word: number for number, truth in enumerate(["false", "true"]) for word in _in_any_case(truth)}
_GAP = r"[' \x{a0}\x{202f}’]"
_EITHER = r"^[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}$"
"""A thousand times more or less, by which mark is the decimal one."""


def _spelling(mark: str, thousands: str) -> str:
    grouped = rf"[1-9][0-9]{{0,2}}(([{thousands}][0-9]{{3}})+|({_GAP}[0-9]{{3}})+)([{mark}][0-9]+)?"
    return rf"^[-+]?([0-9]+([{mark}][0-9]+)?([eE][-+]?[0-9]+)?|{grouped})$"


_WITH_POINT = _spelling(".", ",")
_WITH_COMMA = _spelling(",", ".")


def is_present(text: pl.Series) -> pl.Series:
    """For a column of numbers or times, where words such as NA mean that there is none."""
    return ~text.is_in(_ABSENT).fill_null(True)


def is_null_word(text: pl.Series) -> pl.Series:
    """True for NA and its like, and false for an empty cell."""
    return text.is_in(_ABSENT).fill_null(False)


def is_truth(text: pl.Series) -> pl.Series:
    return text.is_in(list(_TRUTHS))


def numbers(text: pl.Series) -> pl.Series:
    """Null where the text is no finite number. True is 1, and false 0."""
    values = text.cast(pl.Float64, strict=False)
    if values.null_count() > text.null_count():
        values = values.fill_null(text.replace_strict(_TRUTHS, default=None, return_dtype=pl.Float64))
    finite = values.is_finite()
    return values if finite.all() else values.set(~finite.fill_null(True), None)


def are_integers(text: pl.Series) -> bool:
    """Most columns of numbers are, and then need no slower test."""
    return all(part.cast(pl.Int64, strict=False).null_count() == part.null_count() for part in (text[:8], text))


def any_numbers(text: pl.Series) -> pl.Series:
    """Reads numbers in any spelling, which is only good enough for a guess."""
    return numbers(_plain(text, prefer_comma=False, allow_comma=True))


def clock_ms(text: pl.Series) -> pl.Series:
    hours, minutes, seconds = (text.str.extract(CLOCK, n).str.replace(",", ".").cast(pl.Float64) for n in (1, 2, 3))
    return 1000 * (3600 * hours + 60 * minutes + seconds)


def respelling(
    table: Table, names: Iterable[str], amounts: Container[str | None], semicolons: bool, decimal: str | None
) -> dict[str, Callable[[pl.Series], pl.Series]]:
    """By column, what rewrites a CSV's numbers as in 1234.5. The file's other numbers decide what 1,234 is."""
    surveys = {name: s for name, s in table.survey(names, _tests).items() if 2 * s["number"].count > s["cell"].count}

    def first(test: str) -> tuple[str, Found] | None:
        return next(((name, survey[test]) for name, survey in surveys.items() if survey[test]), None)

    points, commas = (sum(survey[test].count for survey in surveys.values()) for test in ("point", "comma"))
    # Away from semicolons, and from columns that must hold numbers, 1,2 is as likely to be a list.
    no_list = semicolons or any(survey["comma"] for name, survey in surveys.items() if name in amounts)
    if points and not commas and not (semicolons and decimal):
        decimal = "."
    elif no_list and commas and not points:
        decimal = decimal or ","
    ambiguous = (
        first("either") if semicolons else first("either_comma") or (first("comma") if commas > points else None)
    )
    if ambiguous and not decimal:
        name, found = ambiguous
        raise LongplayError(
            f'{found.where}: {name} is "{found.cell}", which can be read in two ways. Set [log] decimal = "," or "."'
            " to say which is the decimal mark, or name the column in [log] categorical or lists."
        )
    odd = [name for name, survey in surveys.items() if survey["odd"] or (decimal == "," and survey["either"])]
    return dict.fromkeys(odd, partial(_plain, prefer_comma=decimal == ",", allow_comma=semicolons or decimal == ","))


def _tests(text: pl.Series) -> dict[str, pl.Series]:
    if are_integers(text):
        return dict.fromkeys(["cell", "number"], text.is_not_null())
    point, comma = (text.str.contains(pattern) for pattern in (_WITH_POINT, _WITH_COMMA))
    if not (point | comma).any():
        return {"cell": is_present(text)}
    either = text.str.contains(_EITHER)
    return {
        "cell": is_present(text),
        "number": point | comma,
        "odd": (point | comma) & text.cast(pl.Float64, strict=False).is_null(),
        "point": point & ~comma,
        "comma": comma & ~point,
        "either": either,
        "either_comma": either & text.str.contains(",", literal=True),
    }


def _plain(text: pl.Series, prefer_comma: bool, allow_comma: bool) -> pl.Series:
    point, comma = (text.str.contains(pattern).fill_null(False) for pattern in (_WITH_POINT, _WITH_COMMA))
    by_comma = text.str.replace_all(rf"\.|{_GAP}", "").str.replace(",", ".", literal=True)
    by_point = text.str.replace_all(rf",|{_GAP}", "")
    return by_comma.zip_with(comma & allow_comma & (~point | prefer_comma), by_point.zip_with(point, text))
