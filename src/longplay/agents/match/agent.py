"""The match agent: the shards of the join that this worker owns, from `events` to `outcomes`."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from longplay.agents.commit.stateful import Input, StatefulAgent
from longplay.agents.commit.transport import Transport
from longplay.config.plan import Plan
from longplay.schemas.packing import format_of
from longplay.schemas.records import Fetch
from longplay.stages.match_processor import MatchProcessor, MatchProcessorState
from longplay.stages.processor import Output
from longplay.stages.reward.grouping import JobResults
from longplay.state.checkpoint_log import (
    Checkpoint,
    CheckpointLog,
    checkpoint_format,
    last_manifest,
    read_checkpoint,
    read_latest,
)
from longplay.state.disk_buffer import DiskBuffer, Store
from longplay.state.storage import LocalTable, Pair
from longplay.streams.namespace.topics import TopicMetadata, Topics

log = logging.getLogger(__name__)


class MatchShard(StatefulAgent[MatchProcessor, MatchProcessorState]):
    """One shard of the join, with its own checkpoints and event buffer."""

    state_type = MatchProcessorState
    report_every_s = 60

    def __init__(
        self, shard: int, plan: Plan, metadata: TopicMetadata, transport: Transport, table: LocalTable, store: Store
    ) -> None:
        topics = Topics(plan)
        self._input = Input(topics.events, metadata.ids[topics.events], shard)
        self._store = store
        self._place = f"{topics.events}, partition {shard}," if metadata.shards > 1 else topics.events
        checkpoints = CheckpointLog(transport, topics.checkpoint_log("match"), table, shard)
        super().__init__(f"match, shard {shard}", [self._input], plan, transport, checkpoints)

    async def starting_point(
        self, checkpoint: Checkpoint[MatchProcessorState, JobResults] | None
    ) -> Checkpoint[Any, JobResults]:
        """Returns the checkpoint to go on from.

        Shard 0 first goes on from the checkpoint of release 0.1, which `reward` leaves alone until then.
        """
        if checkpoint is None and self._input.partition == 0:
            topic = self.topics.checkpoint_log("reward")
            _, end = await self.transport.bounds(topic, 0)
            last = await last_manifest(self.transport, topic, end)
            # A backfill's checkpoint holds the whole feature store, so only an old one is read.
            is_old = last is not None and format_of(last.value or b"") == 1
            records = await read_latest(self.transport, topic, end) if is_old else {}
            if checkpoint_format(records) == 1:
                old = read_checkpoint(records, topic, self.state_type, JobResults)
                if old:
                    return Checkpoint(positions=old.positions, state=old.state, job_results={})
        return await super().starting_point(checkpoint)

    async def open(self, state: MatchProcessorState | None) -> None:
        self._buffer = DiskBuffer(self._store, self._place)
        self.processor = MatchProcessor(self.plan, self._buffer, state)
        missing = self._buffer.keep_only(self.processor.state.join.buffered_offsets())
        if missing:
            await self._refill_buffer(missing)

    async def _refill_buffer(self, missing: set[int]) -> None:
        """Reads the records at these offsets back into the event buffer, and reports those that Kafka has lost too."""
        source = self._input
        log.info("%s: reading %d records of open impressions back from %s.", self.name, len(missing), source.topic)
        async for records in self.transport.read(source.topic, min(missing), max(missing) + 1, source.partition):
            for offset, _, value in records:
                if offset in missing:
                    self._buffer[offset] = self._buffer.arrive(offset, value)
                    missing.remove(offset)
        if missing:
            self.processor.state.join.drop_lost_records(missing)
            await self.report_lost(source, min(missing), max(missing) + 1)

    def steps(self) -> Iterator[Output]:
        while self._input.waiting:
            record = self._input.pop()
            yield from self.processor.step(record.offset, self._buffer.arrive(record.offset, record.value))

    async def append(self, name: str, records: list[Pair]) -> None:
        await self.transport.append(self.topics.outcomes(self._input.partition), records)

    def time_ms(self) -> int:
        return self.processor.watermark_ms

    def counts(self) -> object:
        return self.processor.state.join.counters.copy().counts

    async def saved(self) -> None:
        self._buffer.sweep()


class MatchAgent:
    """The shards that the consumer group has placed on this worker. Each starts with its first fetch."""

    def __init__(
        self,
        plan: Plan,
        metadata: TopicMetadata,
        transport: Transport,
        tables: Sequence[LocalTable],
        store: Callable[[int], Store],
    ) -> None:
        self._plan = plan
        self._metadata = metadata
        self._transport = transport
        self._tables = tables
        self._store = store
        self.shards: dict[int, MatchShard] = {}

    async def take(self, fetch: Fetch) -> None:
        shard = fetch.partition
        if shard not in self.shards:
            self.shards[shard] = MatchShard(
                shard, self._plan, self._metadata, self._transport, table=self._tables[shard], store=self._store(shard)
            )
        await self.shards[shard].take(fetch)

    async def finish(self) -> None:
        for shard in self.shards.values():
            await shard.finish()

    def keep_only(self, owned: Collection[int]) -> None:
        """Frees the memory of the shards that have moved to other workers. Call it between fetches."""
        self.shards = {number: shard for number, shard in self.shards.items() if number in owned}
