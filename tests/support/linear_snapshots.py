"""Snapshots with random linear models, and candidates of which some tie."""

import numpy as np

from longplay.bandit.reward_model import FrozenModel
from longplay.bandit.scorers import LinearScorer
from longplay.bandit.snapshot import Snapshot
from longplay.bandit.terms import TERMS, Inputs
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
    inputs = Inputs(history=True, base_score=None, score_scaler=Scaler.empty(slots=1), position=1)
    models = {}
    for n, name in enumerate("cab"):
        crosses, main_effects = (scale * random.normal(size=(2, 64))).astype(np.float32)
        scorer = LinearScorer(crosses, 0.1, n > 0, main_effects, random.normal(size=TERMS))
        models[name] = FrozenModel(scaler, scorer, inputs)
    return Snapshot("p", rule, models=models, weights=weights)
