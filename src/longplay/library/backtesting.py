"""The embedded pipeline on files, and the files that it writes."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any, get_args

import msgspec

from longplay.agents.embedded.pipeline import Pipeline
from longplay.agents.embedded.pipeline import backtest as run_log
from longplay.agents.embedded.warnings import BacktestWarnings
from longplay.config.log_settings import LogSettings
from longplay.config.plan import Plan
from longplay.dashboard.report import report_html
from longplay.dashboard.state import Dashboard
from longplay.dashboard.view import Backtest
from longplay.files import open_log
from longplay.files.files import LogFile, files_in
from longplay.library.inputs import Config, Logs, as_plain, log_files, path_of, plan_of, warn
from longplay.schemas.errors import LongplayError
from longplay.schemas.summary import Summary
from longplay.shadow.estimates.replay import Replays
from longplay.streams.public import PublicTopic, public_records

Bar = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]
"""A function that opens a progress bar from a title and a total, and gives the function that updates it."""

_FILES = {topic: f"{topic.replace('_', '-')}.jsonl" for topic in get_args(PublicTopic)}


def no_bar(title: str, total: int) -> AbstractContextManager[Callable[[int], None]]:
    """Stands in for a progress bar, and shows nothing."""
    return nullcontext(lambda done: None)


def backtest(*logs: Logs, config: Config = None, out: str | Path | None = None) -> dict[str, Any]:
    """Runs the whole pipeline on log files or data frames, as `longplay backtest` does, and returns the summary.

    `config` is a settings file, or a dict of the same shape. `out` is a folder for the rewards, the dead letters and
    the report. Dead letters and alerts come as warnings.
    """
    files = log_files("backtest", logs)
    return as_plain(run_backtest(plan_of(config), files, path_of("out", out), warn))


def run_backtest(
    plan: Plan,
    logs: Sequence[Path | LogFile],
    out: Path | None,
    say: Callable[[str], None],
    bar: Bar = no_bar,
    replays: Replays | None = None,
) -> Summary:
    """Runs a backtest for the library or the command, and writes its files to `out`. `say` gets each warning."""
    pipeline = Pipeline(plan)
    dashboard = Dashboard(plan)
    with open_log(logs, plan, int(time.time() * 1000)) as log, ExitStack() as stack:
        paths = _prepare_files(out, logs, plan.settings.log) if out else {}
        run_warnings = BacktestWarnings(log, plan)
        files = {topic: stack.enter_context(path.open("wb")) for topic, path in paths.items()}
        progress = stack.enter_context(bar("Backtest", len(log)))
        for output in run_log(log, pipeline, progress):
            run_warnings.add(output)
            if replays and output.examples is not None:
                replays.add(output.examples)
            if out:
                for record in (*output.monitor, *output.alerts):
                    dashboard.add(record)
                for topic, records in public_records(output):
                    files[topic].write(b"".join([value + b"\n" for _, value in records]))

    summary = pipeline.summary()
    if replays and summary.impressions:
        with bar("Bootstrap", replays.resamples) as progress:
            summary.replay = replays.results(progress)
    where = f"See {paths['dead_letters']}." if out else "To keep them all, add --out DIR, or out= in Python."
    for message in run_warnings.about(summary, where):
        say(message)
    if out:
        names = [(each if isinstance(each, Path) else each.path).name for each in logs]
        run = Backtest(names, list(run_warnings.for_report(summary)), summary.replay)
        (out / "report.html").write_text(report_html(dashboard, run), encoding="utf-8")
        (out / "summary.json").write_bytes(msgspec.json.format(msgspec.json.encode(summary)) + b"\n")
    if not summary.impressions:
        raise _no_impression_error(summary)
    return summary


def _no_impression_error(summary: Summary) -> LongplayError:
    hint = " The first dead letters above say why." if summary.dead_letters else ""
    return LongplayError(
        f"The log has no usable impression.{hint} A log must hold events in JSON, or be a table whose columns [log]"
        " names. For a table, `longplay init LOG` guesses them."
    )


def make_room(out: Path, names: Sequence[str], logs: Sequence[Path | LogFile], settings: LogSettings) -> None:
    """Makes the folder for the results, and checks that no file of these names in it is one of the inputs."""
    for path in out, *out.parents:
        if path.exists() and not path.is_dir():
            raise LongplayError(f"{path} is a file, and --out needs a folder for the results. Name one, new or not.")
    out.mkdir(parents=True, exist_ok=True)
    inputs = [*logs, *filter(Path.exists, settings.tables)]
    input_files: list[Path] = []
    for each in inputs:
        input_files += [file.path for file in files_in(each) if file.frame is None]
    for name in names:
        path = out / name
        if path.exists() and any(path.samefile(file) for file in input_files):
            raise LongplayError(f"{path} is part of the log, and would be overwritten. Choose another --out.")


def _prepare_files(out: Path, logs: Sequence[Path | LogFile], settings: LogSettings) -> dict[PublicTopic, Path]:
    """Removes an earlier run's report and summary, and returns the file of each public topic."""
    make_room(out, [*_FILES.values(), "report.html", "summary.json"], logs, settings)
    (out / "report.html").unlink(missing_ok=True)
    (out / "summary.json").unlink(missing_ok=True)  # it is written last, and so marks a run that finished
    return {topic: out / name for topic, name in _FILES.items()}
