"""This module defines what a study finds. That is also the document that `--json` prints."""

from typing import Literal

from msgspec import Struct

from longplay.schemas import summary
from longplay.schemas.goal import Goal, Segments

RANKING = "precision_at_1", "precision_at_5", "recall_at_1", "recall_at_5", "f1_at_1", "f1_at_5"
POLICY = "replay", "snips", "greedy_snips"
BASELINE = "threshold_30s"

# The key of a ranker is one of these two and then a name, or `POPULARITY`, or `summary.LOGGED`.
DECLARED = "policies."
SCORE = "scores."
POPULARITY = "popularity"


class Measure(Struct):
    """A value, and its lift over the baseline's as a share of that, with its interval. Null where there is none."""

    value: float | None
    lift: float | None
    lower: float | None
    upper: float | None


class Evidence(Struct):
    """What the estimates of a policy rest on."""

    n: int
    ess: float
    mean_weight: float
    replayed: int
    reason: str | None
    """Why the estimates cannot be trusted."""


class Model(Struct):
    """XGBoost, trained on one reward."""

    label: str
    mean_reward: float
    metrics: dict[str, dict[str, Measure]]
    evidence: dict[str, Evidence]
    """The evidence for its "proportional" and its "greedy" policy."""
    importance: dict[str, float]
    """Each feature's share of the gain of all splits, the largest first. Position, which is held fixed, is left out."""


class GroupingFit(Struct):
    label: str
    users: int
    items: int
    explained: float | None
    """R² of log(1 + seconds), with each test stream predicted by its co-cluster's running mean from before it."""
    explained_frozen: float | None
    """The same by the training part's means, which overfit where the clusters were fitted to the same streams."""


class Verdict(Struct):
    measure: str | None
    winner: str | None
    message: str


class RankerLift(Struct):
    """How much more one ranker earns than another, as a share of the other's value, with its paired interval."""

    lift: float | None
    lower: float | None
    upper: float | None
    verdict: summary.Verdict
    reason: str | None
    """Why the verdict is "unreliable"."""


class RankerResult(Struct):
    """A declared policy, a logged score, the logged policy, or popularity."""

    values: dict[str, float | None]
    """Its value on each metric."""
    lifts: dict[str, dict[str, RankerLift]]
    """Its lifts, by the other ranker and the metric."""


class HeadToHead(Struct):
    """The answer to "would it beat what we have?"."""

    messages: list[str]
    """The answer for each policy, in words."""
    notes: list[str]
    """What it cannot prove."""
    measure: str
    metric: str
    """The metric that the messages lead with, and that popularity goes by."""
    rankers: dict[str, RankerResult]
    """The rankers, with the best on that metric first."""
    slots: dict[str, dict[str, float]]
    """The effects that precision is corrected for, by metric and position. Rare positions are pooled."""


class Study(Struct):
    goal: Goal | None
    train_impressions: int
    test_impressions: int
    test_from: str
    ranked_users: int
    duplicates: int
    dead_letters: int
    groupings: dict[str, GroupingFit]
    models: dict[str, Model]
    notes: list[str]
    verdicts: dict[str, Verdict]
    """The verdict on each metric."""
    settings: str | None
    """TOML that runs the winners in shadow."""
    warnings: list[str]
    """Signs that the log was misread."""
    segments: Segments
    """The estimates in each segment. Their `snips` is the measure that decides, which may be precision at 1."""
    lists: Literal["users", "decisions", "shelves"] = "users"
    """What precision and recall rank: all the impressions of each user, or the slots of each decision or shelf."""
    head_to_head: HeadToHead | None = None
    """It is null if the log allows no measure, or if there is neither a policy nor a logged score."""
