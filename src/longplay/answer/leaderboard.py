"""This module builds what is shown about one metric: its leaderboard, its slates, and its lifts by co-cluster."""

from collections import defaultdict

from longplay.answer.labels import VERDICTS
from longplay.answer.leader_sentence import leader_sentence, ranking
from longplay.answer.model import (
    Bar,
    CellLift,
    CellLifts,
    Contrast,
    Leaderboard,
    LeaderboardRow,
    SlateRow,
    SlateTable,
    Statement,
)
from longplay.answer.numbers import (
    decimals,
    difference_figure,
    lift_text,
    percent,
    relative_lift,
    value_figure,
    value_text,
)
from longplay.schemas.goal import Slates
from longplay.schemas.summary import LOGGED, CellEstimates, Comparison, Summary


def leaderboard(summary: Summary, metric: str) -> Leaderboard:
    """Builds a metric's leaderboard. All its values have as many decimal places, so that they line up."""
    ranked = ranking(summary, metric)
    logged = summary.logged.get(metric)
    best_value = next((estimate.snips or 0 for estimate in ranked.values()), 0)
    logged_value = (logged.mean or 0) if logged else 0
    places = decimals(max(best_value, logged_value), 3)
    standings = _standings(summary, metric)
    rows = [
        LeaderboardRow(
            policy=policy,
            n=estimate.n,
            value=value_figure(estimate.snips, estimate.lower, estimate.upper, places),
            ess=None if estimate.ess is None else int(estimate.ess),
            reason=estimate.reason,
            label=VERDICTS["unreliable"] if estimate.reason else None,
            against=standings[policy],
        )
        for policy, estimate in ranked.items()
    ]
    logged_row = None
    if logged:
        value = value_figure(logged.mean, None, None, places)
        logged_row = LeaderboardRow(policy=LOGGED, n=logged.n, value=value, ess=logged.n)
    return Leaderboard(statement=Statement.of(leader_sentence(summary, metric)), rows=rows, logged=logged_row)


def _standings(summary: Summary, metric: str) -> defaultdict[str, dict[str, Contrast]]:
    """Returns the standings by policy, and then by the other policy. Two policies are compared both ways round."""
    standings: defaultdict[str, dict[str, Contrast]] = defaultdict(dict)
    for comparison in summary.comparisons:
        if comparison.metric != metric:
            continue
        standings[comparison.policy][comparison.against] = _standing(comparison)
        if comparison.against != LOGGED:
            standings[comparison.against][comparison.policy] = _standing(comparison.mirrored())
    return standings


def _standing(comparison: Comparison) -> Contrast:
    has_bar = comparison.lift is not None and comparison.verdict != "unreliable"
    return Contrast(
        lift=difference_figure(comparison),
        verdict=VERDICTS[comparison.verdict],
        bar=Bar(lift=comparison.lift, lower=comparison.lower, upper=comparison.upper) if has_bar else None,
        reason=comparison.reason,
    )


def slate_table(slates: Slates, metric: str) -> SlateTable:
    rows = []
    for policy, by_metric in slates.policies.items():
        estimate = by_metric.get(metric)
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


def cell_lifts(estimates: CellEstimates, least_ess: float) -> CellLifts:
    """Builds a heat map of one policy's lifts. A cell whose effective sample is under `least_ess` is not coloured."""
    logged = [value - lift for value, lift in zip(estimates.snips, estimates.lift, strict=True)]
    shares = [
        relative_lift(lift, reference) if ess >= least_ess else None
        for lift, reference, ess in zip(estimates.lift, logged, estimates.ess, strict=True)
    ]
    largest = max((abs(share) for share in shares if share is not None), default=0)
    cells = []
    for at, share in enumerate(shares):
        lift = lift_text(estimates.lift[at], logged[at])
        cell = CellLift(
            user=estimates.user[at],
            item=estimates.item[at],
            lift=lift,
            brief_lift=lift.replace("points", "pt"),
            value=value_text(estimates.snips[at]),
            ess=int(estimates.ess[at]),
            shade=None if share is None else share / (largest or 1),
        )
        cells.append(cell)
    return CellLifts(cells=cells, scale=[percent(-largest), percent(largest)] if largest else [])
