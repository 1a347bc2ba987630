"""This module runs `longplay publish`."""

import time
from collections.abc import Sequence
from pathlib import Path

from longplay.cli.display import as_json, progress_bar, say
from longplay.config.plan import Plan
from longplay.files import open_log
from longplay.files.tables.catalogue import Side
from longplay.schemas.errors import LongplayError
from longplay.streams.commands.publish import Published, publish, publish_catalogue
from longplay.streams.commands.running_system import require_same_input
from longplay.streams.namespace.topics import Topics


def run_publish(
    plan: Plan, logs: Sequence[Path], more: bool, json: bool, items: Path | None = None, users: Path | None = None
) -> None:
    given: dict[Side, Path | None] = {"item": items, "user": users}
    catalogue = [(side, path) for side, path in given.items() if path]
    if not (logs or catalogue):
        raise LongplayError("There is nothing to publish. Name a log, or give --items FILE or --users FILE.")
    require_same_input(plan)
    now_ms = int(time.time() * 1000)
    with open_log(logs, plan, now_ms, catalogue) as log, progress_bar("Publish", len(log)) as progress:
        for text in log.warnings:
            say(f"Warning: {text}")
        if logs:
            result = publish(log, plan.settings, Topics(plan), more, progress)
        else:
            result = publish_catalogue(log, plan.settings, Topics(plan), progress)
    if result.late:
        say(
            f"Warning: {result.late:,} events are dated before the clock. Those over a window late become dead letters."
        )
    print(as_json(result) if json else _in_words(result))


def _in_words(result: Published) -> str:
    text = f"Sent {result.records:,} records."
    if result.items or result.users:
        text += f" {result.items:,} are of items, and {result.users:,} of users."
    if result.already_sent:
        text += f" An earlier run had sent the first {result.already_sent:,}."
    return text
