"""Turns a log's tables into records: it reads them, derives and filters, checks the rows, and merges duplicates."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import polars as pl
from xxhash import xxh3_64_intdigest

from longplay.config.log_settings import LogSettings
from longplay.files.disk import Sorter
from longplay.files.files import LogFile
from longplay.files.records import Records
from longplay.files.tables.candidates import Candidates, lacks_item
from longplay.files.tables.catalogue import FeatureTable, Side
from longplay.files.tables.checks import Checker
from longplay.files.tables.duplicates import Duplicates
from longplay.files.tables.features import Features, check_spelling, is_named
from longplay.files.tables.header import Wanted
from longplay.files.tables.numbers import is_null_word
from longplay.files.tables.plays import Plays
from longplay.files.tables.reading import read_table
from longplay.files.tables.rows import TableRows, forms_of
from longplay.files.tables.sql import SQL_CURE, Expressions
from longplay.files.tables.sql_text import is_not_among, quoted_name
from longplay.files.tables.table import PLACE, ReadContext, Table
from longplay.files.tables.times import TimeReader, time_reader
from longplay.schemas import events
from longplay.schemas.errors import LongplayError, SettingsError, suggest
from longplay.schemas.events import RULES

_ESCAPES = {"%": "%25", ":": "%3A"}
_SAMPLE_SEED = 1
"""The seed of the hash that samples users, so that who is in a sample has nothing to do with any other hash."""


def read_impressions(
    files: Sequence[LogFile], log: LogSettings, sides: Mapping[Side, FeatureTable], records: Records, latest_ms: int
) -> None:
    """Adds the rows of a log's tables to `records`, and sorts those. A row dated after `latest_ms` is rejected."""
    if not log.maps_a_table:
        if log != LogSettings():
            cure = "It names no listening time. Set ms_played or seconds_played, whichever has the column's unit."
        elif files[0].frame is not None and "shelves" in files[0].frame.columns:
            cure = "It looks like pages, which no table can hold. Write them as JSON Lines, and give that file."
        elif files[0].frame is not None:
            cure = 'Give config={"log": {"item": ..., "time": ..., "user": ..., "ms_played": ...}}, with their names.'
        else:
            cure = "Set item, time, user, and ms_played or seconds_played. `longplay init LOG` guesses them."
        raise SettingsError(f"{files[0].path} is a table, so [log] must say which columns hold what. {cure}")
    duplicates = Duplicates(log, records.places)
    with ExitStack() as stack:
        _ImpressionReader(log, sides, records, latest_ms, stack).read(files, duplicates)
    if log.id:
        records.sort()
    else:
        # An id that the reader has made holds the row's time, so the sort by time brings its duplicates together.
        records.sort(then=duplicates.settled)
    records.warnings += duplicates.warnings()


