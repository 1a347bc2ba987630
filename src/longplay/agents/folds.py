"""The agents that hold state: the join and the learners. The order of their durable writes stands here alone."""

import logging
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

import msgspec

from longplay.agents.bus import Bus, resume_from
from longplay.agents.logs import log_alert
from longplay.schemas.errors import LongplayError
from longplay.schemas.monitor import HealthRecord
from longplay.schemas.packed import Events, Examples
from longplay.schemas.packing import pack, unpack
from longplay.schemas.records import Fetch, Record
from longplay.schemas.summary import EstimateRecord, SummaryRecord
from longplay.stages.fold import Fold, Output
from longplay.stages.grouping import JobResults, StartJob
from longplay.stages.learn import LearnStage, LearnState
from longplay.stages.plan import Definitions, Plan
from longplay.stages.reward import RewardStage, RewardState
from longplay.stages.tally import data_lost
from longplay.state.catalogue import snapshot_records
from longplay.state.journal import Journal, Position, Superseded
from longplay.state.log import Pair, Table
from longplay.state.shelf import DiskShelf, Store
from longplay.streams.public import Keyed, public_records
from longplay.streams.topics import Topics

log = logging.getLogger(__name__)

Input = TypeVar("Input")
State = TypeVar("State")

_SEND_BYTES = 8 * 2**20
_IDLE_REPORT_EVERY_S, _IDLE_FULL_REPORT_EVERY_S = 60, 900
"""With no news, an agent only shows that it is alive. Now and then it repeats the rest, for a dashboard that starts."""


class _Outgoing:
    """Outputs, encoded and gathered, so that many small steps share one round trip."""

    def __init__(self, outputs: Iterator[Output]) -> None:
        self.public: dict[str, Keyed] = defaultdict(list)
        self.examples: list[Pair] = []
        self.models: list[Pair] = []
        self.history: list[Pair] = []
        self.decided, self.last, size = False, True, 0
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
            if output.decided or size >= _SEND_BYTES:
                self.decided, self.last = output.decided, False
                break


class FoldAgent(ABC, Generic[Input, State]):
    state_type: type[State]
    report_every_s: float

    def __init__(self, name: str, topic: str, plan: Plan, topic_ids: Mapping[str, str], bus: Bus, table: Table) -> None:
        self.name, self.topic, self.plan, self.bus = name, topic, plan, bus
        self._topics, self._topic_id = Topics(plan), topic_ids[topic]
        self._journal = Journal(bus, self._topics.journal(name), table)
        self.fold: Fold[Input] | None = None
        self.decisions: JobResults = {}
        self.next_offset = self._saved_offset = self._generation = -1
        self._saved_s = self._reported_s = self._fully_reported_s = -math.inf
        self._reported_news: object = None

    @abstractmethod
    async def open(self, state: State | None) -> Fold[Input]:
        """The fold, from this state or from nothing."""

    @abstractmethod
    def unpack(self, record: Record) -> Input: ...

    @abstractmethod
    def time_ms(self) -> int:
        """How far the fold has come, in event time."""

    @abstractmethod
    def counts(self) -> object:
        """What changes whenever an event comes or an impression closes."""

    async def first_offset(self) -> int:
        """Where a fold with no checkpoint starts. What retention has deleted from there on is reported as lost."""
        return 0

    def saved(self) -> None:
        """A checkpoint has become durable."""

    async def take(self, fetch: Fetch) -> None:
        try:
            if self.fold is None or (fetch.generation != self._generation and not await self._journal.is_mine()):
                await self._recover()
            self._generation = fetch.generation

            # 1. Take each offset once, and in order.
            start = await resume_from(self.bus, fetch, self.next_offset)
            if start is None:
                return
            if start > self.next_offset:
                await self.report_lost(self.next_offset, start)

            # 2. Compute and send. A crash from here to step 3 repeats these outputs, with the same content.
            if records := [record for record in fetch.records if record.offset >= start]:
                await self.send(self._steps(records))
            self.next_offset = fetch.end

            # 3. Now and then, save the state and the offset as one.
            if 1000 * (self.bus.seconds() - self._saved_s) >= self.plan.settings.worker.checkpoint_every:
                await self._save()
            await self._report()
        except Superseded:
            log.info("%s: another worker has written to the journal, so the state is read again.", self.name)
            self.fold = None

    async def finish(self) -> None:
        if self.fold and await self._journal.is_mine():
            with suppress(Superseded):
                await self._save()

    async def send(self, outputs: Iterator[Output]) -> None:
        while True:
            outgoing = await self.bus.compute(partial(_Outgoing, outputs))
            if outgoing.decided:
                await self._journal.amend(self.decisions)
            for topic, records in outgoing.public.items():
                await self.bus.publish(self._topics.public[topic], records)
            for name in "examples", "models", "history":
                if pairs := getattr(outgoing, name):
                    await self.bus.append(getattr(self._topics, name), pairs)
            if outgoing.last:
                return

    def report_dropped(self, stored: Definitions, wanted: Definitions) -> None:
        if places := self.plan.dropped(stored, wanted):
            log.warning("%s: what is no longer declared loses its state: %s.", self.name, ", ".join(places))

    async def report_lost(self, start: int, end: int) -> None:
        await self.send(iter([Output(alerts=[data_lost(self.topic, 0, start, end, self.time_ms())])]))

    def _steps(self, records: list[Record]) -> Iterator[Output]:
        assert self.fold
        for record in records:
            yield from self.fold.step(record.offset, self.unpack(record))

    async def _recover(self) -> None:
        self.fold = None
        checkpoint = await self._journal.claim(self.state_type, JobResults)
        if checkpoint and checkpoint.position.topic_id != self._topic_id:
            raise LongplayError(
                f"{self.topic} was deleted and made again, so the state of {self.name} no longer fits it. Start again"
                " in a new namespace, or delete this one's other internal topics too."
            )
        self.next_offset = checkpoint.position.next_offset if checkpoint else await self.first_offset()
        self.decisions = checkpoint.decisions if checkpoint else {}
        self.fold = await self.open(checkpoint.state if checkpoint else None)
        self._saved_offset, self._reported_news = -1, None
        await self._save()
        log.info("%s: running, from offset %d of %s.", self.name, self.next_offset, self.topic)

    async def _save(self) -> None:
        if self.fold and self.next_offset != self._saved_offset:
            state: Any = await self.bus.compute(self.fold.save)
            await self._journal.write(Position(self._topic_id, self.next_offset), state, self.decisions)
            self._saved_offset, self._saved_s = self.next_offset, self.bus.seconds()
            self.saved()
            await self.bus.commit(self.topic, 0, self.next_offset)  # for lag tools: the journal says where to resume

    async def _report(self) -> None:
        assert self.fold
        # The wall clock moves with no traffic at all, so that is no news.
        news = self.counts(), self.plan.settings.join.clock == "replay" and self.time_ms()
        now_s, idle = self.bus.seconds(), news == self._reported_news
        if now_s - self._reported_s < (_IDLE_REPORT_EVERY_S if idle else self.report_every_s):
            return
        self._reported_news, self._reported_s, report = news, now_s, self.fold.report()
        if idle and now_s - self._fully_reported_s < _IDLE_FULL_REPORT_EVERY_S:
            report.monitor = [record for record in report.monitor if isinstance(record, HealthRecord | SummaryRecord)]
        else:
            self._fully_reported_s = now_s
        await self.send(iter([report]))


