"""A separate table of plays, as stream ends. Plays and impressions are sorted together to find whose each is."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import msgspec
import numpy as np
import polars as pl
from xxhash import xxh3_128_digest

from longplay.config.log_settings import PlaySettings
from longplay.files.disk import Sorter, with_leaders
from longplay.files.files import files_in
from longplay.files.records import STREAM_END, Records
from longplay.files.tables.candidates import decode_row
from longplay.files.tables.checks import Checker
from longplay.files.tables.features import named_rows
from longplay.files.tables.header import Wanted
from longplay.files.tables.reading import read_table
from longplay.files.tables.table import PLACE
from longplay.files.tables.times import time_reader
from longplay.schemas.columns import Ints, id_hashes
from longplay.schemas.errors import LongplayError
from longplay.schemas.events import StreamEnd
from longplay.stages.intake.rejected import Rejected

_LEFT_OUT, _SHOWN, _PLAY = range(3)
_RANK, _PLACE = 3, 4
"""An entry is the two halves of a key, the time that counts for matching, a rank, a place, a start and a size."""


def keys_of(texts: Iterable[str | None]) -> Ints:
    return id_hashes([text or "" for text in texts])


def pair_keys(users: pl.Series, items: pl.Series) -> Ints:
    return keys_of(users + "\0" + items)


def end_of(id: str, impression: str, time_ms: int, played_ms: float, signals: dict[str, Any]) -> bytes:
    return msgspec.json.encode(StreamEnd(id, impression, time_ms, played_ms, signals))


class Plays:
    """A play belongs to the impression that it names, or else to the last one of its user and item up to its time."""

    def __init__(self, settings: PlaySettings, decimal: str | None, records: Records, stack: ExitStack) -> None:
        self._settings, self._decimal, self._records, self._stack = settings, decimal, records, stack
        self._sorter = Sorter(stack, width=7, keys=6)

    def add_shown(self, keys: Ints, time_ms: Ints, places: Ints, starts: Ints, sizes: Ints) -> None:
        self._add(keys, time_ms, _SHOWN, places, starts, sizes)

    def add_left_out(self, keys: Ints, time_ms: Ints, places: Ints) -> None:
        """Their plays are left out with them."""
        self._add(keys, time_ms, _LEFT_OUT, places, 0, 0)

    def read(self, latest_ms: int) -> None:
        self._read_plays(latest_ms)
        matched, stray = 0, ""
        for entries, leaders in with_leaders(self._sorter.sorted(), lambda rows: rows[1:, _RANK] != _PLAY):
            is_play = entries[:, _RANK] == _PLAY
            plays, owners = entries[is_play], leaders[is_play]
            owned = (plays[:, :2] == owners[:, :2]).all(axis=1)
            matched += int(owned.sum())
            self._records.add_filtered(plays[owned & (owners[:, _RANK] == _LEFT_OUT), _PLACE])
            shown = owned & (owners[:, _RANK] == _SHOWN)
            for (place, *play), owner in zip(plays[shown, _PLACE:].tolist(), owners[shown, -2:].tolist(), strict=True):
                self._add_end(place, self._records.spool.read(*play), self._records.spool.read(*owner))
            for place, *play in plays[~owned, _PLACE:].tolist():
                stray = self._reject(place, self._records.spool.read(*play))
        if stray and not matched:
            raise LongplayError(f"No play belongs to an impression of the log. {stray} Write ids alike in both tables.")

    def _add(self, keys: Ints, time_ms: Ints | int, *others: Ints | int) -> None:
        columns = np.broadcast_arrays(*keys.T, 0 if self._settings.impression else time_ms, *others)
        self._sorter.add(np.column_stack(columns))

    def _read_plays(self, latest_ms: int) -> None:
        plays, records = self._settings, self._records
        ids = {field: column for field in ("impression", "user", "item") if (column := getattr(plays, field))}
        names = filter(None, [*ids.values(), plays.time, plays.played, *plays.signals])
        wanted = Wanted(list(dict.fromkeys(names)), amounts=[plays.played])
        is_id = set(ids.values()).__contains__
        table = read_table(
            files_in(plays.file), wanted, is_id, self._decimal, records.places, records.reject, self._stack
        )
        read_times = time_reader(table, plays.time, plays.time_format) if plays.time else None
        count = 0
        for chunk in table:
            check, count = Checker(chunk, records.reject), count + len(chunk)
            numbers = pl.int_range(count - len(chunk), count, eager=True)
            owners = [check.ids(column, field) for field, column in ids.items()]
            times = check.times(plays.time, read_times, latest_ms) if plays.time and read_times else numbers
            played, signals = check.played_ms(plays), check.signals(plays)
            owners, signals = ([column.filter(check.good) for column in each] for each in (owners, signals))
            times, played, places = (column.filter(check.good) for column in (times, played, chunk[PLACE]))
            named = named_rows({signal.name: signal.to_list() for signal in signals}, len(places))
            values = list(map(msgspec.json.encode, zip(zip(*owners, strict=True), times, played, named, strict=True)))
            sizes = np.array(list(map(len, values)), np.int64)
            starts = records.spool.append(b"".join(values)) + np.cumsum(sizes) - sizes
            keys = keys_of(owners[0]) if plays.impression else pair_keys(*owners)
            self._add(keys, times.to_numpy(), _PLAY, places.to_numpy(), starts, sizes)

    def _add_end(self, place: int, play: bytes, owner: bytes) -> None:
        row, (_, time_ms, played_ms, signals) = decode_row(owner), msgspec.json.decode(play)
        # So equal rows that have a time are one play and its duplicates. With no time, every row counts.
        id = xxh3_128_digest(play).hex()
        time_ms = time_ms if self._settings.time else row.time
        self._records.add_one(time_ms, place, STREAM_END, end_of(id, row.id, time_ms, played_ms, signals))

    def _reject(self, place: int, play: bytes) -> str:
        owner = msgspec.json.decode(play)[0]
        problem = (
            f'The log has no usable impression "{owner[0]}".'
            if self._settings.impression
            else 'The log has no usable impression of the user "{}" and the item "{}" up to this time.'.format(*owner)
        )
        self._records.reject(place, Rejected("unmatched", "impression", f"{problem} Add it, or remove the play."), play)
        return f"{self._records.places.named(place)}: {problem}"
