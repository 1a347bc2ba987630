"""The topics of a namespace: their names, partitions and configs."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from longplay.config.intake_settings import filter_needed
from longplay.config.plan import Plan
from longplay.config.settings import PUBLIC_TOPICS
from longplay.schemas.errors import SettingsError
from longplay.schemas.times import Duration
from longplay.state.folder import stored_name

_SHORTEST_OUTAGE = Duration("1h")
_DAY = int(Duration("1d"))
HISTORY_MS = int(Duration("90d"))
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


class TopicMetadata(NamedTuple):
    """What the agents need to know of the topics as they really are."""

    shards: int
    ids: Mapping[str, str]
    min_in_sync: Mapping[str, int]


class Topics:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        settings = plan.settings.topics
        self.namespace = settings.namespace
        self.public: dict[str, str] = {key: settings.public(key) for key in PUBLIC_TOPICS}
        self.inputs = [self.public["impressions"], self.public["stream_ends"]]
        self.forgotten = f"{self.inputs[0]}.forgotten"
        """The requests of `longplay forget`. Its name follows from the input's, so any reader of that finds it."""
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
        return f"{self.namespace}.internal.journal.{stored_name(agent)}"

    def naming_users(self, shards: int) -> list[str]:
        """The topics whose records may have a user's id, or a hash of it."""
        public = (self.public[key] for key in ("rewards", "dead_letters", "alerts"))
        logs = self.events, *map(self.outcomes, range(shards)), self.rewarded, self.examples, self.restore_chunks
        checkpoint_logs = map(self.checkpoint_log, ("match", "reward"))
        return [*self.inputs, self.forgotten, *public, *logs, self.clusters, *checkpoint_logs]

    def layout(self, shards: int) -> list[Topic]:
        settings = self.plan.settings.topics
        public = self.public
        # A stream end may be dated a window ahead, and is then held for two more.
        held_ms = 3 * self.plan.settings.join.window
        kept = {"cleanup.policy": "delete", "retention.ms": str(int(settings.retention))}
        kept["segment.ms"] = str(min(int(settings.retention), _DAY))  # Kafka deletes only whole segments
        kept["retention.bytes"] = "-1"  # some services have a limit by default, which would delete what recovery needs
        stamped = kept | {"message.timestamp.type": "LogAppendTime"}
        events = stamped | {"retention.ms": str(settings.retention + held_ms)}
        outlasting_inputs = kept | {
            "retention.ms": str(settings.retention + int(kept["segment.ms"])),
            "segment.ms": str(int(Duration("1h"))),
        }
        return [
            *(
                Topic(
                    name=name,
                    role="input",
                    partitions=settings.partitions,
                    config=stamped,
                    least_retention_ms=_SHORTEST_OUTAGE,
                )
                for name in self.inputs
            ),
            Topic(name=self.forgotten, role="output", partitions=1, config=outlasting_inputs),
            Topic(name=public["rewards"], role="output", partitions=settings.partitions, config=kept),
            *(
                Topic(name=public[key], role="output", partitions=1, config=kept)
                for key in ("monitor", "alerts", "dead_letters")
            ),
            Topic(
                name=self.events,
                role="log",
                partitions=shards,
                config=events,
                least_retention_ms=held_ms + _SHORTEST_OUTAGE,
            ),
            *(
                Topic(
                    name=self.outcomes(shard),
                    role="log",
                    partitions=1,
                    config=kept,
                    least_retention_ms=_SHORTEST_OUTAGE,
                )
                for shard in range(shards)
            ),
            Topic(name=self.rewarded, role="log", partitions=shards, config=kept, least_retention_ms=_SHORTEST_OUTAGE),
            Topic(name=self.examples, role="log", partitions=1, config=kept, least_retention_ms=_SHORTEST_OUTAGE),
            Topic(
                name=self.history,
                role="output",
                partitions=1,
                config=kept | {"retention.ms": str(max(int(settings.retention), HISTORY_MS))},
            ),
            *(
                Topic(name=name, role="log", partitions=1, config=kept)
                for name in (self.restore_points, self.restore_chunks)
            ),
            Topic(name=self.heartbeats, role="output", partitions=1, config=stamped),
            Topic(name=public["moments"], role="compacted", partitions=1, config=_MOMENTS_CONFIG),
            *(
                Topic(name=name, role="compacted", partitions=1, config=_COMPACTED_CONFIG)
                for name in (self.models, self.clusters)
            ),
            Topic(name=self.checkpoint_log("match"), role="compacted", partitions=shards, config=_COMPACTED_CONFIG),
            *(
                Topic(name=self.checkpoint_log(agent), role="compacted", partitions=1, config=_COMPACTED_CONFIG)
                for agent in ("reward", *self.plan.learners)
            ),
        ]
