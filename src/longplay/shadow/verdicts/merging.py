"""One summary from those of several learning agents."""

from collections.abc import Sequence
from datetime import datetime
from typing import get_args

from msgspec import structs

from longplay.schemas.goal import Goal, Segments, Slates
from longplay.schemas.summary import Check, CheckName, CheckState, Summary, SummaryRecord
from longplay.shadow.verdicts.goal import GoalSettings, conclude

_STATES = get_args(CheckState)


def merge_summaries(records: Sequence[SummaryRecord]) -> Summary:
    """It has the policies of all, and the counts of the agent that is furthest behind."""
    behind = min(records, key=lambda record: record.impressions)
    merged = Summary(**{name: getattr(behind, name) for name in Summary.__struct_fields__})
    merged.policies = {}
    merged.comparisons = []
    merged.served = {}
    merged.cells = {}
    for record in records:
        merged.policies |= record.policies
        merged.comparisons += record.comparisons
        merged.served |= record.served
        for grouping, by_policy in record.cells.items():
            merged.cells[grouping] = merged.cells.get(grouping, {}) | by_policy
    merged.goal = _goal([record.goal for record in records if record.goal], merged.alpha)
    merged.checks = _checks([record.checks for record in records if record.policies] or [behind.checks])
    merged.segments = _segments([record.segments for record in records])
    merged.slates = _slates([record.slates for record in records if record.slates])
    rollouts = [record.rollout for record in records if record.rollout]
    merged.rollout = max(rollouts, key=lambda each: datetime.fromisoformat(each.started or ""), default=None)
    return merged


def _goal(goals: list[Goal], alpha: float) -> Goal | None:
    """While workers are restarted with a new goal, the verdicts on any goal but the first agent's are left out."""
    if not goals:
        return None
    first, *_ = settings = list(map(GoalSettings.of, goals))
    alike = [goal for goal, own in zip(goals, settings, strict=True) if own == first]
    policies = {name: verdict for goal in alike for name, verdict in goal.policies.items()}
    return conclude(first, policies, alpha, next((goal.note for goal in alike if goal.note), None))


def _checks(parts: list[dict[CheckName, Check]]) -> dict[CheckName, Check]:
    """Each check is as bad as any agent finds it."""
    worst: dict[CheckName, Check] = {}
    for part in parts:
        for name, check in part.items():
            worst[name] = max(worst.get(name, check), check, key=lambda each: _STATES.index(each.state))
    return worst


def _segments(parts: list[Segments]) -> Segments:
    merged: Segments = {}
    for part in parts:
        for feature, by_value in part.items():
            merged.setdefault(feature, {})
            for value, by_policy in by_value.items():
                merged[feature].setdefault(value, {}).update(by_policy)
    return merged


def _slates(parts: list[Slates]) -> Slates | None:
    policies = {name: estimates for part in parts for name, estimates in part.policies.items()}
    return structs.replace(parts[0], policies=policies) if parts else None
