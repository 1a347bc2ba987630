"""This module has the names, partitions and configs of a namespace's topics."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from longplay.config.intake_settings import filter_needed
from longplay.config.plan import Plan
from longplay.config.settings import PUBLIC_TOPICS
from longplay.schemas.errors import SettingsError
from longplay.schemas.records import INPUT_FORMS, Form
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

    @property
    def is_private(self) -> bool:
        """Whether the agents' state rests on this topic."""
        return self.role in ("log", "compacted")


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
        """The topics of events. There is only one if both kinds share it."""
        self.items = self.public["items"]
        self.users = self.public["users"]
        self.forgotten = f"{self.inputs[0]}.forgotten"
        """The requests of `longplay forget`. Its name follows from the input's, so any reader of that finds it."""
        self.events = f"{self.namespace}.internal.events"
        self.rewarded = f"{self.namespace}.internal.rewarded"
        self.examples = f"{self.namespace}.internal.examples"
        self.models = f"{self.namespace}.internal.models"
        self.history = f"{self.namespace}.internal.history"
        self.clusters = f"{self.namespace}.internal.clusters"
        self.features = f"{self.namespace}.internal.features"
        self.restore_points = f"{self.namespace}.internal.restore-points"
        self.restore_chunks = f"{self.namespace}.internal.restore-chunks"
        self.heartbeats = f"{self.namespace}.internal.heartbeats"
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

    @property
    def all_inputs(self) -> dict[str, int]:
        """Every topic that intake reads, with its number in `INPUT_FORMS`. On the replay clock each needs markers."""
        numbers = {name: number for number, name in enumerate(self.inputs)}
        return numbers | {self.items: INPUT_FORMS.index(Form.ITEM), self.users: INPUT_FORMS.index(Form.USER)}

    def input_for(self, form: Form) -> str:
        """Returns the topic to which a record of this form is written."""
        own_topics = {Form.STREAM_END: self.inputs[-1], Form.ITEM: self.items, Form.USER: self.users}
        return own_topics.get(form, self.inputs[0])

    def group(self, agent: str) -> str:
        return f"{self.namespace}.{agent}"

    def outcomes(self, shard: int) -> str:
        """Returns a shard's topic. It is no partition, since Faust would spread those over workers, and one merges."""
        return f"{self.namespace}.internal.outcomes.{shard}"

    def checkpoint_log(self, agent: str) -> str:
        return f"{self.namespace}.internal.journal.{stored_name(agent)}"

    def naming_users(self, shards: int) -> list[str]:
        """Returns the topics whose records may have a user's id, or a hash of it."""
        public = (self.public[key] for key in ("rewards", "dead_letters", "alerts"))
        logs = self.events, *map(self.outcomes, range(shards)), self.rewarded, self.examples, self.restore_chunks
        checkpoint_logs = map(self.checkpoint_log, ("match", "reward"))
        compacted = self.clusters, self.features, *checkpoint_logs
        return [*self.inputs, self.users, self.forgotten, *public, *logs, *compacted]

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
        history = kept | {"retention.ms": str(max(int(settings.retention), HISTORY_MS))}
        catalogue = _COMPACTED_CONFIG | {
            "message.timestamp.type": "LogAppendTime",
            "min.compaction.lag.ms": str(int(_SHORTEST_OUTAGE)),
            "delete.retention.ms": kept["retention.ms"],  # an intake that was stopped must still find a tombstone
        }
        layout: list[Topic] = []

        def add(name: str, role: Role, config: dict[str, str], partitions: int = 1, least_ms: int = 0) -> None:
            layout.append(
                Topic(name=name, role=role, partitions=partitions, config=config, least_retention_ms=least_ms)
            )

        for name in self.inputs:
            add(name, "input", stamped, partitions=settings.partitions, least_ms=_SHORTEST_OUTAGE)
        add(self.items, "input", catalogue)
        add(self.users, "input", catalogue)
        add(self.forgotten, "output", outlasting_inputs)
        add(public["rewards"], "output", kept, partitions=settings.partitions)
        add(public["monitor"], "output", kept)
        add(public["alerts"], "output", kept)
        add(public["dead_letters"], "output", kept)
        add(self.events, "log", events, partitions=shards, least_ms=held_ms + _SHORTEST_OUTAGE)
        for shard in range(shards):
            add(self.outcomes(shard), "log", kept, least_ms=_SHORTEST_OUTAGE)
        add(self.rewarded, "log", kept, partitions=shards, least_ms=_SHORTEST_OUTAGE)
        add(self.examples, "log", kept, least_ms=_SHORTEST_OUTAGE)
        add(self.history, "output", history)
        add(self.restore_points, "log", kept)
        add(self.restore_chunks, "log", kept)
        add(self.heartbeats, "output", stamped)
        add(public["moments"], "compacted", _MOMENTS_CONFIG)
        add(self.models, "compacted", _COMPACTED_CONFIG)
        add(self.clusters, "compacted", _COMPACTED_CONFIG)
        add(self.features, "compacted", _COMPACTED_CONFIG)
        add(self.checkpoint_log("match"), "compacted", _COMPACTED_CONFIG, partitions=shards)
        for agent in "reward", *self.plan.learners:
            add(self.checkpoint_log(agent), "compacted", _COMPACTED_CONFIG)
        return layout
