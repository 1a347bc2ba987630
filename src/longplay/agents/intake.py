"""The intake agent: from the input topics to the `events` log."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from longplay.agents.transport import Transport, resume_from
from longplay.config.plan import Plan
from longplay.schemas.packed import Source
from longplay.schemas.packing import pack
from longplay.schemas.records import Fetch, Form
from longplay.schemas.times import NEVER_MS
from longplay.stages.intake.stage import IntakeStage, Probe
from longplay.state.storage import Pair
from longplay.streams.topics import Topics

_PROBE_EVERY_S = 0.5
_COMMIT_EVERY_S = 2


@dataclass
class _Partition:
    generation: int
    next_offset: int
    """All before this is in the `events` log."""
    committed_offset: int
    committed_s: float = -math.inf


class IntakeAgent:
    """Writes to `events`, and commits later. A crash between the two repeats rows, which the join skips."""

    def __init__(self, plan: Plan, topic_ids: Mapping[str, str], transport: Transport) -> None:
        self._settings, self._topics = plan.settings, Topics(plan)
        self._topic_ids, self._transport = topic_ids, transport
        self._intake = IntakeStage(plan.settings.join, plan.decoder, plan.raw_features)
        self._partitions: dict[tuple[str, int], _Partition] = {}
        self._broker_now_ms = self._probed_now_ms = NEVER_MS
        self._ends: list[list[int]] = []
        self._probed_s = -math.inf

    async def take(self, fetch: Fetch) -> None:
        partition = await self._partition(fetch)
        start = await resume_from(self._transport, fetch, partition.next_offset)
        if start is None:
            return
        # On the wall clock even an empty pack matters: it moves the watermark, and its ack has the broker's time.
        if start < fetch.end or self._settings.join.clock == "wall":
            source = Source(
                self._topics.inputs.index(fetch.topic), fetch.topic, self._topic_ids[fetch.topic], fetch.partition
            )
            records = [record for record in fetch.records if record.offset >= start]
            probe = await self._probe(source, fresh=any(record.form is Form.MARKER for record in records))
            if probe is None:
                self._transport.seek(fetch.topic, fetch.partition, start)
                return

            def packed() -> list[Pair]:
                return [(None, pack(events)) for events in self._intake.pack(source, start, fetch.end, records, probe)]

            sent = await self._transport.append(self._topics.events, await self._transport.compute(packed))
            self._broker_now_ms, partition.next_offset = sent.stamp_ms, fetch.end
        if self._transport.seconds() - partition.committed_s >= _COMMIT_EVERY_S:
            await self._commit(fetch.topic, fetch.partition)

    async def finish(self) -> None:
        for topic, partition in self._partitions:
            await self._commit(topic, partition)

    async def _partition(self, fetch: Fetch) -> _Partition:
        known = self._partitions.get((fetch.topic, fetch.partition))
        if known is None or known.generation != fetch.generation:
            committed = await self._transport.committed(fetch.topic, fetch.partition)
            offsets = [offset for offset in (committed, known.next_offset if known else None) if offset is not None]
            if not offsets:
                earliest, end = await self._transport.bounds(fetch.topic, fetch.partition)
                offsets = [earliest if self._settings.intake.start == "earliest" else end]
            known = _Partition(fetch.generation, max(offsets), -1 if committed is None else committed)
            self._partitions[fetch.topic, fetch.partition] = known
        return known

    async def _probe(self, source: Source, fresh: bool) -> Probe | None:
        """A marker needs `fresh` counts: a partition that was added before it was written must hold the watermark."""
        unknown = not self._ends or source.partition >= len(self._ends[source.input])
        if fresh or unknown or self._transport.seconds() - self._probed_s >= _PROBE_EVERY_S:
            now_ms, ends = self._broker_now_ms, await self._transport.probe(self._topics.inputs)
            if ends is None or source.partition >= len(ends[source.input]):
                return None
            self._probed_now_ms, self._ends, self._probed_s = now_ms, ends, self._transport.seconds()
        counts, ids = tuple(map(len, self._ends)), tuple(self._topic_ids[topic] for topic in self._topics.inputs)
        return Probe(self._probed_now_ms, counts, self._ends[source.input][source.partition], ids)

    async def _commit(self, topic: str, number: int) -> None:
        partition = self._partitions[topic, number]
        if partition.next_offset != partition.committed_offset:
            await self._transport.commit(topic, number, partition.next_offset)
        partition.committed_offset, partition.committed_s = partition.next_offset, self._transport.seconds()
