"""This module runs `longplay study`, and draws its answer in the terminal."""

from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from longplay.answer.model import HeadToHeadAnswer, TextTable
from longplay.answer.study import study_answer
from longplay.cli.display import as_json, plain_console, progress_bar, say
from longplay.cli.goal_tables import goal_lines, segment_lines
from longplay.cli.text import printable
from longplay.config.plan import Plan
from longplay.library.studying import study_logs
from longplay.schemas.study import Study

_PIPED_WIDTH = 120


def run_study_command(plan: Plan, logs: Sequence[Path], out: Path | None, json: bool) -> None:
    study = study_logs(plan, logs, out, say, progress_bar)
    if out:
        say(f"The plots and the other measures are in {out / 'study.html'}, and each row's scores beside it.")
    elif not json:
        say("For plots, the other measures and what each model relies on, add --out DIR.")
    if json:
        print(as_json(study))
    else:
        show_study(study)


def show_study(study: Study) -> None:
    answer = study_answer(study)
    console = plain_console()
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    lines = list(goal_lines(answer.goal, console.width)) if answer.goal else []
    lines += segment_lines(answer.segments, answer.goal, console.width)
    for line in lines:
        console.print(line, soft_wrap=True)
    if answer.head_to_head:
        _show_head_to_head(answer.head_to_head, console)
    console.print(answer.introduction + "\n")
    for table in answer.deciding:
        console.print(table.title, style="bold")
        console.print(_rich_table(table))
    for note in study.notes:
        console.print(note + "\n")
    for verdict in answer.verdicts:
        console.print(printable(verdict), style=None if answer.goal else "bold")  # a goal's is the one headline
    if study.settings:
        print(f"\n{answer.about_settings}\n\n{study.settings}", end="")
    elif answer.about_settings:
        print(answer.about_settings)


def _show_head_to_head(answer: HeadToHeadAnswer, console: Console) -> None:
    console.print(answer.title, style="bold")
    for message in answer.messages:
        console.print(printable(message))
    [table] = answer.metrics[0].tables
    console.print("\n" + table.title, style="bold")
    console.print(_rich_table(table))
    for note in answer.notes:
        console.print(printable(note) + "\n")


def _rich_table(table: TextTable) -> Table:
    drawn = Table(box=box.SIMPLE_HEAD)
    for column, heading in enumerate(table.headings):
        drawn.add_column(printable(heading), justify="right" if column else "left", overflow="fold")
    for row in table.rows:
        drawn.add_row(*map(printable, row))
    return drawn
