"""Runs the whole pipeline in one process, with no broker. It drives the same stages as the workers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from itertools import chain
from secrets import token_bytes

import msgspec
from msgspec import Struct, structs

from longplay.bandit.snapshot import Snapshot
from longplay.config.plan import Plan
from longplay.features.store.store import FeatureStore
from longplay.files import Log
from longplay.schemas.packed import Events, Source
from longplay.schemas.records import Form, Record
from longplay.schemas.summary import Summary
from longplay.schemas.times import NEVER_MS
from longplay.shadow.verdicts.merging import merge_summaries
from longplay.stages.intake.rows import Rows
from longplay.stages.intake.stage import IntakeStage, Probe
from longplay.stages.learn_processor import LearnProcessor, LearnProcessorState
from longplay.stages.match_processor import MatchProcessor
from longplay.stages.processor import Output
from longplay.stages.reward.merge import Merge, Shard
from longplay.stages.reward_processor import RewardProcessor, RewardProcessorState
from longplay.state.spilling_buffer import SpillingBuffer

# The two sources share a watermark, and each has offsets of its own.
_SOURCE = Source(input=0, topic="log", topic_id="log", partition=0)
_TABLE = Source(input=0, topic="table", topic_id="table", partition=0)


class StartingState(Struct):
    """The state that history has given, without its counts and estimates."""

    reward: RewardProcessorState
    learners: dict[str, LearnProcessorState]
    snapshots: list[tuple[Snapshot, int]]
    """The snapshots that take effect at once, each with its ring index."""

    def reward_of(self, shards: int) -> RewardProcessorState:
        return structs.replace(self.reward, merge=Merge([Shard() for _ in range(shards)]))


class Pipeline:
    """Runs every stage on one source partition and one shard, with the watermark moved by replay markers."""

    def __init__(
        self,
        plan: Plan,
        key: bytes | None = None,
        start: StartingState | None = None,
        *,
        feature_names: bool = False,
        counts_late: bool = True,
    ) -> None:
        """Makes the stages, from `start` or from nothing. With `feature_names`, batches have their features' names.

        A simulation moves the watermark past the visits that it is about to serve, and so turns `counts_late` off.
        """
        self._counts_late = counts_late
        plan = _on_replay_clock(plan)
        self.wanted_columns = structs.replace(plan.wanted_columns, feature_names=feature_names)
        self._intake = IntakeStage(plan.settings.join, None, self.wanted_columns, plan.settings.shadow.sample)
        self._match = MatchProcessor(plan, SpillingBuffer())
        reward = start.reward if start else None
        self._reward = RewardProcessor(plan, 1, lambda job: job, {}, reward, feature_names=feature_names)
        self.key = key or token_bytes()
        states = start.learners if start else {}
        self.learners = {agent: LearnProcessor(plan, agent, self.key, states.get(agent)) for agent in plan.learners}
        self._packs = 0
        self._table_end = 0

    @property
    def feature_store(self) -> FeatureStore:
        return self._reward.feature_store

    def feed(self, start: int, end: int, records: Sequence[Record], rows: Rows | None = None) -> Iterator[Output]:
        """Runs the records, and the rows of a table, that lie from offset `start` up to `end`."""
        of_table: Iterable[Events] = ()
        if rows:  # its packs follow on from the last, since the join takes a gap for lost records
            of_table = self._intake.pack_table(_TABLE, self._table_end, end, rows)
            self._table_end = end
        of_records = self._intake.pack(_SOURCE, start, end, records, Probe(now_ms=0, partitions=(1,), end_offset=0))
        for events in chain(of_table, of_records):
            for output in self._match.step(self._packs, events):
                if output.outcomes is None:
                    yield output
                    continue
                if not self._counts_late:
                    output.outcomes.counters.counts.late = 0
                yield from self._learn(self._reward.step(0, output.outcomes))
            self._packs += 1
        yield from self._learn(self._reward.flush())
        self._reward.save()  # there is nowhere to write it, but it lets go of old jobs' results

    def report(self) -> Iterator[Output]:
        """Yields what is still open: the groupings as they are now, the last period, and the summaries."""
        yield self._reward.report()
        yield from (learner.report() for learner in self.learners.values())

    def summary(self) -> Summary:
        return merge_summaries([learner.summary() for learner in self.learners.values()])

    def starting_state(self, plan: Plan) -> StartingState:
        """Ends this pipeline, and returns its state for workers to start from. `plan` has their clock."""
        state = StartingState(reward=self._reward.starting_state(plan.reward_definitions()), learners={}, snapshots=[])
        for agent, learner in self.learners.items():
            output = Output()
            state.learners[agent] = learner.starting_state(
                state.reward.history_until_ms, plan.learn_definitions(agent), output
            )
            state.snapshots += output.snapshots
        return state

    def _learn(self, outputs: Iterable[Output]) -> Iterator[Output]:
        for output in outputs:
            yield output
            if output.examples is not None:
                for learner in self.learners.values():
                    yield from learner.step(output.examples)


def _on_replay_clock(plan: Plan) -> Plan:
    """Returns the plan on the replay clock. A file is read on that whatever the settings say, and cannot stall."""
    plan = copy(plan)
    join = structs.replace(plan.settings.join, clock="replay")
    plan.settings = structs.replace(plan.settings, join=join)
    return plan


def backtest(
    log: Log,
    pipeline: Pipeline,
    progress: Callable[[int], None] = lambda done: None,
    batch_records: int | None = None,
    until_ms: int = -NEVER_MS,
) -> Iterator[Output]:
    """Feeds a whole log to the pipeline. The watermark goes no further than `until_ms`."""
    for start, marker in log.markers(size=batch_records or log.batch_records):
        rows, batch = log.for_intake(start, marker.sent, pipeline.wanted_columns)
        marker = structs.replace(marker, watermark_ms=min(marker.watermark_ms, until_ms))
        records = [
            Record(offset=offset, stamp_ms=log.now_ms, value=value, form=form) for offset, (form, value) in batch
        ]
        records.append(
            Record(offset=marker.sent, stamp_ms=log.now_ms, value=msgspec.json.encode(marker), form=Form.MARKER)
        )
        for output in pipeline.feed(start, marker.sent, records, rows):
            for letter in output.dead_letters:
                letter.file, letter.line = log.place(letter.offset or 0)
                letter.topic = None
                letter.partition = None
                letter.offset = None
            yield output
        progress(marker.sent)
    yield from pipeline.report()
