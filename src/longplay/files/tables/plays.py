"""A separate table of plays, as stream ends. Plays and impressions are sorted together to find whose each is."""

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

_LEFT_OUT, _SHOWN, _PLAY = range(3)


class Plays:
    """A play belongs to the impression that it names, or else to the last one of its user and item up to its time."""

    def __init__(self, settings: PlaySettings, reading: ReadContext, records: Records, stack: ExitStack) -> None:
        self._settings = settings
        self._reading = reading
        self._records = records
        self._stack = stack
        self._keys = ["id"] if settings.impression else ["user", "item"]
        self._sorter = Sorter(stack, *self._keys, *([] if settings.impression else ["time"]), "rank")

    def add_impressions(self, rows: pl.DataFrame, left_out: bool = False) -> None:
        """The plays of those that are left out go with them."""
        rank = pl.lit(_LEFT_OUT if left_out else _SHOWN, pl.Int8)
        self._sorter.add(rows.select(*dict.fromkeys([*self._keys, "id"]), pl.col("time").fill_null(0), rank=rank))

    def read(self, latest_ms: int) -> None:
        self._read_plays(latest_ms)
        matched = 0
        stray = ""
        names = list(dict.fromkeys(self._settings.signals))
        for entries, leaders in with_leaders(self._sorter.sorted(), pl.col("rank") != _PLAY):
            if leaders is None:
                continue
            plays, owners = (each.filter(entries["rank"] == _PLAY) for each in (entries, leaders))
            owned = (plays[self._keys].to_struct() == owners[self._keys].to_struct()).fill_null(False)
            ranks = owners["rank"].set(~owned, None)
            matched = matched + int(owned.sum())
            self._records.add_filtered(plays["place"].filter(ranks == _LEFT_OUT))
            rows = zip(
                plays[self._keys].rows(), plays["time"], plays["played"], signal_dicts(plays, names), strict=True
            )
            for play, place, rank, id, shown_ms in zip(
                rows, plays["place"], ranks, owners["id"], owners["time"], strict=True
            ):
                text = msgspec.json.encode(play)
                time_ms = play[1] if self._settings.time else shown_ms
                if rank == _SHOWN:
                    # So equal rows that have a time are one play and its duplicates. With no time, every row counts.
                    end = end_json(xxh3_128_hexdigest(text), id, time_ms, *play[2:])
                    self._records.add_event(time_ms, place, STREAM_END, end)
                elif rank is None:
                    stray = self._reject(place, play[0], text)
        if stray and not matched:
            raise LongplayError(f"No play belongs to an impression of the log. {stray} Write ids alike in both tables.")

    def _read_plays(self, latest_ms: int) -> None:
        plays = self._settings
        reading = self._reading
        ids = {field: column for field in ("impression", "user", "item") if (column := getattr(plays, field))}
        names = filter(None, [*ids.values(), plays.time, plays.played, *plays.signals])
        wanted = Wanted(list(dict.fromkeys(names)), amounts=[plays.played])
        table = read_table(files_in(plays.file), wanted, set(ids.values()).__contains__, reading, self._stack)
        times = time_reader(table, plays.time, plays.time_format) if plays.time else None
        count = 0
        for chunk in table:
            check = Checker(chunk, reading.reject)
            count = count + len(chunk)
            typed = dict(zip(self._keys, map(check.ids, ids.values(), ids), strict=True))
            numbers = pl.int_range(count - len(chunk), count, eager=True)
            typed["time"] = check.times(plays.time, times, latest_ms) if plays.time and times else numbers
            typed |= {"played": check.played_ms(plays), **check.signals(plays), "place": chunk[PLACE]}
            self._sorter.add(pl.DataFrame(typed).filter(check.good).with_columns(rank=pl.lit(_PLAY, pl.Int8)))

    def _reject(self, place: int, owner: tuple[str, ...], play: bytes) -> str:
        problem = (
            f'The log has no usable impression "{owner[0]}".'
            if self._settings.impression
            else 'The log has no usable impression of the user "{}" and the item "{}" up to this time.'.format(*owner)
        )
        self._records.reject(place, Rejected("unmatched", "impression", f"{problem} Add it, or remove the play."), play)
        return f"{self._records.places.named(place)}: {problem}"
