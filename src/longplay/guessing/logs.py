"""A guess at a whole log: which of its files are of one kind, and which tables beside it have users or items."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import polars as pl

from longplay.files.files import Format, LogFile, files_in
from longplay.files.json_events import holds_events
from longplay.files.records import Places
from longplay.files.tables.header import Wanted, folded
from longplay.files.tables.json_file import inner_rows
from longplay.files.tables.reading import read_chunks
from longplay.files.tables.table import PLACE, ReadContext
from longplay.guessing.draft import Guess
from longplay.guessing.guess import guess_settings
from longplay.schemas.errors import LongplayError

_ROWS = 16_384
_FILES = 50
_JSON = Format.JSON_LINES, Format.JSON_ARRAY
_TABLES = ".csv", ".tsv", ".parquet", ".json", ".jsonl", ".gz"
_LARGEST_JSON_BESIDE = 50 * 2**20


class LogGuess(NamedTuple):
    guess: Guess | None
    """The guessed settings, or None for a log of events, which needs none."""
    files: list[LogFile]
    """The files that were looked at, and that the guess fits."""
    is_whole: bool
    """Whether the guess fits all the files that were looked at."""


class _FileHead(NamedTuple):
    """A file and its first rows."""

    file: LogFile
    rows: pl.DataFrame


class _AlikeFiles(NamedTuple):
    """The files of a log that have the same columns."""

    samples: list[_FileHead]
    rows: pl.DataFrame
    """The rows from which the guess was made."""
    guess: Guess


def guess_log(paths: Sequence[Path]) -> LogGuess:
    """Guesses the settings for the log's main kind of file, and warns of the files that they do not fit."""
    files = [file for path in paths for file in files_in(path)]
    looked_at = files
    if len(files) > _FILES:
        looked_at = [files[n * len(files) // _FILES] for n in range(_FILES)]
    warnings: list[str] = []
    samples, errors = _read_samples(looked_at, warnings)
    if not samples:
        if errors:
            raise errors[0]
        raise LongplayError(f"{files[0].path} has no row that can be read. It must be CSV, TSV, Parquet or JSON.")

    kind = _main_kind(samples)
    guess = kind.guess
    first = kind.samples[0].file
    if first.format in _JSON:
        if holds_events(first, guess.played or guess.only_signal):
            return LogGuess(guess=None, files=looked_at, is_whole=True)
        if guess.missing:
            _refuse_if_rows_are_inside(first, guess)

    needs = set(map(folded, guess.needs))
    fitting = [sample.file for sample in samples if needs <= set(map(folded, sample.rows.columns))]
    others = [sample.file for sample in samples if sample.file not in fitting]
    for file in [*others, *_tables_beside(paths, files)]:
        _suggest_as_feature_table(file, guess, kind.rows)
    misfits = [file.path.name for file in others if str(file.path) not in guess.suggested.values()]
    if misfits:
        more = ", ..." if len(misfits) > 5 else ""
        guess.warnings.append(
            f"the log mixes kinds of file. These settings are for those like {first.path.name}, and do not fit"
            f" {', '.join(misfits[:5])}{more}. Give the commands only the files that fit."
        )
    warnings += [str(error) for error in errors]
    guess.warnings += warnings[:5]
    return LogGuess(guess=guess, files=fitting, is_whole=not (others or errors))


def _refuse_if_rows_are_inside(file: LogFile, guess: Guess) -> None:
    """Raises an error with the cure, if the objects of a list in the file would lack less than its own rows do."""
    gaps = {inner.cure: len(guess_settings(inner.rows).missing) for inner in inner_rows(file)}
    cure = min(gaps, key=gaps.__getitem__, default=None)
    if cure and gaps[cure] < len(guess.missing):
        raise LongplayError(f"No key of {file.path} looks like {' or '.join(guess.missing)}. {cure}")


def _read_samples(files: Sequence[LogFile], warnings: list[str]) -> tuple[list[_FileHead], list[LongplayError]]:
    """Returns a sample of each file that has rows, and the errors of the files that cannot be read."""
    samples = []
    errors = []
    for file in files:
        try:
            rows = _first_rows(file, warnings)
        except LongplayError as error:
            errors.append(error)
            continue
        if len(rows):
            samples.append(_FileHead(file, rows))
    return samples, errors


def _main_kind(samples: list[_FileHead]) -> _AlikeFiles:
    """Returns the kind of file whose guess lacks the least. Ties go to the most rows, and then the most files."""
    by_columns: dict[frozenset[str], list[_FileHead]] = defaultdict(list)
    for sample in samples:
        by_columns[frozenset(map(folded, sample.rows.columns))].append(sample)
    kinds = []
    for alike in by_columns.values():
        rows = _concatenated([sample.rows for sample in alike])
        kinds.append(_AlikeFiles(samples=alike, rows=rows, guess=guess_settings(rows)))

    def rank(kind: _AlikeFiles) -> tuple[int, ...]:
        row_count = sum(len(sample.rows) for sample in kind.samples)
        return -len(kind.guess.missing), row_count, len(kind.samples)

    return max(kinds, key=rank)


def _first_rows(file: LogFile, warnings: list[str]) -> pl.DataFrame:
    wanted = Wanted(list(file.partition), others=True)
    reading = ReadContext(Places(), lambda *_: None, warnings)
    with closing(read_chunks(file, wanted, reading)) as chunks:
        return next(chunks).drop(PLACE).head(_ROWS)


def _concatenated(samples: list[pl.DataFrame]) -> pl.DataFrame:
    """Returns the first rows of each sample as one table, under the names that the first sample has."""
    names = {folded(name): name for name in samples[0].columns}
    if len(names) < samples[0].width:
        return samples[0]
    starts = [rows.head(_ROWS // len(samples)).rename(lambda name: names[folded(name)]) for rows in samples]
    return pl.concat(starts, how="diagonal")


def _tables_beside(paths: Sequence[Path], files: Sequence[LogFile]) -> list[LogFile]:
    """Returns the other tables in the folders that hold the log. Those named for users or items come first."""
    own = {file.path.resolve() for file in files}
    found = []
    for folder in dict.fromkeys(path.parent for path in paths):
        with suppress(OSError):
            near = [path for path in folder.iterdir() if path.suffix.lower() in _TABLES and path.resolve() not in own]
            near.sort(key=lambda path: (not any(word in path.name.lower() for word in ("user", "item")), path.name))
            for path in filter(Path.is_file, near[:_FILES]):
                with suppress(LongplayError):
                    [file] = files_in(path)
                    if file.format not in _JSON or path.stat().st_size <= _LARGEST_JSON_BESIDE:
                        found.append(file)
    return found


def _suggest_as_feature_table(file: LogFile, guess: Guess, log: pl.DataFrame) -> None:
    """Adds a file to `guess.suggested` if it is a table of users or of items.

    A table of users has their column, with each of them once, and is no log itself.
    """
    try:
        rows = _first_rows(file, [])
    except (LongplayError, OSError):
        return
    columns = {folded(cells.name): cells for cells in rows}
    if len(columns) < 2 or set(map(folded, guess.needs)) <= columns.keys():
        return
    shared_keys = {}
    for role in ("user", "item"):
        if role in guess.settings:
            key = str(guess.settings[role].value)
            if folded(key) in columns and key in log.columns:
                shared_keys[role] = key
    if len(shared_keys) != 1:
        return
    [(role, key)] = shared_keys.items()
    ids = columns[folded(key)]
    if ids.n_unique() == len(ids) and (len(ids) == _ROWS or log.get_column(key).is_in(ids.implode()).any()):
        guess.suggested.setdefault(f"{role}s", str(file.path))
