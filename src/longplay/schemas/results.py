"""The JSON records that longplay writes."""

from typing import Literal

from msgspec import Struct

Cause = Literal[
    "invalid_json",
    "missing_field",
    "invalid_field",
    "too_large",
    "decoder_failed",
    "bad_row",
    "future_time",
    "too_late",
    "past_window",
    "unmatched",
]


class DeadLetter(Struct):
    """An input that could not be used, and why."""

    cause: Cause
    field: str | None
    message: str
    topic: str | None = None
    partition: int | None = None
    offset: int | None = None
    value_base64: bytes | None = None
    file: str | None = None
    line: int | None = None


class Alert(Struct):
    """Something that needs a person. The message says what happened and what to do."""

    id: str
    time: str
    kind: Literal["played_past_window", "regroup_failed", "data_lost"]
    severity: Literal["warning", "critical"]
    message: str


class GroupMoments(Struct, gc=False):
    """The listening time of a co-cluster's streams. A side that is null is unknown, or pooled."""

    user: int | None
    item: int | None
    mean_s: float | None
    std_s: float | None
    gamma: float | None


class Reward(Struct, gc=False):
    """What one impression earned, and the moments that it was held against."""

    impression: str
    time: str
    user: str
    item: str
    listen_s: float
    rewards: dict[str, float]
    groups: dict[str, GroupMoments]
    overall: GroupMoments


class Estimate(Struct, kw_only=True):
    """What a policy would have earned on a metric."""

    n: int
    snips: float | None = None
    ips: float | None = None
    ess: float | None = None
    mean_weight: float | None = None
    lower: float | None = None
    upper: float | None = None
    reason: str | None = None


class Logged(Struct):
    """What really happened on the impressions that can be judged."""

    n: int
    mean: float | None


class ListenTime(Struct):
    mean: float | None
    std: float | None


class Counts(Struct, kw_only=True):
    """Where the input went. `late` events are also in one of the other counts."""

    impressions: int = 0
    streams: int = 0
    stream_ends: int = 0
    duplicates: int = 0
    filtered: int = 0
    dead_letters: int = 0
    dead_letters_by_cause: dict[str, int] = {}
    late: int = 0
    open_impressions: int = 0


class Summary(Counts, kw_only=True):
    """The state of a whole pipeline. Every impression shown before `time` is in it."""

    time: str | None
    listen_s: ListenTime
    logged: dict[str, Logged]
    policies: dict[str, dict[str, Estimate]]
    comparisons: list[dict[str, object]] = []


class SummaryRecord(Summary, kw_only=True, tag="summary", tag_field="kind"):
    """A summary with the policies of one learning agent."""

    agent: str


class EstimateRecord(Estimate, kw_only=True, tag="estimate", tag_field="kind"):
    """An estimate over the period that starts at `period`. Until it is `final`, later records replace it."""

    time: str
    policy: str
    metric: str
    period: str
    final: bool


class GroupCell(GroupMoments):
    streams: float


class GroupsRecord(Struct, tag="groups", tag_field="kind"):
    """A grouping's moments, and the number of members in each cluster."""

    time: str
    grouping: str
    users: list[int]
    items: list[int]
    cells: list[GroupCell]


MonitorRecord = SummaryRecord | EstimateRecord | GroupsRecord
