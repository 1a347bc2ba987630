"""A learning agent: evaluates and trains the policies of one group, from `examples`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from msgspec import structs

from longplay.agents.commit.stateful import Input, StatefulAgent
from longplay.agents.commit.transport import Transport
from longplay.agents.learn.snapshot_cache import SnapshotCache
from longplay.config.plan import Plan
from longplay.monitor.kafka_alerts import promotions_lost
from longplay.schemas.packed import Examples
from longplay.schemas.packing import unpack
from longplay.schemas.records import Fetch
from longplay.stages.learn_processor import LearnProcessor, LearnProcessorState
from longplay.stages.processor import Output
from longplay.stages.reward.grouping import JobResults
from longplay.state.checkpoint_log import Checkpoint, CheckpointLog, Position
from longplay.state.restore_points import Part, RestorePoints
from longplay.state.storage import LocalTable
from longplay.streams.namespace.topics import TopicMetadata, Topics


class LearnAgent(StatefulAgent[LearnProcessor, LearnProcessorState]):
    state_type = LearnProcessorState
    report_every_s = 2

    def __init__(
        self, name: str, plan: Plan, metadata: TopicMetadata, transport: Transport, table: LocalTable, key: bytes
    ) -> None:
        topics = Topics(plan)
        self._input = Input(topics.examples, metadata.ids[topics.examples])
        self._key = key
        checkpoints = CheckpointLog(transport, topics.checkpoint_log(name), table)
        super().__init__(name, [self._input], plan, transport, checkpoints)
        self._models_topic_id = metadata.ids[topics.models]
        self._cache = SnapshotCache()
        self._behind = False
        """Whether the topic has more examples than the last fetch brought."""
        self._points = RestorePoints(transport, topics.restore_points, topics.restore_chunks)

    async def take(self, fetch: Fetch) -> None:
        self._behind = fetch.more
        await super().take(fetch)
        if self.recovered and not fetch.records:
            await self.flush()

    async def starting_point(
        self, checkpoint: Checkpoint[LearnProcessorState, JobResults] | None
    ) -> Checkpoint[Any, JobResults]:
        """Returns the agent's part of a rebuild that it has yet to adopt, or else its checkpoint, or a fresh start.

        A worker group may be added to an old namespace, and has then lost nothing. It starts after the last rebuild,
        since the examples before that hold what was excluded.
        """
        index = await self._points.index()
        if part := index.pending(self.name, checkpoint.state.rebuilt_ms if checkpoint else 0):
            return await self._points.adopt(part, LearnProcessorState)
        if checkpoint or self.name == "learn":
            return await super().starting_point(checkpoint)
        start, _ = await self.transport.bounds(self._input.topic, 0)
        if rebuilt := index.committed.get("learn"):
            start = max(start, rebuilt.positions[0].next_offset)
        return Checkpoint(positions=[Position(self._input.topic_id, start)], state=None, job_results={})

    async def store_restore_point(self, id: int) -> None:
        state = await self.transport.compute(self.processor.save)
        part = Part(
            id=id,
            agent=self.name,
            positions=[self._input.position],
            time_ms=state.until_ms,
            excluded=state.progress.excluded,
        )
        await self._points.store(part, state)
        await self._points.add(part)

    async def open(self, state: LearnProcessorState | None) -> None:
        self.report_dropped(state.definitions if state else {}, self.plan.learn_definitions(self.name))
        self._cache.pop()
        self.processor = await self.transport.compute(partial(LearnProcessor, self.plan, self.name, self._key, state))
        await self.publish_settings()
        await self._follow_models_topic()

    async def _follow_models_topic(self) -> None:
        """Publishes the snapshots again if the topic of models was deleted and made again.

        Otherwise a server that starts now would have nothing until the next snapshot.
        """
        state = self.processor.state
        if state.models_topic_id not in (None, self._models_topic_id):
            alert = promotions_lost(self.topics.models, self.name, self.transport.now_ms())
            await self.send(iter([Output(alerts=[alert]), self.processor.publish_again()]))
        state.models_topic_id = self._models_topic_id

    def steps(self) -> Iterator[Output]:
        """Yields the processor's outputs, and then a summary if a ramp has taken a step.

        Without that summary, `status` would show the step beside an earlier look at the arms.
        """
        has_stepped = False
        for output in self._learn_from_waiting():
            has_stepped |= bool(output.ramp_steps)
            yield output
        if has_stepped:
            yield self.processor.report()

    def _learn_from_waiting(self) -> Iterator[Output]:
        now_s = self.transport.seconds()
        while self._input.waiting:
            record = self._input.pop()
            place = f"Offset {record.offset} of {self._input.topic}"
            for output in self.processor.step(unpack(record.value, Examples, place)):
                self._cache.add(output.snapshots, now_s)
                yield structs.replace(output, snapshots=[])
                if output.snapshots and self._cache.is_due(now_s, self.transport.now_ms()):
                    yield from self._release_snapshots()
        if not self._behind or self._cache.is_due(now_s, self.transport.now_ms()):
            yield from self._release_snapshots()
        yield self._ramp()

    async def flush(self) -> None:
        await self.send(self._release_snapshots())

    def report(self) -> Output:
        """Returns the report, with any step that a ramp takes now. Even with no new examples, time may have passed."""
        steps = self._ramp().ramp_steps
        return structs.replace(self.processor.report(), ramp_steps=steps)

    def _release_snapshots(self) -> Iterator[Output]:
        return (Output(snapshots=[each]) for each in self._cache.pop())

    def _ramp(self) -> Output:
        is_on_wall_clock = self.plan.settings.join.clock == "wall"
        return self.processor.ramp(self.transport.now_ms() if is_on_wall_clock else None)

    def time_ms(self) -> int:
        return self.processor.state.progress.until_ms

    def counts(self) -> object:
        return self.processor.state.examples, self.processor.state.progress.counts
