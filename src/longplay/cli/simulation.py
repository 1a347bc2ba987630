"""This module declares `longplay demo` and `longplay simulate`, and their flags."""

import math
from pathlib import Path
from typing import Annotated, Literal

import typer

from longplay.cli.options import BootstrapServer, Config, Details, Json, Namespace, planned

DEMO_SETTINGS = Path(__file__).parents[1] / "simulation" / "demo.toml"
HOME_DEMO_SETTINGS = DEMO_SETTINGS.parent / "home" / "demo.toml"
_MOST_IMPRESSIONS = 100_000_000
_MOST_DAYS = 200


def _finite(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter("It must be a number.")
    return value


World = Annotated[
    Literal["music", "flat", "drift", "bait", "home"],
    typer.Option(
        help="In bait streams and saves pull apart, in flat no groups differ, and in drift tastes change."
        " home has whole pages from a team's own ranker, and sends ids and a catalogue."
    ),
]
Days = Annotated[
    float, typer.Option(min=0.001, max=_MOST_DAYS, metavar="N", callback=_finite, help="How long the world lives.")
]
Seed = Annotated[int, typer.Option(min=0, metavar="N", help="The same seed gives the same world.")]


def demo(
    config: Config = None,
    world: World = "music",
    impressions: Annotated[int, typer.Option(min=1, max=_MOST_IMPRESSIONS, metavar="N")] = 200_000,
    days: Days = 28,
    seed: Seed = 0,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Where to write report.html.")] = None,
    port: Annotated[int | None, typer.Option(help="Of the dashboard.")] = None,
    ramp: Annotated[
        str | None, typer.Option(metavar="POLICY", help="After a quarter of the time in shadow, ramp this one up.")
    ] = None,
    details: Details = False,
    json: Json = False,
) -> None:
    """Play a simulated service, end to end, with no broker."""
    if world == "home":
        if ramp:
            raise typer.BadParameter("In home the team's ranker serves every visit. For --ramp, try --world bait.")
        with planned(config or HOME_DEMO_SETTINGS, serve_port=port) as plan:
            from longplay.cli.demo_run import run_home_demo

            run_home_demo(plan, impressions, days, seed, out, json, legend=not (config or json))
        return
    # The demo's other policies explore less than its live one.
    min_propensity = 0.01 if ramp and not config else None
    with planned(config or DEMO_SETTINGS, serve_port=port, min_propensity=min_propensity) as plan:
        from longplay.cli.demo_run import run_demo

        run_demo(plan, world, impressions, days, seed, out, ramp, json, details, legend=not (config or json))


def simulate(
    config: Config = None,
    world: World = "music",
    impressions: Annotated[
        int | None,
        typer.Option(min=1, max=_MOST_IMPRESSIONS, metavar="N", help="By default 100,000, or live without end."),
    ] = None,
    days: Days = 28,
    seed: Seed = 0,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write JSON Lines, and not to Kafka.")] = None,
    policy: Annotated[str | None, typer.Option(metavar="NAME", help="Serve this one, and not at random.")] = None,
    rate: Annotated[
        float | None,
        typer.Option(min=0.001, metavar="N", callback=_finite, help="Live: impressions a second. By default 50."),
    ] = None,
    speed: Annotated[
        float | None,
        typer.Option(min=1, max=1e6, metavar="N", callback=_finite, help="Live: plays and days are N times shorter."),
    ] = None,
    server: Annotated[str | None, typer.Option(metavar="URL", help="Live: let this `longplay serve` decide.")] = None,
    bootstrap_server: BootstrapServer = None,
    namespace: Namespace = None,
) -> None:
    """Make simulated events: a log for a file or the replay clock, or live traffic for the wall clock."""
    with planned(config, bootstrap_server=bootstrap_server, namespace=namespace) as plan:
        from longplay.cli.simulation_run import simulate_log, simulate_now
        from longplay.schemas.times import DAY_MS
        from longplay.simulation.home.traffic import HomeTraffic
        from longplay.simulation.live import Pace
        from longplay.simulation.traffic import Traffic

        traffic = HomeTraffic(seed, speed or 1) if world == "home" else Traffic(world, seed, speed or 1)
        if out or plan.settings.join.clock == "replay":
            if speed or server:
                raise typer.BadParameter("--speed and --server are for live traffic: to Kafka, on the wall clock.")
            if rate:
                days = _days_at_rate(impressions, rate)
            simulate_log(plan, traffic, impressions or 100_000, days, policy, out)
        elif policy:
            raise typer.BadParameter("Live traffic takes its policy from --server. --policy is for a log.")
        else:
            pace = Pace(rate=rate or 50, impressions=impressions, life_s=days * DAY_MS / 1000 / (speed or 1))
            simulate_now(plan, traffic, pace, server)


def _days_at_rate(impressions: int | None, rate: float) -> float:
    """Returns how long a log of so many impressions lasts, at `rate` impressions a second."""
    if not impressions:
        raise typer.BadParameter("For a log, --rate needs --impressions, to say how long it lasts.")
    days = impressions / rate / 86_400
    if days > _MOST_DAYS:
        raise typer.BadParameter(f"The log would last over {_MOST_DAYS} days. Raise --rate.")
    return days
