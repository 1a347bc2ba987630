"""A guess at a whole log: which of its files are of one kind, and which tables beside it have users or items."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import polars as pl

from longplay.files.files import Format, LogFile, files_in
from longplay.files.guessing.guess import Guess, guess_settings
from longplay.files.json_events import holds_events
from longplay.files.json_values import unwrapping_cure
from longplay.files.records import Places
from longplay.files.tables.header import Wanted, folded
from longplay.files.tables.reading import read_chunks
from longplay.files.tables.table import PLACE, ReadContext
from longplay.schemas.errors import LongplayError

_ROWS = 16_384
_FILES = 50
_JSON = Format.JSON_LINES, Format.JSON_ARRAY
_TABLES = ".csv", ".tsv", ".parquet", ".json", ".jsonl", ".gz"
_LARGEST_JSON_BESIDE = 50 * 2**20


class LogGuess(NamedTuple):
    guess: Guess | None
    """None for a log of events."""
    files: list[LogFile]
    """Those that were looked at, and that the guess fits."""
    is_whole: bool
    """Whether it fits all that were looked at."""


def guess_log(paths: Sequence[Path]) -> LogGuess:
    files = [file for path in paths for file in files_in(path)]
    warnings = list[str]()
    looked_at = [files[n * len(files) // _FILES] for n in range(_FILES)] if len(files) > _FILES else files
    samples = []
    errors = []
    for file in looked_at:
        try:
            samples += [(file, rows) for rows in [_first_rows(file, warnings)] if len(rows)]
        except LongplayError as error:
            errors.append(error)
    if not samples:
        problem = f"{files[0].path} has no row that can be read. It must be CSV, TSV, Parquet or JSON."
        raise errors[0] if errors else LongplayError(problem)

    kinds: dict[frozenset[str], list[pl.DataFrame]] = defaultdict(list)
    for _, rows in samples:
        kinds[frozenset(map(folded, rows.columns))].append(rows)
    guesses = [(guess_settings(rows := _together(each)), rows, each) for each in kinds.values()]
    guess, rows, own = max(guesses, key=lambda each: (-len(each[0].missing), sum(map(len, each[2])), len(each[2])))
    first = next(file for file, rows in samples if rows is own[0])
    if first.format in _JSON and holds_events(first, guess.played or guess.only_signal):
        return LogGuess(None, looked_at, True)
    if guess.missing and first.format in _JSON and (cure := unwrapping_cure(first.path)):
        raise LongplayError(f"No key of {first.path} looks like {' or '.join(guess.missing)}. {cure}")

    needs = set(map(folded, guess.needs))
    fitting = [file for file, rows in samples if needs <= set(map(folded, rows.columns))]
    others = [file for file, _ in samples if file not in fitting]
    for file in [*others, *_beside(paths, files)]:
        _suggest(file, guess, rows)
    if misfits := [file.path.name for file in others if str(file.path) not in guess.suggested.values()]:
        guess.warnings.append(
            f"the log mixes kinds of file. These settings are for those like {first.path.name}, and do not fit"
            f" {', '.join(misfits[:5])}{', ...' * (len(misfits) > 5)}. Give the commands only the files that fit."
        )
    guess.warnings += [*warnings, *map(str, errors)][:5]
    return LogGuess(guess, fitting, not (others or errors))


def _first_rows(file: LogFile, warnings: list[str]) -> pl.DataFrame:
    wanted = Wanted(list(file.partition), others=True)
    reading = ReadContext(Places(), lambda *_: None, warnings)
    with closing(read_chunks(file, wanted, reading)) as chunks:
        return next(chunks).drop(PLACE).head(_ROWS)


def _together(samples: list[pl.DataFrame]) -> pl.DataFrame:
    """The start of each, under the names that the first has."""
    names = {folded(name): name for name in samples[0].columns}
    if len(names) < samples[0].width:
        return samples[0]
    starts = [rows.head(_ROWS // len(samples)).rename(lambda name: names[folded(name)]) for rows in samples]
    return pl.concat(starts, how="diagonal")


def _beside(paths: Sequence[Path], files: Sequence[LogFile]) -> list[LogFile]:
    """The other tables in the folders that hold the log. Those whose names say most come first."""
    own = {file.path.resolve() for file in files}
    found = []
    for folder in dict.fromkeys(path.parent for path in paths):
        with suppress(OSError):
            near = [path for path in folder.iterdir() if path.suffix.lower() in _TABLES and path.resolve() not in own]
            near.sort(key=lambda path: (not any(word in path.name.lower() for word in ("user", "item")), path.name))
            for path in filter(Path.is_file, near[:_FILES]):
                with suppress(LongplayError):
                    [file] = files_in(path)
                    found += [file] * (file.format not in _JSON or path.stat().st_size <= _LARGEST_JSON_BESIDE)
    return found


def _suggest(file: LogFile, guess: Guess, log: pl.DataFrame) -> None:
    """A table of users has their column, with each of them once, and is no log itself."""
    try:
        rows = _first_rows(file, [])
    except (LongplayError, OSError):
        return
    columns = {folded(cells.name): cells for cells in rows}
    if len(columns) < 2 or set(map(folded, guess.needs)) <= columns.keys():
        return
    keys = {role: str(choice.value) for role in ("user", "item") if (choice := guess.settings.get(role))}
    found = [
        (role, key, columns[folded(key)]) for role, key in keys.items() if folded(key) in columns and key in log.columns
    ]
    for role, key, ids in found if len(found) == 1 else ():
        if ids.n_unique() == len(ids) and (len(ids) == _ROWS or log.get_column(key).is_in(ids.implode()).any()):
            guess.suggested.setdefault(f"{role}s", str(file.path))
