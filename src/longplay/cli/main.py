"""This module declares the commands and their flags. Each imports what it needs when it runs, so --help is quick."""

import logging
import os
import sys
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated

import typer

from longplay.cli.options import (
    USUAL_CONFIG,
    BootstrapServer,
    Config,
    Details,
    Json,
    Logs,
    Namespace,
    WorkersStateDir,
    explained,
    planned,
)
from longplay.cli.repair import exclude, forget, rebuild
from longplay.cli.simulation import demo, simulate
from longplay.schemas.rollout import SHARE_RULE, is_share

app = typer.Typer(
    help="Listening-time rewards, contextual bandits and shadow evaluation, on Kafka or on files.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
topics = typer.Typer(help="Kafka topics.", no_args_is_help=True)
app.add_typer(topics, name="topics")


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"longplay {version('longplay')}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # no matrix here is large, and idle threads would spin
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # whatever the locale, as JSON must be
    if sys.stderr.isatty():
        logging.getLogger("longplay.kernels.cache").setLevel(logging.INFO)
        logging.lastResort.setLevel(logging.INFO)  # type: ignore[union-attr]


app.command()(demo)


@app.command()
def init(
    log: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[LOG]...", exists=True, help="Files or folders whose columns to guess."),
    ] = None,
    config: Annotated[Path, typer.Option(metavar="FILE", help="The settings file to write.")] = USUAL_CONFIG,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    json: Json = False,
) -> None:
    """Write a settings file, with a guess at a table's columns."""
    with explained(config):
        from longplay.cli.init_run import run_init

        run_init(log or [], config, force, json)


@app.command()
def backtest(
    logs: Logs,
    config: Config = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="A folder for the results and the report.")] = None,
    replay: Annotated[
        bool, typer.Option("--replay", help="Also replay each policy, which needs a uniformly random log.")
    ] = False,
    bootstrap: Annotated[
        int | None, typer.Option(metavar="N", min=2, max=1000, help="Like --replay, and on N resamples of the log too.")
    ] = None,
    details: Details = False,
    json: Json = False,
) -> None:
    """Run the whole pipeline on files, with no broker."""
    with planned(config) as plan:
        from longplay.cli.backtest_run import run_backtest_command

        run_backtest_command(plan, logs, out, replay, bootstrap, json, details)


@app.command()
def study(
    logs: Logs,
    config: Config = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Where to write study.html and its data.")] = None,
    json: Json = False,
) -> None:
    """See whether a policy would beat what you have, and which reward is best."""
    with planned(config) as plan:
        from longplay.cli.study_run import run_study_command

        run_study_command(plan, logs, out, json)


app.command()(simulate)


@topics.command()
def create(
    config: Config = None,
    bootstrap_server: BootstrapServer = None,
    namespace: Namespace = None,
    partitions: Annotated[int | None, typer.Option(help="Of each input topic, and of the rewards.")] = None,
    replication: Annotated[int | None, typer.Option(help="By default, the broker's own.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the topics, their configs and the ACLs. It needs no broker.")
    ] = False,
    json: Json = False,
) -> None:
    """Make the topics that are missing, and check those that exist."""
    with planned(
        config, bootstrap_server=bootstrap_server, namespace=namespace, partitions=partitions, replication=replication
    ) as plan:
        from longplay.cli.topics_run import run_create, show_layout

        if dry_run:
            show_layout(plan, json)
        else:
            run_create(plan, json)


@app.command()
def publish(
    logs: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[LOG]...", exists=True, help="JSON Lines of events, or tables: CSV, TSV, Parquet, JSON."
        ),
    ] = None,
    items: Annotated[
        Path | None,
        typer.Option(metavar="FILE", exists=True, help="Items for the catalogue: a table, or JSON records."),
    ] = None,
    users: Annotated[
        Path | None,
        typer.Option(metavar="FILE", exists=True, help="Users for the catalogue: a table, or JSON records."),
    ] = None,
    config: Config = None,
    bootstrap_server: BootstrapServer = None,
    namespace: Namespace = None,
    more: Annotated[bool, typer.Option("--more", help="Later events will follow: leave the last window open.")] = False,
    json: Json = False,
) -> None:
    """Send a log to Kafka in order of time, or send items and users to the catalogue."""
    with planned(config, bootstrap_server=bootstrap_server, namespace=namespace) as plan:
        from longplay.cli.publish_run import run_publish

        run_publish(plan, logs or [], more, json, items=items, users=users)


