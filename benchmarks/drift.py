"""The delays and false alarms of the drift alerts, in simulation.

python -m benchmarks.drift [drift] [stationary] [rhythms]
"""

import sys
from collections import Counter

import numpy as np

from harness.drift import DRIFT_KINDS, SATURDAY, changed, changes, drift_alerts, rhythm


def drift(impressions: int = 200_000, days: int = 28) -> None:
    print(f"The drift world, {impressions:,} impressions in {days} days. Tastes change after {days / 2:g} days.")
    for seed in range(30, 35):
        alerts = [(hours - 12 * days, alert.kind) for hours, alert in drift_alerts("drift", impressions, days, seed)]
        first = {kind: hours for hours, kind in reversed(alerts) if hours > 0}
        before = Counter(kind for hours, kind in alerts if hours <= 0)
        delays = ", ".join(f"{kind} after {first[kind]:g} h" for kind in DRIFT_KINDS if kind in first)
        print(f"    seed {seed}: {delays or 'MISSED'}. Before the change: {dict(before) or 'no alert'}", flush=True)


STATIONARY = [
    ("music", 1_000_000, 28, "1h"),
    ("music", 250_000, 7, "1h"),
    ("music", 250_000, 7, "15m"),
    ("flat", 250_000, 7, "1h"),
    ("music", 50_000, 14, "1h"),
    ("music", 250_000, 7, "12h"),
]
"""The world, impressions, days and period of each run. Each has a seed of its own."""


def stationary() -> None:
    for seed, (world, impressions, days, period) in enumerate(STATIONARY, 40):
        alerts = list(drift_alerts(world, impressions, days, seed, period))
        print(f"{world}, {impressions:,} impressions in {days} days, period {period}: {len(alerts)} alerts", flush=True)
        for hours, alert in alerts:
            print(f"    hour {hours:g}: {alert.message.split('. ')[0]}", flush=True)


LOADS = (0.25, 100_000), (1, 100_000), (1, 1500), (4, 300), (12, 1500), (24, 1500)
"""The hours of a block, and the impressions of an hour."""
FALLS = {
    "halved, days 3 to 7": (0.5, 48, 168),
    "-20%, week 2": (0.8, 180, 336),
    "-20%, week 4": (0.8, 504, 672),
    "-20%, weekend 4": (0.8, SATURDAY + 504, SATURDAY + 540),
}
"""Each has a factor, and the first and last hour at which it may begin."""


def delay(factor: float, start: float, block_hours: float, per_hour: float, seed: int) -> float | None:
    """The hours until a lasting fall is found, if that takes at most four days."""
    found = changes(changed(rhythm(), factor, start), np.arange(0, start + 97, block_hours), per_hour, seed)
    return min((hour - start for hour, it in found.items() if hour > start and it.after < it.before), default=None)


def rhythms(runs: int = 10, first_seed: int = 100) -> None:
    print(f"{runs} runs, with a daily swing of 10% each way and weekends 20% lower. The false alarms of all runs in")
    print("5 weeks, the same with halved weekends (after week 1), and the falls that were found (median delay).")
    seeds = range(first_seed, first_seed + runs)
    for block_hours, per_hour in LOADS:
        ends = np.arange(0, 5 * 168 + block_hours, block_hours)
        cells = []
        for weekend, since in (0.8, 0), (0.5, 168):
            found = [changes(rhythm(weekend=weekend), ends, per_hour, seed) for seed in seeds]
            cells.append(str(sum(hour > since for each in found for hour in each)))
        for name, (factor, first, last) in FALLS.items():
            starts = np.linspace(first, last, runs, endpoint=False).round().tolist()
            tried = [delay(factor, at, block_hours, per_hour, seed) for at, seed in zip(starts, seeds, strict=True)]
            delays = [hours for hours in tried if hours]
            cells.append(f"{name}: {len(delays)}" + (f" ({np.median(delays):g} h)" if delays else ""))
        print(f"blocks of {block_hours:g} h, {per_hour:,} impressions an hour | {' | '.join(cells)}", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (drift, stationary, rhythms)}
    if not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    for name in sys.argv[1:] or parts:
        parts[name]()
