"""The study on a log, and the files that it writes."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from longplay.config.plan import Plan
from longplay.files import open_log
from longplay.files.files import LogFile
from longplay.library.backtesting import Bar, make_room, no_bar
from longplay.library.inputs import Config, Logs, as_plain, log_files, path_of, plan_of, warn
from longplay.schemas.study import Study
from longplay.studies.design import Design
from longplay.studies.page import study_html
from longplay.studies.run import run_study


def study(*logs: Logs, config: Config = None, out: str | Path | None = None) -> dict[str, Any]:
    """Compares the policies with what you have, and the rewards, and returns what `longplay study --json` prints.

    The arguments are those of `backtest`. `out` is a folder for the page and each row's scores.
    """
    return as_plain(study_logs(plan_of(config), log_files("study", logs), path_of("out", out), warn))


def study_logs(
    plan: Plan,
    logs: Sequence[Path | LogFile],
    out: Path | None,
    say: Callable[[str], None],
    bar: Bar = no_bar,
) -> Study:
    """Runs a study for the library or the command, and writes its files to `out`. `say` gets each warning."""
    design = Design(plan)
    names = ["study.json", "study.html", "scores.parquet"]
    if out:
        make_room(out, names, logs, plan.settings.log)
        for name in names:  # or a study that fails would seem to have given these
            (out / name).unlink(missing_ok=True)
    with open_log(logs, plan, int(time.time() * 1000)) as log, bar("Study", len(design.labels)) as trained:
        found = run_study(log, design, trained, say, out / "scores.parquet" if out else None)
    if out:
        (out / "study.html").write_text(study_html(found), encoding="utf-8")
        (out / "study.json").write_bytes(msgspec.json.format(msgspec.json.encode(found)) + b"\n")
    return found
