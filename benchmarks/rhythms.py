"""Synthetic series with a daily and a weekly rhythm, given straight to the drift detector.

python -m benchmarks.rhythms
"""

from collections.abc import Callable, Iterable

import numpy as np

from longplay.schemas.columns import Floats
from longplay.shadow.change_points import Change
from longplay.shadow.drift import Series
from longplay.simulation.traffic import START_MS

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
    random, series, found = np.random.default_rng(seed), series or Series(), {}
    start, *rest = ends
    for end in rest:
        size = round(per_hour * (end - start))
        mean = random.binomial(size, rate(start + (end - start) * (np.arange(48) + 0.5) / 48).mean()) / size
        if change := series.add(START_MS + round(end * HOUR_MS), mean, (mean * (1 - mean) / size) ** 0.5):
            found[float(end)] = change
        start = end
    return found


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


def main(runs: int = 10, first_seed: int = 100) -> None:
    print(f"{runs} runs, with a daily swing of 10% each way and weekends 20% lower. The false alarms of all runs in")
    print("5 weeks, the same with halved weekends (after week 1), and the falls that were found (median delay).")
    seeds = range(first_seed, first_seed + runs)
    for block_hours, per_hour in LOADS:
        ends, cells = np.arange(0, 5 * 168 + block_hours, block_hours), []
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
    main()
