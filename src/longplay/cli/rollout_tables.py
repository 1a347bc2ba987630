"""This module draws a rollout in the terminal."""

from collections.abc import Iterator

from rich.text import Text

from longplay.answer.model import RolloutAnswer
from longplay.cli.text import STYLES, Row, figure_cells, paragraph, printable, table


def rollout_lines(rollout: RolloutAnswer, width: int) -> Iterator[Text]:
    yield from paragraph(printable(rollout.statement.text), width, "bold")
    if rollout.measured is None:
        return
    rows: list[Row] = [("the rollout", "arm", "value", "interval", "lift", "interval")]
    for row in rollout.rows:
        lift, interval = figure_cells(row.lift)
        rows.append((row.name, "new", *figure_cells(row.treatment), Text(lift, STYLES[row.tone]), interval))
        rows.append(("", "control", *figure_cells(row.control), "", ""))
    yield from table(rows, width)
    yield from paragraph(rollout.measured, width)
