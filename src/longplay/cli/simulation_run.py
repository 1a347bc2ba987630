"""This module runs `longplay simulate`."""

import tempfile
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path

from longplay.cli.display import progress_bar, say
from longplay.cli.publish_run import run_publish
from longplay.config.plan import Plan
from longplay.schemas.errors import SettingsError, suggest
from longplay.simulation.home.loop import PageLoop
from longplay.simulation.home.traffic import HomeTraffic
from longplay.simulation.live import Pace, simulate_live
from longplay.simulation.loop import Loop
from longplay.simulation.traffic import Events, Traffic, span_ms_of
from longplay.streams.commands.running_system import require_same_input


def simulate_log(
    plan: Plan, traffic: Traffic | HomeTraffic, impressions: int, days: float, policy: str | None, out: Path | None
) -> None:
    """Writes a simulated log to the file `out` or, with none, publishes it to Kafka."""
    if policy is not None and policy not in plan.policies:
        raise SettingsError(f'--policy is "{policy}", which is not declared. {suggest(policy, plan.policies)}')
    if policy is None and plan.settings.serve.challengers:
        policy = plan.live
    with tempfile.TemporaryDirectory() as folder:
        path = out or Path(folder, "simulated.jsonl")
        done = 0
        with path.open("wb") as file, progress_bar("Simulate", impressions) as progress:
            for shown, events in _log_batches(plan, traffic, impressions, span_ms_of(days), policy):
                file.writelines([value + b"\n" for _, value in events])
                done += shown
                progress(done)
        if out:
            say(f"Wrote {done:,} simulated impressions and their stream ends to {out}.")
        else:
            run_publish(plan, [path], more=False, json=False)


def _log_batches(
    plan: Plan, traffic: Traffic | HomeTraffic, impressions: int, span_ms: int, policy: str | None
) -> Iterator[tuple[int, Events]]:
    """Yields the events of a simulated log in batches, each with the number of impressions that were served."""
    if isinstance(traffic, HomeTraffic) and policy:
        steps = PageLoop(plan, traffic, policy).run(impressions, span_ms)
        return ((step.pages.places.size if step.pages else 0, step.events) for step in steps)
    if isinstance(traffic, HomeTraffic):
        return ((pages.places.size, events) for pages, events in traffic.log(impressions, span_ms))
    return ((len(step.chosen), step.events) for step in Loop(plan, traffic, policy).run(impressions, span_ms))


def simulate_now(plan: Plan, traffic: Traffic | HomeTraffic, pace: Pace, server: str | None) -> None:
    """Sends simulated traffic to Kafka as it happens, on the wall clock."""
    require_same_input(plan)
    until = "" if pace.impressions else ", until Ctrl-C"
    say(f"Sending {pace.rate:g} simulated impressions a second{until}.")
    if traffic.speed > 1:
        say(f"Plays are {traffic.speed:g} times shorter, so a reward of 30 s needs seconds = {30 / traffic.speed:.3g}.")
    bar = progress_bar("Simulate", pace.impressions) if pace.impressions else nullcontext(lambda done: None)
    with suppress(KeyboardInterrupt), bar as progress:
        sent = simulate_live(plan, traffic, pace, server, progress, say)
        say(f"Sent {sent:,} impressions and their stream ends.")
