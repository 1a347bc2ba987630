"""A log as one sequence of records in order of time, with markers that move the watermark in a replay."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64

from longplay.config.plan import Plan
from longplay.files.files import Format, LogFile, files_in
from longplay.files.json_events import EventReader, holds_events
from longplay.files.records import LogRecord, Records
from longplay.schemas.errors import LongplayError, SettingsError
from longplay.schemas.records import Form, Marker
from longplay.schemas.times import NEVER_MS
from longplay.stages.intake.decoder import Decoder
from longplay.stages.intake.rejected import Rejected
from longplay.stages.intake.validation import Validator

BATCH_RECORDS = 4096


class Batch(NamedTuple):
    start: int
    """The position of its first record in the log."""
    records: list[LogRecord]
    marker: Marker


class Log:
    def __init__(self, records: Records, window_ms: int, now_ms: int) -> None:
        self._records, self._window_ms, self.now_ms = records, window_ms, now_ms
        self.warnings = records.warnings
        self.latest_ms = self._latest_valid_ms()

    def __len__(self) -> int:
        return len(self._records)

    def count_before(self, time_ms: int) -> int:
        """How many events with a usable time are earlier."""
        dated, end = (bisect_left(range(len(self)), edge, key=self._records.time_ms) for edge in (0, max(time_ms, 0)))
        return end - dated

    def fingerprint(self) -> str:
        """Returns a hash of the log, so that a publish resumes only the same log."""
        digest = xxh3_64()
        for start in range(0, len(self), BATCH_RECORDS):
            for _, value in self.read(start, start + BATCH_RECORDS):
                digest.update(b"%d:%b" % (len(value or b""), value or b""))
        return digest.hexdigest()

    def batches(self, start: int = 0, more: bool = False, size: int = BATCH_RECORDS) -> Iterator[Batch]:
        """The last marker closes every impression, unless `more` events are to follow."""
        for first in range(start, max(len(self), start + 1), size):
            stop = min(first + size, len(self))
            if stop < len(self):
                watermark_ms = min(self._records.time_ms(stop), self.latest_ms)
            else:
                watermark_ms = self.latest_ms if more else self.latest_ms + self._window_ms + 1
            yield Batch(first, self.read(first, stop), Marker(max(watermark_ms, 0), sent=stop))

    def read(self, start: int, stop: int) -> list[LogRecord]:
        return self._records.read(start, stop)

    def place(self, position: int) -> tuple[str, int]:
        """The file and the line that a record came from."""
        return self._records.place(position)

    def _latest_valid_ms(self) -> int:
        """Returns the time of the last valid event. An invalid one must never move the watermark."""
        validator, stop, size = Validator(self._window_ms), len(self), 1
        while stop > 0 and self._records.time_ms(stop - 1) > NEVER_MS:
            start = max(stop - size, 0)
            for position, (form, value) in reversed(list(enumerate(self.read(start, stop), start))):
                validate = validator.stream_end if form is Form.STREAM_END else validator.impression
                try:
                    validate(value or b"", self.now_ms)
                except Rejected:
                    continue
                return self._records.time_ms(position)
            stop, size = start, BATCH_RECORDS
        return NEVER_MS


@contextmanager
def open_log(paths: Sequence[Path], plan: Plan, now_ms: int) -> Iterator[Log]:
    """Reads and sorts the files of a log. `now_ms` is used as the Kafka timestamp of every record."""
    window_ms, settings = plan.settings.join.window, plan.settings.log
    with ExitStack() as stack:
        records, tables = Records(stack), []
        events = EventReader(records, Validator(window_ms), Decoder(*plan.decoder) if plan.decoder else None, now_ms)
        for file in (file for path in paths for file in files_in(path)):
            if _is_table(file, plan):
                tables.append(file)
            elif settings.filter or settings.sample < 1 or isinstance(settings.candidates, int):
                raise SettingsError(
                    f"{file.path} holds events, and [log] filter, sample and a number of candidates apply only to"
                    " tables. Remove them."
                )
            else:
                events.read(file)
        if tables:
            from longplay.files.tables.impressions import read_impressions  # polars is slow to import

            read_impressions(tables, settings, records, now_ms + window_ms)
        records.sort()
        if not len(records):
            names = ", ".join(map(str, paths))
            raise LongplayError(f"There are no events in {names}. Check that it is the right file.")
        yield Log(records, window_ms, now_ms)


def _is_table(file: LogFile, plan: Plan) -> bool:
    settings = plan.settings.log
    if file.format in (Format.CSV, Format.PARQUET):
        return True
    if plan.decoder or not (settings.maps_a_table or file.format is Format.JSON_ARRAY):
        return False
    outcome = settings.played or next(iter(settings.signals), None)
    return not holds_events(file, outcome, bool(settings.plays) or outcome in settings.columns)