@app.command()
def backfill(
    logs: Logs,
    config: Config = None,
    bootstrap_server: BootstrapServer = None,
    namespace: Namespace = None,
    state_dir: WorkersStateDir = None,
    json: Json = False,
) -> None:
    """Train on history, before a namespace's first worker starts."""
    with planned(config, bootstrap_server=bootstrap_server, namespace=namespace, state_dir=state_dir) as plan:
        from longplay.cli.backfill_run import run_backfill

        run_backfill(plan, logs, json)


@app.command()
def worker(
    agents: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[AGENT]...",
            help="intake, match, reward, emit, learn or learn-GROUP; by default, all.",
        ),
    ] = None,
    config: Config = None,
    bootstrap_server: BootstrapServer = None,
    namespace: Namespace = None,
    state_dir: Annotated[Path | None, typer.Option(metavar="DIR", help="Where the local tables live.")] = None,
    port: Annotated[int | None, typer.Option(help="For /livez, /readyz and /metrics.")] = None,
    log_format: Annotated[str | None, typer.Option(metavar="plain|json", help="How to write the log.")] = None,
) -> None:
    """Run the agents on Kafka."""
    flags = {"state_dir": state_dir, "port": port, "log_format": log_format}
    with planned(config, bootstrap_server=bootstrap_server, namespace=namespace, **flags) as plan:
        from longplay.agents.worker.process import run_worker

        run_worker(plan, agents or [])


@app.command()
def serve(
    config: Config = None,
    bootstrap_server: BootstrapServer = None,
    namespace: Namespace = None,
    host: Annotated[str | None, typer.Option(help="Any but loopback needs [serve] token.")] = None,
    port: Annotated[int | None, typer.Option(help="By default 8470.")] = None,
    log_format: Annotated[str | None, typer.Option(metavar="plain|json", help="How to write the log.")] = None,
) -> None:
    """Answer POST /v1/page and /v1/decide, and show the dashboard."""
    flags = {"host": host, "serve_port": port, "log_format": log_format}
    with planned(config, bootstrap_server=bootstrap_server, namespace=namespace, **flags) as plan:
        from longplay.serving.server import run_server

        raise typer.Exit(1 if run_server(plan) else 0)


@app.command()
def promote(
    policy: Annotated[str, typer.Argument(metavar="POLICY")],
    snapshot: Annotated[str | None, typer.Option(metavar="ID", help="Pin this one, and not follow the newest.")] = None,
    share: Annotated[
        float | None, typer.Option(metavar="0..1", help="Give it this share of users. The rest are the control.")
    ] = None,
    ramp: Annotated[
        bool, typer.Option("--ramp", help="Raise the share step by step, and roll back if [goal] is harmed.")
    ] = False,
    config: Config = None,
    bootstrap_server: BootstrapServer = None,
    namespace: Namespace = None,
    json: Json = False,
) -> None:
    """Make every server serve this policy: to all users, to a share of them, or by a ramp."""
    if share is not None and not is_share(share):
        raise typer.BadParameter(SHARE_RULE, param_hint="--share")
    if ramp and share == 1:
        raise typer.BadParameter(
            "With --ramp it is the share to start from, and must be below 1.", param_hint="--share"
        )
    with planned(config, bootstrap_server=bootstrap_server, namespace=namespace) as plan:
        from longplay.cli.promote_run import run_promote

        run_promote(plan, policy, snapshot, share, ramp, json)


@app.command()
def rollback(
    config: Config = None, bootstrap_server: BootstrapServer = None, namespace: Namespace = None, json: Json = False
) -> None:
    """End a rollout at once, or undo the last promote."""
    with planned(config, bootstrap_server=bootstrap_server, namespace=namespace) as plan:
        from longplay.cli.promote_run import run_rollback

        run_rollback(plan, json)


@app.command()
def status(
    config: Config = None,
    bootstrap_server: BootstrapServer = None,
    namespace: Namespace = None,
    details: Details = False,
    json: Json = False,
) -> None:
    """Show the running system's summary."""
    with planned(config, bootstrap_server=bootstrap_server, namespace=namespace) as plan:
        from longplay.cli.status_run import run_status

        run_status(plan, json, details)


app.command()(exclude)
app.command()(rebuild)
app.command()(forget)
