"""The topics of a namespace: their names, how they are made, and what is wrong with those that exist."""

import time
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from kafka.admin import ConfigResource
from msgspec import Struct

from longplay.config.intake_settings import filter_needed
from longplay.config.plan import Plan
from longplay.config.settings import PUBLIC_TOPICS
from longplay.schemas.errors import LongplayError, SettingsError
from longplay.schemas.times import Duration
from longplay.streams.connection import admin_client, missing_topic, missing_topics
from longplay.streams.topic_creation import create_topic

_RECORD_BYTES = 1_000_000
_SPREAD_S = 5
_SHORTEST_OUTAGE = Duration("1h")
_DAY, HISTORY_MS = int(Duration("1d")), int(Duration("90d"))
TOMBSTONES_S = 3600
_COMPACTED_CONFIG = {
    "cleanup.policy": "compact",
    # Small segments keep a recovery short. The lag lets a reader finish a checkpoint that has just been replaced.
    "segment.bytes": str(64 * 2**20),
    "segment.ms": str(int(Duration("1h"))),
    "min.compaction.lag.ms": str(int(Duration("2m"))),
    "delete.retention.ms": str(1000 * TOMBSTONES_S),
    "max.compaction.lag.ms": str(_DAY),  # or what `longplay forget` has replaced might stay for long
}
_MOMENTS_CONFIG = _COMPACTED_CONFIG | {"segment.ms": str(int(Duration("5m")))}
"""Faust restores a table record by record, and this one has a record for each co-cluster at each checkpoint."""

Role = Literal["input", "output", "log", "compacted"]


class Topic(NamedTuple):
    name: str
    role: Role
    partitions: int
    config: dict[str, str]
    least_retention_ms: int = 0
    sharded: bool = False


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


class TopicMetadata(NamedTuple):
    """What the agents need to know of the topics as they really are."""

    shards: int
    ids: Mapping[str, str]
    min_in_sync: Mapping[str, int]


