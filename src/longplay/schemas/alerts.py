"""The registry of alerts: what each kind is, and the one place where an `Alert` is made.

To add a kind, register it below, and call its `alert` where its cause is detected. If the cause lasts, also put the
kind in the `Standing` of the agent that detects it (see `standing.py`). The dashboard, the probes, the metrics,
`longplay status` and the JSON schemas all read this registry.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from longplay.schemas.times import rfc3339

Severity = Literal["warning", "critical"]


class Ends(Enum):
    """When an alert stops being active."""

    AT_ONCE = auto()
    """The alert reports an event, and is never active."""
    WITH_CAUSE = auto()
    """The process that raised the alert lists its kind as `standing` for as long as the cause lasts."""
    WITH_ROLLOUT = auto()
    """The alert is active while the rollout or the policy that its id names is in force."""
    AFTER_A_DAY = auto()
    """The alert reports damage that nothing undoes, so only time can end it."""


@dataclass(frozen=True, eq=False)
class Kind:
    """One kind of alert. No kind makes a process unready, since a restart would cure none."""

    name: str
    title: str
    """The words that the dashboard shows in place of the name."""
    severity: Severity
    ends: Ends
    probe_text: str | None = None
    """The line that /readyz adds while the alert is active, if it adds one."""
    loses_events: bool = False
    """Whether whole events are being lost while the alert is active. A ramp then waits."""
    assumption: str | None = None
    """The assumption of a verdict that this fault breaks, by its name in the summary's `checks`."""
    is_drift: bool = False
    """Whether the alert reports a change in the traffic, and no fault. The chart of value over time marks those."""
    is_by_metric: bool = False
    """Whether the id has the form KIND/POLICY/METRIC/TIME, so that only that metric's chart marks the alert."""

    def alert(self, time_ms: int, message: str, *, about: object = None, time_in_id: bool = True) -> "Alert":
        """Makes an alert whose id is KIND/ABOUT/TIME. An alert that a replay repeats must get the same id.

        >>> SHARD_BEHIND.alert(60_000, "Shard 3 holds the watermark back.", about=3).id
        'shard_behind/3/60000'
        """
        id = self.name
        if about is not None:
            id += f"/{about}"
        if time_in_id:
            id += f"/{time_ms}"
        return Alert(id=id, time=rfc3339(time_ms), kind=self.name, severity=self.severity, message=message)


KINDS: dict[str, Kind] = {}
"""Every kind by its name. `longplay status` lists those that last in this order."""


def _register(kind: Kind) -> Kind:
    KINDS[kind.name] = kind
    return kind


# The input

STREAM_ENDS_STALLED = _register(Kind("stream_ends_stalled", "Stream ends stalled", "critical", Ends.WITH_CAUSE))
LATE_EVENTS = _register(Kind("late_events", "Late events", "warning", Ends.WITH_CAUSE))
PLAYED_PAST_WINDOW = _register(Kind("played_past_window", "Played past the window", "warning", Ends.WITH_CAUSE))
DEAD_LETTERS = _register(Kind("dead_letters", "Dead letters", "warning", Ends.WITH_CAUSE, loses_events=True))
UNMATCHED_STREAM_ENDS = _register(
    Kind("unmatched_stream_ends", "Unmatched stream ends", "warning", Ends.WITH_CAUSE, loses_events=True)
)
UNREAD_PATH = _register(
    Kind(
        "unread_path",
        "A path finds nothing",
        "warning",
        Ends.WITH_CAUSE,
        probe_text="no recent record has something at a path of [intake], or passes a filter there",
    )
)
UNKNOWN_KEYS = _register(Kind("unknown_keys", "Unknown keys in candidates", "warning", Ends.AT_ONCE))
REUSED_IDS = _register(Kind("reused_ids", "Different impressions under one id", "warning", Ends.AT_ONCE))
FEATURES_DIFFER = _register(
    Kind(
        "features_differ",
        "Features have changed",
        "warning",
        Ends.WITH_CAUSE,
        probe_text="impressions carry other features than those that the models were trained on",
    )
)

