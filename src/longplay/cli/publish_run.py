"""This module runs `longplay publish`."""

import time
from collections.abc import Sequence
from pathlib import Path

from longplay.cli.display import as_json, progress_bar, say
from longplay.config.plan import Plan
from longplay.files import open_log
from longplay.streams.commands.publish import publish
from longplay.streams.commands.running_system import require_same_input
from longplay.streams.namespace.topics import Topics


def run_publish(plan: Plan, logs: Sequence[Path], more: bool, json: bool) -> None:
    require_same_input(plan)
    with open_log(logs, plan, int(time.time() * 1000)) as log, progress_bar("Publish", len(log)) as progress:
        for text in log.warnings:
            say(f"Warning: {text}")
        result = publish(log, plan.settings, Topics(plan), more, progress)
    if result.late:
        say(
            f"Warning: {result.late:,} events are dated before the clock. Those over a window late become dead letters."
        )
    earlier = f" An earlier run had sent the first {result.already_sent:,}." if result.already_sent else ""
    print(as_json(result) if json else f"Sent {result.records:,} records.{earlier}")
