"""One agent in its Faust app, with its state folder."""

import asyncio
import math
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import msgspec

from longplay.agents.commit.transport import Agent
from longplay.agents.emit.agent import EmitAgent
from longplay.agents.intake.agent import IntakeAgent
from longplay.agents.learn.agent import LearnAgent
from longplay.agents.match.agent import MatchAgent
from longplay.agents.on_kafka.faust_app import FaustApp
from longplay.agents.on_kafka.shard_disk import ShardDisk
from longplay.agents.on_kafka.transport import KafkaTransport
from longplay.agents.reward.agent import RewardAgent
from longplay.agents.worker.meter import Meter
from longplay.config.plan import Plan
from longplay.monitor.heartbeats import BEAT_EVERY_S
from longplay.schemas.monitor import Heartbeat
from longplay.schemas.records import Fetch
from longplay.state.folder import agent_folder, signing_key
from longplay.streams.namespace.topics import TopicMetadata, Topics


class RunningAgent:
    """An agent, with the Faust app that feeds it and the transport that it writes through.

    `held` keeps the lock on its state folder.
    """

    def __init__(self, name: str, plan: Plan, metadata: TopicMetadata, held: ExitStack) -> None:
        topics = Topics(plan)
        settings = plan.settings
        self.name = name
        self.meter = Meter(name, plan, metadata.shards)
        # The state folder belongs to one topic: the agent's checkpoint log or, if it has none, one of these.
        stateless = {"intake": topics.events, "emit": topics.rewarded}
        folder_topic = stateless.get(name) or topics.checkpoint_log(name)
        self.folder = held.enter_context(agent_folder(settings.worker.state_dir, name, metadata.ids[folder_topic]))
        # Every shard pays for every pack of intake, and `reward` for every record of a shard.
        large_fetches = metadata.shards > 1 and name in ("intake", "match")
        self.app = FaustApp(
            group=topics.group(name),
            inputs=list(self.meter.inputs),
            settings=settings.kafka,
            folder=self.folder,
            stateful=name not in stateless,
            large_fetches=large_fetches,
        )
        self.app.topic_ids = metadata.ids
        self._partitions = {"intake": math.inf, "match": metadata.shards, "emit": metadata.shards}.get(name, 1)
        """How many partitions of each input are read. Nothing writes to one that was added to an internal topic."""
        self.transport = KafkaTransport(self.app, settings.kafka, self.meter.published)
        self._agent = self._new_agent(plan, metadata, folder_topic)
        self._agent_lock = asyncio.Lock()
        self._heartbeats = topics.heartbeats
        self._worker = secrets.token_hex(4)
        self._beat_s = -math.inf

    async def take(self, fetch: Fetch) -> None:
        if fetch.partition >= self._partitions:
            return
        async with self._agent_lock:
            await self.meter.take(self._agent, fetch)
            await self._send_heartbeat_if_due()

    async def tidy(self) -> None:
        """Frees the memory and the disk of what has moved to other workers, or has been deleted."""
        if self.name in ("match", "reward"):
            async with self._agent_lock:
                if self.app.ready:
                    owned, standby = self.app.assigned()
                    if isinstance(self._agent, MatchAgent):
                        self._agent.keep_only(owned)
                    self._disk.tidy(owned, standby, self.transport.seconds())

    async def finish(self) -> None:
        await self._agent_lock.acquire()  # for good: no fetch is taken after this one
        await self._agent.finish()
        await self.app.stop()

    async def _send_heartbeat_if_due(self) -> None:
        now_s = self.transport.seconds()
        if now_s - self._beat_s >= BEAT_EVERY_S:
            self._beat_s = now_s
            beat = Heartbeat(agent=self.name, worker=self._worker, standing=self.meter.standing.active)
            await self.transport.append(self._heartbeats, [(None, msgspec.json.encode(beat))])

    def _new_agent(self, plan: Plan, metadata: TopicMetadata, checkpoint_log: str) -> Agent:
        if self.name == "intake":
            return IntakeAgent(plan, metadata, self.transport)
        if self.name == "emit":
            return EmitAgent(plan, self.transport)
        if self.name == "match":
            self._disk = ShardDisk(self.folder, self.app.tables(checkpoint_log, metadata.shards))
            return MatchAgent(plan, metadata, self.transport, self._disk.tables, self._disk.store)
        [table] = self.app.tables(checkpoint_log, 1)
        if self.name == "reward":
            self._disk = ShardDisk(self.folder, [table])
            jobs = ThreadPoolExecutor(1, "regroup")
            [moments] = self.app.tables(Topics(plan).public["moments"], 1, "moments")
            return RewardAgent(plan, metadata, self.transport, table, moments, lambda job: jobs.submit(job).result)
        key = signing_key(plan.settings.worker) if plan.pickles(self.name) else b""
        return LearnAgent(self.name, plan, metadata, self.transport, table, key)
