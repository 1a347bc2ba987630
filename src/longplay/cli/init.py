"""The flags of `longplay init`."""

from pathlib import Path
from typing import Annotated

import typer

from longplay.cli.options import USUAL_CONFIG, Json, explained


def init(
    log: Annotated[
        Path | None, typer.Argument(metavar="[LOG]", exists=True, help="A table whose columns to guess.")
    ] = None,
    config: Annotated[Path, typer.Option(metavar="FILE", help="The settings file to write.")] = USUAL_CONFIG,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    json: Json = False,
) -> None:
    """Write a settings file, with a guess at a table's columns."""
    with explained(config):
        from longplay.cli.init_run import run_init

        run_init(log, config, force, json)
