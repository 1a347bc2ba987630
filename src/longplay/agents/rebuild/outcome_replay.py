"""Reads the shards' outcomes again, in an order in which the agent `reward` could have taken them."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import AsyncExitStack, aclosing

from longplay.schemas.errors import LongplayError
from longplay.schemas.packed import ShardOutcomes
from longplay.schemas.packing import unpack
from longplay.stages.reward.merge import Merge
from longplay.state.checkpoint_log import Position
from longplay.state.storage import TopicLog
from longplay.streams.namespace.topics import Topics


async def replay_outcomes(
    log: TopicLog, topics: Topics, starts: Sequence[Position], ends: Sequence[Position], merge: Merge
) -> AsyncGenerator[tuple[int, ShardOutcomes]]:
    """Yields the records from `starts` up to `ends`, each with its shard.

    Each comes from the shard that is furthest behind in `merge`, to which the caller must add it.
    """
    async with AsyncExitStack() as stack:
        readers = {}
        for shard, (start, end) in enumerate(zip(starts, ends, strict=True)):
            reader = _records(log, topics.outcomes(shard), start, end)
            readers[shard] = await stack.enter_async_context(aclosing(reader))
        while readers:
            shard = min(readers, key=lambda number: merge.shards[number].until_ms)
            record = await anext(readers[shard], None)
            if record is None:
                del readers[shard]
            else:
                yield shard, record


async def _records(log: TopicLog, topic: str, start: Position, end: Position) -> AsyncGenerator[ShardOutcomes]:
    expected = start.next_offset
    async with aclosing(log.read(topic, expected, end.next_offset)) as batches:
        async for records in batches:
            if records[0].offset != expected:
                break
            for offset, _, value in records:
                yield unpack(value, ShardOutcomes, f"Offset {offset} of {topic}")
            expected = records[-1].offset + 1
    if expected < end.next_offset:
        raise LongplayError(
            f"Offset {expected} of {topic} has just expired, so nothing was changed. Try again with a later --from."
        )
