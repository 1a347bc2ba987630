"""Simulated logs whose truth is known, evaluated by the product's own verdicts and looked at again and again.

python -m benchmarks.watched [intervals] [drift] [stationary]
"""

import sys
import tomllib
from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

import numpy as np

from longplay.cli.simulation import DEMO_SETTINGS
from longplay.config.loading import read_settings
from longplay.config.plan import Plan
from longplay.schemas.results import Alert
from longplay.schemas.summary import LOGGED
from longplay.shadow.values import WeightedBatch
from longplay.shadow.verdicts import Verdicts, split_alpha
from longplay.simulation.loop import Loop
from longplay.simulation.traffic import START_MS, Traffic

ALPHA = 0.05
POLICIES, METRICS = ["a", "b"], ["metric"]


class World(NamedTuple):
    """Every impression has the same candidates. The metric is 1 with the probability in `means`, and otherwise 0."""

    means: list[float]
    logging: list[float]
    a: list[float]
    b: list[float]
    b_learns: bool = False
    """Then it starts as `a`, and turns steadily into `b`."""
    digits: int = 17
    """Of the logged propensities."""


_UNEVEN, _FLAT = [0.4, 0.3, 0.2, 0.08, 0.02], [0.3] * 5
_FIRST, _LAST = [0.8, 0.05, 0.05, 0.05, 0.05], [0.05, 0.05, 0.05, 0.05, 0.8]

EQUAL = {
    "equal policies": World(_FLAT, _UNEVEN, _FIRST, [0.2] * 5),
    "equal, weights up to 800": World(_FLAT, [0.4, 0.3, 0.2, 0.099, 0.001], _FIRST, _LAST),
    "equal, a metric of 1%": World([0.01] * 5, [0.2] * 5, _FIRST, _LAST),
    "equal, 1/3 logged as 0.33": World([0.3] * 3, [1 / 3] * 3, [1 / 3] * 3, [0.4, 0.3, 0.3], digits=2),
}
"""Both policies and the logged one have one value."""
UNEQUAL = {
    "a lift of 0.02, 90% agreement": World([0.3, 0.5, 0.3], [1 / 3] * 3, [0.8, 0.1, 0.1], [0.7, 0.2, 0.1]),
    "a policy that learns": World([0.2, 0.2, 0.3, 0.3, 0.6], _UNEVEN, _FIRST, _LAST, b_learns=True),
}
"""The policy b is better than a."""


class Run(NamedTuple):
    """Whether each thing happened at any look."""

    value_missed: bool
    lift_missed: bool
    wrong_verdict: bool
    plain_missed: bool
    """SNIPS ± 1.96 standard errors, for comparison."""
    found_at: int | None
    """How many impressions it took to call b better than a."""


def watch(world: World, impressions: int, looks: int, seed: int) -> Run:
    random, size = np.random.default_rng(seed), len(world.means)
    means, logging, a, b = map(np.array, world[:4])
    chosen = random.choice(size, impressions, p=logging)
    metric = (random.random(impressions) < means[chosen]).astype(float)
    propensity = logging.round(world.digits)[chosen]
    learned = np.linspace(0, 1, impressions)[:, None] if world.b_learns else np.ones((impressions, 1))
    probabilities = [np.tile(a, (impressions, 1)), a + learned * (b - a)]
    earned = {name: np.cumsum(each @ means) for name, each in zip(POLICIES, probabilities, strict=True)}

    verdicts, happened, found_at, start = Verdicts.empty(POLICIES, METRICS), Counter(), None, 0
    value_alpha, lift_alpha = split_alpha(ALPHA, [POLICIES], len(METRICS))
    for stop in np.geomspace(100, impressions, looks).round().astype(int).tolist():
        rows, first = slice(start, stop), size * np.arange(stop - start + 1)
        own = [each[rows].ravel() for each in probabilities]
        verdicts.add(WeightedBatch.of(own, first, chosen[rows], propensity[rows], metric[None, rows]))
        truth = {name: sums[stop - 1] / stop for name, sums in earned.items()} | {LOGGED: logging @ means}
        for name, (each,) in zip(POLICIES, verdicts.values.estimates(value_alpha, ""), strict=True):
            happened["value"] += not each.lower <= truth[name] <= each.upper
            happened["plain"] += abs(each.snips - truth[name]) > 1.96 * each.se
        for each in verdicts.comparisons(lift_alpha):
            lift = round(truth[each.policy] - truth[each.against], 9)
            happened["lift"] += not each.lower <= lift <= each.upper
            happened["wrong"] += (each.verdict == "better" and lift <= 0) or (each.verdict == "worse" and lift >= 0)
            if (each.policy, each.against, each.verdict) == ("b", "a", "better"):
                found_at = found_at or stop
        start = stop
    return Run(*(happened[what] > 0 for what in ("value", "lift", "wrong", "plain")), found_at)


