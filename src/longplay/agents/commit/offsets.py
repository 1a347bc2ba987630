"""The input offsets of an agent with no state. It writes its output and commits later, so a crash repeats some."""

import math
from collections.abc import Container
from dataclasses import dataclass
from typing import Literal

from longplay.agents.commit.transport import Transport
from longplay.schemas.records import Fetch

_COMMIT_EVERY_S = 2


@dataclass
class PartitionOffset:
    """How far an agent has read one partition, and how much of that it has committed."""

    generation: int
    next_offset: int
    """The next offset to read. The output of all records before it is durable."""
    committed_offset: int
    committed_s: float = -math.inf


class GroupOffsets:
    """The offsets of a consumer group, for the partitions that this agent has read.

    `start` says where a partition with no committed offset begins. From "zero", what is deleted shows as a gap.
    The topics of `read_whole` begin at their earliest record, whatever that says.
    """

    def __init__(
        self, transport: Transport, start: Literal["zero", "earliest", "latest"], read_whole: Container[str] = ()
    ) -> None:
        self._read_whole = read_whole
        self._transport = transport
        self._start = start
        self._partitions: dict[tuple[str, int], PartitionOffset] = {}

    async def of(self, fetch: Fetch) -> PartitionOffset:
        """Returns the offsets of a fetch's partition. After a rebalance it asks what has been committed meanwhile."""
        known = self._partitions.get((fetch.topic, fetch.partition))
        if known is not None and known.generation == fetch.generation:
            return known
        committed = await self._transport.committed(fetch.topic, fetch.partition)
        if known is not None:
            next_offset = max(known.next_offset, committed or 0)
        elif committed is not None:
            next_offset = committed
        else:
            earliest, end = await self._transport.bounds(fetch.topic, fetch.partition)
            start = "earliest" if fetch.topic in self._read_whole else self._start
            next_offset = {"zero": 0, "earliest": earliest, "latest": end}[start]
        offset = PartitionOffset(
            generation=fetch.generation,
            next_offset=next_offset,
            committed_offset=-1 if committed is None else committed,
        )
        self._partitions[fetch.topic, fetch.partition] = offset
        return offset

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
        partition.committed_offset = partition.next_offset
        partition.committed_s = self._transport.seconds()
