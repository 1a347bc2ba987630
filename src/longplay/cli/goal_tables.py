"""This module draws the goal, the segments and the slates in the terminal."""

from collections.abc import Iterator

from rich.text import Text

from longplay.answer.model import GoalAnswer, GoalRow, SegmentsAnswer, SlateTable
from longplay.cli.text import Row, figure_cells, label_cell, or_dash, paragraph, printable, table
from longplay.schemas.goal import Slates

_ONE_SLOT = (
    "Verdicts are about whole slates. The figure for one slot alone credits a good item in every slot that it could"
    " have filled, and decides nothing."
)


def goal_lines(goal: GoalAnswer, width: int) -> Iterator[Text]:
    """Draws the goal. Its statement is one line however long, so that a program can take it as the first."""
    yield Text(goal.statement.text, "bold")
    yield Text()
    if goal.rows:
        yield from table(_goal_rows(goal.rows), width)
    for note in goal.notes:
        yield from paragraph(note, width)


def _goal_rows(policies: list[GoalRow]) -> list[Row]:
    rows: list[Row] = [("the goal", "verdict", "metric", "lift", "interval", "last week")]
    has_last_week = False
    for policy in policies:
        first_cells: Row = (policy.policy, label_cell(policy.verdict))
        for metric, lift in policy.lifts.items():
            rows.append((*first_cells, metric, *figure_cells(lift.figure), or_dash(lift.last_week)))
            first_cells = ("", "")
            if lift.last_week:
                has_last_week = True
    return rows if has_last_week else [row[:-1] for row in rows]


def segment_lines(segments: SegmentsAnswer, goal: GoalAnswer | None, width: int) -> Iterator[Text]:
    """Draws the segments. With a goal, it shows only the leading policy, on the goal's metrics."""
    for feature, found in segments.tables.items():
        shown = [row for row in found if goal is None or (row.policy == goal.leader and row.metric in goal.metrics)]
        if not shown:
            continue
        rows: list[Row] = [(f"by {printable(feature)}", "policy", "metric", "value", "lift", "interval", "n")]
        for row in shown:
            names = (printable(row.segment), row.policy, row.metric)
            rows.append((*names, or_dash(row.value), *figure_cells(row.lift), f"{row.n:,}"))
        yield from table(rows, width)
    if segments.tables:
        yield from paragraph(segments.note, width)


def slate_lines(tables: dict[str, SlateTable], width: int) -> Iterator[Text]:
    rows: list[Row] = [("whole slates", "metric", "SNIPS", "logged", "ESS", "one slot alone", "")]
    for metric, found in tables.items():
        for row in found.rows:
            figures = (or_dash(row.value), or_dash(found.logged), f"{row.ess:,}", or_dash(row.one_slot))
            rows.append((row.policy, metric, *figures, label_cell(row.label)))
    yield from table(rows, width)
    yield from paragraph(_ONE_SLOT, width)


def incomplete_slate_lines(slates: Slates, width: int) -> Iterator[Text]:
    if slates.incomplete:
        yield from paragraph(
            f"{slates.incomplete:,} decisions are not counted as slates. Each slot needs a propensity, candidates and a"
            " position, and positions must count up from 0 or 1.",
            width,
        )
