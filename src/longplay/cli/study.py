"""The flags of `longplay study`."""

from pathlib import Path
from typing import Annotated

import typer

from longplay.cli.options import Config, Json, Logs, planned


def study(
    logs: Logs,
    config: Config = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Where to write study.html and study.json.")] = None,
    json: Json = False,
) -> None:
    """Train XGBoost on each reward, and see which beats the 30 s rule."""
    with planned(config) as plan:
        from longplay.cli.study_run import run_study_command

        run_study_command(plan, logs, out, json)
