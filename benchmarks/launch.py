"""What ramps and a backfill do in simulation, at the default settings: `python -m benchmarks.launch`."""

from collections import Counter
from functools import partial

import numpy as np

from harness.events import START_MS
from harness.first_day import first_day
from harness.ramp_worlds import DAY_MS, MARGIN, Crowd, ramp, with_harm_on_one_platform

CROWDS = Crowd(5000, 20_000), Crowd(200_000, 200_000)
CASES = [
    ("equal", 500, {}),
    ("breaks the guardrail by twice its margin", 200, {"saved_lift": 0.2, "streamed_lift": -2 * MARGIN}),
    ("a third fewer streams", 100, {"streamed_lift": -1 / 3}),
    ("better", 100, {"saved_lift": 0.2, "streamed_lift": 0.05}),
]


def ramps(crowd):
    print(f"{crowd.users:,} users, {crowd.daily_impressions:,} impressions a day, 28 days:")
    for name, runs, lifts in CASES:
        found = [ramp(seed, crowd, **lifts) for seed in range(runs)]
        ends = []
        for state, count in Counter(each.state for each in found).items():
            days = np.percentile([each.days for each in found if each.state == state], [50, 90])
            ends.append(f"{count} {state} (median {days[0]:.1f} days, 90% within {days[1]:.1f})")
        shares = sorted(Counter(each.highest_share for each in found).items())
        print(f"  {name}, {runs} runs: {', '.join(ends)}. The highest share: {dict(shares)}")
        print(f"    {sum('input' in each.waited_for for each in found)} waited for the input", flush=True)


def ramps_with_lost_plays(crowd):
    """The new policy is better, but earns nothing on one platform, whose stream ends are lost from the day before."""
    for name, lost_days in ("for good", 99), ("for a week", 7):
        lost_ms = START_MS - DAY_MS, START_MS + (lost_days - 1) * DAY_MS
        change = partial(with_harm_on_one_platform, lost_ms=lost_ms)
        found = [ramp(seed, crowd, change=change, days_before=10, **CASES[-1][2]) for seed in range(20)]
        print(f"  a platform is lost {name}: {dict(Counter((each.state, each.highest_share) for each in found))}")


if __name__ == "__main__":
    for crowd in CROWDS:
        ramps(crowd)
        ramps_with_lost_plays(crowd)
    rates = np.array([first_day(seed, daily=7000, history_days=28) for seed in range(5)])
    for name, column in zip(("at random", "cold start", "with history"), rates.T, strict=True):
        print(
            f"Streams of 30 s on the first day, {name}: {column.mean():.3f} ({column.min():.3f} to {column.max():.3f})"
        )
