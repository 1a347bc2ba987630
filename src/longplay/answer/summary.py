"""This module builds the whole answer from a summary."""

from collections.abc import Sequence
from typing import get_args

from longplay.answer.goal import goal_answer, segments_answer
from longplay.answer.labels import CHECK_STATES, CHECK_TITLES
from longplay.answer.leaderboard import leaderboard, slate_table
from longplay.answer.model import Answer, Badge, CheckRow, Proportions
from longplay.answer.numbers import proportion, setting_text
from longplay.answer.rollout import rollout_answer
from longplay.schemas.summary import LOGGED, CheckState, Summary


def summary_answer(summary: Summary, metrics: Sequence[str]) -> Answer:
    """Builds the answer, with a leaderboard for each of `metrics`. The summary need not have them all yet."""
    slates = summary.slates
    return Answer(
        confidence=setting_text(1 - summary.alpha),
        reference=summary.goal.baseline if summary.goal else LOGGED,
        goal=goal_answer(summary.goal) if summary.goal else None,
        rollout=rollout_answer(summary.rollout) if summary.rollout else None,
        leaderboards={metric: leaderboard(summary, metric) for metric in metrics},
        segments=segments_answer(summary.segments, summary.goal),
        slates={metric: slate_table(slates, metric, summary.goal) for metric in metrics} if slates else {},
        checks=_checks(summary),
        checks_in_brief=_checks_in_brief(summary),
        proportions=Proportions(
            streamed=proportion(summary.streams, summary.impressions),
            judged=None if summary.judged_share is None else proportion(summary.judged_share),
            in_catalogue=proportion(summary.looked_up - summary.unknown_items, summary.looked_up),
        ),
    )


def _checks_in_brief(summary: Summary) -> Badge | None:
    states = [check.state for check in summary.checks.values()]
    if not (summary.judged_share and states):
        return None
    worst = max(states, key=get_args(CheckState).index)
    label = CHECK_STATES[worst]
    return Badge(f"Checks on verdicts: {states.count(worst)} of {len(states)} {label.text}", label.tone)


def _checks(summary: Summary) -> list[CheckRow]:
    """Returns what is known of the verdicts' assumptions, or nothing if there can be no verdicts."""
    if not summary.judged_share:
        return []
    return [
        CheckRow(
            title=CHECK_TITLES[name],
            state=CHECK_STATES[check.state],
            message=check.message,
            holds_back=check.state in ("in_doubt", "failed"),
        )
        for name, check in summary.checks.items()
    ]
