"""The arithmetic of a study."""

import itertools

import numpy as np
import pytest
from msgspec import structs
from pytest import approx
from scipy import stats
from sklearn.feature_extraction import DictVectorizer

from longplay.features.batch import FeatureBatch
from longplay.features.hashing import hash_candidate, hash_features
from longplay.schemas.columns import objects
from longplay.schemas.lists import WordLists
from longplay.schemas.study import BASELINE
from longplay.studies.bootstrap import Bootstrap
from longplay.studies.counterfactual import Counterfactual
from longplay.studies.intervals import Level
from longplay.studies.matrix import Vocabulary
from longplay.studies.ranking import Ranking
from longplay.studies.sample import Sample
from longplay.studies.winner import verdict


def ranked(users, scores, metric):
    bootstrap = Bootstrap(np.array(users))
    draws = Ranking(bootstrap.users, bootstrap.users, np.array(scores, float)).measures(
        np.array(metric, float), bootstrap
    )
    return {key: each[0] for key, each in draws.items()}


def counterfactual_of(users, probabilities, propensities, metric):
    none = np.zeros(len(users), np.int64)
    required = [field.name for field in structs.fields(Sample) if field.required]
    part = Sample(**dict.fromkeys(required, none) | {"propensity": propensities, "candidates": none + 3})
    return Counterfactual(part, users, [probabilities], {"m": metric})


def test_precision_recall_and_f1_worked_by_hand():
    # The first user's hits are in places 1, 5 and 6, the second's in place 2. The third has none, the fourth no choice.
    users, scores = [7] * 6 + [8, 8, 9, 9, 10], [6, 5, 4, 3, 2, 1, 1, 2, 1, 2, 1]
    assert ranked(users, scores, [1, 0, 0, 0, 1, 1, 1, 0, 0, 0, 1]) == approx(
        {
            "precision_at_1": 1 / 3,
            "recall_at_1": 1 / 6,
            "f1_at_1": 2 / 9,
            "precision_at_5": (2 / 5 + 1 / 2) / 3,
            "recall_at_5": (2 / 3 + 1) / 2,
            "f1_at_5": 15 / 34,
        }
    )


def test_tied_scores_give_the_mean_over_all_their_orders():
    scores, metric = np.array([1, 3, 1, 3, 1, 1]), np.array([1, 0.5, 0, 0, 0.2, 0])
    tops = [metric[np.lexsort((order, -scores))] for order in itertools.permutations(range(6))]
    found = ranked([0] * 6, scores, metric)
    assert [found[f"precision_at_{k}"] for k in (1, 5)] == approx([np.mean([top[:k] for top in tops]) for k in (1, 5)])


@pytest.mark.parametrize("users", [300, 5000])
def test_the_interval_is_scipys_paired_bootstrap_over_users_however_many_rows_each_has(users):
    random = np.random.default_rng(0)
    baseline = random.random(users)
    other, owners = baseline * random.uniform(0.5, 2, users), np.repeat(np.arange(users), 4)
    bootstrap = Bootstrap(owners)
    found = Level.over(1).measure(
        *(bootstrap.ratio(owners, each[owners], np.ones(len(owners))) for each in (other, baseline))
    )

    def lift(above, below, axis):
        return above.mean(axis) / below.mean(axis) - 1

    peer = stats.bootstrap((other, baseline), lift, paired=True, method="percentile", n_resamples=1000, rng=1)
    assert found.lift == approx(lift(other, baseline, 0))
    assert (found.lower, found.upper) == approx(peer.confidence_interval, abs=0.3 * peer.standard_error)


@pytest.mark.parametrize("logging", [[1 / 3] * 3, [0.7, 0.2, 0.1]])
def test_replay_and_snips_find_the_true_value_on_a_uniform_and_on_a_biased_log(logging):
    random, size = np.random.default_rng(0), 100_000
    policy, rates, logging = np.array([0.1, 0.3, 0.6]), np.array([0.1, 0.5, 0.9]), np.array(logging)
    items, users = random.choice(3, size, p=logging), np.arange(size) % 100
    counterfactual = counterfactual_of(users, policy[items], logging[items], 1.0 * (random.random(size) < rates[items]))
    for estimator in counterfactual.replay, counterfactual.snips:
        assert estimator("m", Bootstrap(users))[0] == approx(policy @ rates, abs=0.012)
    evidence = counterfactual.evidence()
    assert (evidence.replayed, evidence.ess) == approx(
        (size * logging.min(), size / sum(policy**2 / logging)), rel=0.03
    )
    assert evidence.reason is None


@pytest.mark.parametrize(
    ("probabilities", "propensities", "words"),
    [
        ([0.2] * 999, [1.0] * 999, "mean weight"),
        ([0.5] * 999, [1e-4] + [0.5] * 998, "effective"),
        ([0.0], [0.5], "never have shown"),
    ],
)
def test_a_deterministic_logger_or_one_huge_weight_gives_a_reason(probabilities, propensities, words):
    users = np.arange(len(probabilities))
    assert (
        words
        in counterfactual_of(users, np.array(probabilities), np.array(propensities), 0.0 * users).evidence().reason
    )


def test_thirteen_equal_models_seldom_give_a_winner_and_a_better_one_is_named():
    random, users = np.random.default_rng(0), np.arange(200)
    bootstrap, labels = Bootstrap(users), {name: name for name in [BASELINE, *"abcdefghijklm"]}

    def winner(**rates):
        hits = {name: 1.0 * (random.random(200) < rates.get(name, 0.4)) for name in labels}
        draws = {name: bootstrap.ratio(users, each, np.ones(200)) for name, each in hits.items()}
        found = {name: {"m": {"precision_at_1": each}} for name, each in draws.items()}
        return verdict("m", "precision_at_1", found, labels, Level.over(13), lambda model, claim: None).winner

    assert sum(winner() is not None for _ in range(100)) <= 5
    assert winner(c=0.65, d=0.85, e=0.1) == "d"


def test_the_matrix_is_scikit_learns_of_the_same_features_in_another_order():
    context, items = {"size": 2.0, "device": "tv"}, {"a": {"size": 7.0, "genre": "jazz"}, "b": {"size": 0.0}}
    hashed = {item: hash_candidate(item, features) for item, features in items.items()}
    vocabulary = Vocabulary(WordLists.of([hash_features(context) + each for each in hashed.values()]), np.full(2, -1))
    candidate_sets = [
        hash_features(context) + hashed["a"] + hashed["b"],
        hashed["a"] + hash_candidate("new", {"x": "y"}),
    ]
    found = vocabulary.candidates(FeatureBatch.of(objects(candidate_sets)))

    a, b = ({"item": item} | {f"item.{name}": value for name, value in items[item].items()} for item in "ab")
    peer = DictVectorizer().fit_transform([context | a, context | b, a, {}])
    assert sorted(found.toarray().T.tolist()) == sorted(peer.toarray().T.tolist())
    assert found.nnz == peer.nnz  # a 0 is stored, since XGBoost takes what is not for missing
