"""The running system's summary, from the `monitor` topic."""

import time
from contextlib import suppress
from typing import NamedTuple

import msgspec
from kafka import TopicPartition
from kafka.errors import KafkaError

from longplay.config.plan import Plan
from longplay.monitor.heartbeats import RECENT_BEATS, Heartbeats
from longplay.schemas.errors import LongplayError
from longplay.schemas.monitor import HealthRecord
from longplay.schemas.packed import ShardOutcomes
from longplay.schemas.packing import unpack
from longplay.schemas.results import Alert
from longplay.schemas.summary import Summary, SummaryRecord
from longplay.shadow.merging import merge_summaries
from longplay.streams.connection import admin_client, newest_first, reading_client, require_topics
from longplay.streams.public import summary_key
from longplay.streams.topics import Topics

_SEARCH, _COORDINATOR_S = 50_000, 15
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


class Running(NamedTuple):
    """What the workers last said of themselves, whatever settings the reader has."""

    policies: dict[str, list[str]]
    """By agent."""
    standing: list[str]
    """The kinds of the alerts whose cause has not gone."""
    with_goal: list[str]
    """The policies whose agent has a `[goal]`."""


class ShardStatus(NamedTuple):
    watermark_ms: int | None
    """None until the shard has heard from every input partition."""
    open_impressions: int
    lag: int
    """Records of `events` that it had yet to take when it last wrote."""


def read_shards(plan: Plan) -> list[ShardStatus]:
    """From what each shard wrote last, so it needs no agent to run."""
    topics, shards = Topics(plan), []
    with reading_client(plan.settings.kafka) as consumer:
        numbers = sorted(consumer.partitions_for_topic(topics.events) or ())
        ends = consumer.end_offsets([TopicPartition(topics.events, number) for number in numbers])
        for (_, number), end in sorted(ends.items()):
            topic, status = topics.outcomes(number), ShardStatus(None, 0, end)
            for record in newest_first(consumer, TopicPartition(topic, 0), RECENT_RECORDS):
                last = unpack(record.value, ShardOutcomes, f"Offset {record.offset} of {topic}")
                if last.forget:
                    continue
                watermark_ms = last.until_ms + plan.settings.join.window
                lag = max(end - last.counters.offset - 1, 0)
                status = ShardStatus(
                    watermark_ms if watermark_ms >= 0 else None, last.counters.counts.open_impressions, lag
                )
                break
            shards.append(status)
    return shards


def running_agents(plan: Plan, agents: list[str]) -> list[str]:
    """Those whose consumer group has a member."""
    names, deadline = list(map(Topics(plan).group, agents)), time.monotonic() + _COORDINATOR_S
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


def read_running(plan: Plan) -> Running:
    topic, newest_ms = Topics(plan).public["monitor"], 0
    newest: dict[bytes, bytes] = {}
    require_topics(plan.settings.kafka, topic)
    with reading_client(plan.settings.kafka) as consumer:
        for record in newest_first(consumer, TopicPartition(topic, 0), RECENT_RECORDS):
            newest_ms = max(newest_ms, record.timestamp)
            if record.timestamp < newest_ms - _RECENT_MS:
                break
            newest.setdefault((record.key or b"").rpartition(b"/")[0], record.value)
    start = summary_key("").encode()
    summaries = [
        msgspec.json.decode(value, type=SummaryRecord) for key, value in newest.items() if key.startswith(start)
    ]
    standing = msgspec.json.decode(newest[b"health"], type=HealthRecord).standing if b"health" in newest else []
    standing += [kind for each in summaries for kind in each.standing]
    with_goal = [policy for each in summaries if each.goal for policy in each.policies]
    return Running({each.agent: list(each.policies) for each in summaries}, list(dict.fromkeys(standing)), with_goal)


def read_heartbeats(plan: Plan) -> Heartbeats:
    topic, heartbeats = Topics(plan).heartbeats, Heartbeats(plan.agents)
    require_topics(plan.settings.kafka, topic)
    with reading_client(plan.settings.kafka) as consumer:
        for record in reversed(list(newest_first(consumer, TopicPartition(topic, 0), RECENT_BEATS))):
            heartbeats.add(record.timestamp, record.value)
    return heartbeats


def read_last_alerts(plan: Plan) -> dict[str, Alert]:
    """The latest of each kind, among the recent ones."""
    last: dict[str, Alert] = {}
    with reading_client(plan.settings.kafka) as consumer:
        for record in newest_first(consumer, TopicPartition(Topics(plan).public["alerts"], 0), RECENT_RECORDS):
            with suppress(ValueError):  # the topic may be one that others write to
                alert = msgspec.json.decode(record.value or b"", type=Alert)
                last.setdefault(alert.kind, alert)
    return last


def read_status(plan: Plan) -> Status:
    topic = Topics(plan).public["monitor"]
    wanted = {summary_key(agent).encode(): agent for agent in plan.learners}
    summaries, written_ms = [], []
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
    summaries.sort(key=lambda summary: list(plan.learners).index(summary.agent))
    return Status(merge_summaries(summaries), min(written_ms), list(wanted.values()))
