"""This module turns the dashboard into the view: the JSON that the page draws.

The view is private, since it and the page are always of one version.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import msgspec

from longplay.answer.cells import cell_lifts
from longplay.answer.model import CellLifts
from longplay.answer.numbers import blend_text, setting_text
from longplay.answer.summary import summary_answer
from longplay.bandit.policy import PolicyDefinition
from longplay.config.plan import Plan
from longplay.dashboard.present import ServerStatus, present
from longplay.dashboard.state import Contents, Dashboard, Point
from longplay.dashboard.words import cluster_labels, metric_meaning
from longplay.schemas.alerts import KINDS
from longplay.schemas.summary import LOGGED, Replayed, Summary
from longplay.schemas.times import Duration
from longplay.shadow.estimates.cells import MAX_TABLES
from longplay.shadow.estimates.estimators import MIN_ESS

MAX_DRAWN = 60
"""The most points in one line of a chart."""
_ALERT_KINDS = {
    name: {"title": kind.title, "is_drift": kind.is_drift, "is_by_metric": kind.is_by_metric}
    for name, kind in KINDS.items()
}


class Backtest(NamedTuple):
    """This holds what a finished backtest knows and its records do not."""

    logs: list[str]
    warnings: list[str]
    replay: dict[str, dict[str, Replayed]]


def view_json(dashboard: Dashboard, server: ServerStatus | None = None, backtest: Backtest | None = None) -> bytes:
    plan = dashboard.plan
    contents = dashboard.contents()
    summary = contents.summary
    backtest = backtest or Backtest(logs=[], warnings=[], replay={})
    view = {
        **_settings(plan),
        **msgspec.structs.asdict(present(plan, contents, server)),
        **backtest._asdict(),
        "note": dashboard.note,
        "answer": summary_answer(summary, plan.metrics) if summary else None,
        "summary": _plain_figures(summary) if summary else None,
        "metrics": [_metric(plan, contents, metric) for metric in plan.metrics],
        "groupings": [_grouping(plan, contents, name) for name in plan.groupings],
        "listening": contents.listening,
    }
    return msgspec.json.encode(view)


def _settings(plan: Plan) -> dict[str, Any]:
    """Returns the settings and the constants that the page speaks of."""
    settings = plan.settings
    return {
        "window": str(settings.join.window),
        "window_ms": int(settings.join.window),
        "sample": setting_text(settings.shadow.sample) if settings.shadow.sample < 1 else None,
        "half_life": str(settings.moments.half_life),
        "policies": {name: _learns_from(policy) for name, policy in plan.policies.items()},
        "least_ess": MIN_ESS,
        "most_cell_tables": MAX_TABLES,
        "alert_kinds": _ALERT_KINDS,
    }


def _learns_from(policy: PolicyDefinition) -> str | None:
    if policy.tuned:
        return "a tuned blend"
    return blend_text(policy.blend) or None


def _plain_figures(summary: Summary) -> Summary:
    """Returns the summary without its lifts, which the page takes from the answer."""
    return msgspec.structs.replace(summary, comparisons=[], cells={}, segments={})


def _metric(plan: Plan, contents: Contents, metric: str) -> dict[str, Any]:
    return {
        "name": metric,
        "meaning": metric_meaning(plan.rewards[metric]),
        "history": _history(contents, metric, plan.settings.shadow.period),
    }


def _grouping(plan: Plan, contents: Contents, name: str) -> dict[str, Any]:
    method, timing = plan.groupings[name]
    groups = contents.groups.get(name)
    users, items = cluster_labels(groups) if groups else ([], [])
    return {
        "name": name,
        "every": str(timing.every),
        "features": [feature.partition(".")[2] if feature else None for feature in method.features],
        "rewards": [reward for reward, each in plan.rewards.items() if each.grouping == name],
        "groups": groups,
        "users": [label._asdict() for label in users],
        "items": [label._asdict() for label in items],
        "lifts": _cell_lifts(contents.summary, name),
    }


def _cell_lifts(summary: Summary | None, grouping: str) -> dict[str, dict[str, CellLifts]] | None:
    """Returns the lifts in a grouping's co-clusters by policy and metric, or None if they are not kept."""
    if summary is None or grouping not in summary.cells:
        return None
    by_policy = summary.cells[grouping]
    reference = summary.goal.baseline if summary.goal else LOGGED
    baseline = by_policy.get(reference, {})
    return {
        policy: {
            metric: cell_lifts(estimates, baseline.get(metric), MIN_ESS)
            for metric, estimates in by_metric.items()
            if reference == LOGGED or metric in baseline
        }
        for policy, by_metric in by_policy.items()
        if policy != reference
    }


def _history(contents: Contents, metric: str, period_ms: int) -> dict[str, Any]:
    """Returns each policy's value over time. Periods are pooled by their sums, in spans that do not shift."""
    series = {policy: points for (policy, own), points in contents.series.items() if own == metric and points}
    if not series:
        return {"span": str(Duration(period_ms)), "lines": []}
    first_ms = min(min(points) for points in series.values())
    last_ms = max(max(points) for points in series.values())
    span_ms = int(period_ms)
    while last_ms // span_ms - first_ms // span_ms >= MAX_DRAWN:
        span_ms *= 2
    pooled = {policy: _pooled(points, span_ms) for policy, points in series.items()}
    pooled[LOGGED] = _logged_sums(pooled)
    spans = range(first_ms // span_ms, last_ms // span_ms + 1)
    lines = [_line(policy, by_span, spans) for policy, by_span in pooled.items()]
    return {"span": str(Duration(span_ms)), "span_ms": span_ms, "start_ms": spans[0] * span_ms, "lines": lines}


class _SpanSums(msgspec.Struct):
    """The sums of the points in one span of a chart."""

    n: int = 0
    weight: float = 0
    earned: float = 0
    squares: float = 0
    logged: float = 0


def _pooled(points: dict[int, Point], span_ms: int) -> dict[int, _SpanSums]:
    """Returns the sums of the points in each span, by the span's number."""
    pooled: defaultdict[int, _SpanSums] = defaultdict(_SpanSums)
    for start_ms in sorted(points):
        point = points[start_ms]
        sums = pooled[start_ms // span_ms]
        sums.n += point.n
        sums.weight += point.weight
        sums.earned += point.earned
        sums.squares += point.squares
        sums.logged += point.logged
    return pooled


def _logged_sums(pooled: dict[str, dict[int, _SpanSums]]) -> dict[int, _SpanSums]:
    """Returns the sums of the logged policy, whose every weight is 1.

    Each span's come from the policy that saw the most there, since one that was added later has seen only a part.
    """
    logged: dict[int, _SpanSums] = {}
    for by_span in pooled.values():
        for span, sums in by_span.items():
            if span not in logged or sums.n >= logged[span].n:
                logged[span] = _SpanSums(n=sums.n, weight=sums.n, earned=sums.logged, squares=sums.n)
    return logged


def _line(policy: str, by_span: dict[int, _SpanSums], spans: range) -> dict[str, Any]:
    values: list[float | None] = []
    sizes: list[int | None] = []
    for span in spans:
        sums = by_span.get(span)
        if sums and sums.squares:
            values.append(sums.earned / sums.weight)
            sizes.append(int(round(sums.weight * sums.weight / sums.squares, 3)))
        else:
            values.append(None)
            sizes.append(None)
    return {"policy": policy, "value": values, "ess": sizes}
