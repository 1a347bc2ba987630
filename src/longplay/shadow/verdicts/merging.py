"""This module makes one summary from those of several learning agents."""

from collections.abc import Sequence
from datetime import datetime
from typing import get_args

from msgspec import structs

from longplay.schemas.goal import Goal, Segments, Slates
from longplay.schemas.summary import Check, CheckName, CheckState, Summary, SummaryRecord
from longplay.shadow.verdicts.goal import GoalSettings, conclude

_BADNESS = {state: rank for rank, state in enumerate(get_args(CheckState))}


def merge_summaries(records: Sequence[SummaryRecord]) -> Summary:
    """Returns a summary with the policies of all agents, and the counts of the one that is furthest behind."""
    behind = min(records, key=lambda record: record.impressions)
    merged = Summary(**{name: getattr(behind, name) for name in Summary.__struct_fields__})
    merged.policies = {}
    merged.comparisons = []
    merged.served = {}
    merged.relies_on = {}
    merged.cells = {}
    for record in records:
        merged.policies |= record.policies
        merged.comparisons += record.comparisons
        merged.served |= record.served
        merged.relies_on |= record.relies_on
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
    """Concludes from all agents' verdicts.

    While workers are restarted with a new goal, the verdicts on any goal but the first agent's are left out.
    """
    if not goals:
        return None
    settings = GoalSettings.of(goals[0])
    policies = {}
    note = None
    for goal in goals:
        if GoalSettings.of(goal) == settings:
            policies.update(goal.policies)
            if goal.note and note is None:
                note = goal.note
    return conclude(settings, policies, alpha, note)


def _checks(parts: list[dict[CheckName, Check]]) -> dict[CheckName, Check]:
    """Returns each check in the worst state that any agent finds."""
    worst: dict[CheckName, Check] = {}
    for part in parts:
        for name, check in part.items():
            if name not in worst or _BADNESS[check.state] > _BADNESS[worst[name].state]:
                worst[name] = check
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
