"""A lone decision has kernels of its own. It must get, to the last bit, what shadow evaluation works out for it."""

import subprocess
import sys

import numpy as np
import pytest
from msgspec import structs

from longplay.bandit.exploration import EpsilonGreedy, Rule, Softmax
from longplay.bandit.reward_model import Predictions
from longplay.bandit.snapshot import Snapshot
from longplay.features.batch import FeatureBatch
from longplay.features.hashing import hash_candidate
from longplay.serving.asked import Asked
from longplay.serving.choosing import choose
from tests.support.linear_snapshots import impressions, snapshot_of

RULES = [Rule(EpsilonGreedy(0.3)), Rule(EpsilonGreedy(0), 0.13), Rule(EpsilonGreedy(0.5, top=2)), Rule(Softmax())]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("weights", "scale"), [({"a": 3}, 1), ({"c": 1, "a": 0.7, "b": 3}, 1), ({"c": 1}, np.nan)])
def test_alone_or_with_others_it_gets_the_same_choice_and_the_policy_s_probability(rule, weights, scale):
    random = np.random.default_rng(0)
    snapshot, features = snapshot_of(random, rule, weights, scale), impressions(random, 200)
    features.append(b"".join(hash_candidate(str(n), dict.fromkeys("abcd", "x")) for n in range(2000)))
    draws, batch = random.random(len(features)).tolist(), FeatureBatch.of(features)
    asked = [Asked(features=own, draws=[draw]) for own, draw in zip(features, draws, strict=True)]
    alone = [choose(snapshot, [each], b"")[0][0] for each in asked]
    assert [[each] for each in alone] == choose(snapshot, asked, b"")
    places, propensities = map(np.array, zip(*alone, strict=True))
    expected = np.minimum(snapshot.probabilities(Predictions(batch, b""))[batch.first[:-1] + places], 1)
    assert (propensities == np.where(np.diff(batch.first) > 1, expected, 1)).all()


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("slots", [1, 3])
def test_a_rankers_decision_is_the_same_alone_or_with_others_though_scores_tie_or_are_missing(rule, slots):
    random = np.random.default_rng(0)
    snapshot = Snapshot("p", structs.replace(rule, scores="mine"))
    features = b"".join(hash_candidate(str(n), {}) for n in range(5))
    sent = [{"mine": 1.0}, {"mine": 0.98}, {"mine": 1e300}, {"mine": None}, {"other": 2.0}, {}]
    scores = [[sent[n] for n in random.integers(len(sent), size=5)] for _ in range(200)]
    asked = [
        Asked(features=features, draws=random.random(slots).tolist(), slots=slots, scores=own) for own in [*scores, ()]
    ]
    assert [choose(snapshot, [each], b"")[0] for each in asked] == choose(snapshot, asked, b"")


_FIRST_DECISIONS = """
from unittest.mock import Mock
from numba.core import dispatcher
from harness.running import plan_of
from longplay.bandit.exploration import EpsilonGreedy, Rule
from longplay.bandit.hashed import HashedRegressor
from longplay.bandit.reward_model import FrozenModel
from longplay.bandit.snapshot import Snapshot
from longplay.bandit.terms import Inputs
from longplay.features.scaler import Scaler
from longplay.serving import decision_service

decision_service.KafkaThread = decision_service.LiveMoments = Mock()
service = decision_service.DecisionService(plan_of(""))
del dispatcher.Dispatcher.compile
model = FrozenModel(Scaler.empty(), HashedRegressor().freeze(), Inputs(True, None, Scaler.empty(slots=1)))
snapshot = Snapshot("p", Rule(EpsilonGreedy(), 0.01), models={"r": model}, weights={"r": 1.0})
for count in 1, 3:
    asked = [service.read(b'{"user": 1, "slots": 2, "candidates": [{"id": 1}, {"id": 2}]}') for _ in range(count)]
    service.answer(asked)
    decision_service.decide(asked, snapshot, b"")
"""


@pytest.mark.slow
def test_a_server_has_its_kernels_before_it_listens(pytestconfig):
    command = [sys.executable, "-c", _FIRST_DECISIONS]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