def intervals(runs: int = 1000, impressions: int = 50_000, looks: int = 50) -> None:
    print(f"{runs:,} runs of each world, of {impressions:,} impressions and {looks} looks. The share of runs with:")
    print(f"{'':30} {'a value missed':>14} {'a lift missed':>14} {'a wrong verdict':>16} {'± 1.96 s.e. missed':>19}")
    for name, world in (EQUAL | UNEQUAL).items():
        done = [watch(world, impressions, looks, seed) for seed in range(runs)]
        value, lift, wrong, plain = np.mean([run[:4] for run in done], axis=0)
        print(f"{name:30} {value:14.1%} {lift:14.1%} {wrong:16.1%} {plain:19.1%}", flush=True)
        if name in UNEQUAL:
            found = [run.found_at for run in done if run.found_at]
            print(f"    found in {len(found) / runs:.1%}, after a median of {np.median(found):,.0f} impressions")


DRIFT_KINDS = "value_drift", "stream_rate_drift", "listen_time_drift", "groups_moved"


def drift_alerts(
    world: str, impressions: int, days: int, seed: int, period: str = "1h"
) -> Iterator[tuple[float, Alert]]:
    """Of the demo's closed loop. Each comes with its time, in hours since the start."""
    settings = tomllib.loads(DEMO_SETTINGS.read_text(encoding="utf-8"))
    settings["shadow"]["period"] = period
    plan = Plan(read_settings(settings))
    for step in Loop(plan, Traffic(world, seed), plan.live).run(impressions, days * 86_400_000):
        for alert in (alert for output in step.outputs for alert in output.alerts if alert.kind in DRIFT_KINDS):
            yield (datetime.fromisoformat(alert.time).timestamp() - START_MS / 1000) / 3600, alert


def drift(impressions: int = 200_000, days: int = 28) -> None:
    print(f"The drift world, {impressions:,} impressions in {days} days. Tastes change after {days / 2:g} days.")
    for seed in range(10, 15):
        alerts = [(hours - 12 * days, alert.kind) for hours, alert in drift_alerts("drift", impressions, days, seed)]
        first = {kind: hours for hours, kind in reversed(alerts) if hours > 0}
        before = Counter(kind for hours, kind in alerts if hours <= 0)
        delays = ", ".join(f"{kind} after {first[kind]:g} h" for kind in DRIFT_KINDS if kind in first)
        print(f"    seed {seed}: {delays or 'MISSED'}. Before the change: {dict(before) or 'no alert'}", flush=True)


STATIONARY = [
    ("music", 1_000_000, 28, "1h"),
    ("music", 250_000, 7, "1h"),
    ("music", 250_000, 7, "15m"),
    ("music", 250_000, 7, "12h"),
    ("music", 50_000, 14, "1h"),
    ("music", 750_000, 7, "30m"),
    ("flat", 350_000, 10, "1h"),
]
"""The world, impressions, days and period of each run. Each has a seed of its own."""


def stationary() -> None:
    for seed, (world, impressions, days, period) in enumerate(STATIONARY, 20):
        alerts = list(drift_alerts(world, impressions, days, seed, period))
        print(f"{world}, {impressions:,} impressions in {days} days, period {period}: {len(alerts)} alerts", flush=True)
        for hours, alert in alerts:
            print(f"    hour {hours:g}: {alert.message.split('. ')[0]}", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (intervals, drift, stationary)}
    if not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    for name in sys.argv[1:] or parts:
        parts[name]()
