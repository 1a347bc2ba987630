"""Publishes the moments: as a public table by co-cluster, and with the clusters' members for servers to look up."""

import re

import msgspec

from longplay.groups.lookup import FrozenMoments
from longplay.state.checkpoint_log import CheckpointLog, catch_up
from longplay.state.storage import LocalTable, Stored, TableInMemory, TopicLog
from longplay.streams.topics import Topics

_CELL_KEY = re.compile(r"(?P<grouping>.+)/\d+/\d+")


class MomentsTable:
    """`table` is the local copy of the public topic, from which it knows what has changed and what is gone."""

    def __init__(self, log: TopicLog, topics: Topics, table: LocalTable) -> None:
        self._log = log
        self._topic = topics.public["moments"]
        self._table = table
        # Written as checkpoints are, so the members are sent only when they change, and a stale writer does no harm.
        self._clusters = CheckpointLog(log, topics.clusters, TableInMemory())
        self._claimed = False
        self._end = -1
        self._groupings: set[str] = set()
        """Those that this namespace has, or had when it last published."""

    async def is_mine(self) -> bool:
        """Whether both topics still end with what this wrote."""
        ends_here = self._claimed and (await self._log.bounds(self._topic, 0))[1] == self._end
        return ends_here and await self._clusters.is_mine()

    async def publish(self, moments: FrozenMoments) -> None:
        if not (self._claimed and await self._clusters.is_mine()):
            last = await self._clusters.claim(FrozenMoments, dict)
            self._groupings.update(last.state.groupings if last else ())
            self._claimed = True
        self._groupings.update(moments.groupings)
        _, self._end = await self._log.bounds(self._topic, 0)
        await catch_up(self._log, self._topic, 0, self._table, self._end)
        wanted = {key.encode(): msgspec.json.encode(cell) for key, cell in moments.cells()}
        keys = dict.fromkeys([*wanted, *filter(self._is_own, self._table)])
        if records := [(key, wanted.get(key)) for key in keys if wanted.get(key) != self._table.get(key)]:
            sent = await self._log.append(self._topic, records)
            expected = (self._end, self._end + len(records))
            self._end = sent.end if (sent.first, sent.end) == expected else -1
            if self._end == sent.end and self._table.next_offset() == sent.first:
                self._table.apply([Stored(offset, *pair) for offset, pair in enumerate(records, sent.first)], sent.end)
        await self._clusters.write([], moments, {})

    def _is_own(self, key: bytes) -> bool:
        """The topic may be one that others write to, such as another namespace."""
        cell = _CELL_KEY.fullmatch(key.decode(errors="replace"))
        return cell is not None and cell["grouping"] in self._groupings