class Topics:
    def __init__(self, plan: Plan) -> None:
        self._plan, settings = plan, plan.settings.topics
        self.namespace = settings.namespace
        self.public: dict[str, str] = {key: settings.public(key) for key in PUBLIC_TOPICS}
        self.inputs = [self.public["impressions"], self.public["stream_ends"]]
        self.events, self.rewarded, self.examples, self.models, self.history = (
            f"{self.namespace}.internal.{name}" for name in ("events", "rewarded", "examples", "models", "history")
        )
        self.clusters, self.restore_points, self.restore_chunks, self.heartbeats = (
            f"{self.namespace}.internal.{name}"
            for name in ("clusters", "restore-points", "restore-chunks", "heartbeats")
        )
        intake = plan.settings.intake
        if (plan.decoder or intake.reshapes) and self.inputs[0] == self.inputs[1]:
            if intake.unfiltered:
                raise SettingsError(filter_needed(intake.unfiltered[0], self.inputs[0]))
            del self.inputs[1]
        names = [topic.name for topic in self.layout(settings.shards)]
        if len(set(names)) < len(names):
            raise SettingsError(
                f'[topics] gives "{max(names, key=names.count)}" two jobs. Name a topic for each. Only impressions and'
                " stream_ends may share one, with an [intake] decoder, format or paths."
            )

    def group(self, agent: str) -> str:
        return f"{self.namespace}.{agent}"

    def outcomes(self, shard: int) -> str:
        """A topic for each shard, and not a partition: Faust would spread partitions over workers, and one merges."""
        return f"{self.namespace}.internal.outcomes.{shard}"

    def checkpoint_log(self, agent: str) -> str:
        """`reward` goes on in the log that the whole join had in release 0.1."""
        return f"{self.namespace}.internal.journal.{'join' if agent == 'reward' else agent}"

    def naming_users(self, shards: int) -> list[str]:
        """The topics whose records may have a user's id, or a hash of it."""
        public = (self.public[key] for key in ("rewards", "dead_letters", "alerts"))
        logs = self.events, *map(self.outcomes, range(shards)), self.rewarded, self.examples, self.restore_chunks
        return [*self.inputs, *public, *logs, self.clusters, *map(self.checkpoint_log, ("match", "reward"))]

    def layout(self, shards: int) -> list[Topic]:
        settings, public = self._plan.settings.topics, self.public
        # A stream end may be dated a window ahead, and is then held for two more.
        held_ms = 3 * self._plan.settings.join.window
        kept = {"cleanup.policy": "delete", "retention.ms": str(int(settings.retention))}
        kept["segment.ms"] = str(min(int(settings.retention), _DAY))  # Kafka deletes only whole segments
        stamped = kept | {"message.timestamp.type": "LogAppendTime"}
        events = stamped | {"retention.ms": str(settings.retention + held_ms)}
        return [
            *(Topic(name, "input", settings.partitions, stamped, _SHORTEST_OUTAGE) for name in self.inputs),
            Topic(public["rewards"], "output", settings.partitions, kept),
            *(Topic(public[key], "output", 1, kept) for key in ("monitor", "alerts", "dead_letters")),
            Topic(self.events, "log", shards, events, held_ms + _SHORTEST_OUTAGE, sharded=True),
            *(Topic(self.outcomes(shard), "log", 1, kept, _SHORTEST_OUTAGE) for shard in range(shards)),
            Topic(self.rewarded, "log", shards, kept, _SHORTEST_OUTAGE, sharded=True),
            Topic(self.examples, "log", 1, kept, _SHORTEST_OUTAGE),
            Topic(self.history, "output", 1, kept | {"retention.ms": str(max(int(settings.retention), HISTORY_MS))}),
            *(Topic(name, "log", 1, kept) for name in (self.restore_points, self.restore_chunks)),
            Topic(self.heartbeats, "output", 1, stamped),
            Topic(public["moments"], "compacted", 1, _MOMENTS_CONFIG),
            *(Topic(name, "compacted", 1, _COMPACTED_CONFIG) for name in (self.models, self.clusters)),
            Topic(self.checkpoint_log("match"), "compacted", shards, _COMPACTED_CONFIG, sharded=True),
            *(
                Topic(self.checkpoint_log(agent), "compacted", 1, _COMPACTED_CONFIG)
                for agent in ("reward", *self._plan.learners)
            ),
        ]

    def inspect(self, create: bool = False) -> dict[str, TopicReport]:
        """Check every topic. Missing ones are made, or are an error. Once `events` exists, it says how many shards."""
        with admin_client(self._plan.settings.kafka) as admin:
            [events] = admin.describe_topics([self.events])
            layout = self.layout(len(events["partitions"]) or self._plan.settings.topics.shards)
            names = [topic.name for topic in layout]
            absent = missing_topics(admin, names)
            missing = [topic for topic in layout if topic.name in absent]
            if missing and not create:
                raise missing_topic(missing[0].name)
            replication = self._plan.settings.topics.replication
            left_out = {
                topic.name: create_topic(admin, topic.name, topic.partitions, replication, topic.config)
                for topic in missing
            }
            admin.wait_for_topics(names)
            found, configs = _describe(admin, names, [topic.name for topic in missing])
        reports = {}
        for topic in layout:
            partitions = len(found[topic.name]["partitions"])
            warnings = left_out.get(topic.name, [])
            report = TopicReport(topic.name, _id(found[topic.name]), partitions, topic in missing, warnings, [])
            config = {key: entry["value"] for key, entry in configs[topic.name].items()}
            report.min_in_sync = int(config.get("min.insync.replicas") or 1)
            report.keeps_ms = _keeps_ms(config)
            for fatal, problem in self._problems(topic, partitions, config):
                (report.errors if fatal else report.warnings).append(f"{topic.name} {problem}")
            reports[topic.name] = report
        return reports

    def metadata(self, reports: Mapping[str, TopicReport]) -> TopicMetadata:
        ids = {name: report.id for name, report in reports.items()}
        min_in_sync = {name: reports[name].min_in_sync for name in self.inputs}
        return TopicMetadata(reports[self.events].partitions, ids, min_in_sync)

    def _problems(self, topic: Topic, partitions: int, config: dict[str, str]) -> Iterator[tuple[bool, str]]:
        """Yields each problem of a topic, with whether it is fatal."""
        private = topic.role in ("log", "compacted")
        if private and partitions != topic.partitions:
            why = f", as {self.events} has" if topic.sharded else ""
            yield True, f"has {partitions} partitions, and must have {topic.partitions}{why}. Use a new namespace."
        if topic.name == self.events and partitions != (shards := self._plan.settings.topics.shards):
            problem = f"was made with shards = {partitions}, which stays, though [topics] shards is {shards}."
            yield False, f"{problem} For another number, use a new namespace."
        if topic.name == self.public["monitor"] and partitions != 1:
            yield True, f"has {partitions} partitions, and must have 1. Name another topic as [topics] monitor."
        wall = self._plan.settings.join.clock == "wall"
        if not config:  # kafka-python drops the broker's refusal
            # The watermark is read from the timestamps of `events`, so that one is never taken on trust.
            fatal = wall and topic.name == self.events
            yield fatal, "cannot be checked. Grant this user the right DescribeConfigs on it."
            return
        policy, wanted = config.get("cleanup.policy"), topic.config["cleanup.policy"]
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
            kept, least = Duration(retention_ms), Duration(topic.least_retention_ms)
            yield private, f"keeps records for {kept}, and recovery needs {least}. Raise retention.ms."
        if topic.least_retention_ms and int(config.get("retention.bytes", -1)) >= 0:
            yield False, "has retention.bytes set, which may delete what recovery needs. Set it to -1."


def _keeps_ms(config: dict[str, str]) -> int | None:
    if config.get("cleanup.policy") == "compact":
        limits = [int(config.get("max.compaction.lag.ms") or -1)]
    else:
        limits = [int(config.get(key) or -1) for key in ("retention.ms", "segment.ms")]
    return sum(limits) if all(0 <= limit < 2**60 for limit in limits) else None


def _describe(admin: Any, names: list[str], new: list[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The topics and their configs. In a cluster, the broker that is asked may not have heard of the `new` ones yet."""
    deadline = time.monotonic() + _SPREAD_S
    while True:
        found = {each["name"]: each for each in admin.describe_topics(names)}
        configs = admin.describe_configs([ConfigResource("topic", name) for name in names], config_filter="all")[
            "topic"
        ]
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
