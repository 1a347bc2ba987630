"""`longplay exclude` and `longplay rebuild`: runs `reward` and the learners again, from a restore point to the present.

Nothing that an agent reads is written until one record commits the result. From then on the command, or else each
agent when it starts, makes that result its checkpoint.
"""

from collections.abc import Callable, Iterable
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
from longplay.schemas.packed import Examples, Excluded
from longplay.schemas.times import LAST_MS, Duration, rfc3339
from longplay.stages.learn_processor import LearnProcessor, LearnProcessorState
from longplay.stages.processor import Output
from longplay.stages.reward_processor import RewardProcessor, RewardProcessorState
from longplay.state.checkpoint_log import Position
from longplay.state.restore_points import Commit, Part
from longplay.state.storage import TopicLog
from longplay.streams.topics import HISTORY_MS, TopicMetadata, Topics

MAX_EXCLUDED = 100
_FURTHEST_AHEAD = Duration("1d")
_RECORDS_PER_FLUSH = 1000


class Removal(NamedTuple):
    """What a range holds, of the impressions that have closed and that no earlier range has."""

    impressions: int
    streams: int
    listen_s: float
    is_closed: bool
    """False if more of it may yet close."""


class Rebuild:
    """Call `choose`, `run` and `commit`, in this order. `present` has been read."""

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
        # A range is needed for as long as a restore point or a period's estimate from before it may be kept.
        lasts_ms = max(plan.settings.topics.retention, HISTORY_MS)
        self._earlier = [each for each in present.excluded if each.made_ms + lasts_ms > now_ms]

    def is_excluded(self, from_ms: int, to_ms: int) -> bool:
        for each in sorted(self._earlier, key=lambda each: each.from_ms):
            from_ms = each.to_ms if each.from_ms <= from_ms < each.to_ms else from_ms
        return from_ms >= to_ms

    @property
    def now_ms(self) -> int:
        return max(self._id, self._present.until_ms + self._plan.settings.join.window)

    async def choose(self, times_ms: tuple[int, int] | None) -> None:
        """Finds the restore point for this range or, with none, the oldest."""
        present, self._new = self._present, Excluded(*times_ms, self._id) if times_ms else None
        if self._new and self._new.from_ms > self.now_ms:
            raise LongplayError(
                f"--from is {rfc3339(self._new.from_ms)}, which has yet to come. A time is UTC unless it has a zone, as"
                " in 2026-03-01T20:15+08:00."
            )
        if self._new and self._new.to_ms > self.now_ms + _FURTHEST_AHEAD:
            raise LongplayError(
                f"--to is {rfc3339(self._new.to_ms)}, so nothing would be learned until then. Give a time that is at"
                f" most {_FURTHEST_AHEAD} from now."
            )
        if self._new and len(self._earlier) >= MAX_EXCLUDED:
            raise LongplayError(f"{MAX_EXCLUDED} ranges are excluded already. Backfill a new namespace instead.")
        topics = list(map(self._topics.outcomes, range(self._metadata.shards)))
        earliest = [(self._metadata.ids[topic], (await self._log.bounds(topic, 0))[0]) for topic in topics]

        def has_input(part: Part) -> bool:
            return len(present.positions) == len(topics) and all(
                start.topic_id == id and first <= start.next_offset <= end.next_offset
                for start, end, (id, first) in zip(part.positions, present.positions, earliest, strict=True)
            )

        self._start = choose_start(present.index, present.first_examples_ms, has_input, self._earlier, self._new)
        self._state, _ = await self._points.load(self._start["reward"], RewardProcessorState)
        self._span = self._start["reward"].positions, present.positions

    @property
    def start_ms(self) -> int:
        return self._start["reward"].time_ms

    @property
    def records(self) -> int:
        """How many `run` reads."""
        return sum(end.next_offset - start.next_offset for start, end in zip(*self._span, strict=True))

    async def removal(self) -> Removal:
        assert self._new, "only a range removes anything"
        merge = deepcopy(self._state.merge)
        totals = np.zeros(3)
        async with aclosing(replay_outcomes(self._log, self._topics, *self._span, merge)) as outcomes:
            async for shard, record in outcomes:
                merge.shards[shard].add(record)
                if rows := merge.pop():
                    removed = self._new.holds(time_ms := rows.impressions.time_ms)
                    for excluded in self._earlier:
                        removed &= ~excluded.holds(time_ms)
                    totals += removed.sum(), np.count_nonzero(rows.listen_s[removed]), rows.listen_s[removed].sum()
                if merge.until_ms >= self._new.to_ms:
                    break
        return Removal(
            impressions=int(totals[0]),
            streams=int(totals[1]),
            listen_s=float(totals[2]),
            is_closed=merge.until_ms >= self._new.to_ms,
        )

    async def run(self, progress: Callable[[int], None] = lambda done: None) -> None:
        """Computes the result, and stores it beside the present state."""
        await self.open()
        reward = self._reward
        done = 0
        async with aclosing(replay_outcomes(self._log, self._topics, *self._span, reward.state.merge)) as outcomes:
            async for shard, record in outcomes:
                self._learn(reward.step(shard, record))
                progress(done := done + 1)
                if done % _RECORDS_PER_FLUSH == 0:
                    self._learn(reward.flush())
                    reward.save()  # lets go of old jobs' results
        self._learn(reward.flush())
        self._learn([Output(examples=Examples.none(reward.state.reward.examples, reward.progress()))])
        await self._store()

    @property
    def alerts(self) -> list[Alert]:
        """Those that go out with the result of `run`."""
        return [alert for _, writes in self._learners.values() for alert in writes.alerts]

    async def commit(self) -> None:
        await self._present.check_unchanged()
        await self._points.add(Commit(self._id))

    async def open(self) -> None:
        """The first step of `run`, which writes nothing. It fails if the restore point does not fit the settings."""
        state = self._state
        counted = {each.made_ms: each.impressions for each in self._state.excluded}
        wanted = [*self._earlier, *filter(None, [self._new])]
        state.excluded = [structs.replace(each, impressions=counted.get(each.made_ms, 0)) for each in wanted]
        state.rebuilt_ms = self._id
        self._learners: dict[str, tuple[LearnProcessor, LearnerWrites]] = {}
        try:
            self._reward = RewardProcessor(self._plan, self._metadata.shards, lambda job: job, {}, state)
            for agent in self._plan.learners:
                part = self._start.get(agent)
                stored = (await self._points.load(part, LearnProcessorState))[0] if part else None
                learner = LearnProcessor(self._plan, agent, self._key, stored)
                learner.state.evaluate.changed_ms = dict(self._present.changed_ms.get(agent, {}))
                self._mark(learner)
                self._learners[agent] = learner, LearnerWrites(self._topics, self._present.registry, self._id)
        except SettingsError as error:
            raise LongplayError(
                f"The restore point does not fit the settings, so nothing changed. {error} If the workers have the new"
                " definition already, rename it, start them once, stop them, and run this again."
            ) from None

    def _mark(self, learner: LearnProcessor) -> None:
        excluded = deepcopy(self._state.excluded)
        learner.set_progress(structs.replace(learner.state.progress, excluded=excluded, rebuilt_ms=self._id))

    def _learn(self, outputs: Iterable[Output]) -> None:
        for output in outputs:
            if output.examples is not None:
                for learner, writes in self._learners.values():
                    writes.add(learner.step(output.examples))

    async def _store(self) -> None:
        """Examples go on being numbered from where they were, and the learners skip those that are in their topic."""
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
            self._mark(learner)
            writes.judge_rollouts(learner.harmful_rollouts())
            saved = learner.save()
            saved.examples += skipped
            saved.models_topic_id = self._metadata.ids[topics.models]
            for policy in self._plan.learners[agent]:
                writes.replace_snapshots(saved.learn, policy, self._plan.ring(policy), since_ms)
            part = Part(id=self._id, agent=agent, positions=[position], time_ms=saved.until_ms, excluded=state.excluded)
            await self._points.store(part, saved, writes.own() + agent_writes(topics, agent, learner.report()))
            await self._points.add(part)
