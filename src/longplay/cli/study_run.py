"""`longplay study`: what it prints, and the files that it writes."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from longplay.answer import study as words
from longplay.cli.display import as_json, progress_bar, say
from longplay.cli.goal_tables import goal_tables, segment_tables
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
        _show(study)


def _show(study: Study) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    goal = goal_tables(study.goal, console.width) if study.goal else ()
    for line in chain(goal, segment_tables(study.segments, study.goal, console.width)):
        console.print(line, soft_wrap=True)
    console.print(words.introduction(study) + "\n")
    for grid in words.deciding_grids(study):
        console.print(grid.title, style="bold")
        table = Table(box=box.SIMPLE_HEAD)
        for column, heading in enumerate(grid.headings):
            table.add_column(heading, justify="right" if column else "left", overflow="fold")
        for row in grid.rows:
            table.add_row(*map(printable, row))
        console.print(table)
    for note in study.notes:
        console.print(note + "\n")
    for verdict in study.verdicts.values():
        console.print(printable(verdict.message), style="bold")
    if study.settings is not None:
        print(f"\n{words.PASTE}\n\n{study.settings}" if study.settings else f"{words.ALREADY_DECLARED}\n", end="")
