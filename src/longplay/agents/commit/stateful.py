"""What the agents with state share: the order of their input, their output and their checkpoints."""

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
from longplay.monitor.input_alerts import data_lost
from longplay.schemas.errors import LongplayError
from longplay.schemas.monitor import HealthRecord
from longplay.schemas.records import Fetch, Record
from longplay.schemas.summary import SummaryRecord
from longplay.stages.processor import Output, Processor
from longplay.stages.reward.grouping import JobResults
from longplay.state.checkpoint_log import Checkpoint, CheckpointLog, Position, Superseded
from longplay.state.model_registry import settings_record
from longplay.state.storage import Pair
from longplay.streams.topics import Topics

log = logging.getLogger(__name__)

P = TypeVar("P", bound=Processor)
State = TypeVar("State")

_IDLE_REPORT_EVERY_S = 60
_IDLE_FULL_REPORT_EVERY_S = 900
"""When idle, an agent only shows that it is alive. Now and then it repeats the rest, for a dashboard that starts."""
_IDLE_CHECKPOINTS = 30
"""While only the watermark moves, one checkpoint in so many is written. Such input is quickly replayed."""
_IDLE_SAVE_EVERY_S = 3600
"""Kafka compacts no segment until a later one has begun, and what was forgotten may be in the last."""


@dataclass
class Input:
    """One partition that an agent reads."""

    topic: str
    topic_id: str
    partition: int = 0
    next_offset: int = -1
    """The next to fetch."""
    waiting: deque[Record] = field(default_factory=deque)
    """Records that have been fetched, and that the processor has yet to take."""
    waiting_bytes: int = 0

    def add(self, records: list[Record]) -> None:
        self.waiting += records
        self.waiting_bytes += sum(len(record.value or b"") for record in records)

    def pop(self) -> Record:
        self.waiting_bytes -= len(self.waiting[0].value or b"")
        return self.waiting.popleft()

    @property
    def position(self) -> Position:
        return Position(self.topic_id, self.waiting[0].offset if self.waiting else self.next_offset)


