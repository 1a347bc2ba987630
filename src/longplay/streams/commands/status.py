"""This module reads the state of the running system from its topics, for `status` and other commands."""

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
from longplay.schemas.monitor import HealthRecord
from longplay.schemas.packed import ShardOutcomes
from longplay.schemas.packing import unpack
from longplay.schemas.summary import Summary, SummaryRecord
from longplay.shadow.verdicts.merging import merge_summaries
from longplay.state.model_registry import ModelRegistry
from longplay.streams.connecting.connection import admin_client, newest_first, reading_client, require_topics
from longplay.streams.namespace.shard_count import count_shards
from longplay.streams.namespace.topics import Topics
from longplay.streams.public import summary_key

_SEARCH = 50_000
_COORDINATOR_S = 15
RECENT_RECORDS = 5000
"""How far back a reader of the monitor and alerts topics looks."""
_RECENT_MS = 130_000
"""How old an agent's last record may be while it runs. An idle agent writes once a minute."""


class Status(NamedTuple):
    summary: Summary
    written_ms: int
    """When the oldest of the summaries in it was written."""
    silent: list[str]
    """The learning agents that have written no summary."""


class Monitor(NamedTuple):
    standing: list[str]
    """The kinds of the alerts that were active when the agents last reported, even if they have stopped since."""
    status: Status | None
    """The learners' summary, or None if they have written none."""


class ShardStatus(NamedTuple):
    watermark_ms: int | None
    """The shard's watermark, which is None until it has heard from every input partition."""
    open_impressions: int
    lag: int
    """How many records of `events` it had yet to take when it last wrote."""


def read_shards(plan: Plan, window_ms: int) -> list[ShardStatus]:
    """Returns each shard's status from what it wrote last, so it needs no agent to run."""
    topics = Topics(plan)
    with admin_client(plan.settings.kafka) as admin:
        partitions = [TopicPartition(topics.events, number) for number in range(count_shards(admin, topics))]
    with reading_client(plan.settings.kafka) as consumer:
        ends = consumer.end_offsets(partitions)
        return [_read_shard(consumer, topics.outcomes(each.partition), ends[each], window_ms) for each in partitions]


def _read_shard(consumer: Any, topic: str, events_end: int, window_ms: int) -> ShardStatus:
    for record in newest_first(consumer, TopicPartition(topic, 0), RECENT_RECORDS):
        last = unpack(record.value, ShardOutcomes, f"Offset {record.offset} of {topic}")
        if not last.forget:
            watermark_ms = last.until_ms + window_ms
            return ShardStatus(
                watermark_ms=watermark_ms if watermark_ms >= 0 else None,
                open_impressions=last.counters.counts.open_impressions,
                lag=max(events_end - last.counters.offset - 1, 0),
            )
    return ShardStatus(watermark_ms=None, open_impressions=0, lag=events_end)


def running_agents(plan: Plan, agents: list[str]) -> list[str]:
    """Returns the agents whose consumer group has a member."""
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


def read_beats(plan: Plan) -> list[Any]:
    """Returns the recent records of the heartbeats' topic, oldest first."""
    return _recent_records(plan, Topics(plan).heartbeats, RECENT_BEATS)


def heartbeats_of(beats: Sequence[Any], agents: Sequence[str]) -> Heartbeats:
    heartbeats = Heartbeats(agents)
    for record in beats:
        heartbeats.add(record.timestamp, record.value)
    return heartbeats


def agents_at_work(beats: Sequence[Any], registry: ModelRegistry) -> list[str]:
    """Returns the agents that have said what their settings are, except any that stopped well before the others."""
    return heartbeats_of(beats, list(registry.agents)).heard_within(_RECENT_MS)


def read_alerts(plan: Plan) -> list[Raised]:
    """Returns the recent alerts, oldest first."""
    raised = []
    for record in _recent_records(plan, Topics(plan).public["alerts"], RECENT_RECORDS):
        with suppress(ValueError):  # the topic may be one that others write to
            raised.append(Raised(msgspec.json.decode(record.value or b"", type=Alert), record.timestamp))
    return raised


def _recent_records(plan: Plan, topic: str, limit: int) -> list[Any]:
    """Returns the last `limit` records of each partition, oldest first."""
    require_topics(plan.settings.kafka, topic)
    records: list[Any] = []
    with reading_client(plan.settings.kafka) as consumer:
        for number in consumer.partitions_for_topic(topic):
            records += newest_first(consumer, TopicPartition(topic, number), limit)
    return sorted(records, key=lambda record: (record.timestamp, record.offset))


def read_monitor(plan: Plan, learners: Sequence[str]) -> Monitor:
    """Reads `monitor` backwards, through all recent records and then until it has each learner's last summary."""
    topic = Topics(plan).public["monitor"]
    wanted = {summary_key(agent).encode(): agent for agent in learners}
    summaries: dict[str, Any] = {}
    recent: dict[bytes, bytes] = {}
    newest_ms = 0
    is_recent = True
    require_topics(plan.settings.kafka, topic)
    with reading_client(plan.settings.kafka) as consumer:
        for count, record in enumerate(newest_first(consumer, TopicPartition(topic, 0), _SEARCH)):
            kind = (record.key or b"").rpartition(b"/")[0]
            newest_ms = max(newest_ms, record.timestamp)
            is_recent = is_recent and count < RECENT_RECORDS and record.timestamp >= newest_ms - _RECENT_MS
            if is_recent:
                recent.setdefault(kind, record.value)
            if kind in wanted:
                summaries[wanted.pop(kind)] = record
            if not wanted and not is_recent:
                break
    return Monitor(standing=_standing(recent), status=_status(summaries, learners) if summaries else None)


def _standing(newest: dict[bytes, bytes]) -> list[str]:
    """Returns the kinds of the active alerts, from the newest record of each kind."""
    standing: list[str] = []
    if b"health" in newest:
        standing += msgspec.json.decode(newest[b"health"], type=HealthRecord).standing
    for kind, value in newest.items():
        if kind.startswith(summary_key("").encode()):
            standing += msgspec.json.decode(value, type=SummaryRecord).standing
    return list(dict.fromkeys(standing))


def _status(records: dict[str, Any], learners: Sequence[str]) -> Status:
    """Merges the summaries that these records hold, one for each learner that has written any."""
    found = [records[agent] for agent in learners if agent in records]
    return Status(
        summary=merge_summaries([msgspec.json.decode(record.value, type=SummaryRecord) for record in found]),
        written_ms=min(record.timestamp for record in found),
        silent=[agent for agent in learners if agent not in records],
    )
