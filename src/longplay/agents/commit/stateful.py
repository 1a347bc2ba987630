"""The base of the agents with state, which fixes the order of their input, their output and their checkpoints."""

import logging
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

from longplay.agents.commit.outgoing import Outgoing
from longplay.agents.commit.transport import Transport, resume_from
from longplay.config.agent_settings import AgentSettings
from longplay.config.definitions import Definitions
from longplay.config.plan import Plan
from longplay.monitor.kafka_alerts import data_lost
from longplay.schemas.errors import LongplayError
from longplay.schemas.monitor import HealthRecord
from longplay.schemas.records import Fetch, Record
from longplay.schemas.summary import SummaryRecord
from longplay.stages.processor import Output, Processor
from longplay.stages.reward.grouping import JobResults
from longplay.state.checkpoint_log import Checkpoint, CheckpointLog, Position, Superseded
from longplay.state.model_registry import settings_record
from longplay.state.storage import Pair
from longplay.streams.namespace.topics import Topics

log = logging.getLogger(__name__)

P = TypeVar("P", bound=Processor)
State = TypeVar("State")

_IDLE_REPORT_EVERY_S = 60
"""How often an idle agent shows that it is alive."""
_IDLE_FULL_REPORT_EVERY_S = 900
"""How often an idle agent repeats the rest of its report, for a dashboard that starts."""
_IDLE_CHECKPOINTS = 30
"""While only the watermark moves, one checkpoint in so many is written. Such input is quickly replayed."""
_IDLE_SAVE_EVERY_S = 3600
"""How often a checkpoint is written even with no input.

Kafka compacts no segment until a later one has begun, and what was forgotten may be in the last.
"""


@dataclass
class Input:
    """One partition that an agent reads."""

    topic: str
    topic_id: str
    partition: int = 0
    next_offset: int = -1
    """The next offset to fetch."""
    waiting: deque[Record] = field(default_factory=deque)
    """Records that have been fetched, and that the processor has yet to take."""
    waiting_bytes: int = 0

    def add(self, records: list[Record]) -> None:
        self.waiting += records
        self.waiting_bytes += sum(len(record.value or b"") for record in records)

    def pop(self) -> Record:
        self.waiting_bytes -= len(self.waiting[0].value or b"")
        return self.waiting.popleft()

    def restart_at(self, offset: int) -> None:
        self.next_offset = offset
        self.waiting = deque()
        self.waiting_bytes = 0

    @property
    def position(self) -> Position:
        """How far the processor has come. The records that wait lie after it."""
        return Position(self.topic_id, self.waiting[0].offset if self.waiting else self.next_offset)


