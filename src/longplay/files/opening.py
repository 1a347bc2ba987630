"""Which reader takes which file."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from longplay.config.plan import Plan
from longplay.files.files import Format, LogFile, files_in
from longplay.files.json_events import EventReader, holds_events
from longplay.files.log import Log
from longplay.files.records import Records
from longplay.schemas.errors import LongplayError, SettingsError
from longplay.stages.intake.decoder import Decoder
from longplay.stages.intake.validation import Validator


@contextmanager
def open_log(paths: Sequence[Path], plan: Plan, now_ms: int) -> Iterator[Log]:
    """`now_ms` stands for the Kafka timestamp of every record."""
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
