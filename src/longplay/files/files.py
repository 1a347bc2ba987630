"""The files that a path stands for, and the format of each."""

import codecs
import csv
import gzip
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast
from urllib.parse import unquote

from longplay.schemas.errors import LongplayError

_LOG_SUFFIXES = ".csv", ".tsv", ".parquet", ".json", ".jsonl", ".ndjson"
SEPARATORS = "\t;|,"
_START_BYTES = 2**16
_MARKDOWN = re.compile(r"#+ .*|\|.*\|")
"""A heading, or a row of a table, in a text for people."""
_CURES = {
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "is a workbook. Save its sheet as CSV in UTF-8."),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z", ".bz2", ".xz", ".zst"), "is packed, and not by gzip. Unpack it."),
}


class Format(Enum):
    CSV = auto()
    PARQUET = auto()
    JSON_ARRAY = auto()
    """An array of objects, or objects of many lines each, one after another, as jq writes them."""
    JSON_LINES = auto()
    FRAME = auto()
    TEXT = auto()
    """Text of which neither the name nor the start says more."""


class LogFile(NamedTuple):
    path: Path
    format: Format
    partition: dict[str, str]
    """The columns that the names of its folders give, as in `day=2026-03-01`."""
    frame: Any = None
    """A polars frame that stands for the file. `path` is then what messages call it."""


def files_in(path: Path | LogFile) -> list[LogFile]:
    """Returns the file at a path, or the log's files in a folder and the folders below it."""
    if isinstance(path, LogFile):
        return [path]
    if not path.is_dir():
        return [LogFile(path=path, format=_format(path), partition={})]
    if (path / "_delta_log").is_dir():
        raise LongplayError(f"{path} is a Delta table, whose files hold deleted rows too. Export it as Parquet.")
    files = []
    for file in sorted(path.rglob("*")):
        parts = file.relative_to(path).parts
        # Spark and Hadoop keep their own notes under such names.
        if any(part[0] in "._" for part in parts):
            continue
        if file.is_dir():
            if file.is_symlink():  # which rglob does not enter
                raise LongplayError(f"{file} is a link to a folder. Move it away, and name that folder as a log too.")
            continue
        if file.name == "dead-letters.jsonl":
            raise LongplayError(f"{file.parent} holds the results of a backtest. Move them out of the log's folder.")
        if _suffix(file) in _LOG_SUFFIXES or (not _suffix(file) and not _is_note(file)):
            files.append(LogFile(path=file, format=_format(file), partition=_hive_partition(parts[:-1])))
        elif _is_part_of_a_log(file):
            cure = _CURES.get(_suffix(file), f"does not end in {', '.join(_LOG_SUFFIXES)}. Rename it, or move it away.")
            raise LongplayError(f"{file} {cure}")
    if not files:
        raise LongplayError(f"{path} is a folder with no {', '.join(_LOG_SUFFIXES)} file in it. Check the path.")
    return files


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """Opens the file for reading bytes, and decompresses it if it is gzipped."""
    try:
        with gzip.open(path) if is_gzipped(path) else path.open("rb", 2**18) as file:
            yield cast(BinaryIO, file)
    except UnicodeDecodeError:
        form = "CSV in UTF-8" if _suffix(path) in (".csv", ".tsv") else "UTF-8"
        raise LongplayError(f"{path} is not UTF-8 text. Save it as {form}.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise LongplayError(f"{path} cannot be unpacked: {error}. Copy it again, or check its name.") from None


def _hive_partition(folders: Iterable[str]) -> dict[str, str]:
    """Returns the columns that folders with names such as `day=2026-03-01` give."""
    pairs = [unquote(folder).split("=", 1) for folder in folders if "=" in folder]
    return {name: value.replace("__HIVE_DEFAULT_PARTITION__", "") for name, value in pairs}


def _is_part_of_a_log(path: Path) -> bool:
    """Returns whether a file is named like plays.csv.zst or events.jsonl.1. Skipping it would lose rows silently."""
    last = _suffix(path)
    named = any(re.search(rf"{re.escape(suffix)}[._-]", path.name.lower()) for suffix in _LOG_SUFFIXES)
    return named and (last in _CURES or bool(re.fullmatch(r"\.([a-z]+[_-])?[\d_-]+", last)))


def _is_note(path: Path) -> bool:
    """Returns whether a file is plain text that holds no table, as a licence or a marker does.

    In a table most lines have one number of cells. What is not plain text is left for the readers to refuse.
    """
    if _format(path) is not Format.TEXT:
        return False
    with opened(path) as file:
        text = file.read(_START_BYTES).decode(errors="replace")
    if re.search(r"[\x00-\x08]", text):
        return False
    lines = [line for line in text.splitlines() if line.strip() and not _MARKDOWN.fullmatch(line)]
    for separator in SEPARATORS:
        widths = Counter(map(len, csv.reader(lines, delimiter=separator, skipinitialspace=True)))
        fewest_cells = 3 if f"{separator} " in text else 2  # a line of prose often has one comma
        if any(width >= fewest_cells and count > 1 and 2 * count >= widths.total() for width, count in widths.items()):
            return False
    return all(len(line) < _START_BYTES // 4 for line in lines)


def _suffix(path: Path) -> str:
    return (path.with_suffix("") if is_gzipped(path) else path).suffix.lower()


def _format(path: Path) -> Format:
    if not path.is_file():
        problem = "is not a plain file, which a log must be. Save it to one" if path.exists() else "does not exist"
        raise LongplayError(f"{path} {problem}.")
    if cure := _CURES.get(_suffix(path)):
        raise LongplayError(f"{path} {cure}")
    if _suffix(path) in (".csv", ".tsv"):
        return Format.CSV
    with opened(path) as file:
        start = file.read(4096)
    if _suffix(path) == ".parquet" or start.startswith(b"PAR1"):
        return Format.PARQUET
    start = start.removeprefix(codecs.BOM_UTF8)
    if re.match(rb'\s*{\s*\n[ \t]+"', start):  # an indented object
        return Format.JSON_ARRAY
    start = b"".join(start.split())
    if start.startswith((b"[{", b"[]")):
        return Format.JSON_ARRAY
    return Format.JSON_LINES if start.startswith(b"{") or "json" in _suffix(path) else Format.TEXT
