"""Where an agent with no state has got to. It writes its output and commits later, so a crash repeats some output."""

import math
from dataclasses import dataclass
from typing import Literal

from longplay.agents.commit.transport import Transport
from longplay.schemas.records import Fetch

_COMMIT_EVERY_S = 2


@dataclass
class PartitionOffset:
    generation: int
    next_offset: int
    """The output of all before this is durable."""
    committed_offset: int
    committed_s: float = -math.inf


class GroupOffsets:
    """`start` says where a partition with no committed offset begins. From "zero", what is deleted shows as a gap."""

    def __init__(self, transport: Transport, start: Literal["zero", "earliest", "latest"]) -> None:
        self._transport = transport
        self._start = start
        self._partitions: dict[tuple[str, int], PartitionOffset] = {}

    async def of(self, fetch: Fetch) -> PartitionOffset:
        known = self._partitions.get((fetch.topic, fetch.partition))
        if known is None or known.generation != fetch.generation:
            committed = await self._transport.committed(fetch.topic, fetch.partition)
            offsets = [offset for offset in (committed, known.next_offset if known else None) if offset is not None]
            if not offsets:
                earliest, end = await self._transport.bounds(fetch.topic, fetch.partition)
                offsets = [{"zero": 0, "earliest": earliest, "latest": end}[self._start]]
            known = PartitionOffset(fetch.generation, max(offsets), -1 if committed is None else committed)
            self._partitions[fetch.topic, fetch.partition] = known
        return known

    async def commit_if_due(self, fetch: Fetch) -> None:
        if self._transport.seconds() - self._partitions[fetch.topic, fetch.partition].committed_s >= _COMMIT_EVERY_S:
            await self._commit(fetch.topic, fetch.partition)

    async def commit_all(self) -> None:
        for topic, partition in self._partitions:
            await self._commit(topic, partition)

    async def _commit(self, topic: str, number: int) -> None:
        partition = self._partitions[topic, number]
        if partition.next_offset != partition.committed_offset:
            await self._transport.commit(topic, number, partition.next_offset)
        partition.committed_offset, partition.committed_s = partition.next_offset, self._transport.seconds()
