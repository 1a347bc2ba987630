"""This module builds what is shown about one metric: its leaderboard, and its slates."""

from collections import defaultdict

from longplay.answer.goal import verdict_badge
from longplay.answer.goal_sentence import in_goal_order
from longplay.answer.labels import VERDICTS
from longplay.answer.leader_sentence import leader_sentence, ranking
from longplay.answer.model import (
    Badge,
    Bar,
    Contrast,
    Leaderboard,
    LeaderboardRow,
    SlateRow,
    SlateTable,
    Statement,
)
from longplay.answer.numbers import decimals, difference_figure, value_figure, value_text
from longplay.schemas.goal import Goal, Slates
from longplay.schemas.summary import LOGGED, Comparison, Summary


def leaderboard(summary: Summary, metric: str) -> Leaderboard:
    """Builds a metric's leaderboard. All its values have as many decimal places, so that they line up."""
    ranked = ranking(summary, metric)
    logged = summary.logged.get(metric)
    best_value = next((estimate.snips or 0 for estimate in ranked.values()), 0)
    logged_value = (logged.mean or 0) if logged else 0
    places = decimals(max(best_value, logged_value), 3)
    contrasts = _contrasts(summary, metric)
    goal = summary.goal
    verdicts = goal.policies if goal else {}
    ordered = {policy: ranked[policy] for policy in in_goal_order(goal, ranked)}
    rows = [
        LeaderboardRow(
            policy=policy,
            n=estimate.n,
            value=value_figure(estimate.snips, estimate.lower, estimate.upper, places),
            ess=None if estimate.ess is None else int(estimate.ess),
            reason=estimate.reason,
            label=VERDICTS["unreliable"] if estimate.reason else None,
            against=contrasts[policy],
            on_goal=verdict_badge(verdicts[policy]) if policy in verdicts else None,
        )
        for policy, estimate in ordered.items()
    ]
    logged_row = None
    if logged:
        value = value_figure(logged.mean, None, None, places)
        logged_row = LeaderboardRow(policy=LOGGED, n=logged.n, value=value, ess=logged.n)
    statement = None if goal else Statement.of(leader_sentence(summary, metric))
    return Leaderboard(statement=statement, rows=rows, logged=logged_row)


def _contrasts(summary: Summary, metric: str) -> defaultdict[str, dict[str, Contrast]]:
    """Returns the contrasts by policy, and then by the other policy. Two policies are compared both ways round."""
    contrasts: defaultdict[str, dict[str, Contrast]] = defaultdict(dict)
    for comparison in summary.comparisons:
        if comparison.metric != metric:
            continue
        contrasts[comparison.policy][comparison.against] = _contrast(comparison, summary.goal)
        if comparison.against != LOGGED:
            contrasts[comparison.against][comparison.policy] = _contrast(comparison.mirrored(), summary.goal)
    return contrasts


def _contrast(comparison: Comparison, goal: Goal | None) -> Contrast:
    has_bar = comparison.lift is not None and comparison.verdict != "unreliable"
    return Contrast(
        lift=difference_figure(comparison),
        verdict=_verdict(comparison, goal),
        bar=Bar(lift=comparison.lift, lower=comparison.lower, upper=comparison.upper) if has_bar else None,
        reason=comparison.reason,
    )


def _verdict(comparison: Comparison, goal: Goal | None) -> Badge:
    """Returns the verdict on one metric. With a goal, only a policy that may ship gets the good tone."""
    badge = VERDICTS[comparison.verdict]
    if goal is None or badge.tone != "good":
        return badge
    on_goal = goal.policies.get(comparison.policy)
    return badge if on_goal and on_goal.verdict == "ship" else Badge(badge.text, "neutral")


def slate_table(slates: Slates, metric: str, goal: Goal | None) -> SlateTable:
    rows = []
    for policy in in_goal_order(goal, slates.policies):
        estimate = slates.policies[policy].get(metric)
        if estimate is None:
            continue  # its agent has yet to be restarted with this metric
        row = SlateRow(
            policy=policy,
            value=value_text(estimate.snips),
            ess=int(estimate.ess),
            one_slot=value_text(estimate.per_slot),
            reason=estimate.reason,
            label=VERDICTS["unreliable"] if estimate.reason else None,
        )
        rows.append(row)
    return SlateTable(rows=rows, logged=value_text(slates.logged.get(metric)))
