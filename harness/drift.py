"""What drift is tested on: a closed loop, and synthetic series with a daily and a weekly rhythm."""

import tomllib
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime

import numpy as np

from longplay.config.loading import read_settings
from longplay.config.plan import Plan
from longplay.schemas.alerts import KINDS, Alert
from longplay.schemas.columns import Floats
from longplay.shadow.drift.change_points import Change
from longplay.shadow.drift.traffic import Series
from longplay.simulation.loop import Loop
from longplay.simulation.traffic import START_MS, Traffic

HOUR_MS = 3_600_000
SATURDAY = 48
"""The hour at which the first weekend begins, since `START_MS` is a Thursday."""

Rate = Callable[[Floats], Floats]
"""The true stream rate at each time, in hours since the start."""


def rhythm(daily: float = 0.1, weekend: float = 0.8, saturday: float = SATURDAY) -> Rate:
    """A rate of 0.3 that swings by the share `daily` to either side, and is `weekend` times as high on two days."""
    return lambda hours: (
        0.3 * (1 + daily * np.sin(hours * np.pi / 12)) * np.where((hours - saturday) % 168 < 48, weekend, 1)
    )


def changed(rate: Rate, factor: float, start: float, stop: float = np.inf) -> Rate:
    return lambda hours: rate(hours) * np.where((start <= hours) & (hours < stop), factor, 1)


def changes(
    rate: Rate, ends: Iterable[float], per_hour: float = 2000, seed: int = 0, series: Series | None = None
) -> dict[float, Change]:
    """By the hour at which each was found. `ends` are the edges of the blocks, whose streams are drawn at random."""
    random = np.random.default_rng(seed)
    series = series or Series()
    found = {}
    start, *rest = ends
    for end in rest:
        size = round(per_hour * (end - start))
        mean = random.binomial(size, rate(start + (end - start) * (np.arange(48) + 0.5) / 48).mean()) / size
        if change := series.add(START_MS + round(end * HOUR_MS), mean, (mean * (1 - mean) / size) ** 0.5):
            found[float(end)] = change
        start = end
    return found


DRIFT_KINDS = [kind.name for kind in KINDS.values() if kind.is_drift]
_SETTINGS = """
join.window = "8h"
learn.snapshot_every = "2h"
shadow.metrics = ["satisfied", "stream_30s", "engaged"]
groupings.taste = {users = 6, items = 6, every = "2d"}
rewards.stream_30s.kind = "threshold"
rewards.above_mean.kind = "mean"
rewards.engaged = {kind = "mean", grouping = "taste"}
rewards.satisfied = {kind = "signal", signal = "satisfied"}
policies.explorer = {reward = "stream_30s", epsilon = 0.5}
policies.baseline.reward = "stream_30s"
policies.above_mean.reward = "above_mean"
policies.engaged.reward = "engaged"
"""


def drift_alerts(
    world: str, impressions: int, days: int, seed: int, period: str = "1h"
) -> Iterator[tuple[float, Alert]]:
    """Of a closed loop. Each comes with the time of the impressions that raised it, in hours since the start."""
    settings = tomllib.loads(_SETTINGS)
    settings["shadow"]["period"] = period
    plan = Plan(read_settings(settings))
    for step in Loop(plan, Traffic(world, seed), plan.live).run(impressions, days * 86_400_000):
        for alert in (alert for output in step.outputs for alert in output.alerts if alert.kind in DRIFT_KINDS):
            shown_ms = 1000 * datetime.fromisoformat(alert.time).timestamp() - plan.settings.join.window
            yield (shown_ms - START_MS) / 3_600_000, alert
