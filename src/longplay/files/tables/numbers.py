"""Reads numbers as people write them: 1234.5, 1,234.5, 1.234,5 and 1 234,5."""

from collections.abc import Callable, Container, Iterable
from functools import partial
from itertools import product

import polars as pl

from longplay.files.tables.table import Survey, Table
from longplay.schemas.errors import LongplayError

CLOCK = r"^([0-9]{1,6}):([0-5][0-9]):([0-5][0-9](?:[.,][0-9]+)?)$"
"""A length of time, as in 0:03:20. With one colon it could be in minutes or in hours."""


def _in_any_case(*words: str) -> list[str]:
    """Returns every spelling of the words in small and capital letters."""
    spellings: set[str] = set()
    for word in words:
        cases = zip(word, word.upper(), strict=True)
        spellings.update("".join(letters) for letters in product(*cases))
    return list(spellings)


_ABSENT = _in_any_case("na", "n/a", "#n/a", "nan", "null", "none", "-", "\\n")
_TRUTHS = dict.fromkeys(_in_any_case("false"), 0) | dict.fromkeys(_in_any_case("true"), 1)
_GAP = r"[' \x{a0}\x{202f}’]"
_EITHER = r"^[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}$"
"""A number such as 1,234, which is a thousand times more or less, by which mark is the decimal one."""


def _spelling(mark: str, thousands: str) -> str:
    """Returns the pattern of a number that has this decimal mark, and may have this separator of thousands."""
    grouped = rf"[1-9][0-9]{{0,2}}(([{thousands}][0-9]{{3}})+|({_GAP}[0-9]{{3}})+)([{mark}][0-9]+)?"
    return rf"^[-+]?([0-9]+([{mark}][0-9]+)?([eE][-+]?[0-9]+)?|{grouped})$"


_WITH_POINT = _spelling(".", ",")
_WITH_COMMA = _spelling(",", ".")


def is_present(text: pl.Series) -> pl.Series:
    """Returns which cells of a column of numbers or times have a value. Words such as NA mean that there is none."""
    return ~text.is_in(_ABSENT).fill_null(True)


def is_null_word(text: pl.Series) -> pl.Series:
    """Returns which cells are NA or a word like it. An empty cell is not."""
    return text.is_in(_ABSENT).fill_null(False)


def is_truth(text: pl.Series) -> pl.Series:
    return text.is_in(list(_TRUTHS))


def numbers(text: pl.Series) -> pl.Series:
    """Returns the cells as floats, with null where the text is no finite number. True is 1, and false 0."""
    values = text.cast(pl.Float64, strict=False)
    if values.null_count() > text.null_count():
        values = values.fill_null(text.replace_strict(_TRUTHS, default=None, return_dtype=pl.Float64))
    finite = values.is_finite()
    return values if finite.all() else values.set(~finite.fill_null(True), None)


def are_integers(text: pl.Series) -> bool:
    """Returns whether all cells are integers or empty. Most columns of numbers are, and then need no slower test."""
    # The first few cells settle it for most other columns.
    return all(part.cast(pl.Int64, strict=False).null_count() == part.null_count() for part in (text[:8], text))


def any_numbers(text: pl.Series) -> pl.Series:
    """Reads numbers in any spelling, which is only good enough for a guess."""
    return numbers(_plain(text, prefer_comma=False, allow_comma=True))


def clock_ms(text: pl.Series) -> pl.Series:
    """Returns lengths of time such as 0:03:20 in milliseconds, with null for any other cell."""

    def part(group: int) -> pl.Series:
        return text.str.extract(CLOCK, group).str.replace(",", ".").cast(pl.Float64)

    hours = part(1)
    minutes = part(2)
    seconds = part(3)
    return 1000 * (3600 * hours + 60 * minutes + seconds)


def respelling(
    table: Table, names: Iterable[str], amounts: Container[str | None], semicolons: bool, decimal: str | None
) -> dict[str, Callable[[pl.Series], pl.Series]]:
    """Returns, for each column of a CSV that needs it, a function that rewrites its numbers as in 1234.5."""
    surveys = table.survey(names, _tests)
    numeric = {name: survey for name, survey in surveys.items() if 2 * survey["number"].count > survey["cell"].count}
    has_comma = _decimal_mark(numeric, amounts, semicolons, decimal) == ","
    odd = [name for name, survey in numeric.items() if survey["odd"] or (has_comma and survey["either"])]
    return dict.fromkeys(odd, partial(_plain, prefer_comma=has_comma, allow_comma=semicolons or has_comma))


def _decimal_mark(
    surveys: dict[str, Survey], amounts: Container[str | None], semicolons: bool, setting: str | None
) -> str | None:
    """Returns the decimal mark that a file's numbers show, or that the settings give, or None if none is needed.

    The file's other numbers decide what 1,234 is. If they do not, it raises an error.
    """
    points = sum(survey["point"].count for survey in surveys.values())
    commas = sum(survey["comma"].count for survey in surveys.values())
    if points and not commas and not (semicolons and setting):
        return "."
    if setting:
        return setting
    # Away from semicolons, and from columns that must hold numbers, 1,2 is as likely to be a list.
    no_list = semicolons or any(survey["comma"] for name, survey in surveys.items() if name in amounts)
    if no_list and commas and not points:
        return ","
    if semicolons:
        _refuse_ambiguous(surveys, "either")
    else:
        _refuse_ambiguous(surveys, "either_comma")
        if commas > points:
            _refuse_ambiguous(surveys, "comma")
    return None


def _refuse_ambiguous(surveys: dict[str, Survey], test: str) -> None:
    """Raises an error for the first cell that has passed a test, if any has."""
    for name, survey in surveys.items():
        if found := survey[test]:
            raise LongplayError(
                f'{found.where}: {name} is "{found.cell}", which can be read in two ways. Set [log] decimal = "," or'
                ' "." to say which is the decimal mark, or name the column in [log] categorical or lists.'
            )


def _tests(text: pl.Series) -> dict[str, pl.Series]:
    if are_integers(text):
        return dict.fromkeys(["cell", "number"], text.is_not_null())
    if not text.str.contains("^[-+]?[0-9]").any():
        return {"cell": is_present(text)}
    point = text.str.contains(_WITH_POINT)
    comma = text.str.contains(_WITH_COMMA)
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
    """Rewrites numbers as in 1234.5, and leaves other cells alone. `prefer_comma` decides those that fit both marks."""
    point = text.str.contains(_WITH_POINT).fill_null(False)
    comma = text.str.contains(_WITH_COMMA).fill_null(False)
    by_comma = text.str.replace_all(rf"\.|{_GAP}", "").str.replace(",", ".", literal=True)
    by_point = text.str.replace_all(rf",|{_GAP}", "")
    return by_comma.zip_with(comma & allow_comma & (~point | prefer_comma), by_point.zip_with(point, text))