class _ImpressionReader:
    def __init__(
        self, log: LogSettings, sides: Mapping[Side, FeatureTable], records: Records, latest_ms: int, stack: ExitStack
    ) -> None:
        self._log = log
        self._records = records
        self._latest_ms = latest_ms
        self._stack = stack
        self._reading = ReadContext(
            places=records.places,
            reject=records.reject,
            warnings=records.warnings,
            decimal=log.decimal,
            quoting=log.quoting,
        )
        self._expressions = Expressions(log)
        self._sides = sides
        self._plays = Plays(log.plays, self._reading, records, stack) if log.plays else None
        self._context = Features(list(dict.fromkeys(log.context)), log, records.places)
        self._shown = Features(list(dict.fromkeys(log.features)), log, records.places)
        self._needs_choice = bool(log.candidates and not log.candidate_column)
        self._choice = set(sides["item"].ids if self._needs_choice and "item" in sides else ())
        """The items from which "all" or a number of candidates are taken."""
        self._left_out = 0
        self._used = 0
        self._warned_of: set[str] = set()

    def read(self, files: Sequence[LogFile], duplicates: Duplicates) -> None:
        log = self._log
        table = self._table(files)
        by_id = Sorter(self._stack, "id", "time")
        times = time_reader(table, log.time, log.time_format)
        # Of impressions that differ in nothing but their ids, a play belongs to the last by id.
        sorts_by_id = log.id is not None and (self._plays is not None or _may_repeat(table, log.id))
        for chunk in table:
            rows = self._checked(chunk, times)
            if sorts_by_id:
                by_id.add(rows)
            else:
                self._add(rows)
        self._context.settle()
        self._shown.settle()
        if self._left_out and not self._used:
            causes = []
            if log.filter:
                causes.append(f"filter = {log.filter!r}")
            if log.sample < 1:
                causes.append(f"sample = {log.sample}")
            raise LongplayError(
                f"{files[0].path} has no usable row: {self._left_out:,} are left out by [log] {' and '.join(causes)}."
                " Check that this is the log that the settings are for."
            )
        for rows in duplicates.settled(by_id.sorted()):
            self._add(rows)
        if self._plays:
            self._plays.read(self._latest_ms)
        signals = list(dict.fromkeys(log.signals))
        self._records.rows = TableRows(self._context, signals, Candidates(log, self._shown, self._choice))

    def _table(self, files: Sequence[LogFile]) -> Table:
        """Reads the files as one table, with the derived columns.

        A name in SQL that the log lacks may be a column of its users or items.
        """
        log = self._log
        sides = list(self._sides.values())
        used = [log.item, log.time, log.id, log.user, log.played, log.position, log.propensity, log.candidate_column]
        used += [log.decision, *log.context, *log.features, *log.scores, *log.signals]
        plain = [name for name in used if name and name not in log.columns]
        joined = [f"{side.side}.{name}" for side in sides for name in side.names]
        cures = {name: _missing_in_sql_cure(name, joined) for name in self._expressions.inputs if name not in plain}
        optional = [name for name in cures if any(side.column(name) for side in sides)]
        wanted = Wanted(
            names=list(dict.fromkeys([*plain, *cures])),
            others=False,
            amounts=(log.played, log.propensity, *log.scores),
            cures=cures,
            optional=optional,
        )
        check_spelling(log, [*wanted.names, *log.columns, *(name for side in sides for name in side.names)])
        table = read_table(files, wanted, self._is_label, self._reading, self._stack)
        table = self._expressions.apply(table, sides, self._is_label, self._reading)
        for side in sides:
            side.check_overlap(table)
        return table

    def _add(self, rows: pl.DataFrame) -> None:
        self._records.add_rows(rows)
        if self._plays:
            self._plays.add_impressions(rows)

    def _is_label(self, name: str) -> bool:
        log = self._log
        ids = log.id, log.user, log.item, log.decision, log.candidates
        return name in ids or is_named(name, log.categorical + log.lists + log.vectors)

    def _warn_of_null_words(self, chunk: pl.DataFrame, column: str, kept: pl.Series) -> None:
        """Warns once of ids such as NULL in a column. They are not dropped, since None may be a title."""
        if column in self._warned_of:
            return
        found = kept & is_null_word(chunk.get_column(column))
        if found.any():
            self._warned_of.add(column)
            place, word = chunk.filter(found).select(PLACE, column).row(0)
            test = is_not_among(quoted_name(column), [word])
            self._records.warnings.append(
                f"{self._records.places.named(place)}: {column} is {word}, which is read as an id like any other. If it"
                f" means that there is none, leave those rows out with [log] filter: {test}"
            )

    def _checked(self, chunk: pl.DataFrame, times: TimeReader) -> pl.DataFrame:
        """Returns a chunk's good rows that pass the filter and the sample, as entries: see `files.tables.rows`."""
        log = self._log
        check = Checker(chunk, self._records.reject)
        typed = pl.DataFrame(self._typed_columns(chunk, check, times))
        if self._needs_choice:
            self._choice.update(typed["item"].filter(check.good & check.kept).unique())
        wanted = check.kept & _in_sample(typed["user" if log.user else "id"], log.sample)
        rows = typed.filter(check.good & wanted)
        left_out = typed.filter(check.good & ~wanted)
        used = chunk.filter(check.good & wanted)
        self._context.observe(used)
        self._shown.observe(used)
        self._used += len(rows)
        self._left_out += len(left_out)
        self._records.add_filtered(left_out["place"])
        if self._plays:
            self._plays.add_impressions(left_out, left_out=True)
        return rows

    def _typed_columns(self, chunk: pl.DataFrame, check: Checker, times: TimeReader) -> dict[str, pl.Series]:
        """Returns the columns of the entries for all of a chunk's rows, and has `check` reject the bad ones."""
        log = self._log
        typed = {"time": check.times(log.time, times, self._latest_ms), "item": check.ids(log.item, "item")}
        ids = {"id": log.id, "user": log.user, "decision": log.decision}
        typed |= {field: check.ids(column, field) for field, column in ids.items() if column}
        for column in filter(None, (log.item, *ids.values())):
            self._warn_of_null_words(chunk, column, check.kept)
        if "item" in self._sides and self._needs_choice:
            rule = f"It is not in {log.items}, from which the candidates come. Add it there."
            unknown = pl.Series([item not in self._choice for item in typed["item"]], dtype=pl.Boolean)
            check.reject(unknown, log.item, "item", rule)
        if log.propensity:
            least = events.MIN_PROPENSITY
            typed["propensity"] = check.numbers(log.propensity, "propensity", least, 1, RULES["propensity"])
        if log.position:
            position = check.numbers(log.position, "position", 0, events.MAX_POSITION, RULES["position"])
            check.reject((position != position.floor()).fill_null(False), log.position, "position", RULES["position"])
            typed["position"] = position.cast(pl.Int64, strict=False)
        if log.candidate_column:
            typed["candidates"] = chunk.get_column(log.candidate_column)
            absent = lacks_item(typed["candidates"], typed["item"])
            check.reject(absent, log.item, "item", f"It must be one of the row's {log.candidate_column}.")
        for n, name in enumerate(log.scores):
            typed[f"score {n}"] = check.numbers(name, "scores", -1e300, 1e300, "It must be a number, or empty.")
        outcomes = {"played": check.played_ms(log), **check.signals(log)}
        typed |= outcomes
        typed["place"] = chunk[PLACE]
        typed["form"] = forms_of(pl.DataFrame(outcomes))
        if not log.id:
            typed["id"] = _made_ids(typed, log)
        for n, name in enumerate(self._context.names):
            typed[f"context {n}"] = chunk.get_column(name)
        for n, name in enumerate(self._shown.names):
            typed[f"feature {n}"] = chunk.get_column(name)
        return typed


