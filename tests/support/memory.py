"""A broker and a disk in memory, for the real agents. Every durable write can be paused before it and after it."""

import types
from collections import defaultdict
from typing import NamedTuple

from longplay.state.storage import Sent, Stored


@types.coroutine
def pause():
    yield


def complete(coroutine):
    """Run to the end with no fault."""
    try:
        while True:
            coroutine.send(None)
    except StopIteration as stop:
        return stop.value


class Entry(NamedTuple):
    offset: int
    key: bytes | None
    value: bytes | None
    stamp_ms: int
    form: object


class Partition:
    def __init__(self):
        self.entries, self.earliest, self.end, self.in_sync = {}, 0, 0, 3

    def append(self, key, value, stamp_ms, form=None):
        self.entries[self.end] = Entry(self.end, key, value, stamp_ms, form)
        self.end += 1

    def between(self, start, end):
        return [self.entries[offset] for offset in range(start, end) if offset in self.entries]

    def compact(self, keep_tombstones):
        latest = {entry.key: entry for entry in self.entries.values()}
        kept = [entry for entry in latest.values() if entry.value is not None or keep_tombstones]
        if self.entries:
            kept.append(self.entries[self.end - 1])  # Kafka never cleans its active segment
        self.entries = {entry.offset: entry for entry in sorted(kept)}

    def delete_before(self, offset):
        self.earliest = offset
        self.entries = {kept: entry for kept, entry in self.entries.items() if kept >= offset}


class MemoryBroker:
    def __init__(self, now_ms=0):
        self.now_ms, self.topics, self.committed = now_ms, defaultdict(lambda: [Partition()]), {}

    def records(self, topic):
        return [(entry.key, entry.value) for entry in self.topics[topic][0].entries.values()]


class MemoryTransport:
    """`chance` decides, for a probability, whether a small mishap happens."""

    def __init__(self, broker, group="", chance=lambda probability: False):
        self._broker, self._group, self._chance = broker, group, chance
        self.positions, self.paused, self._seconds = {}, set(), 0.0

    async def append(self, topic, records, number=0):
        partition, offsets = self._broker.topics[topic][number], []
        await pause()
        for key, value in records:
            offsets.append(partition.end)
            partition.append(key, value, stamp_ms := self._broker.now_ms)
            if self._chance(min(0.5, 3 / len(records))):
                await pause()
        await pause()
        return Sent(offsets[0], offsets[-1] + 1, stamp_ms)

    publish = append

    async def scatter(self, topic, records):
        """In either order, so that a crash may leave any partition without its part."""
        numbers = sorted(records, reverse=self._chance(0.5))
        return [await self.append(topic, records[number], number) for number in numbers]

    async def read(self, topic, start, end, number=0):
        for first in range(start, end, 20):
            await pause()
            if entries := self._broker.topics[topic][number].between(first, min(first + 20, end)):
                yield [Stored(*entry[:3]) for entry in entries]

    async def bounds(self, topic, partition):
        await pause()
        return self._broker.topics[topic][partition].earliest, self._broker.topics[topic][partition].end

    async def probe(self, topics):
        await pause()
        counts = [len(self._broker.topics[topic]) for topic in topics]
        await pause()
        ends = [[each.end for each in self._broker.topics[t][:count]] for t, count in zip(topics, counts, strict=True)]
        await pause()
        return None if self._chance(0.05) else ends

    def replicas(self, topic, partition):
        return self._broker.topics[topic][partition].in_sync, 3

    def pause(self, topic, partition, paused):
        (self.paused.add if paused else self.paused.discard)((topic, partition))

    async def committed(self, topic, partition):
        return self._broker.committed.get((self._group, topic, partition))

    async def group_offsets(self, group, topic, partitions):
        return [self._broker.committed.get((group.rpartition(".")[2], topic, n), 0) for n in range(partitions)]

    async def commit(self, topic, partition, offset):
        await pause()
        if not self._chance(0.2):
            self._broker.committed[self._group, topic, partition] = offset

    def seek(self, topic, partition, offset):
        self.positions[topic, partition] = offset

    async def compute(self, work):
        return work()

    def now_ms(self):
        return self._broker.now_ms

    def seconds(self):
        self._seconds += 0.3
        return self._seconds
