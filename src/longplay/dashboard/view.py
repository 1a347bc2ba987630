"""The dashboard as the JSON that the page draws. It is private: page and view are always of one version."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec

from longplay.answer.checks import CHECK_TITLES
from longplay.answer.goal_sentence import best_first
from longplay.answer.leader_sentence import leader_sentence, ranking
from longplay.answer.numbers import blend_text
from longplay.bandit.policy import PolicyDefinition
from longplay.config.plan import Plan
from longplay.dashboard.state import Contents, Dashboard, Point, time_ms
from longplay.dashboard.words import cluster_labels, metric_meaning
from longplay.schemas.alerts import KINDS, AlertKind
from longplay.schemas.monitor import GroupsRecord
from longplay.schemas.rollout import Rollout
from longplay.schemas.summary import LOGGED, Comparison, Replayed, Summary
from longplay.schemas.times import Duration
from longplay.shadow.estimates.cells import MAX_TABLES
from longplay.shadow.estimates.estimators import MIN_ESS

MAX_DRAWN = 60
"""The most points in one line of a chart."""
_BEHIND_MS = 600_000
_ALERT_KINDS = {
    name: {"title": kind.title, "severity": kind.severity, "is_drift": kind.is_drift, "is_by_metric": kind.is_by_metric}
    for name, kind in KINDS.items()
}


class ServerStatus(NamedTuple):
    """What a server knows and the topics do not."""

    now_ms: int
    standing: Sequence[AlertKind] = ()
    """The active alerts of the server itself, and those that the heartbeats tell of."""
    serving: str | None = None
    pinned: str | None = None
    rollout: Callable[[Rollout | None, bool], Rollout] | None = None
    """Gives the rollout in force, from what was last measured and whether that is behind."""
    starting: str | None = None
    """Why it has not read the topics yet. Until it has, an empty dashboard means nothing."""
    kafka_problem: str | None = None
    silence: str | None = None
    """Says which agents do not run."""


class Backtest(NamedTuple):
    """What a finished backtest knows and its records do not."""

    logs: list[str]
    warnings: list[str]
    replay: dict[str, dict[str, Replayed]]


def view_json(dashboard: Dashboard, present: ServerStatus | None = None, backtest: Backtest | None = None) -> bytes:
    plan = dashboard.plan
    contents = dashboard.contents()
    summary = contents.summary
    standing = contents.standing
    behind_s = present and _behind_s(dashboard, summary, present.now_ms)
    rollout = summary.rollout if summary else None
    if present:
        standing = list(dict.fromkeys([*(standing or ()), *present.standing])) if present.standing else standing
        rollout = present.rollout(rollout, bool(behind_s or present.silence)) if present.rollout else None
    told = ("serving", "pinned", "starting", "kafka_problem", "silence")
    view = {
        **{name: present and getattr(present, name) for name in told},
        **(backtest or Backtest([], [], {}))._asdict(),
        "rollout": rollout,
        "note": dashboard.note,
        "window": str(plan.settings.join.window),
        "window_ms": int(plan.settings.join.window),
        "sample": plan.settings.shadow.sample,
        "least_ess": MIN_ESS,
        "most_cell_tables": MAX_TABLES,
        "alert_kinds": _ALERT_KINDS,
        "check_titles": CHECK_TITLES,
        "half_life": str(plan.settings.moments.half_life),
        "policies": {name: _learns(policy) for name, policy in plan.policies.items()},
        "groupings": [_grouping(plan, name, contents.groups.get(name)) for name in plan.groupings],
        "metrics": [
            {
                "name": metric,
                "meaning": metric_meaning(plan.rewards[metric]),
                "history": _history(contents, metric, plan.settings.shadow.period),
                **_standings(summary, metric),
            }
            for metric in plan.metrics
        ],
        "summary": summary and msgspec.structs.replace(summary, comparisons=[]),
        "goal_ranking": best_first(summary.goal) if summary and summary.goal else [],
        "listening": contents.listening,
        "standing": standing,
        "behind_s": behind_s,
        "alerts": contents.alerts,
    }
    return msgspec.json.encode(view)


def _grouping(plan: Plan, name: str, groups: GroupsRecord | None) -> dict[str, Any]:
    method, timing = plan.groupings[name]
    users, items = cluster_labels(groups) if groups else ([], [])
    return {
        "name": name,
        "every": str(timing.every),
        "features": [feature and feature.partition(".")[2] for feature in method.features],
        "rewards": [reward for reward, each in plan.rewards.items() if each.grouping == name],
        "groups": groups,
        "users": [label._asdict() for label in users],
        "items": [label._asdict() for label in items],
    }


def _learns(policy: PolicyDefinition) -> str | None:
    return "a tuned blend" if policy.tuned else blend_text(policy.blend) or None


def _standings(summary: Summary | None, metric: str) -> dict[str, Any]:
    if summary is None:
        return {"answer": None, "ranking": [], "lifts": []}
    lifts: list[Comparison] = [each for each in summary.comparisons if each.metric == metric]
    return {
        "answer": leader_sentence(summary, metric),
        "ranking": list(ranking(summary, metric)),
        "lifts": lifts + [each.mirrored() for each in lifts if each.against != LOGGED],
    }


def _history(contents: Contents, metric: str, period_ms: int) -> dict[str, Any]:
    """Periods are pooled by their sums, in spans that do not shift as more come."""
    series = {policy: points for (policy, own), points in contents.series.items() if own == metric and points}
    if not series:
        return {"span": str(Duration(period_ms)), "lines": []}
    first = min(map(min, series.values()))
    last = max(map(max, series.values()))
    span_ms = int(period_ms)
    while last // span_ms - first // span_ms >= MAX_DRAWN:
        span_ms *= 2
    pooled = {policy: _pooled(points, span_ms) for policy, points in series.items()}
    # A policy that was added later has seen only a part of what was logged.
    logged = dict(sorted((pair for own in pooled.values() for pair in own.items()), key=lambda pair: pair[1].n))
    pooled[LOGGED] = {
        at: each._replace(weight=each.n, earned=each.logged, squares=each.n) for at, each in logged.items()
    }
    spans = range(first // span_ms, last // span_ms + 1)
    lines = []
    for policy, own in pooled.items():
        points = [each if each and each.squares else None for each in map(own.get, spans)]
        value = [each and each.earned / each.weight for each in points]
        ess = [each and int(round(each.weight * each.weight / each.squares, 3)) for each in points]
        lines.append({"policy": policy, "value": value, "ess": ess})
    return {"span": str(Duration(span_ms)), "span_ms": span_ms, "start_ms": spans[0] * span_ms, "lines": lines}


def _pooled(points: dict[int, Point], span_ms: int) -> dict[int, Point]:
    spans: defaultdict[int, list[Point]] = defaultdict(list)
    for start_ms in sorted(points):
        spans[start_ms // span_ms].append(points[start_ms])
    return {at: Point._make(map(sum, zip(*own, strict=True))) for at, own in spans.items()}


def _behind_s(dashboard: Dashboard, summary: Summary | None, now_ms: int) -> int | None:
    join = dashboard.plan.settings.join
    if summary is None or summary.time is None or join.clock != "wall":
        return None
    behind_ms = now_ms - time_ms(summary.time) - join.window - join.grace
    return behind_ms // 1000 if behind_ms > _BEHIND_MS else None
