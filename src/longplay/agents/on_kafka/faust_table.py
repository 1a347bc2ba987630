"""A checkpoint log's local table, through Faust's internals."""

import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from faust.types import TP

from longplay.state.rocksdb import purge_table, table_errors, table_keys
from longplay.state.storage import Stored
from longplay.streams.namespace.topics import TOMBSTONES_S


class FaustTable:
    """One partition of a Faust table in RocksDB, which Faust restores from its changelog and keeps warm on a standby.

    `table[key] = value` would write RocksDB before Kafka, so the checkpoint log writes Kafka itself.
    """

    def __init__(self, table: Any, topic: str, partition: int, folder: Path) -> None:
        self._table = table
        self._tp = TP(topic, partition)
        self._folder = folder
        self._path: Path = table.data.partition_path(partition)
        written_s = max((file.stat().st_mtime for file in self._path.glob("*")), default=0)
        # After so long it may have missed tombstones, and would keep what they delete.
        if time.time() - written_s > TOMBSTONES_S:
            shutil.rmtree(self._path, ignore_errors=True)
        if self._path.exists():
            iter(self)  # reads every block, so that damage is found before Faust meets it

    def delete(self) -> None:
        """Deletes the partition's files. Call it only if this worker is neither its owner nor its standby."""
        opened = self._table.data._dbs.pop(self._tp.partition, None)
        if opened is not None:
            with table_errors(self._folder):
                opened.close()
        shutil.rmtree(self._path, ignore_errors=True)

    def purge(self) -> None:
        opened = self._table.data._dbs.get(self._tp.partition)
        if opened is not None:
            purge_table(opened, self._folder)

    def next_offset(self) -> int:
        with table_errors(self._folder):
            applied: int | None = self._table.persisted_offset(self._tp)
        return 0 if applied is None else applied + 1

    def apply(self, records: Sequence[Stored], next_offset: int) -> None:
        messages = [
            SimpleNamespace(tp=self._tp, partition=self._tp.partition, offset=next_offset - 1, key=key, value=value)
            for _, key, value in records
        ]
        with table_errors(self._folder):
            self._table.apply_changelog_batch([SimpleNamespace(message=message) for message in messages])
            self._table.data.set_persisted_offset(self._tp, next_offset - 1)

    def get(self, key: bytes) -> bytes | None:
        with table_errors(self._folder):
            value: bytes | None = self._table.data._db_for_partition(self._tp.partition).get(key)
        return value

    def __iter__(self) -> Iterator[bytes]:
        with table_errors(self._folder):
            keys = table_keys(self._table.data._db_for_partition(self._tp.partition))
        return (key for key in keys if key != self._table.data.offset_key)
