"""The state that a rebuild replaces, as the stopped workers have left it."""

from copy import deepcopy
from typing import TypeVar

from longplay.agents.reward.feature_log import replace_features
from longplay.agents.reward.moments_table import MomentsTable
from longplay.config.definitions import Definitions
from longplay.config.plan import Plan
from longplay.schemas.errors import LongplayError, SettingsError
from longplay.schemas.packed import Examples, Excluded
from longplay.schemas.packing import unpack
from longplay.schemas.times import NEVER_MS
from longplay.stages.learn_processor import LearnProcessor, LearnProcessorState
from longplay.stages.reward.grouping import JobResults
from longplay.stages.reward_processor import RewardProcessor, RewardProcessorState
from longplay.state.checkpoint_log import Checkpoint, CheckpointLog, Position, catch_up, read_checkpoint
from longplay.state.model_registry import ModelRegistry
from longplay.state.restore_points import RestoreIndex, RestorePoints
from longplay.state.storage import TableInMemory, TopicLog
from longplay.streams.namespace.topics import Topics

State = TypeVar("State", RewardProcessorState, LearnProcessorState)

_LAST_EXAMPLES = 64


class Present:
    """The checkpoints, restore points and models of a namespace whose workers are stopped. `read` fills it."""

    def __init__(self, log: TopicLog, plan: Plan, shards: int, key: bytes) -> None:
        self._log = log
        self._plan = plan
        self._shards = shards
        self._key = key
        topics = Topics(plan)
        self._topics = topics
        self._tables = {agent: TableInMemory() for agent in (*plan.learners, "reward")}
        self._rebuilt_ms = dict.fromkeys(self._tables, 0)
        """For each agent, the id of the last rebuild that its checkpoint has adopted."""
        self.points = RestorePoints(log, topics.restore_points, topics.restore_chunks)
        self.index = RestoreIndex({}, [])
        self.positions: list[Position] = []
        """How far `reward` has read each shard's outcomes."""
        self.excluded: list[Excluded] = []
        self.until_ms = NEVER_MS
        self.published_until_ms = NEVER_MS
        self.next_example = 0
        self.examples_end = 0
        self.rebuilt_ms = 0
        self.first_examples_ms: dict[str, int | None] = dict.fromkeys(plan.learners)
        self.changed_ms: dict[str, dict[str, int]] = {}
        """For each learner and policy, the time from which servers have had its last change of exploration."""
        self.registry = ModelRegistry(topics.models)

    async def read(self, finish: bool = True, may_add: bool = False) -> None:
        """Reads the state, and refuses settings that are not the workers'.

        With `may_add` it refuses only those that lack or change something of theirs. With `finish` it completes a
        rebuild that was cut off after its commit.
        """
        self.index = await self.points.index()
        if not self.index.parts:
            return
        await self._read_reward()
        for agent in self._plan.learners:
            await self._read_learner(agent)
        if finish:
            await self.replace()
        await self._read_last_examples()
        await self._read_registry()
        for agent, table in self._tables.items():
            if table.next_offset():
                self._check_settings(agent, may_add)

    async def check_unchanged(self) -> None:
        """Raises an error if anything has been written to a checkpoint log since it was read."""
        for agent, table in self._tables.items():
            _, end = await self._log.bounds(self._topics.checkpoint_log(agent), 0)
            if end != table.next_offset():
                raise LongplayError(
                    f"A worker or a rebuild has run {agent} meanwhile, so nothing was changed. Stop it, and retry."
                )

    async def replace(self) -> None:
        """Makes a committed rebuild each agent's checkpoint.

        The workers would do that when they start, but servers need not wait for them.
        """
        self.index = await self.points.index()
        for agent in self._plan.learners:
            await self._adopt(agent, LearnProcessorState)
        await self._adopt("reward", RewardProcessorState)

    async def _read_reward(self) -> None:
        checkpoint = await self._checkpoint("reward", RewardProcessorState)
        if not checkpoint:
            return
        state = checkpoint.state
        self._check_no_state_is_lost(state.definitions, self._plan.reward_definitions())
        self._reward_processor(state)  # checks that no definition has changed
        self.positions = checkpoint.positions
        self.excluded = state.excluded
        self.rebuilt_ms = state.rebuilt_ms
        self.next_example = state.reward.examples
        self.until_ms = state.merge.until_ms
        self.published_until_ms = state.published_until_ms

    async def _read_learner(self, agent: str) -> None:
        checkpoint = await self._checkpoint(agent, LearnProcessorState)
        if not checkpoint:
            return
        state = checkpoint.state
        self._check_no_state_is_lost(state.definitions, self._plan.learn_definitions(agent))
        LearnProcessor(self._plan, agent, self._key, state)  # checks the definitions and the signing key
        self.first_examples_ms[agent] = state.first_example_ms
        self.changed_ms[agent] = state.evaluate.changed_ms

    async def _read_registry(self) -> None:
        earliest, end = await self._log.bounds(self._topics.models, 0)
        async for records in self._log.read(self._topics.models, earliest, end):
            for record in records:
                self.registry.add(record.offset, record.key, record.value)
            self.registry.drop_contents()

    async def _checkpoint(self, agent: str, kind: type[State]) -> Checkpoint[State, JobResults] | None:
        """Returns the checkpoint that an agent would go on from, which may be its part of a committed rebuild."""
        topic = self._topics.checkpoint_log(agent)
        table = self._tables[agent]
        _, end = await self._log.bounds(topic, 0)
        await catch_up(self._log, topic, 0, table, end)
        checkpoint = read_checkpoint(table, topic, kind, JobResults)
        self._rebuilt_ms[agent] = checkpoint.state.rebuilt_ms if checkpoint else 0
        if part := self.index.pending(agent, self._rebuilt_ms[agent]):
            state, _ = await self.points.load(part, kind)
            return Checkpoint(positions=part.positions, state=state, job_results={})
        return checkpoint

    async def _adopt(self, agent: str, kind: type[State]) -> None:
        part = self.index.pending(agent, self._rebuilt_ms[agent])
        if not part:
            return
        checkpoints = CheckpointLog(self._log, self._topics.checkpoint_log(agent), self._tables[agent])
        last = await checkpoints.claim(kind, JobResults)
        if last and last.state.rebuilt_ms >= part.id:  # a worker has started, and has been quicker
            return
        checkpoint = await self.points.adopt(part, kind)
        if isinstance(checkpoint.state, RewardProcessorState):
            reward = self._reward_processor(deepcopy(checkpoint.state))
            await MomentsTable(self._log, self._topics, TableInMemory()).publish(reward.moments())
            await replace_features(
                self._log, self._topics.features, reward.feature_store, reward.features_until_ms, checkpoint.positions
            )
        await checkpoints.write(checkpoint.positions, checkpoint.state, {})
        self._rebuilt_ms[agent] = part.id

    def _reward_processor(self, state: RewardProcessorState) -> RewardProcessor:
        return RewardProcessor(self._plan, self._shards, lambda job: job, {}, state)

    def _check_settings(self, agent: str, may_add: bool) -> None:
        """Refuses settings that differ from those that an agent has published.

        The definitions are not all: a rebuild with no goal, or with other metrics, would drop their evidence.
        """
        if agent not in self.registry.agents:
            raise LongplayError(
                f"The agent {agent} has yet to say what its settings are, so nothing was changed. Start the workers of"
                " this release once, stop them, and run this again."
            )
        self.registry.agents[agent].require_same(self._plan, may_add=may_add)

    def _check_no_state_is_lost(self, stored: Definitions, wanted: Definitions) -> None:
        """Refuses settings under which an agent would drop a grouping, a reward or a policy from its checkpoint.

        `_check_settings` does not cover this. No agent publishes its rewards and groupings, and a policy that has moved
        to another worker group still has the same settings.
        """
        if places := self._plan.dropped(stored, wanted):
            raise SettingsError(
                f"The workers have {', '.join(places)}, and these settings do not, so nothing was changed. Name the"
                " workers' settings with --config. To remove something, first run the workers without it."
            )

    async def _read_last_examples(self) -> None:
        """Moves the present up to the last examples that were sent.

        A worker that was killed has sent more than its checkpoint says. Rewards go out before their examples.
        """
        topic = self._topics.examples
        earliest, self.examples_end = await self._log.bounds(topic, 0)
        start = max(earliest, self.examples_end - _LAST_EXAMPLES)
        async for records in self._log.read(topic, start, self.examples_end):
            for offset, _, value in records:
                examples = unpack(value, Examples, f"Offset {offset} of {topic}")
                if examples.progress:
                    self.published_until_ms = max(self.published_until_ms, examples.progress.until_ms)
                if len(examples):
                    self.published_until_ms = max(self.published_until_ms, int(examples.time_ms[-1]))
                self.next_example = max(self.next_example, examples.first + len(examples))
