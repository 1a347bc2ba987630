"""A simulated world in which what a user streams depends on the angle between their taste and the item."""

import numpy as np

from harness.events import at, encoded, impression
from longplay.bandit.reward_model import ModelDefinition, ModelState, Predictions, RewardModel
from longplay.features.batch import FeatureBatch
from longplay.validation.events import Validator

USERS = 2000
ITEMS = 2000
CANDIDATES = 10
GENRES = 8
TESTS = 500


def true_values(dimensions, impressions, seed):
    """The chance of a stream under each policy, on fresh visits, after the default model has learned a uniform log.

    A stream's log-odds are -1, plus the genre's appeal, plus the two true vectors' dot product, whose spread is 1.
    The vectors that are sent are the true ones with noise of half their size.
    """
    draw = np.random.default_rng(seed)
    true = [draw.normal(size=(count, dimensions)) for count in (USERS, ITEMS)]
    users, items = ((each + draw.normal(0, 0.5, each.shape)).round(2).tolist() for each in true)
    genres, appeal = draw.integers(GENRES, size=ITEMS), draw.normal(0, 0.5, GENRES)

    def visits(count, candidates):
        who = draw.integers(USERS, size=count)
        what = np.array([draw.choice(ITEMS, candidates, replace=False) for _ in who])
        match = np.einsum("vd,vcd->vc", true[0][who], true[1][what]) / np.sqrt(dimensions)
        return who.tolist(), what.tolist(), 1 / (1 + np.exp(1 - appeal[genres[what]] - match))

    def hashed(who, what, with_vectors):
        def event(user, offered):
            listed = [
                {"id": n, "features": {"genre": str(genres[n]), "taste": items[n] if with_vectors else None}}
                for n in offered
            ]
            context = {"taste": users[user] if with_vectors else None}
            return encoded(impression("i", item=offered[0], context=context, candidates=listed))

        validator = Validator(0)
        return FeatureBatch.of(
            [validator.impression(each, at(0)).candidate_set.features for each in map(event, who, what)]
        )

    (*logged, chances), (*asked, truth) = visits(impressions, 1), visits(TESTS, CANDIDATES)
    rewards, values = (draw.random(impressions) < chances[:, 0]).astype(float), {"uniform": truth.mean()}
    for name, with_vectors in ("without", False), ("with", True):
        model = RewardModel(ModelDefinition("r", "hashed", {}, "impressions"), "p", b"", ModelState())
        model.learn(hashed(*logged, with_vectors), rewards)
        scores = Predictions(hashed(*asked, with_vectors), b"").of(model.freeze()).reshape(truth.shape)
        values[name] = truth[np.arange(TESTS), scores.argmax(axis=1)].mean()
    return values | {"best": truth.max(axis=1).mean()}
