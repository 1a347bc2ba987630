"""Simulated examples, given straight to a learning agent. Item n of three has a stream rate of `RATES[n]`."""

import numpy as np

from harness.events import START_MS
from longplay.features.hashing import hash_candidate, hash_features
from longplay.schemas.columns import objects
from longplay.schemas.impressions import CandidateSets
from longplay.schemas.packed import Examples, Progress
from longplay.schemas.results import Counts, ListenTime

HOUR_MS = 3_600_000
RATES = np.array([0.2, 0.3, 0.7])
FEATURES = hash_features({"age": 30.0}) + b"".join(hash_candidate(item, {}) for item in "xyz")


def examples(size, per_hour=2000, seed=0, logging=(1 / 3,) * 3, rate=1.0, mean_s=600.0, metrics=("m",)):
    """The co-cluster of number n is (n % 2, the item) of the grouping "g". `rate` and `mean_s` may be arrays."""
    random, numbers = np.random.default_rng(seed), np.arange(size)
    chosen = random.choice(3, size, p=logging)
    streamed = random.random(size) < RATES[chosen] * rate
    made = Examples.none(0, Progress(0, START_MS + size * HOUR_MS // per_hour, Counts(), ListenTime(None, None)))
    made.time_ms, made.chosen = START_MS + numbers * HOUR_MS // per_hour, chosen
    made.propensity, made.listen_s = np.array(logging)[chosen], streamed * random.exponential(size=size) * mean_s
    made.candidate_sets, made.policy = CandidateSets.of([FEATURES])[np.zeros(size, np.int64)], objects([""] * size)
    made.decision, made.position = np.zeros(size, np.int64), np.full(size, -1)
    made.dropped_candidates = np.zeros(size, np.int64)
    made.rewards = dict.fromkeys(metrics, streamed.astype(float))
    made.cells = {"g": np.column_stack([numbers % 2, chosen])}
    return made


def feed(stage, made, batch=10**9, start=0, stop=None):
    """All that the stage emits."""
    stop = stop or len(made)
    parts = (made.rows(row, min(row + batch, stop)) for row in range(start, stop, batch))
    return [output for part in parts for output in stage.step(part)]
