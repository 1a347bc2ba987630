"""What our policies earn beside Vowpal Wabbit's, when each serves the same simulated worlds with the same delays.

    python -m benchmarks.earned [--keep FILE]

Both sides see the same visits and features, and learn from their own choices alone, on the schedule of
the default settings. Each contender tries as many settings on the tuning seeds, and its best one is
then run on other seeds.
"""

import argparse
import json
import tomllib
from collections import deque
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.stats import t as student
from scipy.stats import zscore
from vowpalwabbit import Workspace

from longplay.bandit.policy import Policy
from longplay.config.loading import read_settings
from longplay.config.plan import Plan
from longplay.features.hashing import FeatureBatch, hash_candidate, hash_features
from longplay.simulation.traffic import CANDIDATES, START_MS, Traffic
from longplay.simulation.worlds import WORLDS

IMPRESSIONS, DAYS, STREAM_S = 40_000, 7, 30
TUNING_SEEDS, SEEDS = [100], range(5)


def plan_of(policy: str) -> Plan:
    return Plan(read_settings(tomllib.loads(f'rewards.r.kind = "threshold"\n[policies.p]\nreward = "r"\n{policy}')))


class Ours:
    def __init__(self, settings: str, traffic: Traffic) -> None:
        plan = plan_of(settings)
        # The loop below holds the rewards back, for both sides alike.
        self._policy, self._time_ms = Policy("p", plan.policies["p"], plan.schedule._replace(lag_ms=0), b""), 0
        self._items = list(map(hash_candidate, traffic.playlists, traffic.features))

    def encode(self, contexts, offered):
        rows = zip(contexts, offered.tolist(), strict=True)
        return FeatureBatch.of([hash_features(each) + b"".join(self._items[n] for n in row) for each, row in rows])

    def probabilities(self, batch):
        return self._policy.probabilities(batch).reshape(-1, CANDIDATES)

    def learn(self, batch, chosen, propensities, rewards):
        self._policy.learn(batch.only(chosen), rewards, self._time_ms)
        self._time_ms = self._policy.advance(self._time_ms)
        self._policy.advance(self._time_ms)


class Wabbit:
    def __init__(self, settings: str, traffic: Traffic) -> None:
        self._workspace = Workspace(f"--cb_explore_adf -q ca --quiet {settings}")
        tracks = zscore([features["tracks"] for features in traffic.features])  # as our scaler does for us
        self._items = [
            f"|a id={id} genre={features['genre']} tracks:{count:.4f}"
            for id, features, count in zip(traffic.playlists, traffic.features, tracks, strict=True)
        ]

    def encode(self, contexts, offered):
        return [
            [f"shared |c listener={each['listener'].replace(' ', '_')} daypart={each['daypart']}"]
            + [self._items[n] for n in row]
            for each, row in zip(contexts, offered.tolist(), strict=True)
        ]

    def probabilities(self, examples):
        return np.array([self._run(self._workspace.predict_multi, lines) for lines in examples])

    def learn(self, examples, chosen, propensities, rewards):
        for lines, place, propensity, reward in zip(examples, chosen, propensities, rewards, strict=True):
            lines[1 + place] = f"0:{-reward}:{propensity} {lines[1 + place]}"
            self._run(self._workspace.learn_multi, lines)

    def _run(self, step, lines):
        """As `predict` and `learn` do it, less a Python object for each line, which doubles the time."""
        examples = self._workspace._parse("\n".join(lines))
        step(examples)
        probabilities = examples[0].get_action_scores()
        self._workspace._finish_example_multi_ex(examples)
        return probabilities


class Earned(NamedTuple):
    """The true probability of a 30-second stream, on average over all impressions."""

    policy: float
    uniform: float
    oracle: float
    """Of always showing the best candidate, which takes knowledge that no feature gives."""


def play(side: type[Ours | Wabbit], settings: str, world: str, seed: int, impressions: int = IMPRESSIONS) -> Earned:
    traffic, (every_ms, lag_ms) = Traffic(world, seed), plan_of("").schedule
    learner, random, span_ms = side(settings, traffic), np.random.default_rng([seed, 4]), DAYS * 86_400_000
    time_ms = traffic.times_ms(impressions, span_ms)
    # A slice ends where a snapshot is cut, and where one takes effect.
    edges = np.flatnonzero(np.diff(time_ms // every_ms) | np.diff((time_ms - lag_ms) // every_ms)) + 1
    waiting, sums = deque(), np.zeros(3)
    for times in np.split(time_ms, edges):
        while waiting and waiting[0][0] <= times[0]:
            learner.learn(*waiting.popleft()[1:])
        visits = traffic.visits(times, (times - START_MS) / span_ms)
        encoded = learner.encode(traffic.contexts(visits), visits.offered)
        probabilities = learner.probabilities(encoded)
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        chosen = (random.random((len(times), 1)) > probabilities.cumsum(axis=1)[:, :-1]).sum(axis=1)
        rewards = (traffic.listen(visits, chosen)[0] >= STREAM_S).astype(float)
        effective_ms = (times[0] // every_ms + 1) * every_ms + lag_ms
        waiting.append((effective_ms, encoded, chosen, probabilities[np.arange(len(times)), chosen], rewards))
        truth = traffic.world.truth(visits).probability_of_at_least(STREAM_S)
        sums += (probabilities * truth).sum(), truth.mean(axis=1).sum(), truth.max(axis=1).sum()
    return Earned(*(sums / impressions).tolist())


_RATES, _EPSILONS = (0.05, 0.15, 0.5, 1.5, 5), (0.01, 0.02, 0.05, 0.1, 0.2)
_GAMMAS = 100, 300, 1000, 3000, 10_000
OURS_GREEDY, WABBIT_GREEDY = "longplay, ε-greedy", "Vowpal Wabbit, ε-greedy"
OURS_SQUARE, WABBIT_SQUARE = "longplay, SquareCB", "Vowpal Wabbit, SquareCB"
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
        self._file, self._played = file, json.loads(file.read_text()) if file and file.exists() else {}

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
    runs, earned = Runs(parser.parse_args().keep), {}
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
