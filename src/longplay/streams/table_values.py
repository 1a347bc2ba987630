"""What the text in a table's cells means: numbers, times, ids and features."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import polars as pl

from longplay.schemas.errors import LongplayError
from longplay.schemas.log_settings import LogSettings
from longplay.streams.table_files import LINE, read_text_table

_ABSENT = ["na", "n/a", "#n/a", "nan", "null", "none", "-"]
_TIME_FORMATS = "%Y-%m-%dT%H:%M:%S%.f%#z", "%Y-%m-%dT%H:%M:%S%.f", "%Y-%m-%dT%H:%M%#z", "%Y-%m-%dT%H:%M", "%Y-%m-%d"
_LOCAL_NUMBER = r"^[-+]?[\d.,' \x{a0}\x{202f}]*\d\s?%?$"


def is_absent(text: pl.Series) -> pl.Series:
    return text.is_null() | text.str.to_lowercase().is_in(_ABSENT)


def numbers(text: pl.Series) -> pl.Series:
    """Null where the text is no finite number. True is 1, and false 0."""
    values = text.str.to_lowercase().replace({"true": "1", "false": "0"}).cast(pl.Float64, strict=False)
    return values.set(~values.is_finite().fill_null(True), None)


def dates_ms(text: pl.Series) -> pl.Series:
    """Null where the text is not ISO 8601. Other spellings are refused, since 01/02/2026 is two dates."""
    iso = text.str.replace(r" ?UTC$", "Z").str.replace(r"^(\d{4}-\d\d-\d\d) ", "${1}T")
    iso = iso.set(~iso.str.contains(r"^\d{4}-\d\d-\d\d").fill_null(True), None)
    parsed = (iso.str.to_datetime(form, strict=False, time_zone="UTC", time_unit="ms") for form in _TIME_FORMATS)
    return pl.select(pl.coalesce(*parsed).dt.epoch("ms")).to_series()


def labels(text: pl.Series) -> pl.Series:
    """Ids or categories. A column of integers that has gaps is often exported as floats, and 7.0 is then 7."""
    return text.str.strip_suffix(".0") if text.str.contains(r"^-?\d+\.0$").all() else text


def features(frame: pl.DataFrame, names: Sequence[str], settings: LogSettings, paths: Sequence[Path]) -> pl.DataFrame:
    """These columns, each as magnitudes, categories or lists. `paths` has each row's file, for messages."""
    columns = [frame[LINE]]
    for name in names:
        text = frame[name]
        if _named(name, settings.lists):
            members = text.str.split(",").list.eval(pl.element().str.strip_chars())
            columns.append(members.list.filter(pl.element() != ""))
        elif _named(name, settings.categorical):
            columns.append(labels(text))
        else:
            columns.append(_magnitudes_or_categories(text, frame[LINE], paths))
    return pl.DataFrame(columns)


def feature_rows(frame: pl.DataFrame) -> Iterator[dict[str, object]]:
    for row in frame.iter_rows(named=True):
        yield {name: value for name, value in row.items() if value is not None and name != LINE}


def read_feature_table(path: Path, key: str, settings: LogSettings) -> tuple[pl.Series, pl.DataFrame]:
    """The ids in the column `key`, and all other columns as their features."""
    frame, ragged = read_text_table(path, [key], others=True)
    for line, problem, _ in ragged:
        raise LongplayError(f"{path}, line {line}: {problem}")
    ids = labels(frame[key])
    for row in (ids.is_null() | ~ids.is_first_distinct()).arg_true():
        problem = "is empty" if ids[row] is None else f'"{ids[row]}" is there for the second time'
        raise LongplayError(f"{path}, line {frame[LINE][row]}: {key} {problem}. Keep one row for each.")
    names = [name for name in frame.columns if name not in (key, LINE)]
    return ids, features(frame, names, settings, [path] * len(frame))


def _named(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name.casefold(), p.casefold()) or name.casefold() == p.casefold() for p in patterns)


def _magnitudes_or_categories(text: pl.Series, lines: pl.Series, paths: Sequence[Path]) -> pl.Series:
    values, present = text.cast(pl.Float64, strict=False), ~is_absent(text)
    strays = present & values.is_null()
    if not strays.any():
        return values.set(~values.is_finite().fill_null(True), None)
    # One "n.a." or a decimal comma must not quietly turn a magnitude into thousands of categories.
    if 10 * strays.sum() <= present.sum() or text.filter(present).str.contains(_LOCAL_NUMBER).all():
        row = strays.arg_true()[0]
        raise LongplayError(
            f'{paths[row]}, line {lines[row]}: {text.name} is "{text[row]}", in what looks like a column of numbers.'
            " Write numbers as in 1234.5, or name the column in [log] categorical or lists."
        )
    lower = text.str.to_lowercase()
    return lower if lower.is_in(["true", "false"]).all() else text