class JoinAgent(FoldAgent[Events, RewardState]):
    state_type, report_every_s = RewardState, 60

    def __init__(
        self, plan: Plan, topic_ids: Mapping[str, str], bus: Bus, table: Table, store: Store, start_job: StartJob
    ) -> None:
        super().__init__("join", Topics(plan).events, plan, topic_ids, bus, table)
        self._store, self._start_job = store, start_job

    async def open(self, state: RewardState | None) -> RewardStage:
        self.report_dropped(state.definitions if state else {}, self.plan.join_definitions())
        self._shelf = DiskShelf(self._store, self.topic)
        self.stage = RewardStage(self.plan, self._shelf, self._start_job, self.decisions, state)
        if missing := self._shelf.keep_only(self.stage.state.join.shelf_offsets()):
            log.info("join: reading %d records of open impressions back from %s.", len(missing), self.topic)
            async for records in self.bus.read(self.topic, min(missing), max(missing) + 1):
                for offset, _, value in records:
                    if offset in missing:
                        self._shelf[offset] = self._shelf.arrive(offset, value)
                        missing.remove(offset)
        if missing:
            self.stage.state.join.forget(missing)
            await self.report_lost(min(missing), max(missing) + 1)
        return self.stage

    def unpack(self, record: Record) -> Events:
        return self._shelf.arrive(record.offset, record.value)

    def time_ms(self) -> int:
        return self.stage.state.join.sources.clock_ms

    def counts(self) -> object:
        return self.stage.progress(self.next_offset).counts

    def saved(self) -> None:
        self._shelf.sweep()


class LearnAgent(FoldAgent[Examples, LearnState]):
    state_type, report_every_s = LearnState, 2

    def __init__(self, name: str, plan: Plan, topic_ids: Mapping[str, str], bus: Bus, table: Table, key: bytes) -> None:
        super().__init__(name, Topics(plan).examples, plan, topic_ids, bus, table)
        self._key = key

    async def open(self, state: LearnState | None) -> LearnStage:
        self.report_dropped(state.definitions if state else {}, self.plan.learn_definitions(self.name))
        self.stage = await self.bus.compute(partial(LearnStage, self.plan, self.name, self._key, state))
        return self.stage

    async def first_offset(self) -> int:
        """A worker group may be added to an old namespace, and has then lost nothing."""
        return 0 if self.name == "learn" else (await self.bus.bounds(self.topic, 0))[0]

    def unpack(self, record: Record) -> Examples:
        return unpack(record.value, Examples, f"Offset {record.offset} of {self.topic}")

    def time_ms(self) -> int:
        return self.stage.state.progress.until_ms

    def counts(self) -> object:
        return self.stage.state.examples, self.stage.state.progress.counts
