"""Measures one agent's work. It is updated between fetches, so a scrape never sees a half-done step."""

import time
from collections import Counter

from longplay.agents.stateful import JoinAgent, LearnAgent
from longplay.agents.transport import Agent
from longplay.config.plan import Plan
from longplay.schemas.records import Fetch
from longplay.schemas.results import AlertKind
from longplay.stages.join_processor import JoinProcessorState
from longplay.streams.public import Keyed, summary_key
from longplay.streams.topics import Topics

STANDBY_AFTER_S = 10
"""An agent that has partitions gets a fetch each second."""


class MeteredJoin(JoinAgent):
    """The state's counts go back with a crash, and Prometheus would take that for a counter that began again at 0."""

    async def open(self, state: JoinProcessorState | None) -> None:
        await super().open(state)
        self._counted = self._counts()

    def new_counts(self) -> Counter[str]:
        """By the field of the summary, and by the cause of a dead letter."""
        before, self._counted = self._counted, self._counts()
        return self._counted - before

    def _counts(self) -> Counter[str]:
        counts = self.processor.state.join.counters.counts
        fields = {name: getattr(counts, name) for name in ("impressions", "streams", "duplicates", "late", "skipped")}
        return Counter(fields | counts.dead_letters_by_cause)


class Meter:
    def __init__(self, name: str, plan: Plan) -> None:
        topics = Topics(plan)
        inputs = {
            "intake": dict(zip(topics.inputs, ["impressions", "stream-ends"][: len(topics.inputs)], strict=True)),
            "join": {topics.events: "events"},
        }
        self.name, self.inputs = name, inputs.get(name, {topics.examples: "examples"})
        """Each topic's label, which is the same in every namespace."""
        self.fetched: Counter[str] = Counter()
        self.alerts: Counter[str] = Counter()
        self.counts: Counter[str] = Counter()
        self.ends: dict[str, list[int]] = {}
        """By topic, each partition's end offset at the last probe."""
        self.fetched_at_s: float | None = None
        self.watermark_ms: int | None = None
        self.open_impressions: int | None = None
        self.standing: dict[AlertKind, bool] = {}
        self.summary = b""
        self._public, self._window_ms = topics.public, plan.settings.join.window
        self._positions: dict[tuple[str, int], int] = {}
        self._generation, self._busy = -1, False

    @property
    def active(self) -> bool:
        return self._busy or time.time() - (self.fetched_at_s or 0) < STANDBY_AFTER_S

    def lags(self) -> Counter[str]:
        """Returns the consumer lag of each input, over the partitions that this agent has."""
        lags: Counter[str] = Counter()
        for (topic, partition), position in self._positions.items():
            if partition < len(self.ends.get(topic, ())):
                lags[self.inputs[topic]] += max(self.ends[topic][partition] - position, 0)
        return lags

    async def take(self, agent: Agent, fetch: Fetch) -> None:
        if fetch.generation != self._generation:
            self._generation, self._positions = fetch.generation, {}
        self._positions[fetch.topic, fetch.partition], self._busy = fetch.start, True
        await agent.take(fetch)
        self._positions[fetch.topic, fetch.partition], self._busy = fetch.end, False
        self.fetched[self.inputs[fetch.topic]] += len(fetch.records)
        self.fetched_at_s, watermark_ms = time.time(), -1
        if isinstance(agent, MeteredJoin) and agent.recovered:
            self.counts += agent.new_counts()
            self.open_impressions, self.standing = len(agent.processor.state.join.open), agent.processor.standing()
            watermark_ms = agent.time_ms()
        elif isinstance(agent, LearnAgent) and agent.recovered:
            self.standing, watermark_ms = agent.processor.standing(), agent.time_ms() + self._window_ms
        self.watermark_ms = watermark_ms if watermark_ms >= 0 else None

    def published(self, topic: str, records: Keyed) -> None:
        if topic == self._public["alerts"]:
            self.alerts.update(key.partition(b"/")[0].decode() for key, _ in records)
        elif topic == self._public["monitor"]:
            prefix = f"{summary_key(self.name)}/".encode()
            self.summary = next((value for key, value in reversed(records) if key.startswith(prefix)), self.summary)
