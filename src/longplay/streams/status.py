"""The running system's summary, from the `monitor` topic."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from kafka import TopicPartition
from kafka.errors import KafkaError

from longplay.config.plan import Plan
from longplay.monitor.critical_alerts import Raised
from longplay.monitor.heartbeats import RECENT_BEATS, Heartbeats
from longplay.schemas.alerts import Alert
from longplay.schemas.errors import LongplayError
from longplay.schemas.monitor import HealthRecord
from longplay.schemas.packed import ShardOutcomes
from longplay.schemas.packing import unpack
from longplay.schemas.summary import Summary, SummaryRecord
from longplay.shadow.verdicts.merging import merge_summaries
from longplay.state.model_registry import ModelRegistry
from longplay.streams.connection import admin_client, newest_first, reading_client, require_topics
from longplay.streams.public import summary_key
from longplay.streams.shard_count import count_shards
from longplay.streams.topics import Topics

_SEARCH = 50_000
_COORDINATOR_S = 15
RECENT_RECORDS = 5000
"""How far back a reader of the monitor and alerts topics looks."""
_RECENT_MS = 130_000
"""An idle agent writes once a minute."""


class Status(NamedTuple):
    summary: Summary
    written_ms: int
    """When the oldest of the summaries in it was written."""
    silent: list[str]
    """Learning agents that have written none."""


class ShardStatus(NamedTuple):
    watermark_ms: int | None
    """None until the shard has heard from every input partition."""
    open_impressions: int
    lag: int
    """Records of `events` that it had yet to take when it last wrote."""


def read_shards(plan: Plan, window_ms: int) -> list[ShardStatus]:
    """From what each shard wrote last, so it needs no agent to run."""
    topics = Topics(plan)
    shards = []
    with admin_client(plan.settings.kafka) as admin:
        numbers = range(count_shards(admin, topics))
    with reading_client(plan.settings.kafka) as consumer:
        ends = consumer.end_offsets([TopicPartition(topics.events, number) for number in numbers])
        for (_, number), end in sorted(ends.items()):
            topic = topics.outcomes(number)
            status = ShardStatus(None, 0, end)
            for record in newest_first(consumer, TopicPartition(topic, 0), RECENT_RECORDS):
                last = unpack(record.value, ShardOutcomes, f"Offset {record.offset} of {topic}")
                if last.forget:
                    continue
                watermark_ms = last.until_ms + window_ms
                lag = max(end - last.counters.offset - 1, 0)
                status = ShardStatus(
                    watermark_ms if watermark_ms >= 0 else None, last.counters.counts.open_impressions, lag
                )
                break
            shards.append(status)
    return shards


def running_agents(plan: Plan, agents: list[str]) -> list[str]:
    """Those whose consumer group has a member."""
    names = list(map(Topics(plan).group, agents))
    deadline = time.monotonic() + _COORDINATOR_S
    with admin_client(plan.settings.kafka) as admin:
        while True:
            try:
                groups = admin.describe_groups(names)
                break
            except KafkaError as error:  # a coordinator is being chosen, as at a cluster's first group
                if not error.retriable or time.monotonic() > deadline:
                    raise
                time.sleep(0.2)
    return [agent for agent in agents if groups[Topics(plan).group(agent)]["members"]]


def read_standing(plan: Plan) -> list[str]:
    """The kinds of the alerts that were active when the agents last reported, even if they have stopped since."""
    topic = Topics(plan).public["monitor"]
    newest_ms = 0
    newest: dict[bytes, bytes] = {}
    require_topics(plan.settings.kafka, topic)
    with reading_client(plan.settings.kafka) as consumer:
        for record in newest_first(consumer, TopicPartition(topic, 0), RECENT_RECORDS):
            newest_ms = max(newest_ms, record.timestamp)
            if record.timestamp < newest_ms - _RECENT_MS:
                break
            newest.setdefault((record.key or b"").rpartition(b"/")[0], record.value)
    standing = msgspec.json.decode(newest[b"health"], type=HealthRecord).standing if b"health" in newest else []
    for key, value in newest.items():
        if key.startswith(summary_key("").encode()):
            standing += msgspec.json.decode(value, type=SummaryRecord).standing
    return list(dict.fromkeys(standing))


def read_heartbeats(plan: Plan, agents: Sequence[str]) -> Heartbeats:
    heartbeats = Heartbeats(agents)
    for record in _recent_records(plan, Topics(plan).heartbeats, RECENT_BEATS):
        heartbeats.add(record.timestamp, record.value)
    return heartbeats


def agents_at_work(plan: Plan, registry: ModelRegistry) -> list[str]:
    """Of those that have said what their settings are, all but any that had stopped well before the others."""
    if not registry.agents:
        return []
    return read_heartbeats(plan, list(registry.agents)).heard_within(_RECENT_MS)


def read_alerts(plan: Plan) -> list[Raised]:
    """The recent ones, oldest first."""
    raised = []
    for record in _recent_records(plan, Topics(plan).public["alerts"], RECENT_RECORDS):
        with suppress(ValueError):  # the topic may be one that others write to
            raised.append(Raised(msgspec.json.decode(record.value or b"", type=Alert), record.timestamp))
    return raised


def _recent_records(plan: Plan, topic: str, limit: int) -> list[Any]:
    """The last `limit` of each partition, oldest first."""
    require_topics(plan.settings.kafka, topic)
    records: list[Any] = []
    with reading_client(plan.settings.kafka) as consumer:
        for number in consumer.partitions_for_topic(topic):
            records += newest_first(consumer, TopicPartition(topic, number), limit)
    return sorted(records, key=lambda record: (record.timestamp, record.offset))


def read_status(plan: Plan, learners: Sequence[str]) -> Status:
    topic = Topics(plan).public["monitor"]
    wanted = {summary_key(agent).encode(): agent for agent in learners}
    summaries = []
    written_ms = []
    require_topics(plan.settings.kafka, topic)
    with reading_client(plan.settings.kafka) as consumer:
        for record in newest_first(consumer, TopicPartition(topic, 0), _SEARCH):
            if wanted.pop((record.key or b"").rpartition(b"/")[0], None):
                summaries.append(msgspec.json.decode(record.value, type=SummaryRecord))
                written_ms.append(record.timestamp)
            if not wanted:
                break
    if not summaries:
        raise LongplayError(f"{topic} has no summary yet. Start `longplay worker`, whose learn agent writes one.")
    summaries.sort(key=lambda summary: learners.index(summary.agent))
    return Status(merge_summaries(summaries), min(written_ms), list(wanted.values()))
