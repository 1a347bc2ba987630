"""The records of the `monitor` topic."""

from msgspec import Struct

from longplay.schemas.alerts import AlertKind
from longplay.schemas.results import GroupMoments
from longplay.schemas.summary import EstimateRecord, SummaryRecord


class GroupCell(GroupMoments):
    streams: float
    """The weight behind its moments, in which a stream fades with age."""
    count: int | None = None
    """How many streams its present members have had since the record's `since`."""


class GroupsRecord(Struct, tag="groups", tag_field="kind"):
    """A grouping's moments, and the number of members in each cluster: ids, or the values of a feature."""

    time: str
    grouping: str
    users: list[int]
    items: list[int]
    cells: list[GroupCell]
    since: str | None = None
    """Where the grouping's `history` starts."""
    unclustered: int | None = None
    """The streams since then whose user or item is in no cluster."""
    user_names: list[str | None] = []
    """The value or range that each cluster stands for, in a grouping by features."""
    item_names: list[str | None] = []


class Curve(Struct):
    """What a stream of each length would earn now. Straight lines join the points."""

    listen_s: list[float]
    reward: list[float]


class Distribution(Struct):
    """The recent streams of one co-cluster, or of everyone, in the bins of its record."""

    user: int | None
    item: int | None
    mean_s: float
    streams: list[float]
    curves: dict[str, Curve]


class TopItem(Struct):
    id: str
    streams: float
    """A weight, in which a stream fades with age. It never overstates them."""
    count: int | None = None
    """How many streams of it have been counted."""
    complete: bool = False
    """Whether those are all of them. If not, it had left the table, or came when that was full."""


class ListeningRecord(Struct, tag="listening", tag_field="kind"):
    """How long people listen, and to what: in a grouping's busiest co-clusters or, with no grouping, overall."""

    time: str
    grouping: str | None
    edges_s: list[float]
    """Where each bin ends. The first also holds all shorter streams, and the last all longer ones."""
    distributions: list[Distribution]
    top_items: list[list[TopItem]]
    """The most streamed items of each item cluster."""


class HealthRecord(Struct, tag="health", tag_field="kind"):
    """The kinds of the alerts of the agent `reward` whose cause has not gone yet."""

    time: str
    standing: list[AlertKind]


class Heartbeat(Struct):
    """The one record of `internal.heartbeats`: an agent is at work. Its time is the broker's timestamp."""

    agent: str
    worker: str
    standing: list[AlertKind]


MonitorRecord = SummaryRecord | EstimateRecord | GroupsRecord | ListeningRecord | HealthRecord
