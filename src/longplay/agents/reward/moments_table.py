"""Publishes the moments: as a public table by co-cluster, and with the clusters' members for servers to look up."""

import re

import msgspec

from longplay.groups.lookup import FrozenMoments
from longplay.state.checkpoint_log import CheckpointLog, catch_up
from longplay.state.storage import LocalTable, Stored, TableInMemory, TopicLog
from longplay.streams.namespace.topics import Topics

_CELL_KEY = re.compile(r"(?P<grouping>.+)/\d+/\d+")


class MomentsTable:
    """The writer of the topics `moments` and `internal.clusters`.

    `table` is the local copy of the public topic, from which it knows what has changed and what is gone.
    """

    def __init__(self, log: TopicLog, topics: Topics, table: LocalTable) -> None:
        self._log = log
        self._topic = topics.public["moments"]
        self._table = table
        # Written as checkpoints are, so the members are sent only when they change, and a stale writer does no harm.
        self._clusters = CheckpointLog(log, topics.clusters, TableInMemory())
        self._claimed = False
        self._end = -1
        """The end of the public topic after the last write, or -1 if another writer's records came between."""
        self._groupings: set[str] = set()
        """The groupings that this namespace has, or had when it last published."""

    async def is_mine(self) -> bool:
        """Returns whether both topics still end with what this object wrote."""
        if not self._claimed:
            return False
        _, end = await self._log.bounds(self._topic, 0)
        return end == self._end and await self._clusters.is_mine()

    async def publish(self, moments: FrozenMoments) -> None:
        if not (self._claimed and await self._clusters.is_mine()):
            last = await self._clusters.claim(FrozenMoments, dict)
            if last:
                self._groupings.update(last.state.groupings)
            self._claimed = True
        self._groupings.update(moments.groupings)
        await self._publish_cells(moments)
        await self._clusters.write(positions=[], state=moments, job_results={})

    async def _publish_cells(self, moments: FrozenMoments) -> None:
        """Writes the co-clusters whose moments have changed to the public topic, and deletes those that are gone."""
        _, self._end = await self._log.bounds(self._topic, 0)
        await catch_up(self._log, self._topic, 0, self._table, self._end)
        wanted = {key.encode(): msgspec.json.encode(cell) for key, cell in moments.cells()}
        keys = dict.fromkeys([*wanted, *filter(self._is_own, self._table)])
        records = [(key, wanted.get(key)) for key in keys if wanted.get(key) != self._table.get(key)]
        if not records:
            return
        sent = await self._log.append(self._topic, records)
        is_only_writer = sent.first == self._end and sent.end == self._end + len(records)
        self._end = sent.end if is_only_writer else -1
        if is_only_writer and self._table.next_offset() == sent.first:
            stored = [Stored(offset, key, value) for offset, (key, value) in enumerate(records, sent.first)]
            self._table.apply(stored, sent.end)

    def _is_own(self, key: bytes) -> bool:
        """Returns whether a key is of one of this namespace's groupings. Others may write to the topic too."""
        cell = _CELL_KEY.fullmatch(key.decode(errors="replace"))
        return cell is not None and cell["grouping"] in self._groupings
