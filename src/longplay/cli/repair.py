"""This module declares the commands that take something back, and their flags."""

import os
import re
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from longplay.cli.options import BootstrapServer, Config, Json, Namespace, WorkersStateDir, planned
from longplay.schemas.times import epoch_ms


def exclude(
    start: Annotated[str, typer.Option("--from", metavar="TIME", help="As in 2026-03-01T20:15:00Z. UTC by default.")],
    to: Annotated[str, typer.Option(metavar="TIME", help="The first time that stays.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what it would take back.")] = False,
    future: Annotated[bool, typer.Option("--future", help="Allow a --to that has yet to come.")] = False,
    config: Config = None,
    bootstrap_server: BootstrapServer = None,
    namespace: Namespace = None,
    state_dir: WorkersStateDir = None,
    json: Json = False,
) -> None:
    """Take back the impressions of a span of time. Stop the workers first."""
    from_ms = _time_ms(start, "--from")
    to_ms = _time_ms(to, "--to")
    if from_ms >= to_ms:
        raise typer.BadParameter("It must be later than --from.", param_hint="--to")
    with planned(config, bootstrap_server=bootstrap_server, namespace=namespace, state_dir=state_dir) as plan:
        from longplay.cli.repair_run import run_rebuild

        run_rebuild(plan, (from_ms, to_ms), json, dry_run=dry_run, future=future)


def rebuild(
    config: Config = None,
    bootstrap_server: BootstrapServer = None,
    namespace: Namespace = None,
    state_dir: WorkersStateDir = None,
    json: Json = False,
) -> None:
    """Give new rewards and policies the traffic that Kafka still has. Stop the workers first."""
    with planned(config, bootstrap_server=bootstrap_server, namespace=namespace, state_dir=state_dir) as plan:
        from longplay.cli.repair_run import run_rebuild

        run_rebuild(plan, None, json)


def forget(
    users: Annotated[list[str] | None, typer.Argument(metavar="[USER]...", help="Ids, as events have them.")] = None,
    file: Annotated[
        Path | None,
        typer.Option("--file", metavar="FILE", exists=True, dir_okay=False, help="With an id on each line."),
    ] = None,
    config: Config = None,
    bootstrap_server: BootstrapServer = None,
    namespace: Namespace = None,
    json: Json = False,
) -> None:
    """Remove users from the clusters, the history of plays and the catalogue."""
    users = users or []
    if not (users or file) or "" in users:
        raise typer.BadParameter("Give some users' ids, or --file. No id is empty.", param_hint="USER")
    if not all(user.encode(errors="replace").decode() == user for user in users):
        raise typer.BadParameter("An id is not UTF-8 text. Check the terminal's encoding.", param_hint="USER")
    for user in users:
        if os.path.isfile(user):
            message = f"{user} is a file. Give it as --file or, if it is an id, in one."
            raise typer.BadParameter(message, param_hint="USER")
    with planned(config, bootstrap_server=bootstrap_server, namespace=namespace) as plan:
        from longplay.cli.forget_run import run_forget

        run_forget(plan, users, file, json)


def _time_ms(text: str, flag: str) -> int:
    """Reads a time in any form that an event's time may have, or a date alone."""
    if re.fullmatch(r"[0-9]{13}", text):
        return int(text)
    if re.fullmatch(r"\d{4}-\d\d-\d\d([Tt ].+)?", text):  # Python would read 2026-03-01+08:00 as 8 o'clock
        with suppress(ValueError):
            return epoch_ms(datetime.fromisoformat(text))
    raise typer.BadParameter(
        f'"{text}" is not a time. Write it as in 2026-03-01T20:15:00Z, or in milliseconds since 1970.', param_hint=flag
    )
