"""What a goal's verdicts and its tuning are worth, in simulations whose truth is known.

    python -m benchmarks.goals [errors] [power] [tuning] [calibration]

The constants of the tuner were chosen on the seeds 0 to 15. These runs use others.
"""

import sys
from collections import Counter

import numpy as np

from harness.goal_truth import Case, first_shown
from harness.goal_worlds import satisfaction, tune
from longplay.schemas.summary import LOGGED

IMPRESSIONS = 300_000
DAYS = 28
FIRST_SEED = 100
BASELINES = {
    "a policy, with a bound on the weights": {},
    "a policy, with none": {"min_propensity": None, "is_known_uniform": False},
    "the logged traffic, with a bound": {"baseline": LOGGED},
    "the logged traffic, with none": {"baseline": LOGGED, "min_propensity": None, "is_known_uniform": False},
}


def errors(runs: int = 300) -> None:
    print(f"The share of {runs:,} runs that ever say ship, in 50 looks at {IMPRESSIONS:,} impressions.")
    for name, lifts in {"No more saves, +20% streams": (0, 0.2), "+50% saves, -5.1% streams": (0.5, -0.051)}.items():
        for against, keys in BASELINES.items():
            seeds = range(FIRST_SEED, FIRST_SEED + runs)
            shipped = [first_shown(Case(*lifts, **keys), IMPRESSIONS, 50, seed)[1] < np.inf for seed in seeds]
            print(f"    {name}, against {against}: {np.mean(shipped):.1%}", flush=True)


def power() -> None:
    print("+25% on a goal of 2%, with no loss of streams. Medians, with a look each 10,000 impressions.")
    for against, keys in BASELINES.items():
        runs = 1001 if against == next(iter(BASELINES)) else 101
        seeds = range(FIRST_SEED, FIRST_SEED + runs)
        found, shipped = np.median([first_shown(Case(0.25, 0, **keys), 600_000, 60, seed) for seed in seeds], axis=0)
        print(
            f"    Against {against}, in {runs:,} runs: found after {found:,.0f}, ship after {shipped:,.0f}", flush=True
        )


def tuning(runs: int = 60, impressions: int = 500_000) -> None:
    print(f'blend = "auto" in the world bait: {runs} runs of {impressions:,} impressions, with a guardrail of 5%.')
    found = [tune("bait", impressions, DAYS, FIRST_SEED + run) for run in range(runs)]
    spans = {"The whole run": [each.whole for each in found], "The newest blend": [each.newest for each in found]}
    for name, results in spans.items():
        gain, loss, best = np.array(results).T
        print(
            f"    {name}: {gain.mean():+.1%} saves, which is {gain.mean() / best.mean():.1%} of the best fixed blend's"
            f" {best.mean():+.1%}, for {loss.mean():.1%} of streams. {np.sum(loss <= 0.05)} runs keep the guardrail."
        )
    shipped = np.array([each.shipped_after for each in found])
    print(f"    {np.sum(shipped < np.inf)} runs ship, in the median after {np.median(shipped):,.0f} impressions.")
    verdicts = Counter(each.goal.policies["tuned"].verdict for each in found)
    print(f"    Verdicts at the end: {dict(verdicts)}", flush=True)


def calibration(runs: int = 10) -> None:
    print(f"True satisfaction in the last week of the world music, over the 30 s rule's, in {runs} runs.")
    results = [satisfaction(IMPRESSIONS, DAYS, FIRST_SEED + run) for run in range(runs)]
    for name in "rare", "calibrated":
        lifts = np.array([each[name] / each["baseline"] - 1 for each in results])
        print(f"    {name}: {lifts.mean():+.1%}, from {lifts.min():+.1%} to {lifts.max():+.1%}", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (errors, power, tuning, calibration)}
    if not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    print("All results are simulated.")
    for name in sys.argv[1:] or parts:
        parts[name]()
