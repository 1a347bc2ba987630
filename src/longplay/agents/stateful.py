"""The agents that hold state: the join and the learners. `StatefulAgent` orders their output and checkpoints."""

import logging
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

import msgspec

from longplay.agents.transport import Transport, resume_from
from longplay.config.definitions import Definitions
from longplay.config.plan import Plan
from longplay.monitor.logs import log_alert
from longplay.schemas.errors import LongplayError
from longplay.schemas.monitor import HealthRecord
from longplay.schemas.packed import Events, Examples
from longplay.schemas.packing import pack, unpack
from longplay.schemas.records import Fetch, Record
from longplay.schemas.summary import EstimateRecord, SummaryRecord
from longplay.stages.join.counters import data_lost
from longplay.stages.join_processor import JoinProcessor, JoinProcessorState
from longplay.stages.learn_processor import LearnProcessor, LearnProcessorState
from longplay.stages.processor import Output, Processor
from longplay.stages.reward.grouping import JobResults, StartJob
from longplay.state.checkpoint_log import CheckpointLog, Position, Superseded
from longplay.state.disk_buffer import DiskBuffer, Store
from longplay.state.model_registry import snapshot_records
from longplay.state.storage import LocalTable, Pair
from longplay.streams.public import Keyed, public_records
from longplay.streams.topics import Topics

log = logging.getLogger(__name__)

P = TypeVar("P", bound=Processor)
State = TypeVar("State")

_SEND_BYTES = 8 * 2**20
_IDLE_REPORT_EVERY_S, _IDLE_FULL_REPORT_EVERY_S = 60, 900
"""When idle, an agent only shows that it is alive. Now and then it repeats the rest, for a dashboard that starts."""


class _Outgoing:
    """Outputs, encoded and gathered, so that many small steps share one round trip."""

    def __init__(self, outputs: Iterator[Output]) -> None:
        self.public: dict[str, Keyed] = defaultdict(list)
        self.examples: list[Pair] = []
        self.models: list[Pair] = []
        self.history: list[Pair] = []
        self.job_finished, self.last, size = False, True, 0
        for output in outputs:
            for alert in output.alerts:
                log_alert(alert)
            for topic, records in public_records(output):
                self.public[topic] += records
                size += sum(len(value) for _, value in records)
            for examples in () if output.examples is None else output.examples.split():
                self.examples.append((None, packed := pack(examples)))
                size += len(packed)
            for snapshot, slot in output.snapshots:
                self.models += (pieces := list(snapshot_records(snapshot, slot)))
                size += sum(len(value or b"") for _, value in pieces)
            periods = [record for record in output.monitor if isinstance(record, EstimateRecord) and record.final]
            self.history += [(None, msgspec.json.encode(record)) for record in periods]
            if output.job_finished or size >= _SEND_BYTES:
                self.job_finished, self.last = output.job_finished, False
                break


