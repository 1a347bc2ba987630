"""What policies' pages truly earn in the simulated world `home`, as a share of what an oracle earns.

    python -m benchmarks.home [--reported] [--seed N] [--only NAME] [--policy TOML] [--keep FILE]

All learn from 14 days of a deterministic ranker's log, and are judged on its second week. Work on a model with the
development seeds, which are the default. The reported seeds are for the manual's figures alone.
"""

import argparse
import json
import sys
import time
import tomllib
from pathlib import Path

import numpy as np

from harness.home_peers import DAY_MS, Trees, Wabbit, rankings
from longplay.config.loading import read_settings
from longplay.config.plan import Plan
from longplay.simulation.home.traffic import SCORE, HomeTraffic
from longplay.simulation.home.trial import ORACLE, Earnings, Trial, is_judged, yardsticks

DEVELOPMENT_SEEDS = [100, 101]
REPORTED_SEEDS = [1, 2, 3, 4, 5]
IMPRESSIONS = 200_000
SPAN_MS = 14 * DAY_MS

OURS = {"ids": "", "base_score": f'base_score = "{SCORE}"'}
PEERS = {"xgboost": Trees, "vowpal_wabbit": Wabbit}


def plan_of(policies: dict[str, str]) -> Plan:
    tables = [f'[policies.{name}]\nreward = "stream_30s"\n{keys}' for name, keys in policies.items()]
    return Plan(read_settings(tomllib.loads("\n".join(['rewards.stream_30s.kind = "threshold"', *tables]))))


def of_yardsticks(seed: int) -> dict[str, float]:
    earnings = Earnings()
    for pages in HomeTraffic(seed).run(IMPRESSIONS, SPAN_MS):
        if is_judged(pages.offers):
            for ranking in yardsticks(pages.offers):
                earnings.add(ranking)
    return earnings.streams_a_page()


def of_peer(name: str, seed: int, **settings) -> float:
    traffic = HomeTraffic(seed)
    earnings = Earnings()
    lag_ms = plan_of({}).schedule.lag_ms
    for ranking in rankings(PEERS[name](traffic.world, **settings), traffic, IMPRESSIONS, SPAN_MS, lag_ms):
        earnings.add(ranking)
    return earnings.streams_a_page()["peer"]


def of_ours(policies: dict[str, str], seed: int) -> dict[str, float]:
    """Returns the streams of the policies, with and without their exploration, and of the yardsticks."""
    earnings = Earnings()
    for step in Trial(plan_of(policies), HomeTraffic(seed), also_exploring=True).run(IMPRESSIONS, SPAN_MS):
        for ranking in step.rankings:
            earnings.add(ranking)
    return earnings.streams_a_page()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reported", action="store_true", help="Run the reported seeds.")
    parser.add_argument("--seed", type=int, action="append", help="Run this seed. It may be repeated.")
    parser.add_argument("--only", choices=[*OURS, *PEERS], action="append", help="It may be repeated.")
    parser.add_argument("--policy", metavar="TOML", action="append", default=[], help="The keys of one more policy.")
    parser.add_argument("--keep", type=Path, metavar="FILE", help="Of the peers' results, which are then run once.")
    args = parser.parse_args()
    seeds = args.seed or (REPORTED_SEEDS if args.reported else DEVELOPMENT_SEEDS)
    names = args.only or [*OURS, *PEERS]
    policies = {name: keys for name, keys in OURS.items() if name in names}
    policies |= {f"policy_{n}": keys for n, keys in enumerate(args.policy, 1)}
    kept = json.loads(args.keep.read_text()) if args.keep and args.keep.exists() else {}
    shares = []
    for seed in seeds:
        streams = of_ours(policies, seed) if policies else of_yardsticks(seed)
        for name in PEERS:
            key = f"{name} {seed}"
            if name in names and key not in kept:
                kept[key] = of_peer(name, seed)
                if args.keep:
                    args.keep.write_text(json.dumps(kept))
            if key in kept:
                streams[name] = kept[key]
        shares.append({name: 100 * each / streams[ORACLE] for name, each in streams.items()})
        print(f"Seed {seed}:", {name: round(share, 2) for name, share in shares[-1].items()}, file=sys.stderr)
    print(f"Simulated: true streams, in % of the oracle's. It took {time.process_time():.0f} s of CPU.")
    print(f"{'seed':24}", *(f"{seed:6}" for seed in seeds), "  mean")
    for name in shares[0]:
        row = [each.get(name, np.nan) for each in shares]
        print(f"{name:24}", *(f"{share:6.1f}" for share in [*row, np.mean(row)]))


if __name__ == "__main__":
    main()
