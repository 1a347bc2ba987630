"""What our policies earn beside Vowpal Wabbit's, when each serves the same simulated worlds with the same delays.

    python -m benchmarks.earned [--keep FILE]

Both sides see the same visits and features, and learn from their own choices alone, on the schedule of
the default settings. Each contender tries as many settings on the tuning seeds, and its best one is
then run on other seeds.
"""

import argparse
import json
from importlib.metadata import version
from itertools import product
from pathlib import Path

import numpy as np
from scipy.stats import t as student

from harness.contenders import DAYS, IMPRESSIONS, Ours, Wabbit, play

WORLDS = ("music", "flat", "drift")
TUNING_SEEDS = [100]
SEEDS = range(5)


_RATES = (0.05, 0.15, 0.5, 1.5, 5)
_EPSILONS = (0.01, 0.02, 0.05, 0.1, 0.2)
_GAMMAS = 100, 300, 1000, 3000, 10_000
OURS_GREEDY = "longplay, ε-greedy"
WABBIT_GREEDY = "Vowpal Wabbit, ε-greedy"
OURS_SQUARE = "longplay, SquareCB"
WABBIT_SQUARE = "Vowpal Wabbit, SquareCB"
CONTENDERS = {
    OURS_GREEDY: (Ours, "", "epsilon = {}\nparams.learning_rate = {}", _EPSILONS),
    OURS_SQUARE: (Ours, 'explore = "squarecb"\n', "gamma = {}\nparams.learning_rate = {}", _GAMMAS),
    WABBIT_GREEDY: (Wabbit, "", "--epsilon {} -l {}", _EPSILONS),
    WABBIT_SQUARE: (Wabbit, "--squarecb ", "--gamma_scale {} -l {}", (1, 3, 10, 30, 100)),
}
"""The side, its untuned settings, and what is tuned: five amounts of exploration by five learning rates."""


class Runs:
    """Each is played once. With a file to keep them in, an interrupted benchmark goes on where it stopped."""

    def __init__(self, file: Path | None) -> None:
        self._file = file
        self._played = json.loads(file.read_text()) if file and file.exists() else {}

    def of(self, side: type[Ours | Wabbit], settings: str, seeds) -> np.ndarray:
        """By field of `Earned`, world and seed."""
        return np.array([[self._one(side, settings, w, seed) for seed in seeds] for w in WORLDS]).transpose(2, 0, 1)

    def _one(self, side, *arguments):
        if (key := repr((side.__name__, *arguments))) not in self._played:
            self._played[key] = play(side, *arguments)
            if self._file:
                self._file.write_text(json.dumps(self._played))
        return self._played[key]


def row(title: str, values: np.ndarray, sign: str = "") -> None:
    """Each world's mean over the seeds, with its 95% interval."""
    reach = student.ppf(0.975, len(SEEDS) - 1) * values.std(axis=1, ddof=1) / len(SEEDS) ** 0.5
    cells = [f"{mean:{sign}.4f} ± {each:.4f}" for mean, each in zip(values.mean(axis=1), reach, strict=True)]
    print(f"{title:36}", *(f"{cell:>17}" for cell in cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, metavar="FILE", help="Of finished runs. Delete it when the code changes.")
    runs = Runs(parser.parse_args().keep)
    earned = {}
    print(f"Simulated: {IMPRESSIONS:,} impressions in {DAYS} days. Vowpal Wabbit {version('vowpalwabbit')}.")
    for name, (side, untuned, form, amounts) in CONTENDERS.items():
        tried = [untuned + form.format(*each) for each in product(amounts, _RATES)]
        best = max(tried, key=lambda settings: runs.of(side, settings, TUNING_SEEDS)[0].mean())
        print(f"{name}: the best of {len(tried)} is {', '.join(best.splitlines())}", flush=True)
        earned[name, "untuned"], uniform, oracle = runs.of(side, untuned, SEEDS)
        earned[name, "tuned"] = runs.of(side, best, SEEDS)[0]
    print(f"\n{'30-second streams an impression':36}", *(f"{world:>17}" for world in WORLDS))
    row("uniform", uniform)
    for (name, tuning), values in earned.items():
        row(f"{name}, {tuning}", values)
    row("the best candidate", oracle)
    for tuning in "untuned", "tuned":
        print(f"\nOurs less Vowpal Wabbit's, seed by seed, {tuning}")
        row("ε-greedy less ε-greedy", earned[OURS_GREEDY, tuning] - earned[WABBIT_GREEDY, tuning], "+")
        row("ε-greedy less SquareCB", earned[OURS_GREEDY, tuning] - earned[WABBIT_SQUARE, tuning], "+")
        row("SquareCB less SquareCB", earned[OURS_SQUARE, tuning] - earned[WABBIT_SQUARE, tuning], "+")


if __name__ == "__main__":
    main()
