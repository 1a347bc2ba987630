"""The commands and their flags. Each imports what it needs when it runs."""

from pathlib import Path
from typing import Annotated

import typer

from longplay.cli.backtest import backtest
from longplay.cli.init import init
from longplay.cli.options import BootstrapServer, Config, Json, Logs, Namespace, planned
from longplay.cli.simulation import demo, simulate
from longplay.cli.study import study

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
    pass


app.command()(demo)
app.command()(init)
app.command()(backtest)
app.command()(study)
app.command()(simulate)


@topics.command()
def create(
    config: Config = None,
    bootstrap_server: BootstrapServer = None,
    namespace: Namespace = None,
    partitions: Annotated[int | None, typer.Option(help="Of each input topic, and of the rewards.")] = None,
    replication: Annotated[int | None, typer.Option(help="By default, the broker's own.")] = None,
    json: Json = False,
) -> None:
    """Make the topics that are missing, and check those that exist."""
    with planned(
        config, bootstrap_server=bootstrap_server, namespace=namespace, partitions=partitions, replication=replication
    ) as plan:
        from longplay.cli.cluster import run_create

        run_create(plan, json)


@app.command()
def publish(
    logs: Logs,
    config: Config = None,
    bootstrap_server: BootstrapServer = None,
    namespace: Namespace = None,
    more: Annotated[bool, typer.Option("--more", help="Later events will follow: leave the last window open.")] = False,
    json: Json = False,
) -> None:
    """Send files to Kafka, in order of time."""
    with planned(config, bootstrap_server=bootstrap_server, namespace=namespace) as plan:
        from longplay.cli.cluster import run_publish

        run_publish(plan, logs, more, json)


@app.command()
def worker(
    agents: Annotated[
        list[str] | None,
        typer.Argument(metavar="[AGENT]...", help="intake, join, learn or learn-GROUP. By default, all."),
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
        from longplay.agents.worker import run_worker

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
    """Answer POST /v1/decide, and show the dashboard."""
    flags = {"host": host, "serve_port": port, "log_format": log_format}
    with planned(config, bootstrap_server=bootstrap_server, namespace=namespace, **flags) as plan:
        from longplay.serving.server import run_server

        raise typer.Exit(1 if run_server(plan) else 0)


@app.command()
def promote(
    policy: Annotated[str, typer.Argument(metavar="POLICY")],
    snapshot: Annotated[str | None, typer.Option(metavar="ID", help="Pin this one, and not follow the newest.")] = None,
    config: Config = None,
    bootstrap_server: BootstrapServer = None,
    namespace: Namespace = None,
    json: Json = False,
) -> None:
    """Make every server serve this policy."""
    with planned(config, bootstrap_server=bootstrap_server, namespace=namespace) as plan:
        from longplay.cli.cluster import run_promote

        run_promote(plan, policy, snapshot, json)


@app.command()
def rollback(
    config: Config = None, bootstrap_server: BootstrapServer = None, namespace: Namespace = None, json: Json = False
) -> None:
    """Undo the last promote."""
    with planned(config, bootstrap_server=bootstrap_server, namespace=namespace) as plan:
        from longplay.cli.cluster import run_rollback

        run_rollback(plan, json)


@app.command()
def status(
    config: Config = None, bootstrap_server: BootstrapServer = None, namespace: Namespace = None, json: Json = False
) -> None:
    """Show the running system's summary."""
    with planned(config, bootstrap_server=bootstrap_server, namespace=namespace) as plan:
        from longplay.cli.cluster import run_status

        run_status(plan, json)
