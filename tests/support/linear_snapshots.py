"""Snapshots with random linear models, and candidates of which some tie."""

import numpy as np

from longplay.bandit.reward_model import FrozenModel
from longplay.bandit.scorers import LinearScorer
from longplay.bandit.snapshot import Snapshot
from longplay.features.batch import FeatureBatch
from longplay.features.hashing import hash_candidate, hash_features
from longplay.features.scaler import Scaler


def impressions(random, count):
    def candidates():
        own = [hash_candidate(str(n), {"n": random.normal(), "tag": str(n % 3)}) for n in range(random.integers(1, 9))]
        return b"".join(own + own[: random.integers(3)])

    return [hash_features({"age": random.normal(), "plan": "free"}) + candidates() for _ in range(count)]


def snapshot_of(random, rule, weights, scale=1.0):
    (scaler := Scaler.empty()).learn_and_scale(FeatureBatch.of(impressions(random, 50)))
    scorers = [LinearScorer((scale * random.normal(size=64)).astype(np.float32), 0.1, n > 0) for n in range(3)]
    models = {name: FrozenModel(scaler, scorer) for name, scorer in zip("cab", scorers, strict=True)}
    return Snapshot("p", rule, models=models, weights=weights)
