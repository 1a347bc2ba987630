import numpy as np
import pytest

from longplay.bandit.exploration import EpsilonGreedy, Rule, SquareCB
from longplay.bandit.reward_model import Predictions
from longplay.features.batch import FeatureBatch
from longplay.shadow.tuning.doubly_robust import LoggedChoices, earned, earned_by_blends
from tests.support.linear_snapshots import impressions, snapshot_of


def test_a_hand_worked_impression():
    logged = LoggedChoices(np.array([0, 2]), np.array([1]), np.array([0.5]), np.array([[1.0]]), np.array([[0.5, 0.25]]))
    assert earned(np.array([0.75, 0.25]), logged) == [[0.25 / 0.5 * (1 - 0.25) + 0.75 * 0.5 + 0.25 * 0.25]]


@pytest.mark.parametrize("rule", [Rule(EpsilonGreedy(0.3)), Rule(EpsilonGreedy(0.1), 0.13), Rule(SquareCB())])
@pytest.mark.parametrize("scale", [1, np.nan])
def test_many_blends_at_once_earn_what_each_does_alone_to_the_last_bit(rule, scale):
    random = np.random.default_rng(0)
    snapshot, batch = snapshot_of(random, rule, {}, scale), FeatureBatch.of(impressions(random, 100))
    names = [random.permutation(list("abc"))[: random.integers(1, 4)].tolist() for _ in range(40)]
    blends, predictions = [{name: random.random() for name in own} for own in names], Predictions(batch, b"")
    shown = batch.first[:-1] + random.integers(np.diff(batch.first))
    logged = LoggedChoices(
        batch.first, shown, random.random(100), *(random.random((2, n)) for n in (100, len(batch.start)))
    )
    alone = [earned(snapshot.with_weights(blend).probabilities(predictions), logged) for blend in blends]
    assert np.array_equal(list(earned_by_blends(snapshot, blends, predictions, logged)), alone)
