"""This module checks a namespace's topics on the broker against its layout, and makes those that are missing."""

import time
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

from kafka.admin import ConfigResource
from kafka.errors import InvalidTopicError, TopicAuthorizationFailedError
from msgspec import Struct

from longplay.schemas.errors import BrokerDown, LongplayError
from longplay.schemas.times import Duration
from longplay.streams.connecting.connection import admin_client, missing_topic, missing_topics
from longplay.streams.namespace.shard_count import count_shards
from longplay.streams.namespace.topic_creation import create_topic
from longplay.streams.namespace.topics import Topic, TopicMetadata, Topics

_RECORD_BYTES = 1_000_000
_SPREAD_S = 5
NOT_PASSED_ON = (
    "So `longplay forget` will not reach a new namespace that reads the same impressions. Run `longplay topics create`"
    " with the rights that its --dry-run lists."
)


class TopicReport(Struct):
    name: str
    id: str
    partitions: int
    created: bool
    warnings: list[str]
    errors: list[str]
    min_in_sync: int = 1
    """The topic's min.insync.replicas, or 1 if that cannot be read."""
    keeps_ms: int | None = None
    """The longest that it keeps a record or, if it is compacted, one that was replaced. None if no limit is known."""


def inspect_topics(topics: Topics, create: bool = False) -> dict[str, TopicReport]:
    """Checks every topic. Missing ones are made, or are an error."""
    with admin_client(topics.plan.settings.kafka) as admin:
        layout = {topic.name: topic for topic in topics.layout(count_shards(admin, topics))}
        forgotten = layout.pop(topics.forgotten)
        reports = _inspect(admin, topics, list(layout.values()), create)
        return reports | _inspect_forgotten(admin, topics, forgotten, reports[topics.inputs[0]], create)


def _inspect_forgotten(
    admin: Any, topics: Topics, topic: Topic, impressions: TopicReport, create: bool
) -> dict[str, TopicReport]:
    """Checks the topic of `forget`'s requests, which must outlast the impressions.

    Beside another team's topic it may be denied, and all else then still works.
    """
    retention_ms = -1 if impressions.keeps_ms is None else impressions.keeps_ms
    topic = topic._replace(config=topic.config | {"retention.ms": str(retention_ms)})
    try:
        report = _inspect(admin, topics, [topic], create)[topic.name]
    except BrokerDown:
        raise
    except (LongplayError, TopicAuthorizationFailedError, InvalidTopicError):
        impressions.warnings.append(f"{topic.name} is missing, or is denied to this user. {NOT_PASSED_ON}")
        return {}
    if report.keeps_ms is not None and not 0 <= retention_ms <= report.keeps_ms:
        report.warnings.append(
            f"{topic.name} keeps a request of `longplay forget` for less long than {impressions.name} keeps the user's"
            f" impressions. Set its retention.ms to {retention_ms}."
        )
    return {topic.name: report}


def _inspect(admin: Any, topics: Topics, layout: list[Topic], create: bool) -> dict[str, TopicReport]:
    names = [topic.name for topic in layout]
    absent = missing_topics(admin, names)
    missing = [topic for topic in layout if topic.name in absent]
    if missing and not create:
        raise missing_topic(missing[0].name)
    replication = topics.plan.settings.topics.replication
    left_out = {
        topic.name: create_topic(admin, topic.name, topic.partitions, replication, topic.config) for topic in missing
    }
    admin.wait_for_topics(names)
    found, configs = _describe(admin, names, [topic.name for topic in missing])
    reports = {}
    for topic in layout:
        partitions = len(found[topic.name]["partitions"])
        warnings = left_out.get(topic.name, [])
        report = TopicReport(
            name=topic.name,
            id=_id(found[topic.name]),
            partitions=partitions,
            created=topic in missing,
            warnings=warnings,
            errors=[],
        )
        config = {key: entry["value"] for key, entry in configs[topic.name].items()}
        report.min_in_sync = int(config.get("min.insync.replicas") or 1)
        report.keeps_ms = _keeps_ms(topic, config)
        problems = [*_partition_problems(topics, topic, partitions), *_config_problems(topics, topic, config)]
        for fatal, problem in problems:
            messages = report.errors if fatal else report.warnings
            messages.append(f"{topic.name} {problem}")
        reports[topic.name] = report
    return reports


def metadata_of(topics: Topics, reports: Mapping[str, TopicReport]) -> TopicMetadata:
    ids = {name: report.id for name, report in reports.items()}
    min_in_sync = {name: reports[name].min_in_sync for name in topics.all_inputs}
    shards = next(shard for shard in count() if topics.outcomes(shard) not in reports)
    return TopicMetadata(shards=shards, ids=ids, min_in_sync=min_in_sync)


