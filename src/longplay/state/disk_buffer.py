"""A worker keeps the join's event buffer on disk. It is a copy of part of `events`, so it needs no changelog."""

from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path
from typing import cast

from rocksdict import DBCompressionType, Options, Rdict

from longplay.schemas.packed import Events
from longplay.schemas.packing import unpack
from longplay.state.rocksdb import purge_table, table_errors, table_keys

_CACHED_RECORDS = 48


class RocksStore:
    """One shard's `Store` in the agent's `folder`. A failed read, of a missing key too, raises `DamagedFolder`."""

    def __init__(self, folder: Path, shard: int) -> None:
        options = Options(raw_mode=True)
        options.create_if_missing(True)
        options.set_compression_type(DBCompressionType.none())  # packed records are compressed already
        options.set_write_buffer_size(16 * 2**20)
        # Values go to files of their own, so that compaction does not read them.
        options.set_enable_blob_files(True)
        options.set_min_blob_size(1024)
        options.set_enable_blob_gc(True)
        options.set_keep_log_file_num(2)
        self._folder = folder
        with table_errors(folder):
            self._table = Rdict(str(buffer_path(folder, shard)), options)

    def __getitem__(self, key: bytes) -> bytes:
        with table_errors(self._folder):
            return cast(bytes, self._table[key])

    def __setitem__(self, key: bytes, value: bytes) -> None:
        with table_errors(self._folder):
            self._table[key] = value

    def __delitem__(self, key: bytes) -> None:
        with table_errors(self._folder):
            del self._table[key]

    def keys(self) -> list[bytes]:
        with table_errors(self._folder):
            return table_keys(self._table)

    def purge(self) -> None:
        purge_table(self._table, self._folder)

    def close(self) -> None:
        with table_errors(self._folder):
            self._table.close()


def buffer_path(folder: Path, shard: int) -> Path:
    return folder / f"buffer-{shard}"


Store = RocksStore | dict[bytes, bytes]
"""A store holds bytes by key. A simulation uses a dict."""


class DiskBuffer:
    def __init__(self, store: Store, topic: str) -> None:
        self._store = store
        self._topic = topic
        self._cache: OrderedDict[int, Events] = OrderedDict()
        self._arrived: dict[int, bytes] = {}
        self._released: list[int] = []

    def arrive(self, offset: int, data: bytes | None) -> Events:
        """Unpacks a record, and holds on to its bytes in case the join buffers it."""
        events = unpack(data, Events, f"Offset {offset} of {self._topic}")
        self._arrived = {offset: data or b""}
        return events

    def __setitem__(self, offset: int, events: Events) -> None:
        self._store[_key(offset)] = self._arrived[offset]
        self._remember(offset, events)

    def __getitem__(self, offset: int) -> Events:
        if offset not in self._cache:
            place = f"The state folder's copy of offset {offset} of {self._topic} (which is safe to delete)"
            self._remember(offset, unpack(self._store[_key(offset)], Events, place))
        self._cache.move_to_end(offset)
        return self._cache[offset]

    def __delitem__(self, offset: int) -> None:
        self._cache.pop(offset, None)
        self._released.append(offset)

    def sweep(self) -> None:
        """Deletes what the join has released. Call it after a checkpoint, since the one before still needs them."""
        while self._released:
            del self._store[_key(self._released.pop())]

    def keep_only(self, offsets: Iterable[int]) -> set[int]:
        """Deletes all other records, and returns those of `offsets` that are not here."""
        wanted = set(offsets)
        present = {int.from_bytes(key) for key in self._store.keys()}  # noqa: SIM118
        self._released = list(present - wanted)
        self.sweep()
        return wanted - present

    def _remember(self, offset: int, events: Events) -> None:
        self._cache[offset] = events
        if len(self._cache) > _CACHED_RECORDS:
            self._cache.popitem(last=False)


def _key(offset: int) -> bytes:
    return offset.to_bytes(8)
