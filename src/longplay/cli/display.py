"""This module prints messages, progress and summaries.

Text from events and files is never read as markup or as control codes.
"""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime

import msgspec
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from longplay.answer.model import Answer, Proportions
from longplay.answer.summary import summary_answer
from longplay.cli.goal_tables import goal_lines, incomplete_slate_lines, segment_lines, slate_lines
from longplay.cli.leaderboard import check_lines, leaderboard_lines, replay_lines, served_lines, unjudged_lines
from longplay.cli.rollout_tables import rollout_lines
from longplay.cli.text import Row, paragraph, printable, table
from longplay.schemas.alerts import Alert
from longplay.schemas.summary import Summary

_WIDEST = 100
_PROGRESS_EVERY_S = 30
_MORE_DETAILS = "For the segments and each metric's leaderboard, add --details, or open the page."


def say(text: str) -> None:
    """Prints a message on standard error."""
    print(printable(text), file=sys.stderr)


@contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that shows how much is done. Outside a terminal, it prints a line now and then."""
    console = Console(stderr=True)
    said_s = time.monotonic()

    def update(done: int) -> None:
        nonlocal said_s
        bar.update(task, completed=done)
        if not console.is_terminal and time.monotonic() - said_s >= _PROGRESS_EVERY_S:
            said_s = time.monotonic()
            say(f"{title}: {done / max(total, 1):.0%}")

    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(title, total=total)
        yield update


def plain_console(stderr: bool = False) -> Console:
    """Returns a console that prints text as it is, and reads none of it as markup."""
    return Console(markup=False, emoji=False, highlight=False, stderr=stderr)


def as_json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode()


def when_and_where(alert: Alert) -> str:
    return f"{alert.time} on {alert.server}" if alert.server else alert.time


def show_critical(alerts: Sequence[Alert], json: bool) -> None:
    """Prints critical alerts. With `json` they go to standard error, which leaves the output one document."""
    console = plain_console(stderr=json)
    for alert in alerts:
        text = f"CRITICAL: {alert.kind}, at {when_and_where(alert)}. {alert.message}"
        console.print(printable(text), style="bold red", soft_wrap=True, end="\n" if json else "\n\n")


def show_summary(summary: Summary, json: bool, details: bool = False) -> None:
    """Prints a summary. With a goal it prints what decides that, and the other tables only with `details`."""
    if json:
        print(as_json(summary))
        return
    console = plain_console()
    answer = summary_answer(summary, list(summary.logged))
    for line in _answer_lines(answer, summary, details, min(console.width, _WIDEST)):
        console.print(line, soft_wrap=True)
    console.print(_counts(summary, answer.proportions))


def show_table(rows: Sequence[Row]) -> None:
    console = plain_console()
    for line in table(rows, min(console.width, _WIDEST)):
        console.print(line, soft_wrap=True)


def _answer_lines(answer: Answer, summary: Summary, details: bool, width: int) -> Iterator[Text]:
    is_brief = answer.goal is not None and not details
    if answer.goal:
        yield from goal_lines(answer.goal, width)
    if answer.rollout:
        yield from rollout_lines(answer.rollout, width)
    if not is_brief:
        yield from segment_lines(answer.segments, answer.goal, width)
        yield from leaderboard_lines(answer, summary, width)
    yield from replay_lines(summary, width)
    yield from unjudged_lines(summary, width)
    if not is_brief:
        yield from served_lines(summary, width)
    if summary.slates and summary.slates.n and not is_brief:
        yield from slate_lines(answer.slates, width)
    if summary.slates:
        yield from incomplete_slate_lines(summary.slates, width)
    yield from check_lines(answer.checks, width)
    if is_brief and summary.judged_share:
        yield from paragraph(_MORE_DETAILS, width, "dim")


def _counts(summary: Summary, proportions: Proportions) -> Table:
    grid = Table.grid(padding=(0, 2, 0, 0))
    grid.add_column()
    grid.add_column(justify="right")
    grid.add_column()
    listen_s = summary.listen_s
    causes = ", ".join(f"{count:,} {cause}" for cause, count in sorted(summary.dead_letters_by_cause.items()))
    grid.add_row("Impressions", f"{summary.impressions:,}", f"shown before {summary.time}" if summary.time else "")
    grid.add_row(
        "Streams",
        f"{summary.streams:,}",
        f"{listen_s.mean:,.1f} s on average, σ {listen_s.std:,.1f} s" if listen_s.mean else "",
    )
    if proportions.judged:
        grid.add_row("Can be judged", proportions.judged, "have a propensity and candidates")
    if proportions.in_catalogue:
        grid.add_row("In the catalogue", proportions.in_catalogue, "of the candidates")
    grid.add_row("Duplicates", f"{summary.duplicates:,}", "")
    grid.add_row("Dead letters", f"{summary.dead_letters:,}", causes)
    shown_if_any = {
        "Still open": summary.open_impressions,
        "Filtered": summary.filtered,
        "Late": summary.late,
        "Skipped in a stall": summary.skipped,
        "With unknown keys": summary.with_unknown_keys,
    }
    for title, count in shown_if_any.items():
        if count:
            grid.add_row(title, f"{count:,}", "")
    for each in summary.excluded:
        is_open = datetime.fromisoformat(each.to) > datetime.fromisoformat(summary.time or each.start)
        span = f"shown from {each.start} up to {each.to}"
        if is_open:
            span += ", and still being left out"
        grid.add_row("Excluded", f"{each.impressions:,}", span)
    return grid
