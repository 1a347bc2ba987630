"""This module has the flags that commands share, and turns an error into a message and an exit status."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from longplay.schemas.errors import LongplayError, SettingsError

if TYPE_CHECKING:
    from longplay.config.plan import Plan

Logs = Annotated[
    list[Path],
    typer.Argument(metavar="LOG...", exists=True, help="JSON Lines of events, or tables: CSV, TSV, Parquet, JSON."),
]
Config = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The settings. By default longplay.toml, if it is here.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document, and nothing else.")]
Details = Annotated[
    bool, typer.Option("--details", help="With a [goal], also print the segments and each metric's leaderboard.")
]
BootstrapServer = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="The Kafka brokers.")]
Namespace = Annotated[str | None, typer.Option(metavar="NAME", help="What the names of the topics start with.")]
WorkersStateDir = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The workers', if their signing key is kept there.")
]

USUAL_CONFIG = Path("longplay.toml")

_SETTING_OF_FLAG = {
    "bootstrap_server": ("kafka", "bootstrap.servers"),
    "namespace": ("topics", "namespace"),
    "partitions": ("topics", "partitions"),
    "replication": ("topics", "replication"),
    "state_dir": ("worker", "state_dir"),
    "port": ("worker", "port"),
    "serve_port": ("serve", "port"),
    "host": ("serve", "host"),
    "min_propensity": ("shadow", "min_propensity"),
    "log_format": ("worker", "log_format"),
}


@contextmanager
def planned(config: Path | None, **flags: object) -> Iterator["Plan"]:
    """Yields the plan of the checked settings. An error meant for the user ends the command with its message."""
    # These are imported here, like all else that is heavy, so that --help is quick.
    from longplay.config.loading import load_settings
    from longplay.config.plan import Plan
    from longplay.config.tables import Override

    gc.set_threshold(50_000)  # a batch is thousands of objects, which Python would look through again and again
    # Once it has freed a block this large, glibc keeps freed memory for the next batch, and spares it the page faults.
    bytes(31 * 2**20)
    overrides = {}
    for flag, value in flags.items():
        if value is not None:
            as_typed = "--" + flag.removeprefix("serve_").replace("_", "-")
            overrides[_SETTING_OF_FLAG[flag]] = Override(str(value), as_typed)
    uses_usual_config = config is None and USUAL_CONFIG.exists()
    if uses_usual_config:
        config = USUAL_CONFIG
    with explained(config):
        plan = Plan(load_settings(config, os.environ, overrides))
        if uses_usual_config and plan.settings.worker.log_format == "plain":
            typer.echo(f"The settings are those of {config}.", err=True)
        yield plan


@contextmanager
def explained(config: Path | None) -> Iterator[None]:
    """Ends the command with the message of an error that is meant for the user. Bad settings give status 2."""
    try:
        yield
    except SettingsError as error:
        typer.echo(f"{config or 'Settings'}: {error}", err=True)
        raise typer.Exit(2) from None
    except LongplayError as error:
        typer.echo(str(error), err=True)
        raise typer.Exit(1) from None
    except OSError as error:
        typer.echo(f"{error.filename or 'Failed'}: {error.strerror or error}.", err=True)
        raise typer.Exit(1) from None
