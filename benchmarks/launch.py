"""What ramps and a backfill do in simulation, and what users' own past gains on real users.

    python -m benchmarks.launch [few_users] [less_past] [no_guardrails] [many_users] [lost_plays] [backfill] [kuairand]

Rollouts were developed on other seeds than these. `kuairand` needs that data set in ../shared/data/kuairand, or in the
folder that the variable KUAIRAND names.
"""

import os
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import polars as pl

from harness.events import START_MS
from harness.first_day import first_day
from harness.ramp_worlds import (
    DAY_MS,
    MARGIN,
    PER_USER_GUARDRAILS,
    SETTINGS,
    Crowd,
    evaluator_of,
    examples_of,
    new_ramp,
    observe,
    ramp,
    with_harm_on_one_platform,
)
from harness.running import plan_of
from longplay.schemas.columns import id_hashes
from longplay.shadow.verdicts.checks.accounts import Accounts
from longplay.state.promotions import in_force

FIRST_SEED = 2000
HISTORY_DAYS = 28
FEW = Crowd(5000, 20_000)
MANY = Crowd(200_000, 200_000)
BETTER = {"saved_lift": 0.2, "streamed_lift": 0.05}
CASES = {
    "better": BETTER,
    "better, but people stay away on 10% of their days": BETTER | {"days_lost": 0.1},
    "better, but people skip 10% of their visits": BETTER | {"visits_lost": 0.1},
    "equal": {},
    "breaks the guardrail by twice its margin": {"saved_lift": 0.2, "streamed_lift": -2 * MARGIN},
    "a third fewer streams": {"streamed_lift": -1 / 3},
}


def ramps(name, crowd, runs, effects, settings=PER_USER_GUARDRAILS, history_days=HISTORY_DAYS):
    """A doubt about the input can only hold a ramp up. So it is watched for where a policy should reach everyone."""
    world = {"settings": settings, "history_days": history_days, "watches_input": effects == BETTER} | effects
    found = [ramp(seed, crowd, **world) for seed in range(FIRST_SEED, FIRST_SEED + runs)]
    ends = []
    for state, count in Counter(each.state for each in found).items():
        days = np.percentile([each.days for each in found if each.state == state], [50, 90])
        ends.append(f"{count} {state} (median {days[0]:.1f} days, 90% within {days[1]:.1f})")
    shares = dict(sorted(Counter(each.highest_share for each in found).items()))
    held = {cause: sum(cause in each.waited_for for each in found) for cause in ("input", "shares")}
    print(f"  {name}, {runs} runs: {', '.join(ends)}. The highest share: {shares}. Held for: {held}", flush=True)


def few_users():
    print(f"Simulated, {FEW}, with {PER_USER_GUARDRAILS}:")
    for (name, effects), runs in zip(CASES.items(), (200, 200, 200, 200, 50, 50), strict=True):
        ramps(name, FEW, runs, effects)


def less_past():
    print(f"Simulated, {FEW}, with {PER_USER_GUARDRAILS}:")
    for days in 7, 0:
        ramps(f"better, with {days} days of past", FEW, 50, BETTER, history_days=days)


def no_guardrails():
    print(f"Simulated, {FEW}, at the default settings:")
    for name, effects in [*list(CASES.items())[:2], ("equal", {})]:
        ramps(name, FEW, 50, effects, settings="")
    ramps("streams fall by just their margin", FEW, 200, {"saved_lift": 0.2, "streamed_lift": -MARGIN}, settings="")


def many_users():
    print(f"Simulated, {MANY}, with {PER_USER_GUARDRAILS}:")
    for name, effects in CASES.items():
        ramps(name, MANY, 10, effects)


def lost_plays():
    """The new policy is better, but earns nothing on one platform, whose stream ends are lost from the day before."""
    for crowd in FEW, MANY:
        print(f"Simulated, {crowd}, at the default settings:")
        for name, lost_days in ("for good", 99), ("for a week", 7):
            lost_ms = START_MS - DAY_MS, START_MS + (lost_days - 1) * DAY_MS
            change = partial(with_harm_on_one_platform, lost_ms=lost_ms)
            found = [ramp(seed, crowd, change=change, days_before=10, **BETTER) for seed in range(20)]
            print(f"  a platform is lost {name}: {dict(Counter((each.state, each.highest_share) for each in found))}")


def backfill():
    rates = np.array([first_day(seed, daily=7000, history_days=HISTORY_DAYS) for seed in range(5)])
    for name, column in zip(("at random", "cold start", "with history"), rates.T, strict=True):
        print(
            f"Streams of 30 s on the first day, {name}: {column.mean():.3f} ({column.min():.3f} to {column.max():.3f})"
        )


def kuairand(salts=300):
    """An A/A test at 50%. The log's first three days are the past, and the arms are compared on the next 71 hours."""
    folder = Path(os.environ.get("KUAIRAND", Path(__file__).parents[2] / "shared/data/kuairand"))
    log = pl.read_csv(folder / "log.csv").sort("time_ms")
    time_ms = log["time_ms"].to_numpy()
    hashes = id_hashes(log["user_id"].cast(str))[:, 0]
    listen_s = log["play_time_ms"].to_numpy() / 1000
    rewards = {"saved": log["is_like"].to_numpy().astype(float), "streamed": (listen_s >= 30).astype(float)}
    ids = np.broadcast_to("an impression", len(log))
    limited, _ = Accounts.empty(list(rewards)).observe(ids, hashes, time_ms, listen_s, rewards)
    start = int(np.searchsorted(time_ms, time_ms[0] + 3 * DAY_MS))
    plan = plan_of(SETTINGS + 'rollout.hold = "71h"')

    lifts = {}
    misses = Counter()
    for salt in range(salts):
        assignment = in_force(new_ramp(f"kuairand-{salt}", 0.5, ramp=False), []).assignment
        examples = examples_of(time_ms, hashes, listen_s, rewards, assignment)
        examples.limited = limited
        for has_past in False, True:
            evaluator = evaluator_of(plan)
            if has_past:
                observe(evaluator, msgspec.structs.replace(examples.rows(0, start), assignments=None))
            alerts = observe(evaluator, examples.rows(start, len(examples))).alerts
            report = evaluator.report()
            misses["an alert", has_past] += bool(alerts)
            for name, found in (report.metrics | report.per_user).items():
                lifts.setdefault((name, has_past), []).append(found.relative)
                misses[name, has_past] += not found.lower <= 0 <= found.upper
    print(f"KuaiRand, {salts} A/A tests, the last with {report.look}. Saves are likes.")
    for name in report.metrics | report.per_user:
        plain, adjusted = np.std(lifts[name, False]), np.std(lifts[name, True])
        print(
            f"  {name}: a standard error of {plain:.2%} with no past and {adjusted:.2%} with it, so"
            f" {1 - (adjusted / plain) ** 2:.0%} less variance. The mean lift is {np.mean(lifts[name, True]):+.2%}, and"
            f" {misses[name, True]} intervals miss 0."
        )
    print(f"  {misses['an alert', True]} raised an alert.")


if __name__ == "__main__":
    parts = {
        part.__name__: part
        for part in (few_users, less_past, no_guardrails, many_users, lost_plays, backfill, kuairand)
    }
    if not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    for name in sys.argv[1:] or parts:
        parts[name]()
