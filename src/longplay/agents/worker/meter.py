"""Measures one agent's work. It is updated between fetches, so a scrape never sees a half-done step."""

import time
from collections import Counter
from typing import NamedTuple

from longplay.agents.commit.transport import Agent
from longplay.agents.intake.agent import IntakeAgent
from longplay.agents.learn.agent import LearnAgent
from longplay.agents.match.agent import MatchAgent
from longplay.agents.reward.agent import RewardAgent
from longplay.config.plan import Plan
from longplay.schemas.records import Fetch
from longplay.schemas.standing import Standing
from longplay.streams.namespace.topics import Topics
from longplay.streams.public import Keyed, summary_key

_INPUT_LABELS = "impressions", "stream-ends", "items", "users"
STANDBY_AFTER_S = 10
"""An agent that has had no fetch for this long is a standby, since one that has partitions gets a fetch each second."""


class ShardGauges(NamedTuple):
    watermark_ms: int | None
    open_impressions: int


class Meter:
    """The counters and gauges of one agent, for the worker's metrics, probes and heartbeats."""

    def __init__(self, name: str, plan: Plan, shards: int) -> None:
        topics = Topics(plan)
        self._shard_of_topic = {topics.outcomes(shard): shard for shard in range(shards)}
        inputs = {
            "intake": {topic: _INPUT_LABELS[number] for topic, number in topics.all_inputs.items()},
            "match": {topics.events: "events"},
            "reward": dict.fromkeys(self._shard_of_topic, "outcomes"),
            "emit": {topics.rewarded: "rewarded"},
        }
        self.name = name
        self.inputs = inputs.get(name, {topics.examples: "examples"})
        """Each topic's label, which is the same in every namespace."""
        self.fetched: Counter[str] = Counter()
        self.alerts: Counter[str] = Counter()
        self.counts: Counter[str] = Counter()
        self.ends: dict[str, list[int]] = {}
        """Each partition's end offset at the last probe, by topic."""
        self.fetched_at_s: float | None = None
        self.watermark_ms: int | None = None
        self.shards: dict[int, ShardGauges] = {}
        """The shards of the join that this worker has."""
        self.standing = Standing()
        self.users_unchecked = False
        self.summary = b""
        self._public = topics.public
        self._window_ms = plan.settings.join.window
        self._positions: dict[tuple[str, int], int] = {}
        self._generation = -1
        self._busy = False

    @property
    def active(self) -> bool:
        return self._busy or time.time() - (self.fetched_at_s or 0) < STANDBY_AFTER_S

    def lags(self) -> dict[tuple[str, int], int]:
        """Returns the consumer lag of each partition that this agent has, by its input's label and its shard."""
        lags = {}
        for (topic, partition), position in self._positions.items():
            ends = self.ends.get(topic, [])
            if partition < len(ends):
                shard = self._shard_of_topic.get(topic, partition)
                lags[self.inputs[topic], shard] = max(ends[partition] - position, 0)
        return lags

    async def take(self, agent: Agent, fetch: Fetch) -> None:
        """Hands a fetch to the agent, and then updates the measurements."""
        if fetch.generation != self._generation:
            self._generation = fetch.generation
            self._positions = {}
            self.shards = {}
        self._positions[fetch.topic, fetch.partition] = fetch.start
        self._busy = True
        await agent.take(fetch)
        self._positions[fetch.topic, fetch.partition] = fetch.end
        self._busy = False
        self.fetched[self.inputs[fetch.topic]] += len(fetch.records)
        self.fetched_at_s = time.time()
        self._read_gauges(agent, fetch.partition)

    def _read_gauges(self, agent: Agent, partition: int) -> None:
        watermark_ms = -1
        if isinstance(agent, IntakeAgent):
            self.standing = agent.standing()
        elif isinstance(agent, MatchAgent):
            shard = agent.shards[partition]
            if shard.recovered:
                self.shards[partition] = ShardGauges(
                    watermark_ms=shard.time_ms() if shard.time_ms() >= 0 else None,
                    open_impressions=len(shard.processor.state.join.open),
                )
            watermark_ms = min((each.watermark_ms or -1 for each in self.shards.values()), default=-1)
        elif isinstance(agent, RewardAgent) and agent.recovered:
            self.counts += agent.new_counts()
            self.standing = agent.standing()
            watermark_ms = agent.time_ms()
        elif isinstance(agent, LearnAgent) and agent.recovered:
            self.standing = agent.processor.standing()
            watermark_ms = agent.time_ms() + self._window_ms
            self.users_unchecked = agent.processor.users_unchecked
        self.watermark_ms = watermark_ms if watermark_ms >= 0 else None

    def published(self, topic: str, records: Keyed) -> None:
        """Counts the alerts among records that the agent has published, and keeps its latest summary."""
        if topic == self._public["alerts"]:
            self.alerts.update(key.partition(b"/")[0].decode() for key, _ in records)
        elif topic == self._public["monitor"]:
            prefix = f"{summary_key(self.name)}/".encode()
            self.summary = next((value for key, value in reversed(records) if key.startswith(prefix)), self.summary)