class StatefulAgent(ABC, Generic[P, State]):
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
        self._saved_s = self._reported_s = self._fully_reported_s = -math.inf
        self._reported_progress: object = None
        self._saved_news: object = None

    @abstractmethod
    async def open(self, state: State | None) -> None:
        """Make the processor, from this state or from nothing."""

    @abstractmethod
    def steps(self) -> Iterator[Output]:
        """Give the processor the waiting records that it can take now."""

    @abstractmethod
    def time_ms(self) -> int:
        """Returns how far the processor has come, in event time."""

    @abstractmethod
    def counts(self) -> object:
        """Returns a value that changes whenever an event arrives or an impression closes."""

    def news(self) -> object:
        """Returns a value that changes with anything but the wall clock, which moves with no traffic at all."""
        return self.counts(), self.plan.settings.join.clock == "replay" and self.time_ms()

    async def starting_point(self, checkpoint: Checkpoint[State, JobResults] | None) -> Checkpoint[Any, JobResults]:
        """With no checkpoint, the inputs' first offsets. What retention has deleted from there is reported as lost."""
        if checkpoint:
            return checkpoint
        return Checkpoint([Position(each.topic_id, 0) for each in self.inputs], None, {})

    async def append(self, name: str, records: list[Pair]) -> None:
        await self.transport.append(getattr(self.topics, name), records)

    async def flush(self) -> None:
        """Sends the outputs that were held back. Is called before each checkpoint."""

    async def saved(self) -> None:
        """Is called once a checkpoint has become durable."""

    async def store_restore_point(self, id: int) -> None:
        """Is called at each output that asks for one."""

    def report(self) -> Output:
        return self.processor.report()

    async def take(self, fetch: Fetch) -> None:
        try:
            rebalanced = fetch.generation != self._generation
            if not self.recovered or (rebalanced and not await self._checkpoints.is_mine()):
                await self._recover()
            self._generation = fetch.generation

            # 1. Take each offset once, and in order.
            source = next(each for each in self.inputs if each.topic == fetch.topic)
            start = await resume_from(self.transport, fetch, source.next_offset)
            if start is None:
                return
            if start > source.next_offset:
                await self.report_lost(source, source.next_offset, start)
            source.add(records := [record for record in fetch.records if record.offset >= start])
            source.next_offset = fetch.end

            # 2. Compute and send. A crash from here to step 3 repeats these outputs, with the same content.
            if records:
                await self.send(self.steps())

            # 3. Now and then, save the state and the offsets as one.
            if self._is_checkpoint_due():
                await self._save()
            await self._report()
        except Superseded:
            log.info("%s: another worker has written a checkpoint, so the state is read again.", self.name)
            self.recovered = False

    async def finish(self) -> None:
        if self.recovered and await self._checkpoints.is_mine():
            with suppress(Superseded):
                await self._save()

    async def send(self, outputs: Iterator[Output]) -> None:
        while True:
            outgoing = await self.transport.compute(partial(Outgoing, outputs))
            if outgoing.job_finished:
                await self._checkpoints.amend(self.job_results)
            if outgoing.job_finished or outgoing.private.keys() & {"models", "history"}:
                self._saved_news = None
            for topic, keyed in outgoing.public.items():
                await self.transport.publish(self.topics.public[topic], keyed)
            for name, records in outgoing.private.items():
                await self.append(name, records)
            if outgoing.restore_point is not None:
                await self.store_restore_point(outgoing.restore_point)
            if outgoing.last:
                return

    def save_again(self) -> None:
        """Makes the next checkpoint be written, even if nothing has been read since the last."""
        self._saved = []
        self._saved_news = None

    def report_dropped(self, stored: Definitions, wanted: Definitions) -> None:
        if places := self.plan.dropped(stored, wanted):
            log.warning("%s: what is no longer declared loses its state: %s.", self.name, ", ".join(places))

    async def publish_settings(self) -> None:
        await self.transport.append(self.topics.models, [settings_record(AgentSettings.of(self.plan, self.name))])

    async def report_lost(self, source: Input, start: int, end: int) -> None:
        await self.send(iter([Output(alerts=[data_lost(source.topic, source.partition, start, end, self.time_ms())])]))

    async def _recover(self) -> None:
        self.recovered = False
        checkpoint = await self.starting_point(await self._checkpoints.claim(self.state_type, JobResults))
        for source, position in zip(self.inputs, checkpoint.positions, strict=False):
            if position.topic_id != source.topic_id:
                raise LongplayError(
                    f"{source.topic} was deleted and made again, so the state of {self.name} no longer fits it. Start"
                    " again in a new namespace, or delete this one's other internal topics too."
                )
            source.next_offset, source.waiting, source.waiting_bytes = position.next_offset, deque(), 0
        self.job_results = checkpoint.job_results
        await self.open(checkpoint.state)
        self.recovered = True
        self._saved = []
        self._reported_progress = None
        await self._save()
        places = ", ".join(f"offset {each.next_offset} of {each.topic}" for each in self.inputs)
        log.info("%s: running, from %s.", self.name, places)

    def _is_checkpoint_due(self) -> bool:
        passed_ms = 1000 * (self.transport.seconds() - self._saved_s)
        every_ms = self.plan.settings.worker.checkpoint_every
        is_idle_wait_over = passed_ms >= min(_IDLE_CHECKPOINTS * every_ms, 1000 * _IDLE_SAVE_EVERY_S)
        return passed_ms >= every_ms and (is_idle_wait_over or self.news() != self._saved_news)

    async def _save(self) -> None:
        positions = [each.position for each in self.inputs]
        if positions != self._saved or self.transport.seconds() - self._saved_s >= _IDLE_SAVE_EVERY_S:
            await self.flush()
            state: Any = await self.transport.compute(self.processor.save)
            await self._checkpoints.write(positions, state, self.job_results)
            self._saved, self._saved_s = positions, self.transport.seconds()
            self._saved_news = self.news()
            await self.saved()
            for source, position in zip(self.inputs, positions, strict=True):  # only for tools that show lag
                await self.transport.commit(source.topic, source.partition, position.next_offset)

    async def _report(self) -> None:
        news = self.news()
        now_s = self.transport.seconds()
        idle = news == self._reported_progress
        if now_s - self._reported_s < (_IDLE_REPORT_EVERY_S if idle else self.report_every_s):
            return
        self._reported_progress, self._reported_s, report = news, now_s, self.report()
        if idle and now_s - self._fully_reported_s < _IDLE_FULL_REPORT_EVERY_S:
            report.monitor = [record for record in report.monitor if isinstance(record, HealthRecord | SummaryRecord)]
        else:
            self._fully_reported_s = now_s
        await self.send(iter([report]))
