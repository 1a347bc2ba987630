"""A learning agent: evaluates and trains the policies of one group, from `examples`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from msgspec import structs

from longplay.agents.stateful import Input, StatefulAgent
from longplay.agents.transport import Transport
from longplay.config.plan import Plan
from longplay.schemas.packed import Examples
from longplay.schemas.packing import unpack
from longplay.stages.learn_processor import LearnProcessor, LearnProcessorState
from longplay.stages.processor import Output
from longplay.stages.reward.grouping import JobResults
from longplay.state.checkpoint_log import Checkpoint, CheckpointLog, Position
from longplay.state.storage import LocalTable
from longplay.streams.topics import TopicMetadata, Topics


class LearnAgent(StatefulAgent[LearnProcessor, LearnProcessorState]):
    state_type, report_every_s = LearnProcessorState, 2

    def __init__(
        self, name: str, plan: Plan, metadata: TopicMetadata, transport: Transport, table: LocalTable, key: bytes
    ) -> None:
        topics = Topics(plan)
        self._input, self._key = Input(topics.examples, metadata.ids[topics.examples]), key
        checkpoints = CheckpointLog(transport, topics.checkpoint_log(name), table)
        super().__init__(name, [self._input], plan, transport, checkpoints)

    async def starting_point(
        self, checkpoint: Checkpoint[LearnProcessorState, JobResults] | None
    ) -> Checkpoint[Any, JobResults]:
        """A worker group may be added to an old namespace, and has then lost nothing."""
        if checkpoint or self.name == "learn":
            return await super().starting_point(checkpoint)
        earliest, _ = await self.transport.bounds(self._input.topic, 0)
        return Checkpoint([Position(self._input.topic_id, earliest)], None, {})

    async def open(self, state: LearnProcessorState | None) -> None:
        self.report_dropped(state.definitions if state else {}, self.plan.learn_definitions(self.name))
        self.processor = await self.transport.compute(partial(LearnProcessor, self.plan, self.name, self._key, state))

    def steps(self) -> Iterator[Output]:
        while self._input.waiting:
            record = self._input.pop()
            place = f"Offset {record.offset} of {self._input.topic}"
            yield from self.processor.step(unpack(record.value, Examples, place))
        yield self._ramp()

    def report(self) -> Output:
        """With no new examples, only the time can have changed what a ramp waits for."""
        steps = self._ramp().ramp_steps
        return structs.replace(self.processor.report(), ramp_steps=steps)

    def _ramp(self) -> Output:
        return self.processor.ramp(self.transport.now_ms() if self.plan.settings.join.clock == "wall" else None)

    def time_ms(self) -> int:
        return self.processor.state.progress.until_ms

    def counts(self) -> object:
        return self.processor.state.examples, self.processor.state.progress.counts