# The catalogue and history

UNKNOWN_ITEMS = _register(
    Kind(
        "unknown_items",
        "Items not in the catalogue",
        "warning",
        Ends.WITH_CAUSE,
        probe_text="many candidates are ids that the catalogue lacks",
    )
)
TOO_MANY_FEATURES = _register(
    Kind(
        "too_many_features",
        "Too many features",
        "warning",
        Ends.WITH_CAUSE,
        probe_text="some impressions cannot evaluate policies, because the catalogue gives them too many features",
    )
)
MISSING_CATEGORY = _register(
    Kind(
        "missing_category",
        "Category not seen",
        "warning",
        Ends.WITH_CAUSE,
        probe_text="a category of [history] by is in no item of the catalogue",
    )
)
STORE_FULL = _register(
    Kind(
        "store_full",
        "History or the catalogue is full",
        "warning",
        Ends.WITH_CAUSE,
        probe_text="the least recent users or items are dropped, because a limit of [history] or [catalogue] is passed",
    )
)

# What the settings need, and the examples lack

MISSING_REWARD = _register(
    Kind(
        "missing_reward",
        "Reward missing",
        "warning",
        Ends.WITH_CAUSE,
        probe_text="a policy cannot learn or be evaluated, because the examples lack its reward",
    )
)
MISSING_SCORES = _register(
    Kind(
        "missing_scores",
        "Scores missing",
        "warning",
        Ends.WITH_CAUSE,
        probe_text="a policy chooses at random, because the candidates lack its scores",
    )
)
MISSING_GOAL = _register(
    Kind(
        "missing_goal",
        "Goal not seen",
        "warning",
        Ends.WITH_CAUSE,
        probe_text="no policy can be judged, because the goal's metric or a guardrail is not being earned",
    )
)
MISSING_PROPENSITIES = _register(
    Kind(
        "missing_propensities",
        "Propensities missing",
        "warning",
        Ends.WITH_CAUSE,
        probe_text="no policy can be judged or tuned, because the impressions lack propensities",
    )
)
MISSING_SEGMENT = _register(
    Kind(
        "missing_segment",
        "Segment not seen",
        "warning",
        Ends.WITH_CAUSE,
        probe_text="a feature of [shadow] segments is in no recent impression",
    )
)
MISSING_NAMES = _register(
    Kind(
        "missing_names",
        "Named features are missing",
        "warning",
        Ends.WITH_CAUSE,
        probe_text="a river policy cannot learn, because the examples lack the names of their features",
    )
)

# The pipeline

SHARD_BEHIND = _register(
    Kind(
        "shard_behind",
        "A shard is behind",
        "critical",
        Ends.WITH_CAUSE,
        probe_text="all results wait for one shard of the join",
    )
)
REWARDS_BEHIND = _register(
    Kind(
        "rewards_behind",
        "Rewards not published",
        "warning",
        Ends.WITH_CAUSE,
        probe_text="rewards are not published, because emit is down or behind",
    )
)
SHORT_OF_REPLICAS = _register(
    Kind(
        "short_of_replicas",
        "Too few in-sync replicas",
        "critical",
        Ends.WITH_CAUSE,
        probe_text="no impression closes, because an input partition has too few in-sync replicas",
    )
)
REGISTRY_DOWN = _register(
    Kind(
        "registry_down",
        "Intake waits for the schema registry",
        "critical",
        Ends.WITH_CAUSE,
        probe_text="no impression closes, because intake waits for the schema registry",
    )
)
DATA_LOST = _register(Kind("data_lost", "Data lost", "critical", Ends.AFTER_A_DAY))
REGROUP_FAILED = _register(Kind("regroup_failed", "Regrouping failed", "warning", Ends.AT_ONCE))

# Serving and rollouts

