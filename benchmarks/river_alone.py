"""River's own time on the dicts that a policy's model gets. Making the dicts is not counted."""

from typing import NamedTuple

from river import compose, linear_model, preprocessing

from benchmarks import job
from benchmarks.measure import check, cpu_s
from longplay.bandit.scorers import river_features
from longplay.features.batch import FeatureBatch
from longplay.features.hashing import hash_candidate, hash_features
from longplay.features.scaler import Scaler

_BITS = 18


class PeerCost(NamedTuple):
    """A peer's CPU seconds."""

    impression_s: float
    """For each impression that is taken in."""
    scoring_s: float = 0.0
    """For each decision, and for each impression whose candidates are scored."""


def on_named_features(plays):
    """River's own steps standardise the numbers and encode the text."""

    def dicts(impression):
        shared = {f"user.{name}": value for name, value in impression["context"].items()}
        return [
            shared | {"item": item["id"]} | {f"item.{name}": value for name, value in item["features"].items()}
            for item in impression["candidates"]
        ]

    numbers = compose.SelectType(float) | preprocessing.StandardScaler()
    text = compose.SelectType(str) | preprocessing.OneHotEncoder(drop_zeros=True)
    return _cost(numbers + text | linear_model.LogisticRegression(), plays, [dicts(play.impression) for play in plays])


def on_hashed_features(plays):
    def hashed(impression):
        candidates = (hash_candidate(item["id"], item["features"]) for item in impression["candidates"])
        return hash_features(impression["context"]) + b"".join(candidates)

    batch = Scaler.empty().learn_and_scale(FeatureBatch.of([hashed(play.impression) for play in plays]))
    dicts = [
        [river_features(batch, row, candidate, _BITS) for candidate in range(batch.first[row], batch.first[row + 1])]
        for row in range(len(plays))
    ]
    return _cost(linear_model.LogisticRegression(), plays, dicts)


def _cost(model, plays, dicts):
    """`dicts` has a list for each play, with one for each candidate."""
    examples = []
    for (impression, ms_played), own in zip(plays, dicts, strict=True):
        shown = [item["id"] for item in impression["candidates"]].index(impression["item"])
        examples.append((own[shown], ms_played > 600_000))
    learning_s = cpu_s(lambda: [model.learn_one(x, y) for x, y in examples])
    scores = []
    scoring_s = cpu_s(scores.extend, (model.predict_proba_one(x)[True] for own in dicts for x in own))
    check(len(set(scores)) > job.CANDIDATES * len(plays) / 2, "River has learned nothing.")
    return PeerCost(impression_s=learning_s / len(plays), scoring_s=scoring_s / len(plays))
