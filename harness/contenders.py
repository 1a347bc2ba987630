"""A policy of ours and one of Vowpal Wabbit's, each serving a simulated world with the same delays."""

import tomllib
from collections import deque
from typing import NamedTuple

import numpy as np
from scipy.stats import zscore
from vowpalwabbit import Workspace

from harness.one_policy import OnePolicy
from longplay.config.loading import read_settings
from longplay.config.plan import Plan
from longplay.features.batch import FeatureBatch
from longplay.features.hashing import hash_candidate, hash_features
from longplay.simulation.traffic import CANDIDATES, START_MS, Traffic

IMPRESSIONS = 40_000
DAYS = 7
STREAM_S = 30


def plan_of(policy: str) -> Plan:
    return Plan(read_settings(tomllib.loads(f'rewards.r.kind = "threshold"\n[policies.p]\nreward = "r"\n{policy}')))


class Ours:
    def __init__(self, settings: str, traffic: Traffic) -> None:
        plan = plan_of(settings)
        # The loop below holds the rewards back, for both sides alike.
        self._policy = OnePolicy(plan.policies["p"], plan.schedule._replace(lag_ms=0))
        self._time_ms = 0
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
    traffic = Traffic(world, seed)
    every_ms, lag_ms = plan_of("").schedule
    learner = side(settings, traffic)
    random = np.random.default_rng([seed, 4])
    span_ms = DAYS * 86_400_000
    time_ms = traffic.times_ms(impressions, span_ms)
    # A slice ends where a snapshot is cut, and where one takes effect.
    edges = np.flatnonzero(np.diff(time_ms // every_ms) | np.diff((time_ms - lag_ms) // every_ms)) + 1
    waiting = deque()
    sums = np.zeros(3)
    for times in np.split(time_ms, edges):
        while waiting and waiting[0][0] <= times[0]:
            learner.learn(*waiting.popleft()[1:])
        visits = traffic.visits(times, (times - START_MS) / span_ms)
        encoded = learner.encode(traffic.contexts(visits), visits.candidates)
        probabilities = learner.probabilities(encoded)
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        chosen = (random.random((len(times), 1)) > probabilities.cumsum(axis=1)[:, :-1]).sum(axis=1)
        rewards = (traffic.listen(visits, chosen)[0] >= STREAM_S).astype(float)
        effective_ms = (times[0] // every_ms + 1) * every_ms + lag_ms
        waiting.append((effective_ms, encoded, chosen, probabilities[np.arange(len(times)), chosen], rewards))
        truth = traffic.world.truth(visits).probability_of_at_least(STREAM_S)
        sums += (probabilities * truth).sum(), truth.mean(axis=1).sum(), truth.max(axis=1).sum()
    return Earned(*(sums / impressions).tolist())
