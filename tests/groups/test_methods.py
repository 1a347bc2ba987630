"""The methods of grouping, and the choice of how many clusters."""

import numpy as np
import pytest
from pytest import approx
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

from longplay.groups.clusters import Clusters, Streams
from longplay.groups.feature_values import cluster_values
from longplay.groups.levels import bands, effects
from longplay.groups.methods import METHODS, ByFeature, InformationTheoretic, Levels
from longplay.schemas.labels import FeatureValue

NEEDED = {"feature": {"user_feature": "a", "item_feature": "b"}}


def planted(mean_s, seed=0, size=48_000, users=120, items=100):
    """User `n` is of kind `n % rows`, and item `n` of kind `n % columns`."""
    random, mean_s = np.random.default_rng(seed), np.array(mean_s, float)
    user, item = random.integers(0, users, size), random.integers(0, items, size)
    return Streams.of(user, item, random.exponential(mean_s[user % mean_s.shape[0], item % mean_s.shape[1]]))


def keys(*values):
    return np.array([FeatureValue.of(value).key for value in values])


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("counts", [(1, 1), (1, 3), (64, 2), ("auto", 2), ("auto", "auto")])
@pytest.mark.parametrize("listen_s", [[5.0], [60.0] * 200, [1e-6, 1e5, 30, 30] * 50])
def test_every_method_labels_everyone_within_its_shape_and_does_so_again(name, counts, listen_s):
    method, numbers = METHODS[name](*counts, **NEEDED.get(name, {})), np.arange(len(listen_s))
    streams = Streams.of(numbers % 7, numbers % 5, np.array(listen_s))
    first = method(streams, None)
    for clusters, again, side, most in zip(first, method(streams, first), streams[3:], method.shape, strict=True):
        assert set(clusters.of(side)) <= set(range(clusters.count))
        assert clusters.count <= most
        assert adjusted_rand_score(clusters.labels, again.labels) == 1


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("kind", "mean_s"),
    [
        (InformationTheoretic, [[2400, 200, 900, 300], [400, 1500, 500, 300], [1200, 300, 1800, 1500]]),
        (InformationTheoretic, 200 + 1500 * np.eye(5)),
        (Levels, np.outer([1, 3, 9], [20, 50, 120, 300, 750])),
        (Levels, [[100], [300]]),
    ],
)
def test_auto_recovers_the_planted_counts_and_members(kind, mean_s, seed):
    found = kind("auto", "auto")(planted(mean_s, seed), None)
    assert (found[0].count, found[1].count) == np.shape(mean_s)
    for clusters in found:
        assert adjusted_rand_score(clusters.members % clusters.count, clusters.labels) > 0.95


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("name", METHODS)
def test_auto_chooses_one_by_one_on_noise(name, seed):
    users, items = METHODS[name]("auto", "auto", **NEEDED.get(name, {}))(planted([[600]], seed, size=4000), None)
    assert (users.count, items.count) == (1, 1)


def test_newcomers_who_listen_longer_are_no_reason_for_more_clusters():
    streams = planted([[600]], size=4000)
    new = (np.arange(4000) >= 3000) & (streams.users % 2 == 0)
    streams = Streams.of(streams.users + 1000 * new, streams.items, streams.listen_s * (1 + 9 * new))
    assert [side.count for side in InformationTheoretic("auto", "auto")(streams, None)] == [1, 1]


def test_the_effects_are_those_of_ridge_regression_with_the_true_variances():
    random = np.random.default_rng(0)
    users, items = np.arange(6000) % 600, random.integers(0, 300, 6000)
    log_s = 8 + random.normal(0, 0.3, 600)[users] + random.normal(0, 0.6, 300)[items] + random.normal(0, 1, 6000)
    design = np.column_stack([np.eye(600)[users], np.eye(300)[items], np.ones(6000)])
    penalty = np.diag([0.3**-2] * 600 + [0.6**-2] * 300 + [0])
    exact = np.linalg.solve(design.T @ design + penalty, design.T @ log_s)[:-1]
    assert np.concatenate(effects(Streams.of(users, items, np.expm1(log_s)))) == approx(exact, abs=0.08)


def test_bands_are_scikit_learns_k_means_from_the_same_start():
    random = np.random.default_rng(0)
    values, weights = random.lognormal(size=300), random.integers(1, 9, 300)
    found = bands(values, weights, 4)
    centres = np.bincount(found, values * weights) / np.bincount(found, weights)
    assert centres.tolist() == sorted(centres)
    assert KMeans(4, init=centres[:, None]).fit(values[:, None], sample_weight=weights).labels_.tolist() == list(found)


def test_numbers_keep_their_order_and_a_category_is_the_same_however_it_is_written():
    assert np.all(np.diff(keys(-1e300, -2, -1e-9, 0, 1e-300, 0.5, 7, 1e300)) > 0)
    assert (
        keys(7, -0.0, True, "a", ["b", "a", "a"], []).tolist() == keys(7.0, 0, "true", ["a"], ["a", "b"], None).tolist()
    )
    assert len(set(keys("7", 7, "a", "b", ["a", "b"], None))) == 6


def test_numbers_fall_into_ranges_of_equal_shares_new_ones_included():
    clusters = cluster_values(keys("n/a", None, *range(1, 101)), np.ones(102, int), 4)
    assert clusters.of(keys(-5, 25, 26, 50, 60.5, 76, 1e9, None, "n/a")).tolist() == [0, 0, 1, 1, 2, 3, 3, -1, -1]


def test_the_rarest_categories_share_the_last_cluster():
    streams = Streams.of(np.zeros(10, int), keys(*"aaaabbbcd", None), np.ones(10))
    users, items = ByFeature(items=3, item_feature="f")(streams, None)
    assert (users.count, items.of(keys(*"abcd", "new", None)).tolist()) == (1, [0, 1, 2, 2, -1, -1])


def test_clusters_keep_their_numbers_when_there_are_more_or_fewer_of_them():
    two, three = Clusters(2, np.arange(4), np.array([1, 1, 0, 0])), Clusters(3, np.arange(4), np.array([0, 0, 1, 2]))
    more, kept = three.renumbered(two, np.array([1, 1, 3, 1]))
    assert (more.labels.tolist(), kept.tolist()) == ([1, 1, 0, 2], [0.75, 1, 0])
    fewer, kept = two.renumbered(three, np.array([1, 1, 3, 1]))
    assert (fewer.labels.tolist(), kept.tolist()) == ([0, 0, 1, 1], [1, 0.75])
