"""A log as one sequence of records in order of time, with markers that move the watermark in a replay."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from xxhash import xxh3_64

from longplay.config.intake_settings import filter_needed
from longplay.config.plan import Plan
from longplay.decoding.reader import RecordReader, decoder_of
from longplay.files.files import Format, LogFile, files_in
from longplay.files.json_events import EventReader, holds_catalogue_records, holds_events
from longplay.files.logged_warnings import logged_to
from longplay.files.records import ITEM, PLAYED_ROW, ROW, USER, LogRecord, Records
from longplay.files.tables.catalogue import FeatureTable, Side, read_feature_tables
from longplay.files.tables.features import check_spelling
from longplay.files.tables.impressions import read_impressions
from longplay.schemas.columns import Ints
from longplay.schemas.errors import LongplayError, SettingsError
from longplay.schemas.impressions import WantedColumns
from longplay.schemas.packed import Arrivals
from longplay.schemas.records import CATALOGUE_FORMS, Form, Marker
from longplay.schemas.times import NEVER_MS
from longplay.stages.intake.rows import Rows, UnknownKeys
from longplay.validation.events import Validator
from longplay.validation.rejected import Rejected

BATCH_RECORDS = 4096
_SMALL_ROW_BYTES = 1024


class Batch(NamedTuple):
    """Some consecutive records of a log, and the marker that follows them."""

    start: int
    """The position of its first record in the log."""
    records: list[LogRecord]
    marker: Marker


class ForIntake(NamedTuple):
    """Some consecutive records of a log, in the two forms that intake takes."""

    rows: Rows | None
    """The rows of tables that need no more validation."""
    records: Iterable[tuple[int, LogRecord]]
    """All other records, each with its position in the log."""


class Log:
    """A log that has been read and sorted. A record's position is its number in that order."""

    def __init__(self, records: Records, window_ms: int, now_ms: int, is_tables_alone: bool) -> None:
        self._records = records
        self._window_ms = window_ms
        self.now_ms = now_ms
        self._is_tables_alone = is_tables_alone
        self.batch_records = BATCH_RECORDS
        """How many records a backtest takes at once. It takes more of a table whose rows have few candidates."""
        self.warnings = records.warnings
        self.event_count = len(records) - len(records.catalogue_positions)
        """How many of its records are not the catalogue's."""
        self._first_dated = bisect_left(range(len(self)), 0, key=records.time_ms)
        self._first_event = bisect_left(range(len(self)), 1, key=lambda position: self._events_before(position + 1))
        """The position of the first event that has a usable time."""
        self.latest_ms = self._latest_valid_ms()

    def __len__(self) -> int:
        return len(self._records)

    def count_before(self, time_ms: int) -> int:
        """Counts the events that have a usable time, and are earlier than this."""
        return self._events_before(bisect_left(range(len(self)), time_ms, key=self._records.time_ms))

    def fingerprint(self) -> str:
        """Returns a hash of the log, so that a publish resumes only the same log."""
        digest = xxh3_64()
        for start in range(0, len(self), BATCH_RECORDS):
            for _, value in self.read(start, start + BATCH_RECORDS):
                digest.update(b"%d:%b" % (len(value or b""), value or b""))
        return digest.hexdigest()

    def batches(self, start: int = 0, more: bool = False) -> Iterator[Batch]:
        for first, marker in self.markers(start, more):
            yield Batch(start=first, records=self.read(first, marker.sent), marker=marker)

    def markers(self, start: int = 0, more: bool = False, size: int = BATCH_RECORDS) -> Iterator[tuple[int, Marker]]:
        """Yields each batch's first position and marker. The last closes every impression, unless `more` follow."""
        for first in range(start, max(len(self), start + 1), size):
            stop = min(first + size, len(self))
            if stop < self._first_event:  # the catalogue may be years older than the events, and starts no clock
                watermark_ms = 0
            elif stop < len(self):
                watermark_ms = min(self._records.time_ms(stop), self.latest_ms)
            elif more:
                watermark_ms = self.latest_ms
            else:
                watermark_ms = self.latest_ms + self._window_ms + 1
            yield first, Marker(max(watermark_ms, 0), sent=stop)

    def read(self, start: int, stop: int) -> list[LogRecord]:
        return self._records.read(start, stop)

    def catalogue(self) -> Iterator[list[tuple[int, LogRecord]]]:
        """Yields the catalogue's records alone, in batches, each with its position."""
        for start in (np.unique(self._records.catalogue_positions // BATCH_RECORDS) * BATCH_RECORDS).tolist():
            entries = self._records.entries(start, start + BATCH_RECORDS)
            entries = entries.filter(entries["form"].is_in([ITEM, USER]))
            yield list(zip(entries["first"].to_list(), self._records.records_of(entries), strict=True))

    def for_intake(self, start: int, stop: int, wanted: WantedColumns) -> ForIntake:
        """Returns the same records as `read`. A table's rows are checked already, and go straight into a batch."""
        table = self._records.rows
        if not (table and self._is_tables_alone):
            return ForIntake(None, enumerate(self.read(start, stop), start))
        entries = self._records.entries(start, stop)
        shown = entries.filter((entries["form"] >= ROW) & (entries["first"] >= start))
        if not len(shown):
            return ForIntake(None, enumerate(self.read(start, stop), start))
        built = table.impressions(shown, wanted)
        positions = shown["first"].to_numpy()
        with_unknown_keys = [UnknownKeys(int(positions[row]), text) for row, text in built.with_unknown_keys.items()]
        if len(built.rows) < len(shown):
            shown = shown[built.rows]
        played = shown.filter((shown["form"] == PLAYED_ROW) & (shown["first"] + 1 < stop))
        ends = table.stream_ends(played)
        rows = Rows(
            impressions=built.impressions,
            impression_arrivals=_on_time(positions[built.rows], built.impressions.time_ms),
            ends=ends,
            end_arrivals=_on_time(played["first"].to_numpy() + 1, ends.time_ms),
            with_unknown_keys=with_unknown_keys,
        )
        others = entries.filter(~np.isin(entries["first"].to_numpy(), rows.impression_arrivals.offset, kind="table"))
        numbered = zip(_positions_of(others), self._records.records_of(others), strict=True)
        return ForIntake(rows, [(position, record) for position, record in numbered if start <= position < stop])

    def place(self, position: int) -> tuple[str, int]:
        """Returns the file and the line that a record came from."""
        return self._records.place(position)

    def _events_before(self, position: int) -> int:
        """Counts the events before a position that have a usable time."""
        start = min(self._first_dated, position)
        before_start, before_position = np.searchsorted(self._records.catalogue_positions, [start, position])
        return position - start - int(before_position - before_start)

    def _latest_valid_ms(self) -> int:
        """Returns the time of the last valid event. An invalid one must never move the watermark."""
        validator = Validator(self._window_ms)
        stop = len(self)
        size = 1
        while stop > self._first_event:
            start = max(stop - size, self._first_event)
            for position, (form, value) in reversed(list(enumerate(self.read(start, stop), start))):
                if form in CATALOGUE_FORMS:
                    continue
                try:
                    validator.event(form or Form.IMPRESSION, value or b"", self.now_ms)
                except Rejected:
                    continue
                return self._records.time_ms(position)
            stop = start
            size = BATCH_RECORDS
        return NEVER_MS


@contextmanager
def open_log(
    paths: Sequence[Path | LogFile], plan: Plan, now_ms: int, catalogue: Sequence[tuple[Side, Path]] = ()
) -> Iterator[Log]:
    """Reads and sorts the files of a log. `now_ms` is used as the Kafka timestamp of every record.

    `catalogue` has more files of users or items, each a table or records in JSON. With no paths, only those are read.
    """
    settings = plan.settings.log
    with ExitStack() as stack:
        records = Records(stack)
        stack.enter_context(logged_to(records.warnings))
        is_tables_alone = _read(paths, catalogue, plan, records, now_ms)
        log = Log(records, plan.settings.join.window, now_ms, is_tables_alone)
        if paths and not log.event_count:
            names = ", ".join(str(path.path if isinstance(path, LogFile) else path) for path in paths)
            raise LongplayError(f"There are no events in {names}. Check that it is the right file.")
        has_short_lists = settings.candidate_column and records.entry_bytes <= _SMALL_ROW_BYTES * log.event_count
        if is_tables_alone and (not settings.candidates or has_short_lists):
            log.batch_records *= 4
        yield log


def _read(
    paths: Sequence[Path | LogFile], catalogue: Sequence[tuple[Side, Path]], plan: Plan, records: Records, now_ms: int
) -> bool:
    """Adds all files to `records`, and sorts those. Returns whether the only events are the rows of tables.

    Of two records of the catalogue with one id and one time, the one that is read later counts.
    """
    window_ms = plan.settings.join.window
    settings = plan.settings.log
    decoder = decoder_of(plan, of_files=True)
    reader = EventReader(records, Validator(window_ms), decoder, now_ms)
    files = [file for path in paths for file in files_in(path)]
    with ExitStack() as stack:
        sides = read_feature_tables(settings, records, stack) if paths else {}
        for side, path in catalogue:
            if any(map(holds_catalogue_records, files_in(path))):
                for file in files_in(path):
                    reader.read(file)
            else:
                FeatureTable(side, path, settings, records, stack)
        tables = []
        for file in files:
            if _is_table(file, plan):
                tables.append(file)
                continue
            if not holds_catalogue_records(file):
                _check_settings_fit_events(file, plan)
            reader.read(file)
            if reader.events:  # they may follow the catalogue in one file
                _check_settings_fit_events(file, plan)
        if isinstance(decoder, RecordReader):
            for unread in decoder.unread:
                unread.end_files()
                records.warnings += unread.take_messages()
        if tables:
            read_impressions(tables, settings, sides, records, now_ms + window_ms)
        else:
            of_sides = [name for table in sides.values() for name in table.names]
            check_spelling(settings, [*settings.context, *settings.features, *of_sides] if sides else [])
            records.sort()
    return not reader.events


def _check_settings_fit_events(file: LogFile, plan: Plan) -> None:
    settings = plan.settings.log
    if settings.filter or settings.sample < 1 or isinstance(settings.candidates, int):
        raise SettingsError(
            f"{file.path} holds events, and [log] filter, sample and a number of candidates apply only to"
            " tables. Remove them."
        )
    if plan.settings.intake.unfiltered:
        raise SettingsError(filter_needed(plan.settings.intake.unfiltered[0], str(file.path)))


def _on_time(positions: Ints, time_ms: Ints) -> Arrivals:
    """Returns the arrivals of a table's rows, each at its own time and with no record.

    Rows are never late, and so never become the dead letters for which the join needs their records.
    """
    return Arrivals(offset=positions, seen_ms=time_ms, value=np.full(len(positions), b"", object))


def _positions_of(entries: pl.DataFrame) -> Iterator[int]:
    for first, form in zip(entries["first"].to_list(), entries["form"].to_list(), strict=True):
        yield first
        if form == PLAYED_ROW:
            yield first + 1


def _is_table(file: LogFile, plan: Plan) -> bool:
    settings = plan.settings.log
    if file.format in (Format.CSV, Format.PARQUET, Format.FRAME):
        return True
    has_own_shape = plan.decoder or plan.settings.intake.impressions or plan.settings.intake.stream_ends
    if has_own_shape or not (settings.maps_a_table or file.format is Format.JSON_ARRAY):
        return False
    outcome = settings.played or next(iter(settings.signals), None)
    return not holds_events(file, outcome, outcome_is_elsewhere=bool(settings.plays) or outcome in settings.columns)
