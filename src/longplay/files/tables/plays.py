"""Reads a separate table of plays as stream ends. Plays and impressions are sorted together to find whose each is."""

from contextlib import ExitStack

import msgspec
import polars as pl
from xxhash import xxh3_128_hexdigest

from longplay.config.log_settings import PlaySettings
from longplay.files.disk import Sorter, with_leaders
from longplay.files.files import files_in
from longplay.files.records import STREAM_END, Records
from longplay.files.tables.checks import Checker
from longplay.files.tables.header import Wanted
from longplay.files.tables.reading import read_table
from longplay.files.tables.rows import end_json, signal_dicts
from longplay.files.tables.table import PLACE, ReadContext
from longplay.files.tables.times import time_reader
from longplay.schemas.errors import LongplayError
from longplay.validation.rejected import Rejected

# The ranks of the rows that are sorted together. Of rows with equal keys, the impressions come before the plays.
_LEFT_OUT = 0
_SHOWN = 1
_PLAY = 2


class Plays:
    """The table that `[log.plays]` names.

    A play belongs to the impression that it names, or else to the last one of its user and item up to its time.
    """

    def __init__(self, settings: PlaySettings, reading: ReadContext, records: Records, stack: ExitStack) -> None:
        self._settings = settings
        self._reading = reading
        self._records = records
        self._stack = stack
        if settings.impression:
            self._keys = ["id"]
            self._sorter = Sorter(stack, "id", "rank")
        else:
            self._keys = ["user", "item"]
            self._sorter = Sorter(stack, "user", "item", "time", "rank")
        self._last_unmatched = ""
        """The place and the problem of the last play that belonged to no impression."""

    def add_impressions(self, rows: pl.DataFrame, left_out: bool = False) -> None:
        """Adds impressions to which plays may belong. The plays of those that are left out are left out with them."""
        rank = pl.lit(_LEFT_OUT if left_out else _SHOWN, pl.Int8)
        self._sorter.add(rows.select(*dict.fromkeys([*self._keys, "id"]), pl.col("time").fill_null(0), rank=rank))

    def read(self, latest_ms: int) -> None:
        """Reads the plays, and adds a stream end or a dead letter for each. Call it after `add_impressions`."""
        self._sort_plays(latest_ms)
        matched = 0
        for entries, leaders in with_leaders(self._sorter.sorted(), pl.col("rank") != _PLAY):
            if leaders is None:
                continue
            is_play = entries["rank"] == _PLAY
            plays = entries.filter(is_play)
            owners = leaders.filter(is_play)
            is_owned = (plays[self._keys].to_struct() == owners[self._keys].to_struct()).fill_null(False)
            matched += int(is_owned.sum())
            self._add_stream_ends(plays, owners.with_columns(rank=owners["rank"].set(~is_owned, None)))
        if self._last_unmatched and not matched:
            raise LongplayError(
                f"No play belongs to an impression of the log. {self._last_unmatched} Write ids alike in both tables."
            )

    def _add_stream_ends(self, plays: pl.DataFrame, owners: pl.DataFrame) -> None:
        """Adds the plays to the log's records. `owners` has each one's impression, with a null rank if it has none."""
        self._records.add_filtered(plays["place"].filter(owners["rank"] == _LEFT_OUT))
        signal_names = list(dict.fromkeys(self._settings.signals))
        contents = zip(
            plays[self._keys].rows(), plays["time"], plays["played"], signal_dicts(plays, signal_names), strict=True
        )
        for content, place, rank, impression_id, shown_ms in zip(
            contents, plays["place"], owners["rank"], owners["id"], owners["time"], strict=True
        ):
            keys, own_time_ms, played_ms, signals = content
            text = msgspec.json.encode(content)
            if rank == _SHOWN:
                time_ms = own_time_ms if self._settings.time else shown_ms
                # The id is a hash of the content, so equal rows that have a time are one play and its duplicates.
                # With no time, the row's number stands in its place, and every row counts.
                end = end_json(xxh3_128_hexdigest(text), impression_id, time_ms, played_ms, signals)
                self._records.add_event(time_ms, place, STREAM_END, end)
            elif rank is None:
                self._reject_unmatched(place, keys, text)

    def _sort_plays(self, latest_ms: int) -> None:
        """Reads and checks the table, and adds its good rows to the sorter."""
        plays = self._settings
        reading = self._reading
        named = {"impression": plays.impression, "user": plays.user, "item": plays.item}
        id_columns = {field: column for field, column in named.items() if column}
        names = filter(None, [*id_columns.values(), plays.time, plays.played, *plays.signals])
        wanted = Wanted(list(dict.fromkeys(names)), amounts=[plays.played])
        table = read_table(files_in(plays.file), wanted, lambda name: name in id_columns.values(), reading, self._stack)
        times = time_reader(table, plays.time, plays.time_format) if plays.time else None
        count = 0
        for chunk in table:
            check = Checker(chunk, reading.reject)
            typed = {}
            for key, (field, column) in zip(self._keys, id_columns.items(), strict=True):
                typed[key] = check.ids(column, field)
            if plays.time and times:
                typed["time"] = check.times(plays.time, times, latest_ms)
            else:
                typed["time"] = pl.int_range(count, count + len(chunk), eager=True)
            count += len(chunk)
            typed |= {"played": check.played_ms(plays), **check.signals(plays), "place": chunk[PLACE]}
            self._sorter.add(pl.DataFrame(typed).filter(check.good).with_columns(rank=pl.lit(_PLAY, pl.Int8)))

    def _reject_unmatched(self, place: int, keys: tuple[str, ...], play: bytes) -> None:
        if self._settings.impression:
            [impression_id] = keys
            problem = f'The log has no usable impression "{impression_id}".'
        else:
            user, item = keys
            problem = f'The log has no usable impression of the user "{user}" and the item "{item}" up to this time.'
        self._records.reject(place, Rejected("unmatched", "impression", f"{problem} Add it, or remove the play."), play)
        self._last_unmatched = f"{self._records.places.named(place)}: {problem}"