def _missing_in_sql_cure(name: str, joined: Sequence[str]) -> str:
    """Returns the advice for a column that only SQL uses. `joined` are the columns of the users and the items."""
    if not joined:
        return SQL_CURE
    return f"Or is it a column of users or items? {suggest(name, joined)} {SQL_CURE}"


def _may_repeat(table: Table, column: str) -> bool:
    """Returns whether two rows may have one id. It sorts only the ids' hashes, which is far less than the rows."""
    with ExitStack() as stack:
        sorter = Sorter(stack, "hash")
        for ids in table.column(column):
            sorter.add(ids.hash().to_frame("hash"))
        last = None
        for hashes in (frame["hash"] for frame in sorter.sorted()):
            if (hashes == hashes.shift(fill_value=last)).any():
                return True
            last = hashes[-1]
    return False


def _made_ids(typed: dict[str, pl.Series], log: LogSettings) -> pl.Series:
    """Returns ids for a table that has none, made of each row's user, item, position and time.

    With no user, an id ends in a number, which `Duplicates` raises for rows that look alike.
    """
    names = [name for name in ("user", "item", "position") if getattr(log, name)]
    parts = [typed[name].cast(pl.String).fill_null("") for name in names]
    parts = [part.str.replace_many(_ESCAPES) if part.str.contains("[%:]").any() else part for part in parts]
    ids = pl.select(pl.concat_str(*parts, typed["time"], separator=":")).to_series()
    return ids if log.user else ids + ":0"


def _in_sample(users: pl.Series, share: float) -> pl.Series | bool:
    """Returns which users are in a sample. A user is in it in every file and every run, and in every larger sample."""
    if share == 1:
        return True
    hashes = (xxh3_64_intdigest((user or "").encode(), _SAMPLE_SEED) for user in users)
    return pl.Series([value < share * 2**64 for value in hashes], dtype=pl.Boolean)
