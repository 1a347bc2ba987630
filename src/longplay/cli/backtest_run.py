"""`longplay backtest`: the embedded pipeline on files, and the files that it writes."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import get_args

from longplay.agents.embedded import Pipeline, backtest
from longplay.cli.display import as_json, described, progress_bar, say, show_summary
from longplay.schemas.errors import LongplayError
from longplay.schemas.results import Alert, DeadLetter
from longplay.shadow.replay import Replays
from longplay.stages.plan import Plan
from longplay.streams.logs import open_log
from longplay.streams.public import PublicTopic, public_records
from longplay.web.board import Board
from longplay.web.report import report_html

_LETTERS_SHOWN = 5
_FILES = {topic: f"{topic.replace('_', '-')}.jsonl" for topic in get_args(PublicTopic)}


def run_backtest(
    plan: Plan, logs: Sequence[Path], out: Path | None, json: bool, replay: bool = False, resamples: int = 0
) -> None:
    pipeline, board = Pipeline(plan), Board(plan)
    replays = Replays(plan.policies, plan.schedule, plan.metrics, resamples) if replay or resamples else None
    letters: list[DeadLetter] = []
    alerts: dict[str, Alert] = {}
    counts: Counter[str] = Counter()
    with open_log(logs, plan, int(time.time() * 1000)) as log, ExitStack() as stack:
        files = {topic: stack.enter_context(path.open("wb")) for topic, path in _prepare(out, logs).items()}
        for output in backtest(log, pipeline, stack.enter_context(progress_bar("Backtest", len(log)))):
            letters += output.dead_letters[: _LETTERS_SHOWN - len(letters)]
            alerts.update((alert.kind, alert) for alert in output.alerts)
            counts.update(alert.kind for alert in output.alerts)
            for record in (*output.monitor, *output.alerts) if out else ():
                board.add(record)
            if replays and output.examples is not None:
                replays.add(output.examples)
            for topic, records in public_records(output) if files else ():
                files[topic].write(b"".join([value + b"\n" for _, value in records]))

    summary = pipeline.summary()
    if replays and summary.impressions:
        with progress_bar("Bootstrap", resamples) as progress:
            summary.replay = replays.results(progress)
    for letter in letters:
        say(described(letter))
    if summary.dead_letters > len(letters):
        where = f"See {out / _FILES['dead_letters']}." if out else "Add --out DIR to keep them all."
        say(f"There are {summary.dead_letters - len(letters):,} more dead letters. {where}")
    for kind, alert in alerts.items():
        others = f" (The last of {counts[kind]:,} alerts of its kind.)" if counts[kind] > 1 else ""
        say(f"Warning: {alert.message}{others}")
    if out:
        (out / "report.html").write_text(report_html(board), encoding="utf-8")
        (out / "summary.json").write_text(as_json(summary) + "\n", encoding="utf-8")
    if not summary.impressions:
        raise LongplayError(
            "The log has no usable impression. It must hold events in JSON, or be a table whose columns [log] names."
            " For a table, `longplay init LOG` guesses them."
        )
    if not summary.stream_ends:
        say("Warning: nothing in this log was played, so every reward is 0. Check that it has its stream ends.")
    show_summary(summary, json)


def _prepare(out: Path | None, logs: Sequence[Path]) -> dict[PublicTopic, Path]:
    if out is None:
        return {}
    out.mkdir(parents=True, exist_ok=True)
    for path in (out / name for name in (*_FILES.values(), "report.html", "summary.json")):
        if path.exists() and any(path.samefile(log) for log in logs):
            raise LongplayError(f"{path} is one of the logs, and would be overwritten. Choose another --out.")
    (out / "report.html").unlink(missing_ok=True)
    (out / "summary.json").unlink(missing_ok=True)  # it is written last, and so marks a run that finished
    return {topic: out / name for topic, name in _FILES.items()}
