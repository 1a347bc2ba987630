"""How often a verdict is false on logs that break what it assumes, and how often the checks trouble honest ones.

    python -m benchmarks.assumptions [broken] [honest] [crawler]

The checks were built on seeds below 1,000. These runs use others.
"""

import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

from harness import broken_logs as logs
from harness.events import START_MS
from harness.ramp_worlds import Crowd, ramp

FIRST_SEED = 1000
BROKEN = {
    logs.shelves: [{}, {"slots": 3, "items": 6, "epsilon": 1}],
    logs.assigned_once: [{"users": users} for users in (10, 100, 20_000, 100_000)],
    logs.cached: [{"views": views} for views in (20, 2)],
    logs.losing_rows: [
        *({"lost": lost} for lost in (0.4, 0.2, 0.1, 0.05)),
        {"size": 6000, "lost": 0.2},
        {"loser": 1, "lost": 0.07},
        {"played": False, "lost": 0.07},
        {"rate": 0.1},
        {"rate": 0.1, "lost": 0.15},
        {"rate": 0.02},
    ],
    logs.losing_slots: [{}, {"position": 2}],
    logs.with_farm: [
        *({"share": share} for share in (0.3, 0.03)),
        *({"share": share, "lift": 0} for share in (0.03, 0.005)),
        {"lift": 0, "save_rate": 0.4},
        {"lift": 0, "size": 5000},
        {"users": 100, "goal": logs.STREAMS},
    ],
    logs.turning: [*({"streams": each} for each in (-0.5, -0.15, -0.06)), {"size": 10_000}, {"day": 25}, {"day": 27}],
    logs.propensities_stopping: [{}, {"day": 26}, {"kept": 0.01}, {"size": 4000}],
}


def _broken(world, keys, seed):
    log = world(np.random.default_rng(seed), **keys)
    look = logs.at_the_end(log)
    days = [(int(each.id.rpartition("/")[2]) - START_MS) / logs.DAY_MS for each in look.alerts]  # when they were shown
    return look.verdict.verdict in log.false, min(days, default=np.inf)


def broken(pool, runs=100):
    print(f"{runs} runs of each log of 28 days: a false verdict at its end, an alert, and the median day of that.")
    for world, variants in BROKEN.items():
        for keys in variants:
            seeds = range(FIRST_SEED, FIRST_SEED + runs)
            false, days = np.array(list(pool.map(partial(_broken, world, keys), seeds))).T
            day = f"{np.median(days[days < np.inf]):5.1f}" if (days < np.inf).any() else ""
            print(
                f"    {world.__name__:22}{keys!s:52}{false.mean():6.1%}{np.mean(days < np.inf):8.1%} {day}", flush=True
            )


def _honest(name, seed):
    log = logs.HONEST[name](np.random.default_rng(seed))
    looks = list(logs.watch(log, 28))
    return any(look.verdict.verdict in log.false for look in looks), {each.kind for each in looks[-1].alerts}


def honest(pool, runs=100):
    print(f"{runs} runs of each honest log, looked at every day: a false verdict at any look, and any alert.")
    for name in logs.HONEST:
        false, kinds = zip(*pool.map(partial(_honest, name), range(FIRST_SEED, FIRST_SEED + runs)), strict=True)
        counts = dict(Counter(kind for each in kinds for kind in each))
        print(f"    {name:40}{np.mean(false):6.1%}{np.mean(list(map(bool, kinds))):8.1%}  {counts or ''}", flush=True)


def crawler(pool, runs=50):
    print(f"{runs} ramps of a policy that loses a third of the streams, without and with a crawler in the control.")
    for crowd in Crowd(200_000, 200_000), Crowd(5000, 20_000):
        for share in 0, 0.05:
            run = partial(ramp, crowd=crowd, crawler_share=share, streamed_lift=-1 / 3)
            ramps = list(pool.map(run, range(FIRST_SEED, FIRST_SEED + runs)))
            back = [each.days for each in ramps if each.state == "rolled_back"]
            shares = dict(sorted(Counter(each.highest_share for each in ramps).items()))
            print(
                f"    {crowd.users:,} users, a crawler of {share:.0%}: {len(back)} roll back, at a median of"
                f" {np.median(back):.1f} days. The highest shares: {shares}",
                flush=True,
            )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (broken, honest, crawler)}
    if not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    print("All results are simulated.")
    with ProcessPoolExecutor() as processes:
        for name in sys.argv[1:] or parts:
            parts[name](processes)