def _partition_problems(topics: Topics, topic: Topic, partitions: int) -> Iterator[tuple[bool, str]]:
    """Yields each problem with a topic's number of partitions, and whether it is fatal."""
    private = topic.is_private
    if private and partitions < topic.partitions:
        yield True, f"has {partitions} partitions, and needs one for each of {topic.partitions} shards. Add the rest."
    if private and partitions > topic.partitions:
        yield False, f"has {partitions} partitions, and only the first {topic.partitions} of them can be used."
    shards = topics.plan.settings.topics.shards
    if topic.name == topics.events and topic.partitions != shards:
        problem = f"was made with shards = {topic.partitions}, which stays, though [topics] shards is {shards}."
        yield False, f"{problem} For another number, use a new namespace."
    if topic.name == topics.public["monitor"] and partitions != 1:
        yield True, f"has {partitions} partitions, and must have 1. Name another topic as [topics] monitor."


def _config_problems(topics: Topics, topic: Topic, config: dict[str, str]) -> Iterator[tuple[bool, str]]:
    """Yields each problem with a topic's configs, and whether it is fatal."""
    private = topic.is_private
    wall = topics.plan.settings.join.clock == "wall"
    if not config:  # kafka-python drops the broker's refusal
        # The watermark is read from the timestamps of `events`, so that one is never taken on trust.
        fatal = wall and topic.name == topics.events
        yield fatal, "cannot be checked. Grant this user the right DescribeConfigs on it."
        return
    policy = config.get("cleanup.policy")
    wanted = topic.config["cleanup.policy"]
    if policy and policy != wanted and topic.role != "output":
        yield private, f"has cleanup.policy={policy}, which drops records. Set it to {wanted}."
    stamps = topic.config.get("message.timestamp.type")
    if stamps and config.get("message.timestamp.type") != stamps and wall:
        problem = "takes its timestamps from producers, whose clocks then decide what is late."
        yield private, f"{problem} Set message.timestamp.type={stamps}."
    if topic.role != "input" and int(config.get("max.message.bytes", _RECORD_BYTES)) < _RECORD_BYTES:
        yield True, f"has max.message.bytes={config['max.message.bytes']}. Raise it to {_RECORD_BYTES} or more."
    retention_ms = int(config.get("retention.ms", -1))
    if 0 <= retention_ms < topic.least_retention_ms:
        kept = Duration(retention_ms)
        least = Duration(topic.least_retention_ms)
        yield private, f"keeps records for {kept}, and recovery needs {least}. Raise retention.ms."
    if topic.least_retention_ms and int(config.get("retention.bytes", -1)) >= 0:
        yield False, "has retention.bytes set, which may delete what recovery needs. Set it to -1."


def _keeps_ms(topic: Topic, config: dict[str, str]) -> int | None:
    if config.get("cleanup.policy") == "compact":
        limits = [int(config.get("max.compaction.lag.ms") or -1)]
        if topic.role == "input":  # the key of a tombstone is a user's id
            limits.append(int(config.get("delete.retention.ms") or -1))
    else:
        limits = [int(config.get(key) or -1) for key in ("retention.ms", "segment.ms")]
    return sum(limits) if all(0 <= limit < 2**60 for limit in limits) else None


def _describe(admin: Any, names: list[str], new: list[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the topics and their configs. The broker that is asked may not have heard of the `new` ones yet."""
    deadline = time.monotonic() + _SPREAD_S
    while True:
        found = {each["name"]: each for each in admin.describe_topics(names)}
        resources = [ConfigResource("topic", name) for name in names]
        configs = admin.describe_configs(resources, config_filter="all")["topic"]
        if all(found[name]["partitions"] and configs[name] for name in new) or time.monotonic() > deadline:
            return found, configs
        time.sleep(0.1)


def _id(described: dict[str, Any]) -> str:
    """Returns the topic id. Repeats are found by id and offset, so without ids the two inputs would be confused."""
    id = str(described.get("topic_id"))
    if id == "None":  # kafka-python's text for an id of zeros
        raise LongplayError(f"The broker gives {described['name']} no topic id. Use Kafka 2.8 or later, which does.")
    return id


def raise_errors(reports: dict[str, TopicReport]) -> None:
    if errors := [error for report in reports.values() for error in report.errors]:
        raise LongplayError("\n".join(errors))
