"""What a worker keeps on disk for each shard of `match`, or for `reward`: checkpoints, and a shard's event buffer."""

import math
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path

from longplay.agents.on_kafka.faust_table import FaustTable
from longplay.state import rocksdb
from longplay.state.disk_buffer import RocksStore, buffer_path

KEEP_S = 600
"""How long the files of a shard that has moved away are kept. In a rolling restart it soon comes back."""


class ShardDisk:
    """The local tables and event buffers in one agent's state folder, by shard."""

    def __init__(self, folder: Path, tables: Sequence[FaustTable]) -> None:
        self._folder = folder
        self.tables = tables
        self._stores: dict[int, RocksStore] = {}
        self._lost_s: dict[int, float] = {}
        self._purged_s = -math.inf

    def store(self, shard: int) -> RocksStore:
        if shard not in self._stores:
            self._stores[shard] = RocksStore(self._folder, shard)
        return self._stores[shard]

    def tidy(self, owned: Collection[int], standby: Collection[int], now_s: float) -> None:
        """Closes the files of the shards that have moved away, deletes them later, and now and then purges the others.

        Call it only once the agent has let go of the shards that are not `owned`.
        """
        others = [shard for shard in range(len(self.tables)) if shard not in owned]
        self._lost_s = {shard: self._lost_s.get(shard, now_s) for shard in others}
        for shard in others:
            if shard in self._stores:
                self._stores.pop(shard).close()
            if now_s - self._lost_s[shard] >= KEEP_S:
                shutil.rmtree(buffer_path(self._folder, shard), ignore_errors=True)
                if shard not in standby:
                    self.tables[shard].delete()
        if now_s - self._purged_s >= rocksdb.PURGE_EVERY_S:
            self._purged_s = now_s
            for table in self.tables:
                table.purge()
            for store in self._stores.values():
                store.purge()
            rocksdb.delete_old_damaged(self._folder)