class StatefulAgent(ABC, Generic[P, State]):
    processor: P
    state_type: type[State]
    report_every_s: float

    def __init__(
        self, name: str, topic: str, plan: Plan, topic_ids: Mapping[str, str], transport: Transport, table: LocalTable
    ) -> None:
        self.name, self.topic, self.plan, self.transport = name, topic, plan, transport
        self._topics, self._topic_id = Topics(plan), topic_ids[topic]
        self._checkpoints = CheckpointLog(transport, self._topics.checkpoint_log(name), table)
        self.recovered = False
        self.job_results: JobResults = {}
        self.next_offset = self._saved_offset = self._generation = -1
        self._saved_s = self._reported_s = self._fully_reported_s = -math.inf
        self._reported_progress: object = None

    @abstractmethod
    async def open(self, state: State | None) -> None:
        """Make the processor, from this state or from nothing."""

    @abstractmethod
    def unpack(self, record: Record) -> object: ...

    @abstractmethod
    def time_ms(self) -> int:
        """Returns how far the processor has come, in event time."""

    @abstractmethod
    def counts(self) -> object:
        """Returns a value that changes whenever an event arrives or an impression closes."""

    async def first_offset(self) -> int:
        """Where a processor with no checkpoint starts. What retention has deleted from there on is reported as lost."""
        return 0

    def saved(self) -> None:
        """Is called once a checkpoint has become durable."""

    async def take(self, fetch: Fetch) -> None:
        try:
            rebalanced = fetch.generation != self._generation
            if not self.recovered or (rebalanced and not await self._checkpoints.is_mine()):
                await self._recover()
            self._generation = fetch.generation

            # 1. Take each offset once, and in order.
            start = await resume_from(self.transport, fetch, self.next_offset)
            if start is None:
                return
            if start > self.next_offset:
                await self.report_lost(self.next_offset, start)

            # 2. Compute and send. A crash from here to step 3 repeats these outputs, with the same content.
            if records := [record for record in fetch.records if record.offset >= start]:
                await self.send(self._steps(records))
            self.next_offset = fetch.end

            # 3. Now and then, save the state and the offset as one.
            if 1000 * (self.transport.seconds() - self._saved_s) >= self.plan.settings.worker.checkpoint_every:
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
            outgoing = await self.transport.compute(partial(_Outgoing, outputs))
            if outgoing.job_finished:
                await self._checkpoints.amend(self.job_results)
            for topic, records in outgoing.public.items():
                await self.transport.publish(self._topics.public[topic], records)
            for name in "examples", "models", "history":
                if pairs := getattr(outgoing, name):
                    await self.transport.append(getattr(self._topics, name), pairs)
            if outgoing.last:
                return

    def report_dropped(self, stored: Definitions, wanted: Definitions) -> None:
        if places := self.plan.dropped(stored, wanted):
            log.warning("%s: what is no longer declared loses its state: %s.", self.name, ", ".join(places))

    async def report_lost(self, start: int, end: int) -> None:
        await self.send(iter([Output(alerts=[data_lost(self.topic, 0, start, end, self.time_ms())])]))

    def _steps(self, records: list[Record]) -> Iterator[Output]:
        for record in records:
            yield from self.processor.step(record.offset, self.unpack(record))

    async def _recover(self) -> None:
        self.recovered = False
        checkpoint = await self._checkpoints.claim(self.state_type, JobResults)
        if checkpoint and checkpoint.position.topic_id != self._topic_id:
            raise LongplayError(
                f"{self.topic} was deleted and made again, so the state of {self.name} no longer fits it. Start again"
                " in a new namespace, or delete this one's other internal topics too."
            )
        self.next_offset = checkpoint.position.next_offset if checkpoint else await self.first_offset()
        self.job_results = checkpoint.job_results if checkpoint else {}
        await self.open(checkpoint.state if checkpoint else None)
        self.recovered, self._saved_offset, self._reported_progress = True, -1, None
        await self._save()
        log.info("%s: running, from offset %d of %s.", self.name, self.next_offset, self.topic)

    async def _save(self) -> None:
        if self.next_offset != self._saved_offset:
            state: Any = await self.transport.compute(self.processor.save)
            await self._checkpoints.write(Position(self._topic_id, self.next_offset), state, self.job_results)
            self._saved_offset, self._saved_s = self.next_offset, self.transport.seconds()
            self.saved()
            await self.transport.commit(self.topic, 0, self.next_offset)  # only for tools that show lag

    async def _report(self) -> None:
        # On the wall clock the watermark moves with no traffic at all, so that does not count as progress.
        news = self.counts(), self.plan.settings.join.clock == "replay" and self.time_ms()
        now_s, idle = self.transport.seconds(), news == self._reported_progress
        if now_s - self._reported_s < (_IDLE_REPORT_EVERY_S if idle else self.report_every_s):
            return
        self._reported_progress, self._reported_s, report = news, now_s, self.processor.report()
        if idle and now_s - self._fully_reported_s < _IDLE_FULL_REPORT_EVERY_S:
            report.monitor = [record for record in report.monitor if isinstance(record, HealthRecord | SummaryRecord)]
        else:
            self._fully_reported_s = now_s
        await self.send(iter([report]))


class JoinAgent(StatefulAgent[JoinProcessor, JoinProcessorState]):
    state_type, report_every_s = JoinProcessorState, 60

    def __init__(
        self, plan: Plan, ids: Mapping[str, str], transport: Transport, table: LocalTable, store: Store, start: StartJob
    ) -> None:
        super().__init__("join", Topics(plan).events, plan, ids, transport, table)
        self._store, self._start_job = store, start

    async def open(self, state: JoinProcessorState | None) -> None:
        self.report_dropped(state.definitions if state else {}, self.plan.join_definitions())
        self._buffer = DiskBuffer(self._store, self.topic)
        self.processor = JoinProcessor(self.plan, self._buffer, self._start_job, self.job_results, state)
        if missing := self._buffer.keep_only(self.processor.state.join.buffered_offsets()):
            log.info("join: reading %d records of open impressions back from %s.", len(missing), self.topic)
            async for records in self.transport.read(self.topic, min(missing), max(missing) + 1):
                for offset, _, value in records:
                    if offset in missing:
                        self._buffer[offset] = self._buffer.arrive(offset, value)
                        missing.remove(offset)
        if missing:
            self.processor.state.join.forget(missing)
            await self.report_lost(min(missing), max(missing) + 1)

    def unpack(self, record: Record) -> Events:
        return self._buffer.arrive(record.offset, record.value)

    def time_ms(self) -> int:
        return self.processor.watermark_ms

    def counts(self) -> object:
        return self.processor.progress(self.next_offset).counts

    def saved(self) -> None:
        self._buffer.sweep()


class LearnAgent(StatefulAgent[LearnProcessor, LearnProcessorState]):
    state_type, report_every_s = LearnProcessorState, 2

    def __init__(
        self, name: str, plan: Plan, topic_ids: Mapping[str, str], transport: Transport, table: LocalTable, key: bytes
    ) -> None:
        super().__init__(name, Topics(plan).examples, plan, topic_ids, transport, table)
        self._key = key

    async def open(self, state: LearnProcessorState | None) -> None:
        self.report_dropped(state.definitions if state else {}, self.plan.learn_definitions(self.name))
        self.processor = await self.transport.compute(partial(LearnProcessor, self.plan, self.name, self._key, state))

    async def first_offset(self) -> int:
        """A worker group may be added to an old namespace, and has then lost nothing."""
        return 0 if self.name == "learn" else (await self.transport.bounds(self.topic, 0))[0]

    def unpack(self, record: Record) -> Examples:
        return unpack(record.value, Examples, f"Offset {record.offset} of {self.topic}")

    def time_ms(self) -> int:
        return self.processor.state.progress.until_ms

    def counts(self) -> object:
        return self.processor.state.examples, self.processor.state.progress.counts
