"""A log's tables as records: read, derived and filtered, checked, and then rid of duplicates."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import groupby

import msgspec
import numpy as np
import polars as pl
from xxhash import xxh3_64_intdigest

from longplay.config.log_settings import LogSettings
from longplay.files.disk import Sorter, with_leaders
from longplay.files.files import LogFile
from longplay.files.records import IMPRESSION, IN_SPOOL, STREAM_END, UNFINISHED, Records
from longplay.files.tables.candidates import Finisher, Row, decode_row, encode_row
from longplay.files.tables.checks import Checker
from longplay.files.tables.features import Features, FeatureTable, check_spelling, is_named, members, named_rows
from longplay.files.tables.header import Wanted
from longplay.files.tables.plays import Plays, end_of, keys_of, pair_keys
from longplay.files.tables.reading import read_table
from longplay.files.tables.sql import SQL_CURE, Expressions
from longplay.files.tables.table import PLACE, Table
from longplay.files.tables.times import Reader, time_reader
from longplay.schemas import events
from longplay.schemas.columns import Ints
from longplay.schemas.errors import LongplayError, SettingsError
from longplay.schemas.events import RULES

_TIME, _PLACE, _START, _SIZE, _END_SIZE, _PLAY_KEY = range(2, 8)
"""An entry starts with the two halves of its id's key, and ends with those of the key that its plays have."""
_SAMPLE_SEED = 1
"""So that who is in a sample has nothing to do with any other hash of a user."""


def read_impressions(files: Sequence[LogFile], log: LogSettings, records: Records, latest_ms: int) -> None:
    if not log.maps_a_table:
        cure = (
            "Set item, time, user, and ms_played or seconds_played. `longplay init LOG` guesses them."
            if log == LogSettings()
            else "It names no listening time. Set ms_played or seconds_played, whichever has the column's unit."
        )
        raise SettingsError(f"{files[0].path} is a table, so [log] must say which columns hold what. {cure}")
    with ExitStack() as stack:
        _ImpressionReader(log, records, latest_ms, stack).read(files)