class StatefulAgent(ABC, Generic[P, State]):
    """An agent that runs a processor, and keeps its state in a checkpoint log.

    There are no Kafka transactions. Output is sent first and the checkpoint is written later, so a crash repeats output
    but never loses it. `send` and `_checkpoint` are the seven steps of that commit. docs/architecture.md numbers them
    in the same way, and says what a crash after each one does.
    """

    processor: P
    state_type: type[State]
    report_every_s: float

    def __init__(
        self, name: str, inputs: Sequence[Input], plan: Plan, transport: Transport, checkpoints: CheckpointLog
    ) -> None:
        self.name = name
        self.inputs = inputs
        self.plan = plan
        self.transport = transport
        self.topics = Topics(plan)
        self._checkpoints = checkpoints
        self.recovered = False
        self._generation = -1
        self.job_results: JobResults = {}
        self._saved: list[Position] = []
        """The positions in the last checkpoint."""
        self._saved_s = -math.inf
        self._saved_activity: object = None
        self._reported_s = -math.inf
        self._fully_reported_s = -math.inf
        self._reported_activity: object = None

    @abstractmethod
    async def open(self, state: State | None) -> None:
        """Makes the processor, from this state or from nothing."""

    @abstractmethod
    def steps(self) -> Iterator[Output]:
        """Gives the processor the waiting records that it can take now, and yields its outputs."""

    @abstractmethod
    def time_ms(self) -> int:
        """Returns how far the processor has come, in event time."""

    @abstractmethod
    def counts(self) -> object:
        """Returns a value that changes whenever an event arrives or an impression closes."""

    def activity(self) -> object:
        """Returns a value that changes with anything but the wall clock, which moves with no traffic at all."""
        is_replay = self.plan.settings.join.clock == "replay"
        return self.counts(), self.time_ms() if is_replay else None

    async def starting_point(self, checkpoint: Checkpoint[State, JobResults] | None) -> Checkpoint[Any, JobResults]:
        """Returns the checkpoint to go on from.

        With none, that is the inputs' first offsets. What retention has deleted from there is reported as lost.
        """
        if checkpoint:
            return checkpoint
        return Checkpoint(positions=[Position(each.topic_id, 0) for each in self.inputs], state=None, job_results={})

    async def append(self, name: str, records: list[Pair]) -> None:
        """Writes records to the internal topic that `Outgoing.private` calls `name`."""
        await self.transport.append(getattr(self.topics, name), records)

    async def flush(self) -> None:
        """Sends the outputs that were held back. It is called before each checkpoint."""

    async def saved(self) -> None:
        """Does the work that must wait until a checkpoint is durable."""

    async def store_restore_point(self, id: int) -> None:
        """Stores the agent's part of a restore point. It is called at each output that asks for one."""

    def report(self) -> Output:
        return self.processor.report()

    async def take(self, fetch: Fetch) -> None:
        try:
            rebalanced = fetch.generation != self._generation
            if not self.recovered or (rebalanced and not await self._checkpoints.is_mine()):
                await self._recover()
            self._generation = fetch.generation

            records = await self._enqueue(fetch)
            if records is None:
                return
            if records:
                await self.send(self.steps())
            if self._is_checkpoint_due():
                await self._checkpoint()
            await self._report()
        except Superseded:
            log.info("%s: another worker has written a checkpoint, so the state is read again.", self.name)
            self.recovered = False

    async def send(self, outputs: Iterator[Output]) -> None:
        """Runs steps 1 to 3 of the commit, until `outputs` ends. It is lazy, so reading it runs the processor."""
        while True:
            # 1. The processor updates its state in memory, and its outputs are encoded.
            outgoing = await self.transport.compute(partial(Outgoing, outputs))

            # 2. The result of a regrouping that has finished is added to the last checkpoint. A second run of the job
            #    might end differently, so no output that depends on it is sent before this.
            if outgoing.job_finished:
                await self._checkpoints.amend(self.job_results)
            if outgoing.job_finished or outgoing.private.keys() & {"models", "history"}:
                self._saved_activity = None  # so the next checkpoint is not put off, as an idle agent's is

            # 3. The output is sent and acknowledged: the public topics, then the internal ones. A crash from here to
            #    step 5 repeats it, with the same content.
            for topic, keyed in outgoing.public.items():
                await self.transport.publish(self.topics.public[topic], keyed)
            for name, records in outgoing.private.items():
                await self.append(name, records)
            if outgoing.restore_point is not None:
                await self.store_restore_point(outgoing.restore_point)
            if outgoing.last:
                return

    async def _checkpoint(self) -> None:
        """Runs steps 4 to 7 of the commit, unless a recent checkpoint has these positions already."""
        positions = [each.position for each in self.inputs]
        if positions == self._saved and self.transport.seconds() - self._saved_s < _IDLE_SAVE_EVERY_S:
            return
        await self.flush()
        state: Any = await self.transport.compute(self.processor.save)

        # 4. The chunks of the state that have changed are written to the checkpoint log.
        # 5. One manifest record names the chunks and the input offsets. This is the commit.
        # 6. What is no longer needed is deleted: old chunks by `write`, and a shard's buffered records by `saved`.
        await self._checkpoints.write(positions, state, self.job_results)
        self._saved = positions
        self._saved_s = self.transport.seconds()
        self._saved_activity = self.activity()
        await self.saved()

        # 7. The consumer group's offset is committed. It is only for tools that show lag.
        for source, position in zip(self.inputs, positions, strict=True):
            await self.transport.commit(source.topic, source.partition, position.next_offset)

    async def finish(self) -> None:
        if self.recovered and await self._checkpoints.is_mine():
            with suppress(Superseded):
                await self._checkpoint()

    def save_again(self) -> None:
        """Makes the next checkpoint be written, even if nothing has been read since the last."""
        self._saved = []
        self._saved_activity = None

    def report_dropped(self, stored: Definitions, wanted: Definitions) -> None:
        if places := self.plan.dropped(stored, wanted):
            log.warning("%s: what is no longer declared loses its state: %s.", self.name, ", ".join(places))

    async def publish_settings(self) -> None:
        await self.transport.append(self.topics.models, [settings_record(AgentSettings.of(self.plan, self.name))])

    async def report_lost(self, source: Input, start: int, end: int) -> None:
        alert = data_lost(source.topic, source.partition, start, end, self.time_ms())
        await self.send(iter([Output(alerts=[alert])]))

    async def _enqueue(self, fetch: Fetch) -> list[Record] | None:
        """Adds a fetch's new records to those that wait, so that each offset is taken once, and in order.

        Returns those records, or None if the fetch does not follow on from the last.
        """
        source = next(each for each in self.inputs if each.topic == fetch.topic)
        start = await resume_from(self.transport, fetch, source.next_offset)
        if start is None:
            return None
        if start > source.next_offset:
            await self.report_lost(source, source.next_offset, start)
        records = [record for record in fetch.records if record.offset >= start]
        source.add(records)
        source.next_offset = fetch.end
        return records

    async def _recover(self) -> None:
        """Claims the checkpoint log, makes the processor from its last checkpoint, and writes one as the new owner."""
        self.recovered = False
        last = await self._checkpoints.claim(self.state_type, JobResults)
        checkpoint = await self.starting_point(last)
        for source, position in zip(self.inputs, checkpoint.positions, strict=False):
            if position.topic_id != source.topic_id:
                raise LongplayError(
                    f"{source.topic} was deleted and made again, so the state of {self.name} no longer fits it. Start"
                    " again in a new namespace, or delete this one's other internal topics too."
                )
            source.restart_at(position.next_offset)
        self.job_results = checkpoint.job_results
        await self.open(checkpoint.state)
        self.recovered = True
        self._saved = []
        self._reported_activity = None
        await self._checkpoint()
        places = ", ".join(f"offset {each.next_offset} of {each.topic}" for each in self.inputs)
        log.info("%s: running, from %s.", self.name, places)

    def _is_checkpoint_due(self) -> bool:
        passed_ms = 1000 * (self.transport.seconds() - self._saved_s)
        every_ms = self.plan.settings.worker.checkpoint_every
        is_idle_wait_over = passed_ms >= min(_IDLE_CHECKPOINTS * every_ms, 1000 * _IDLE_SAVE_EVERY_S)
        return passed_ms >= every_ms and (is_idle_wait_over or self.activity() != self._saved_activity)

    async def _report(self) -> None:
        activity = self.activity()
        now_s = self.transport.seconds()
        idle = activity == self._reported_activity
        if now_s - self._reported_s < (_IDLE_REPORT_EVERY_S if idle else self.report_every_s):
            return
        report = self.report()
        self._reported_activity = activity
        self._reported_s = now_s
        if idle and now_s - self._fully_reported_s < _IDLE_FULL_REPORT_EVERY_S:
            report.monitor = [record for record in report.monitor if isinstance(record, HealthRecord | SummaryRecord)]
        else:
            self._fully_reported_s = now_s
        await self.send(iter([report]))
