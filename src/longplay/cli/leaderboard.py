"""This module draws the leaderboards in the terminal: for each metric the answer in words, then what it rests on."""

from collections.abc import Iterable, Iterator

from rich.text import Text

from longplay.answer.model import Answer, CheckRow, Leaderboard, LeaderboardRow
from longplay.answer.numbers import decimals, value_figure
from longplay.cli.text import STYLES, Row, figure_cells, label_cell, number, or_dash, paragraph, printable, table
from longplay.schemas.summary import Summary

_TRY_A_STUDY = "`longplay study LOG` needs no propensities. It finds which reward trains the best model on a log."


def leaderboard_lines(answer: Answer, summary: Summary, width: int) -> Iterator[Text]:
    """Draws each metric's leaderboard. The summary gives the plain figures beside them, which carry no verdict."""
    all_rows: list[LeaderboardRow] = []
    for metric, board in answer.leaderboards.items():
        all_rows += board.rows
        yield from _metric_lines(metric, board, answer.reference, summary, width)
    for reason, policies in _policies_by_reason(row for row in all_rows if not row.n).items():
        yield from paragraph(f"No estimate for {policies}. {reason}", width)


def replay_lines(summary: Summary, width: int) -> Iterator[Text]:
    if summary.replay:
        for metric in summary.logged:
            yield from table(_replay_rows(summary, metric), width)


def unjudged_lines(summary: Summary, width: int) -> Iterator[Text]:
    """Draws what really happened, if no impression can judge a policy."""
    if summary.judged_share == 0 and summary.means:
        rows = [(metric, number(each.mean, ".3g"), f"{each.n:,}") for metric, each in summary.means.items()]
        yield from table([("what really happened", "mean", "n"), *rows], width)
        yield from paragraph(_TRY_A_STUDY, width)


def served_lines(summary: Summary, width: int) -> Iterator[Text]:
    if summary.served:
        yield from table(_served_rows(summary), width)


def check_lines(checks: list[CheckRow], width: int) -> Iterator[Text]:
    """Draws the checks. One that holds back a verdict has given its message above, as that verdict's reason."""
    sentences = []
    for check in checks:
        sentences.append(f"{check.title}: {check.state.text}.")
        if check.message and not check.holds_back:
            sentences.append(check.message)
    if sentences:
        yield from paragraph(f"Checks. {' '.join(sentences)}", width)


def _metric_lines(metric: str, board: Leaderboard, reference: str, summary: Summary, width: int) -> Iterator[Text]:
    if not (board.rows and board.logged and board.logged.n):
        return
    if board.statement:
        yield from paragraph(board.statement.text, width, "bold")
    if reliable := [row for row in board.rows if not row.reason]:
        yield from table(_verdict_rows(metric, reliable, board.logged, reference), width)
        unexplained = reliable[1:] if board.statement else reliable  # a statement has the leader's reason
        for row in unexplained:
            contrast = row.against.get(reference)
            if contrast and contrast.reason:
                yield from paragraph(f"{row.policy}: {contrast.reason}", width, STYLES["doubt"])
    if unreliable := [row for row in board.rows if row.n and row.reason]:
        yield from table(_unreliable_rows(metric, unreliable, summary), width)
        for reason, policies in _policies_by_reason(unreliable).items():
            yield from paragraph(f"{policies}: {reason}", width, STYLES["doubt"])


def _verdict_rows(metric: str, rows: list[LeaderboardRow], logged: LeaderboardRow, reference: str) -> Iterator[Row]:
    yield metric, "SNIPS", "interval", "lift", "interval", "verdict", "ESS"
    for row in rows:
        compared: Row = ("", "", "reference" if row.policy == reference else "not compared")
        if contrast := row.against.get(reference):
            compared = (*figure_cells(contrast.lift), label_cell(contrast.verdict))
        yield row.policy, *figure_cells(row.value), *compared, _brief(row.ess or 0)
    yield Text("(logged)", "dim"), Text(or_dash(logged.value.text), "dim"), "", "", "", "", ""


def _unreliable_rows(metric: str, rows: list[LeaderboardRow], summary: Summary) -> Iterator[Row]:
    yield f"unreliable on {metric}", "SNIPS", "IPS", "ESS", "mean weight", "n"
    for row in rows:
        estimate = summary.policies[row.policy][metric]
        values = (number(estimate.snips), number(estimate.ips))
        yield row.policy, *values, number(row.ess, ","), number(estimate.mean_weight), f"{row.n:,}"


def _policies_by_reason(rows: Iterable[LeaderboardRow]) -> dict[str, str]:
    """Returns, for each reason, the names of the policies that have it, each once and joined by commas."""
    policies: dict[str, list[str]] = {}
    for row in rows:
        policies.setdefault(row.reason or "", []).append(row.policy)
    return {reason: ", ".join(dict.fromkeys(names)) for reason, names in policies.items()}


def _served_rows(summary: Summary) -> Iterator[Row]:
    yield "really served by", "metric", "observed", "interval", "n"
    for metric in summary.logged:
        results = {name: by_metric[metric] for name, by_metric in summary.served.items() if metric in by_metric}
        largest = max((each.mean or 0 for each in results.values()), default=0)
        for name, each in results.items():
            observed = value_figure(each.mean, each.lower, each.upper, decimals(largest, 3))
            yield printable(name), metric, *figure_cells(observed), f"{each.n:,}"


def _replay_rows(summary: Summary, metric: str) -> list[Row]:
    results = {policy: by_metric[metric] for policy, by_metric in summary.replay.items()}
    largest = max(each.mean or 0 for each in results.values())
    form = f".{decimals(largest, 4)}f"
    rows: list[Row] = [(f"replay of {metric}", "mean", "std. error", "kept", "bootstrap", "spread")]
    for policy, each in sorted(results.items(), key=lambda item: -(item[1].mean or 0)):
        bootstrap = (number(each.bootstrap_mean, form), number(each.bootstrap_std, form))
        rows.append((policy, number(each.mean, form), number(each.se, form), f"{each.kept:,}", *bootstrap))
    is_bootstrapped = any(each.bootstrap_mean is not None for each in results.values())
    return rows if is_bootstrapped else [row[:-2] for row in rows]


def _brief(count: float) -> str:
    """Shortens a large count.

    >>> _brief(950.7), _brief(24_411), _brief(999_999), _brief(12_300_000)
    ('951', '24k', '1000k', '12M')
    """
    if count >= 10_000_000:
        return f"{count / 1_000_000:.0f}M"
    if count >= 10_000:
        return f"{count / 1000:.0f}k"
    return f"{count:.0f}"