class _ImpressionReader:
    def __init__(self, log: LogSettings, records: Records, latest_ms: int, stack: ExitStack) -> None:
        self._log, self._records, self._latest_ms, self._stack = log, records, latest_ms, stack
        self._expressions = Expressions(log)
        self._users = FeatureTable(log.users, log.user, log, "user.") if log.users and log.user else None
        self._items = FeatureTable(log.items, log.item, log) if log.items else None
        self._plays = Plays(log.plays, log.decimal, records, stack) if log.plays else None
        self._needs_catalogue = bool(log.candidates and not log.candidate_column)
        self._catalogue = set(self._items.features if self._items and self._needs_catalogue else ())
        self._by_id = Sorter(stack, width=9, keys=5)
        self._left_out = self._used = self._differing = 0
        self._first_differing: tuple[int, int] | None = None
        """The places of a duplicate that differs from the row that counts, and of that row."""

    def read(self, files: Sequence[LogFile]) -> None:
        log, records = self._log, self._records
        named = log.item, log.time, log.id, log.user, log.played, log.position, log.propensity, log.candidate_column
        used = *named, log.decision, *log.context, *log.signals
        plain = [name for name in used if name and name not in log.columns]
        cures = {name: SQL_CURE for name in self._expressions.inputs if name not in plain}
        wanted = Wanted(list(dict.fromkeys([*plain, *cures])), amounts=(log.played, log.propensity), cures=cures)
        sides = [side for side in (self._users, self._items) if side]
        check_spelling(log, [*wanted.names, *log.columns, *(name for side in sides for name in side.names)])

        table = read_table(files, wanted, self._is_label, log.decimal, records.places, records.reject, self._stack)
        table = self._expressions.apply(table, self._is_label, records.reject)
        for side, column in (self._users, log.user), (self._items, log.item):
            if side and column:
                side.check_overlap(table, column)
        read_times = time_reader(table, log.time, log.time_format)
        self._spool(table.followed_by(self._checked(chunk, read_times) for chunk in table))
        if self._left_out and not self._used:
            causes = [f"filter = {log.filter!r}"] * bool(log.filter) + [f"sample = {log.sample}"] * (log.sample < 1)
            raise LongplayError(
                f"{files[0].path} has no usable row: {self._left_out:,} are left out by [log] {' and '.join(causes)}."
                " Check that this is the log that the settings are for."
            )
        self._add_records()
        if self._first_differing:
            records.warnings.append(self._about_differing(*self._first_differing))
        if self._plays:
            self._plays.read(self._latest_ms)
        records.finish = Finisher(log, self._users, self._items, self._catalogue)

    def _is_label(self, name: str) -> bool:
        log = self._log
        ids = log.id, log.user, log.item, log.decision, log.candidates
        return name in ids or is_named(name, log.categorical + log.lists)

    def _checked(self, chunk: pl.DataFrame, read_times: Reader) -> pl.DataFrame:
        """The good rows that are wanted: their context as text, and all else typed, under names that start with \\0."""
        log, check = self._log, Checker(chunk, self._records.reject)
        nothing = pl.repeat(None, len(chunk), dtype=pl.String, eager=True)
        typed = dict.fromkeys(Row.__struct_fields__, nothing)
        typed |= {"time": check.times(log.time, read_times, self._latest_ms), "item": check.ids(log.item, "item")}
        ids = {"id": log.id, "user": log.user, "decision": log.decision}
        typed |= {field: check.ids(column, field) for field, column in ids.items() if column}
        if self._items and self._needs_catalogue:
            rule = f"It is not in {log.items}, from which the candidates come. Add it there."
            unknown = pl.Series([item not in self._catalogue for item in typed["item"]], dtype=pl.Boolean)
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
            absent = pl.Series(list(map(_is_absent, typed["item"], typed["candidates"])), dtype=pl.Boolean)
            check.reject(absent, log.item, "item", f"It must be one of the row's {log.candidate_column}.")
        typed["played"] = check.played_ms(log)
        typed |= {f"signal.{signal.name}": signal for signal in check.signals(log)}
        if not log.id:
            typed["id"] = _made_ids(typed, log)
        if self._needs_catalogue:
            self._catalogue.update(typed["item"].filter(check.good & check.kept).unique())

        wanted = check.kept & _in_sample(typed["user" if log.user else "id"], log.sample)
        columns = [chunk[PLACE], *(values.alias(f"\0{name}") for name, values in typed.items())]
        rows = pl.DataFrame([*columns, *map(chunk.get_column, dict.fromkeys(log.context))])
        self._leave_out(rows.filter(check.good & ~wanted))
        return rows.filter(check.good & wanted)

    def _leave_out(self, rows: pl.DataFrame) -> None:
        self._left_out += len(rows)
        self._records.add_filtered(rows[PLACE].to_numpy())
        if self._plays:
            time_ms = rows["\0time"].fill_null(0).to_numpy()
            self._plays.add_left_out(self._play_keys(rows), time_ms, rows[PLACE].to_numpy())

    def _play_keys(self, rows: pl.DataFrame) -> Ints:
        if self._log.plays is None:
            return np.zeros((len(rows), 2), np.int64)
        return keys_of(rows["\0id"]) if self._log.plays.impression else pair_keys(rows["\0user"], rows["\0item"])

    def _spool(self, table: Table) -> None:
        """Write each row with its stream end, which is dated with it, so that all its time counts, up to the window."""
        context = Features(table, list(dict.fromkeys(self._log.context)), self._log)
        for rows in table:
            fields = {name: rows[f"\0{name}"].to_list() for name in Row.__struct_fields__}
            fields["context"] = list(context.rows(rows))
            fields["candidates"] = [cell and members(cell) for cell in fields["candidates"]]
            signals = named_rows({name: rows[f"\0signal.{name}"].to_list() for name in self._log.signals}, len(rows))
            values: list[bytes] = []
            for row, played_ms, own in zip(map(Row, *fields.values()), rows["\0played"], signals, strict=True):
                ended = played_ms or any(own.values())
                values += encode_row(row), end_of("row", row.id, row.time, played_ms, own) if ended else b""
            sizes = np.array(list(map(len, values)), np.int64)
            starts = self._records.spool.append(b"".join(values)) + np.cumsum(sizes) - sizes
            entries = keys_of(fields["id"]), rows["\0time"].to_numpy(), rows[PLACE].to_numpy(), starts[::2]
            self._by_id.add(np.column_stack([*entries, sizes[::2], sizes[1::2], self._play_keys(rows)]))
            self._used += len(rows)

    def _add_records(self) -> None:
        """A later row with the same id is sent as the first row's impression again, which the join counts as one
        duplicate. Its own listening time is not sent."""
        add, anonymous = self._records.add, not (self._log.id or self._log.user)
        numbers: dict[int, int] = {}
        for rows, firsts in with_leaders(
            self._by_id.sorted(), lambda rows: (rows[1:, :2] != rows[:-1, :2]).any(axis=1)
        ):
            is_first = rows[:, _START] == firsts[:, _START]  # rows of a JSON array may share a line
            if anonymous:
                numbers = self._add_anonymous(rows[~is_first], firsts[~is_first, _START], numbers)
                rows, firsts, is_first = rows[is_first], firsts[is_first], is_first[is_first]
            self._count_differing(rows[~is_first], firsts[~is_first])
            add(firsts[:, _TIME], rows[:, _PLACE], IMPRESSION, UNFINISHED, firsts[:, _START], firsts[:, _SIZE])
            time_ms, places, starts, sizes, end_sizes = rows[is_first, _TIME:_PLAY_KEY].T
            ended = end_sizes > 0
            add(time_ms[ended], places[ended], STREAM_END, IN_SPOOL, (starts + sizes)[ended], end_sizes[ended])
            if self._plays:
                self._plays.add_shown(rows[is_first, _PLAY_KEY:], time_ms, places, starts, sizes)

    def _count_differing(self, duplicates: Ints, firsts: Ints) -> None:
        def content(entry: list[int]) -> bytes:
            return self._records.spool.read(entry[_START], entry[_SIZE] + entry[_END_SIZE])

        for duplicate, first in zip(duplicates.tolist(), firsts.tolist(), strict=True):
            if content(duplicate) != content(first):
                places = duplicate[_PLACE], first[_PLACE]
                self._differing += 1
                self._first_differing = min(self._first_differing or places, places)

    def _about_differing(self, place: int, first: int) -> str:
        log, named = self._log, self._records.places.named
        same = log.id or ", ".join(filter(None, [log.user, log.item, log.position])) + f" and {log.time}"
        return (
            f"{named(place)} has the same {same} as {named(first)}, so it is left out as a duplicate, though the two"
            f" differ. Rows lost in this way: {self._differing:,}. If each is an impression of its own, add a column"
            " that numbers the rows, and name it as [log] id."
        )

    def _add_anonymous(self, rows: Ints, firsts: Ints, numbers: dict[int, int]) -> dict[int, int]:
        """With no user column, each row is a different anonymous user, so rows that look alike are numbered."""
        records = self._records
        for first, alike in groupby(
            zip(firsts.tolist(), rows[:, _TIME:_PLAY_KEY].tolist(), strict=True), lambda p: p[0]
        ):
            numbers = {first: numbers.get(first, 0)}
            for _, (time_ms, place, start, size, end_size) in alike:
                numbers[first] += 1
                row = decode_row(records.spool.read(start, size))
                row.id = f"{row.id.removesuffix('0')}{numbers[first]}"
                records.add_one(time_ms, place, IMPRESSION, encode_row(row), UNFINISHED)
                if end_size:
                    end = msgspec.json.decode(records.spool.read(start + size, end_size)) | {"impression": row.id}
                    records.add_one(time_ms, place, STREAM_END, msgspec.json.encode(end))
        return numbers


def _is_absent(item: str | None, cell: str | None) -> bool:
    candidates = members(cell) if cell else []
    return bool(candidates) and item not in (
        str(each.get("id")) if isinstance(each, dict) else each for each in candidates
    )


def _made_ids(typed: dict[str, pl.Series], log: LogSettings) -> pl.Series:
    names = [name for name in ("user", "item", "position") if getattr(log, name)]
    parts = [typed[name].cast(pl.String).fill_null("").str.replace_many({"%": "%25", ":": "%3A"}) for name in names]
    ids = pl.select(pl.concat_str(*parts, typed["time"], separator=":")).to_series()
    return ids if log.user else ids + ":0"


def _in_sample(users: pl.Series, share: float) -> pl.Series | bool:
    """A user is in a sample in every file and every run, and in every larger sample."""
    if share == 1:
        return True
    hashes = (xxh3_64_intdigest((user or "").encode(), _SAMPLE_SEED) for user in users)
    return pl.Series([value < share * 2**64 for value in hashes], dtype=pl.Boolean)
