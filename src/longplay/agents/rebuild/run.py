"""`longplay exclude` and `longplay rebuild`: runs `reward` and the learners again, from a restore point to the present.

Nothing that an agent reads is written until one record commits the result. From then on the command, or else each
agent when it starts, makes that result its checkpoint.
"""

from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from copy import deepcopy
from typing import NamedTuple

import numpy as np
from msgspec import structs

from longplay.agents.rebuild.outcome_replay import replay_outcomes
from longplay.agents.rebuild.present import Present
from longplay.agents.rebuild.start import choose_start
from longplay.agents.rebuild.writes import LearnerWrites, agent_writes
from longplay.config.plan import Plan
from longplay.schemas.alerts import Alert
from longplay.schemas.errors import LongplayError, SettingsError
from longplay.schemas.packed import Examples, Excluded, ShardOutcomes
from longplay.schemas.times import LAST_MS, Duration, rfc3339
from longplay.stages.learn_processor import LearnProcessor, LearnProcessorState
from longplay.stages.processor import Output
from longplay.stages.reward.merge import Merge
from longplay.stages.reward_processor import RewardProcessor, RewardProcessorState
from longplay.state.checkpoint_log import Position
from longplay.state.restore_points import Commit, Part
from longplay.state.storage import TopicLog
from longplay.streams.namespace.topics import HISTORY_MS, TopicMetadata, Topics

MAX_EXCLUDED = 100
_FURTHEST_AHEAD = Duration("1d")
_RECORDS_PER_FLUSH = 1000


class Removal(NamedTuple):
    """The totals of the impressions in a range that have closed, and that no earlier range has."""

    impressions: int
    streams: int
    listen_s: float
    is_closed: bool
    """Whether all of the range has closed."""


class _RebuiltLearner(NamedTuple):
    processor: LearnProcessor
    writes: LearnerWrites