POLICY_NOT_SERVED = _register(Kind("policy_not_served", "A policy is not served", "critical", Ends.WITH_CAUSE))
STALE_SNAPSHOT = _register(Kind("stale_snapshot", "Stale snapshot", "warning", Ends.WITH_CAUSE))
FEATURES_BEHIND = _register(
    Kind(
        "features_behind",
        "A server's features are behind",
        "warning",
        Ends.WITH_CAUSE,
        probe_text="decisions are made from an old catalogue and history, because the workers are down or behind",
    )
)
ROLLED_BACK = _register(Kind("rolled_back", "Rolled back", "critical", Ends.WITH_ROLLOUT))
ROLLOUT_HARMS = _register(Kind("rollout_harms", "A rollout harms the goal", "critical", Ends.WITH_ROLLOUT))
WRONG_ARM = _register(Kind("wrong_arm", "Wrong arm", "critical", Ends.WITH_ROLLOUT))
SAMPLE_RATIO_MISMATCH = _register(
    Kind("sample_ratio_mismatch", "An arm lacks its share of users", "critical", Ends.WITH_ROLLOUT)
)

# What verdicts assume

REPEATED_DRAWS = _register(
    Kind(
        "repeated_draws",
        "Draws repeat",
        "warning",
        Ends.WITH_CAUSE,
        probe_text="verdicts are held back, because one draw is logged for a user many times",
        assumption="fresh_draws",
    )
)
LOST_ROWS = _register(
    Kind(
        "lost_rows",
        "The mean weight is not 1",
        "warning",
        Ends.WITH_CAUSE,
        probe_text="verdicts are held back, because a policy's mean weight is not 1",
        assumption="whole_log",
    )
)
MISSING_SLOTS = _register(
    Kind(
        "missing_slots",
        "Slots are missing",
        "warning",
        Ends.WITH_CAUSE,
        probe_text="verdicts are held back, because decisions lack some of their slots",
        assumption="whole_log",
    )
)
DOMINANT_ACCOUNT = _register(
    Kind(
        "dominant_account",
        "One account dominates",
        "warning",
        Ends.WITH_CAUSE,
        probe_text="one account has a large share of the impressions, and is unlike a person",
        assumption="no_account_decides",
    )
)
STALE_VERDICT = _register(
    Kind(
        "stale_verdict",
        "A verdict is out of date",
        "warning",
        Ends.WITH_CAUSE,
        probe_text="verdicts are held back, because the last week contradicts them or has no evidence",
        assumption="still_true",
    )
)
CHALLENGER_REJECTED = _register(
    Kind(
        "challenger_rejected",
        "A challenger is rejected",
        "warning",
        Ends.WITH_CAUSE,
        probe_text="a challenger that fails the goal still gets its share of the requests",
    )
)

# Drift

VALUE_DRIFT = _register(
    Kind("value_drift", "Policy value fell", "warning", Ends.AT_ONCE, is_drift=True, is_by_metric=True)
)
STREAM_RATE_DRIFT = _register(Kind("stream_rate_drift", "Stream rate changed", "warning", Ends.AT_ONCE, is_drift=True))
LISTEN_TIME_DRIFT = _register(
    Kind("listen_time_drift", "Listening time changed", "warning", Ends.AT_ONCE, is_drift=True)
)
GROUPS_MOVED = _register(Kind("groups_moved", "Groups moved", "warning", Ends.AT_ONCE, is_drift=True))

if TYPE_CHECKING:
    AlertKind = str
else:
    AlertKind = Literal[*KINDS]  # decoding and the JSON schemas accept exactly the names above


class Alert(Struct, omit_defaults=True):
    """Something that needs a person. The message says what happened and what to do."""

    id: str
    time: str
    kind: AlertKind
    severity: Severity
    message: str
    server: str | None = None
    """The host and the process of the server or decider that raised it. A worker's alert has none."""

    @property
    def subject(self) -> str:
        """The part of the id that follows the kind, such as the promotion or the policy that the alert is about."""
        return self.id.partition("/")[2].partition("/")[0]
