"""The reward agent: merges the shards' `outcomes`, and writes `rewarded`, `examples` and `features`."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec import structs

from longplay.agents.commit.stateful import Input, StatefulAgent
from longplay.agents.commit.transport import Transport
from longplay.agents.reward.feature_log import FeatureLog
from longplay.agents.reward.moments_table import MomentsTable
from longplay.config.plan import Plan
from longplay.monitor.lag import Lag, rewards_behind, shard_behind
from longplay.schemas.alerts import REWARDS_BEHIND, SHARD_BEHIND, Alert
from longplay.schemas.packed import Examples, ShardOutcomes
from longplay.schemas.packing import unpack
from longplay.schemas.records import Fetch
from longplay.schemas.standing import Standing
from longplay.schemas.times import NEVER_MS
from longplay.stages.processor import Output
from longplay.stages.reward.grouping import JobResults, StartJob
from longplay.stages.reward_processor import RewardProcessor, RewardProcessorState
from longplay.state.checkpoint_log import Checkpoint, CheckpointLog, Position, Superseded
from longplay.state.restore_points import Part, RestorePoints, interval_ms
from longplay.state.storage import LocalTable, Pair
from longplay.streams.namespace.topics import TopicMetadata, Topics

PAUSE_BYTES = 2 * 2**20
"""A shard is paused while this much of it waits for a slower one."""
_CHECK_EVERY_S = 10
_IDLE_MOMENTS_EVERY_S = 900
_FEATURES_EVERY_S = 15
"""How often changes of the features go to the servers, unless a quarter of `[learn] delay` is less."""
_IDLE_FEATURES_EVERY_S = 900
"""How often their topic gets a record even so. Kafka compacts no segment until a later one has begun."""


class _MomentsVersion(NamedTuple):
    """The figures whose change makes the agent publish the moments again."""

    impressions: int
    users_by_grouping: list[int]
    replayed_until_ms: int | None
    """The event time of a replay. It is None on the wall clock, where time passes with no traffic at all."""


class _FeaturesVersion(NamedTuple):
    """The figures whose change makes the agent publish the features again."""

    content: object
    until_ms: int


class RewardAgent(StatefulAgent[RewardProcessor, RewardProcessorState]):
    state_type = RewardProcessorState
    report_every_s = 60

    def __init__(
        self,
        plan: Plan,
        metadata: TopicMetadata,
        transport: Transport,
        table: LocalTable,
        moments: LocalTable,
        start_job: StartJob,
    ) -> None:
        topics = Topics(plan)
        inputs = [Input(topic, metadata.ids[topic]) for topic in map(topics.outcomes, range(metadata.shards))]
        checkpoints = CheckpointLog(transport, topics.checkpoint_log("reward"), table)
        super().__init__("reward", inputs, plan, transport, checkpoints)
        self._events_id = metadata.ids[topics.events]
        self._start_job = start_job
        self._rewarded_records = 0
        self._shard_lag = Lag()
        self._emit_lag = Lag()
        self._checked_s = transport.seconds()
        self._points = RestorePoints(transport, topics.restore_points, topics.restore_chunks)
        self._restore_point_ms = NEVER_MS
        self._moments = MomentsTable(transport, topics, moments)
        self._moments_published_s = 0.0
        self._moments_version: _MomentsVersion | None = None
        self._forget_requests = 0
        self._features: FeatureLog | None = None
        self._features_every_s = min(plan.settings.learn.delay / 4000, _FEATURES_EVERY_S)
        self._features_published_s = -math.inf
        self._features_version: _FeaturesVersion | None = None

    async def take(self, fetch: Fetch) -> None:
        # A shard saves its state before it writes. Until then it may need 0.1's checkpoint, which ours replaces.
        if not self.recovered and fetch.end == 0:
            return
        await super().take(fetch)
        for source in self.inputs:
            self.transport.pause(source.topic, 0, self.recovered and source.waiting_bytes >= PAUSE_BYTES)
        if not self.recovered:
            return
        now_s = self.transport.seconds()
        if now_s - self._features_published_s >= self._features_every_s:
            await self._publish_features(now_s)
        if now_s - self._checked_s >= _CHECK_EVERY_S:
            self._checked_s = now_s
            await self._check_lag()
            if not await self._moments.is_mine():  # a worker that was frozen has written old ones
                self._moments_version = None
                self.save_again()
            if self._features and not await self._features.is_mine():
                self._features = None

    async def finish(self) -> None:
        await super().finish()
        if self.recovered:
            await self._publish_features(self.transport.seconds())

    async def starting_point(
        self, checkpoint: Checkpoint[RewardProcessorState, JobResults] | None
    ) -> Checkpoint[Any, JobResults]:
        index = await self._points.index()
        self._restore_point_ms = max((id for id, parts in index.parts.items() if "reward" in parts), default=NEVER_MS)
        if part := index.pending("reward", checkpoint.state.rebuilt_ms if checkpoint else 0):
            return await self._points.adopt(part, RewardProcessorState)
        # Release 0.1's checkpoint has its position in `events`. All of `outcomes` is new to it.
        if checkpoint and checkpoint.positions[0].topic_id == self._events_id:
            checkpoint.positions = [Position(each.topic_id, 0) for each in self.inputs]
        return await super().starting_point(checkpoint)

    async def open(self, state: RewardProcessorState | None) -> None:
        self.report_dropped(state.definitions if state else {}, self.plan.reward_definitions())
        self.processor = RewardProcessor(self.plan, len(self.inputs), self._start_job, self.job_results, state)
        self._counted = self._totals()
        self._moments_version = None
        self._features = None
        await self.publish_settings()

    async def saved(self) -> None:
        """Publishes the moments if they have changed, and begins a restore point if one is due."""
        state = self.processor.state
        now_ms = self.transport.now_ms()
        now_s = self.transport.seconds()
        version = _MomentsVersion(
            impressions=state.reward.closed.counts.impressions,
            users_by_grouping=[len(each.users.members) for each in state.reward.groupings.values()],
            replayed_until_ms=state.until_ms if self.plan.settings.join.clock == "replay" else None,
        )
        if version != self._moments_version or now_s - self._moments_published_s >= _IDLE_MOMENTS_EVERY_S:
            await self._moments.publish(await self.transport.compute(self.processor.moments))
            self._moments_version = version
            self._moments_published_s = now_s
        if now_ms - self._restore_point_ms >= interval_ms(self.plan.settings.topics.retention):
            await self.store_restore_point(now_ms)

    async def store_restore_point(self, id: int) -> None:
        """Stores this agent's part of a restore point, and asks the learners for theirs.

        They are asked before the part counts, so a crash leaves no restore point that they have not heard of.
        """
        state = self.processor.state
        part = Part(
            id=id,
            agent="reward",
            positions=[each.position for each in self.inputs],
            time_ms=state.until_ms,
            excluded=state.excluded,
        )
        await self._points.store(part, state)
        request = structs.replace(Examples.none(state.reward.examples, None), restore_point=id)
        await self.send(iter([Output(examples=request)]))
        await self._points.add(part)
        self._restore_point_ms = id

    def steps(self) -> Iterator[Output]:
        """Takes records only from the slowest shards, so the order in which records are fetched changes nothing."""
        while ready := [shard for shard in self.processor.state.merge.slowest if self.inputs[shard].waiting]:
            shard = ready[0]
            source = self.inputs[shard]
            record = source.pop()
            outcomes = _unpacked(source, record.offset, record.value)
            if outcomes.forget is not None:
                self._forget_requests += 1
            yield from self.processor.step(shard, outcomes)
        yield from self.processor.flush()

    async def append(self, name: str, records: list[Pair]) -> None:
        """Writes to an internal topic. The records of `rewarded` go to its partitions in turn."""
        if name != "rewarded":
            await super().append(name, records)
            return
        by_partition: dict[int, list[Pair]] = defaultdict(list)
        for record in records:
            by_partition[self._rewarded_records % len(self.inputs)].append(record)
            self._rewarded_records += 1
        await self.transport.scatter(self.topics.rewarded, by_partition)

    def time_ms(self) -> int:
        return self.processor.watermark_ms

    def counts(self) -> object:
        return self.processor.progress().counts

    def activity(self) -> object:
        return super().activity(), self._forget_requests, self.processor.feature_store.version

    def new_counts(self) -> Counter[str]:
        """Returns what this process has counted since the last call, by the summary's field or dead letter's cause.

        The state's own counts go back with a crash, and Prometheus would take that for a counter that began again.
        """
        before = self._counted
        self._counted = self._totals()
        return self._counted - before

    def standing(self) -> Standing:
        return Standing.of(self.processor.standing(), self._behind())

    def report(self) -> Output:
        return self.processor.report(also_standing=self._behind().active)

    async def _publish_features(self, now_s: float) -> None:
        """Brings the servers' feature store up to date. A replay would make the same, so it needs no checkpoint."""
        store = self.processor.feature_store
        version = _FeaturesVersion(content=store.version, until_ms=self.processor.features_until_ms)
        is_recent = now_s - self._features_published_s < _IDLE_FEATURES_EVERY_S
        if self._features and version == self._features_version and is_recent:
            return
        positions = [each.position for each in self.inputs]
        if self._features and self._features.is_ahead_of(positions):
            return
        self._features_published_s = now_s
        with suppress(Superseded):  # the next turn claims the topic again
            if not (self._features and await self._features.is_mine()):
                await self._claim_features()
            if self._features and not self._features.is_ahead_of(positions):
                await self._features.publish(store, version.until_ms, positions)
                self._features_version = version

    async def _claim_features(self) -> None:
        """Takes the topic over, unless this worker was frozen and another has become `reward` meanwhile."""
        self._features = None
        self._features_version = None
        if await self._checkpoints.is_mine():
            features = FeatureLog(self.transport, self.topics.features)
            await features.claim()
            self._features = features

    def _behind(self) -> Standing:
        return Standing({SHARD_BEHIND: self._shard_lag.standing, REWARDS_BEHIND: self._emit_lag.standing})

    def _totals(self) -> Counter[str]:
        counts = self.processor.progress().counts
        fields = {name: getattr(counts, name) for name in ("impressions", "streams", "duplicates", "late", "skipped")}
        return Counter(fields | counts.dead_letters_by_cause)

    async def _check_lag(self) -> None:
        """Sends alerts and a report if a shard or `emit` has fallen behind, and a report if it has caught up."""
        before = self._behind()
        alerts = await self._check_shards()
        alerts += await self._check_emit()
        if self._behind() != before:
            await self.send(iter([Output(alerts=alerts), self.report()]))

    async def _check_shards(self) -> list[Alert]:
        """Compares the shard that is waited for with the one of which most is waiting."""
        shard = self.processor.state.merge.slowest[0]
        others = [number for number in range(len(self.inputs)) if number != shard]
        if not others:
            return []
        leader = max(others, key=lambda number: self.inputs[number].waiting_bytes)
        lead_ms = await self._newest_ms(leader)
        own_ms = await self._newest_ms(shard)
        return [shard_behind(shard, lead_ms)] if self._shard_lag.begins([own_ms], [lead_ms], self._checked_s) else []

    async def _check_emit(self) -> list[Alert]:
        """Checks that `emit` keeps up. Nothing waits for it, so nothing else would show that it does not run."""
        ends = await self.transport.probe([self.topics.rewarded])
        done = await self.transport.group_offsets(self.topics.group("emit"), self.topics.rewarded, len(self.inputs))
        if ends and done and self._emit_lag.begins(done, ends[0][: len(done)], self._checked_s):
            return [rewards_behind(self.time_ms())]
        return []

    async def _newest_ms(self, shard: int) -> int:
        """Returns the watermark of the last record that a shard has written, whether or not that has been fetched."""
        source = self.inputs[shard]
        until_ms = self.processor.state.merge.shards[shard].until_ms
        earliest, end = await self.transport.bounds(source.topic, 0)
        if end > max(earliest, source.position.next_offset):
            async for records in self.transport.read(source.topic, end - 1, end):
                until_ms = max(until_ms, _unpacked(source, end - 1, records[-1].value).until_ms)
        return until_ms + self.plan.settings.join.window


def _unpacked(source: Input, offset: int, value: bytes | None) -> ShardOutcomes:
    return unpack(value, ShardOutcomes, f"Offset {offset} of {source.topic}")