class Rebuild:
    """One rebuild of a `Present` that has been read. Call `choose`, `run` and `commit`, in this order."""

    def __init__(
        self, log: TopicLog, plan: Plan, metadata: TopicMetadata, key: bytes, present: Present, now_ms: int
    ) -> None:
        self._log = log
        self._plan = plan
        self._metadata = metadata
        self._key = key
        self._present = present
        self._topics = Topics(plan)
        self._points = present.points
        self._id = max(now_ms, 1 + max([present.rebuilt_ms, *present.index.parts]))
        """The id of the restore point that holds the result. It is a time, and above every earlier id."""
        # A range is needed for as long as a restore point or a period's estimate from before it may be kept.
        lasts_ms = max(plan.settings.topics.retention, HISTORY_MS)
        self._earlier = [each for each in present.excluded if each.made_ms + lasts_ms > now_ms]

    def is_excluded(self, from_ms: int, to_ms: int) -> bool:
        """Returns whether the earlier ranges together cover all of this one."""
        for each in sorted(self._earlier, key=lambda each: each.from_ms):
            if each.from_ms <= from_ms < each.to_ms:
                from_ms = each.to_ms
        return from_ms >= to_ms

    @property
    def now_ms(self) -> int:
        return max(self._id, self._present.until_ms + self._plan.settings.join.window)

    async def choose(self, times_ms: tuple[int, int] | None) -> None:
        """Finds and loads the restore point for this range or, with none, the oldest."""
        present = self._present
        self._new: Excluded | None = None
        if times_ms:
            from_ms, to_ms = times_ms
            self._new = Excluded(from_ms=from_ms, to_ms=to_ms, made_ms=self._id)
            self._check_range(self._new)
        earliest = await self._earliest_outcomes()

        def has_input(part: Part) -> bool:
            return len(present.positions) == len(earliest) and all(
                start.topic_id == first.topic_id and first.next_offset <= start.next_offset <= end.next_offset
                for first, start, end in zip(earliest, part.positions, present.positions, strict=True)
            )

        self._start = choose_start(present.index, present.first_examples_ms, has_input, self._earlier, self._new)
        self._state, _ = await self._points.load(self._start["reward"], RewardProcessorState)
        self._start_positions = self._start["reward"].positions
        self._end_positions = present.positions

    def _check_range(self, new: Excluded) -> None:
        if new.from_ms > self.now_ms:
            raise LongplayError(
                f"--from is {rfc3339(new.from_ms)}, which has yet to come. A time is UTC unless it has a zone, as"
                " in 2026-03-01T20:15+08:00."
            )
        if new.to_ms > self.now_ms + _FURTHEST_AHEAD:
            raise LongplayError(
                f"--to is {rfc3339(new.to_ms)}, so nothing would be learned until then. Give a time that is at"
                f" most {_FURTHEST_AHEAD} from now."
            )
        if len(self._earlier) >= MAX_EXCLUDED:
            raise LongplayError(f"{MAX_EXCLUDED} ranges are excluded already. Backfill a new namespace instead.")

    async def _earliest_outcomes(self) -> list[Position]:
        """Returns, for each shard, the position of the first outcome that Kafka still has."""
        positions = []
        for shard in range(self._metadata.shards):
            topic = self._topics.outcomes(shard)
            earliest, _ = await self._log.bounds(topic, 0)
            positions.append(Position(self._metadata.ids[topic], earliest))
        return positions

    def _replay(self, merge: Merge) -> AsyncGenerator[tuple[int, ShardOutcomes]]:
        return replay_outcomes(self._log, self._topics, self._start_positions, self._end_positions, merge)

    @property
    def start_ms(self) -> int:
        return self._start["reward"].time_ms

    @property
    def records(self) -> int:
        """The number of records that `run` reads."""
        spans = zip(self._start_positions, self._end_positions, strict=True)
        return sum(end.next_offset - start.next_offset for start, end in spans)

    async def removal(self) -> Removal:
        """Reads the outcomes up to the end of the new range, and counts what excluding it takes back."""
        assert self._new, "only a range removes anything"
        merge = deepcopy(self._state.merge)
        impressions = 0
        streams = 0
        listen_s = 0.0
        async with aclosing(self._replay(merge)) as outcomes:
            async for shard, record in outcomes:
                merge.shards[shard].add(record)
                if rows := merge.pop():
                    time_ms = rows.impressions.time_ms
                    removed = self._new.holds(time_ms)
                    for excluded in self._earlier:
                        removed &= ~excluded.holds(time_ms)
                    impressions += int(removed.sum())
                    streams += int(np.count_nonzero(rows.listen_s[removed]))
                    listen_s += float(rows.listen_s[removed].sum())
                if merge.until_ms >= self._new.to_ms:
                    break
        is_closed = merge.until_ms >= self._new.to_ms
        return Removal(impressions=impressions, streams=streams, listen_s=listen_s, is_closed=is_closed)

    async def run(self, progress: Callable[[int], None] = lambda done: None) -> None:
        """Computes the result, and stores it beside the present state."""
        await self.open()
        reward = self._reward
        done = 0
        async with aclosing(self._replay(reward.state.merge)) as outcomes:
            async for shard, record in outcomes:
                self._learn(reward.step(shard, record))
                done += 1
                progress(done)
                if done % _RECORDS_PER_FLUSH == 0:
                    self._learn(reward.flush())
                    reward.save()  # lets go of old jobs' results
        self._learn(reward.flush())
        self._learn([Output(examples=Examples.none(reward.state.reward.examples, reward.progress()))])
        await self._store()

    @property
    def alerts(self) -> list[Alert]:
        """The alerts that go out with the result of `run`."""
        return [alert for learner in self._learners.values() for alert in learner.writes.alerts]

    async def commit(self) -> None:
        """Writes the one record that makes the result count, unless an agent has run since the present was read."""
        await self._present.check_unchanged()
        await self._points.add(Commit(self._id))

    async def open(self) -> None:
        """Makes the processors from the restore point, and fails if that does not fit the settings.

        It is the first step of `run`, and writes nothing.
        """
        state = self._state
        counted = {each.made_ms: each.impressions for each in self._state.excluded}
        wanted = [*self._earlier, self._new] if self._new else self._earlier
        state.excluded = [structs.replace(each, impressions=counted.get(each.made_ms, 0)) for each in wanted]
        state.rebuilt_ms = self._id
        self._learners: dict[str, _RebuiltLearner] = {}
        try:
            self._reward = RewardProcessor(self._plan, self._metadata.shards, lambda job: job, {}, state)
            for agent in self._plan.learners:
                self._learners[agent] = await self._open_learner(agent)
        except SettingsError as error:
            raise LongplayError(
                f"The restore point does not fit the settings, so nothing changed. {error} If the workers have the new"
                " definition already, rename it, start them once, stop them, and run this again."
            ) from None

    async def _open_learner(self, agent: str) -> _RebuiltLearner:
        stored = None
        if agent in self._start:
            stored, _ = await self._points.load(self._start[agent], LearnProcessorState)
        processor = LearnProcessor(self._plan, agent, self._key, stored)
        processor.state.evaluate.changed_ms = dict(self._present.changed_ms.get(agent, {}))
        self._mark_as_rebuilt(processor)
        return _RebuiltLearner(processor, LearnerWrites(self._topics, self._present.registry, self._id))

    def _mark_as_rebuilt(self, learner: LearnProcessor) -> None:
        """Records this rebuild, and the excluded ranges, in a learner's progress."""
        excluded = deepcopy(self._state.excluded)
        learner.set_progress(structs.replace(learner.state.progress, excluded=excluded, rebuilt_ms=self._id))

    def _learn(self, outputs: Iterable[Output]) -> None:
        for output in outputs:
            if output.examples is not None:
                for learner, writes in self._learners.values():
                    writes.add(learner.step(output.examples))

    async def _store(self) -> None:
        """Stores the result as a restore point, each agent's part with the records that must go out with it.

        Examples go on being numbered from where they were, and the learners skip those that are in their topic.
        """
        state = self._reward.save()
        topics = self._topics
        present = self._present
        skipped = present.next_example - state.reward.examples
        state.reward.examples = present.next_example
        state.published_until_ms = present.published_until_ms
        since_ms = self._new.from_ms if self._new else LAST_MS
        part = Part(
            id=self._id, agent="reward", positions=present.positions, time_ms=state.until_ms, excluded=state.excluded
        )
        await self._points.store(part, state, agent_writes(topics, "reward", self._reward.report()))
        await self._points.add(part)
        position = Position(self._metadata.ids[topics.examples], present.examples_end)
        for agent, (learner, writes) in self._learners.items():
            self._mark_as_rebuilt(learner)
            writes.judge_rollouts(learner.harmful_rollouts())
            saved = learner.save()
            saved.examples += skipped
            saved.models_topic_id = self._metadata.ids[topics.models]
            for policy in self._plan.learners[agent]:
                writes.replace_snapshots(saved.learn, policy, self._plan.ring(policy), since_ms)
            part = Part(id=self._id, agent=agent, positions=[position], time_ms=saved.until_ms, excluded=state.excluded)
            await self._points.store(part, saved, writes.own() + agent_writes(topics, agent, learner.report()))
            await self._points.add(part)
