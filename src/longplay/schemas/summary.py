"""What shadow evaluation reports, and the summary that holds it."""

from msgspec import Struct

from longplay.schemas.results import Counts, ListenTime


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
