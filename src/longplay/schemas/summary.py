"""What shadow evaluation reports, and the summary that holds it."""

from typing import Literal, Self

from msgspec import Struct, structs

from longplay.schemas.alerts import Alert, AlertKind
from longplay.schemas.goal import Goal, Segments, Slates
from longplay.schemas.results import Counts, Exclusion, ListenTime
from longplay.schemas.rollout import Rollout

LOGGED = "logged"
"""What a comparison is `against` when that is the policy that made the log."""

Verdict = Literal["better", "worse", "undecided", "unreliable"]
CheckName = Literal["fresh_draws", "whole_log", "no_account_decides", "still_true"]
CheckState = Literal["passed", "not_run", "in_doubt", "failed"]
"""The verdicts, from the best to the worst."""

_OPPOSITE: dict[Verdict, Verdict] = {"better": "worse", "worse": "better"}


def verdict_at(lower: float | None, upper: float | None, limit: float = 0.0) -> Verdict:
    """Returns on which side of a limit an interval lies. A bound of None is no bound.

    >>> verdict_at(0.01, 0.2), verdict_at(0.01, 0.2, limit=0.05), verdict_at(None, 0)
    ('better', 'undecided', 'worse')
    """
    if lower is not None and lower > limit:
        return "better"
    return "worse" if upper is not None and upper <= limit else "undecided"


def rounded(value: float | None) -> float | None:
    """Rounds a figure to eight digits, which keeps the largest summary within a Kafka record."""
    return None if value is None else float(f"{value:.8g}")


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
    """Why there is no estimate or, if `snips` has a value, why that is unreliable."""
    se: float | None = None
    """The standard error of `snips`. It is good for one look, whereas `lower` and `upper` may be watched."""
    control_variate: float | None = None
    direct: float | None = None
    doubly_robust: float | None = None


class Logged(Struct):
    """What really happened: the mean of a metric over `n` impressions."""

    n: int
    mean: float | None


class Comparison(Struct):
    """How much more `policy` earns than `against`, on the `n` decisions that both were evaluated on.

    Two policies are compared once, the later one in the settings against the earlier. The cause of
    an `unreliable` verdict is its own `reason`, or else that of one of their estimates.
    """

    policy: str
    against: str
    metric: str
    n: int
    lift: float | None
    lower: float | None
    upper: float | None
    verdict: Verdict
    reference: float | None = None
    """What `against` earned on the same decisions. A relative lift is a share of this."""
    reason: str | None = None
    """Why a check holds back what the interval says."""

    def mirrored(self) -> Self:
        """Returns the same comparison, the other way round."""
        return structs.replace(
            self,
            policy=self.against,
            against=self.policy,
            lift=_negated(self.lift),
            lower=_negated(self.upper),
            upper=_negated(self.lower),
            verdict=_OPPOSITE.get(self.verdict, self.verdict),
            reference=None if self.reference is None else rounded(self.reference + (self.lift or 0)),
        )


def _negated(value: float | None) -> float | None:
    return None if value is None else 0 - value  # -value would turn 0.0 into -0.0


class Check(Struct):
    """Whether one of the things that a verdict assumes is so."""

    state: CheckState
    message: str | None = None


class Observed(Struct):
    """What really happened on the impressions that name one policy as their chooser."""

    n: int
    mean: float | None
    lower: float | None
    upper: float | None


class CellEstimates(Struct):
    """A policy's SNIPS in each of the busiest co-clusters, as columns. They describe, and carry no verdict."""

    user: list[int]
    item: list[int]
    n: list[int]
    snips: list[float]
    lift: list[float]
    """Over what really happened in that co-cluster."""
    se: list[float]
    ess: list[float]


class Replayed(Struct):
    """What a policy earned on the `kept` impressions of a replay, having learned from those alone."""

    kept: int
    mean: float | None
    se: float | None
    bootstrap_mean: float | None = None
    bootstrap_std: float | None = None


class Reliance(Struct):
    """Which features a policy's models go by when they tell candidates apart. It says nothing of causes."""

    decisions: int
    """How many sampled decisions have been explained. The latest count most."""
    shares: dict[str, float]
    """The strongest features' shares of all that moved the scores, largest first, and last the share of `other`."""


class Summary(Counts, kw_only=True):
    """The state of a whole pipeline. Every impression shown before `time` is in it."""

    time: str | None
    listen_s: ListenTime
    judged_share: float | None = None
    """The share of the closed impressions that have a propensity and candidates, and are in `[shadow] sample`."""
    alpha: float = 0.05
    """Bounds the probability that any of the goal's intervals ever misses, and likewise any other lift's or value's."""
    goal: Goal | None = None
    """The answer to `[goal]`, or null if the settings have none."""
    means: dict[str, Logged] = {}
    """What really happened on all impressions, with or without a propensity, by metric."""
    logged: dict[str, Logged]
    """The same on the decisions that the estimates rest on."""
    policies: dict[str, dict[str, Estimate]]
    comparisons: list[Comparison] = []
    checks: dict[CheckName, Check] = {}
    served: dict[str, dict[str, Observed]] = {}
    """What each policy that served really earned, by its name in the impressions, which is any text, and by metric."""
    replay: dict[str, dict[str, Replayed]] = {}
    """The results of `backtest --replay`, by policy and metric."""
    cells: dict[str, dict[str, dict[str, CellEstimates]]] = {}
    """The estimates in each co-cluster, by grouping, policy and metric."""
    segments: Segments = {}
    slates: Slates | None = None
    """The estimates for whole slates, or null until a decision has had several slots."""
    relies_on: dict[str, Reliance] = {}
    """The features that each policy's models rely on. A policy is left out until its scores have differed."""
    rollout: Rollout | None = None
    """The latest that the impressions have logged. `status` gives the one in force."""
    excluded: list[Exclusion] = []
    critical_alerts: list[Alert] = []
    """The latest active one of each kind. Only `status` fills it."""

    def comparison(self, policy: str, against: str, metric: str) -> Comparison | None:
        """Finds `policy` compared with another or with `LOGGED`, whichever way round the summary has it."""
        for each in self.comparisons:
            if (each.policy, each.against, each.metric) == (policy, against, metric):
                return each
            if (each.against, each.policy, each.metric) == (policy, against, metric):
                return each.mirrored()
        return None


class SummaryRecord(Summary, kw_only=True, tag="summary", tag_field="kind"):
    """A summary with the policies of one learning agent."""

    agent: str
    standing: list[AlertKind] = []
    """The kinds of this agent's alerts whose cause has not gone yet."""
    first_impression: str | None = None
    """When the earliest impression was shown, whether or not it has closed."""
    last_impression: str | None = None
    """The same for the latest. It stands still when the traffic stops, whereas `time` goes on."""


class EstimateRecord(Estimate, kw_only=True, tag="estimate", tag_field="kind"):
    """An estimate over the period that starts at `period`. Until it is `final`, later records replace it."""

    time: str
    policy: str
    metric: str
    period: str
    final: bool
    logged: float | None = None
    """What really happened on the same impressions."""
    rebuilt: str | None = None
    """When the state that gave it was last rebuilt. A record of a later rebuild replaces even a `final` one."""
