"""`longplay backtest`: the embedded pipeline on files, and the files that it writes."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import get_args

from longplay.agents.embedded import Pipeline, backtest
from longplay.cli.display import as_json, described, progress_bar, say, show_summary
from longplay.schemas.errors import LongplayError
from longplay.schemas.results import Alert, DeadLetter
from longplay.stages.plan import Plan
from longplay.streams.logs import open_log
from longplay.streams.public import PublicTopic, public_records

_LETTERS_SHOWN = 5
_FILES = {topic: f"{topic.replace('_', '-')}.jsonl" for topic in get_args(PublicTopic)}


def run_backtest(plan: Plan, logs: Sequence[Path], out: Path | None, json: bool) -> None:
    pipeline = Pipeline(plan)
    letters: list[DeadLetter] = []
    alerts: dict[str, Alert] = {}
    with open_log(logs, plan, int(time.time() * 1000)) as log, ExitStack() as stack:
        files = {topic: stack.enter_context(path.open("wb")) for topic, path in _prepare(out, logs).items()}
        for output in backtest(log, pipeline, stack.enter_context(progress_bar("Backtest", len(log)))):
            letters += output.dead_letters[: _LETTERS_SHOWN - len(letters)]
            alerts.update((alert.kind, alert) for alert in output.alerts)
            for topic, records in public_records(output) if files else ():
                files[topic].write(b"".join([value + b"\n" for _, value in records]))

    summary = pipeline.summary()
    for letter in letters:
        say(described(letter))
    if summary.dead_letters > len(letters):
        where = f"See {out / _FILES['dead_letters']}." if out else "Add --out DIR to keep them all."
        say(f"There are {summary.dead_letters - len(letters):,} more dead letters. {where}")
    for alert in alerts.values():
        say(f"Warning: {alert.message}")
    if out:
        (out / "summary.json").write_text(as_json(summary) + "\n", encoding="utf-8")
    if not summary.impressions:
        raise LongplayError(
            "The log has no usable impression. A log is JSON Lines of events, or a .csv, .tsv or .parquet table."
        )
    if not summary.stream_ends:
        say("Warning: nothing in this log was played, so every reward is 0. Check that it has its stream ends.")
    show_summary(summary, json)


def _prepare(out: Path | None, logs: Sequence[Path]) -> dict[PublicTopic, Path]:
    if out is None:
        return {}
    out.mkdir(parents=True, exist_ok=True)
    for path in (out / name for name in (*_FILES.values(), "summary.json")):
        if path.exists() and any(path.samefile(log) for log in logs):
            raise LongplayError(f"{path} is one of the logs, and would be overwritten. Choose another --out.")
    (out / "summary.json").unlink(missing_ok=True)  # it is written last, and so marks a run that finished
    return {topic: out / name for topic, name in _FILES.items()}
