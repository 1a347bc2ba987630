"""One contract for every way to explore, and values worked by hand."""

import math

import numpy as np
import pytest
from pytest import approx
from scipy.stats import norm

from longplay.bandit.choices import Choices, ItemRecord
from longplay.bandit.exploration import EXPLORATIONS, Rule

DECISIONS = [
    [0.3],
    [0.1, 0.9, 0.5],
    [0.5, 0.5, 0.5, 0.5],
    [0.7, 0.2, 0.7],
    [0.0, 0.0],
    [1e308, -1e308, 0.0],
    [math.inf, math.inf, -math.inf, math.nan],
    [math.nan, math.nan],
    list(np.linspace(0, 1, 2000)),
]


WAYS = [*((name, {}) for name in EXPLORATIONS), ("epsilon_greedy", {"top": 2})]


def probabilities(name, decisions, floor=0.0, spread=None, items=None, **settings):
    """Unless they are given, a candidate's record follows its score, and all scores are equally sure."""
    first, scores = np.cumsum([0, *map(len, decisions)]), np.concatenate(decisions)
    mean = np.clip(np.nan_to_num(scores, nan=-1), 0, 1)
    items = items or ItemRecord(np.full(len(scores), 1e6), 1e6 * mean, 50 * mean, steps=1e9)
    choices = Choices(scores, first, np.full(len(scores), 0.2) if spread is None else np.array(spread), items)
    return np.split(Rule(EXPLORATIONS[name](**settings), floor)(choices), first[1:-1])


@pytest.mark.parametrize(("name", "settings"), WAYS)
@pytest.mark.parametrize("floor", [0, 0.01, 0.4])
def test_probabilities_are_finite_sum_to_1_keep_the_floor_and_follow_the_scores(name, settings, floor):
    for scores, found in zip(DECISIONS, probabilities(name, DECISIONS, floor, **settings), strict=True):
        assert found.sum() == approx(1, abs=1e-12)
        assert found.min() >= min(floor, 1 / len(scores))
        assert found.tolist() == probabilities(name, [scores], floor, **settings)[0].tolist()
        order = np.argsort(np.nan_to_num(scores, nan=-math.inf))
        assert np.all(np.diff(found[order]) >= -1e-15)
        assert all(len(set(found[np.array(scores) == score])) <= 1 for score in scores[:4])


@pytest.mark.parametrize(
    ("name", "settings", "floor", "expected"),
    [
        ("uniform", {}, 0, [1 / 3] * 3),
        ("epsilon_greedy", {"epsilon": 0.3}, 0, [0.1, 0.8, 0.1]),
        ("epsilon_greedy", {"epsilon": 0}, 0.05, [0.05, 0.9, 0.05]),
        ("squarecb", {"gamma": 10}, 0, [1 / 11, 1 - 1 / 11 - 1 / 7, 1 / 7]),
        ("epsilon_greedy", {"epsilon": 0.3, "top": 2}, 0, [0, 0.85, 0.15]),
        ("epsilon_greedy", {"epsilon": 0.3, "top": 9}, 0, [0.1, 0.8, 0.1]),
        ("softmax", {"temperature": 0.4 / math.log(2)}, 0, [1 / 7, 4 / 7, 2 / 7]),
        ("proportional", {}, 0, [1 / 15, 9 / 15, 5 / 15]),
        ("proportional", {}, 0.1, [0.1 + 0.7 / 15, 0.1 + 6.3 / 15, 0.1 + 3.5 / 15]),
    ],
)
def test_values_worked_by_hand(name, settings, floor, expected):
    assert probabilities(name, [[0.1, 0.9, 0.5]], floor, **settings)[0] == approx(expected)


def record(shown, earned, gain=None, steps=100):
    return ItemRecord(np.array(shown, float), np.array(earned, float), np.array(gain or earned, float), steps)


def test_candidates_that_tie_for_the_last_of_the_top_places_share_them():
    assert probabilities("epsilon_greedy", [[0.9, 0.5, 0.5, 0.1]], epsilon=1, top=2)[0] == approx([0.5, 0.25, 0.25, 0])


def test_exp3_worked_by_hand():
    items = record([1, 1], [0, 0], gain=[0, math.log(3) / 0.2])
    assert probabilities("exp3", [[0, 0]], items=items, epsilon=0.2)[0] == approx([0.1 + 0.8 / 4, 0.1 + 0.8 * 3 / 4])


def test_the_index_worked_by_hand():
    # With log t = 4.605: 0.5 + √(0.25 × 4.605 / 80) = 0.620, and 0.2 + √(0.16 × 4.605 / n) + 0.3 × 4.605 / n is
    # 0.610 at n = 10 and 0.640 at n = 9.
    assert probabilities("index", [[0, 0]], items=record([80, 10], [40, 2]))[0].tolist() == [1, 0]
    assert probabilities("index", [[0, 0]], items=record([80, 9], [40, 1.8]))[0].tolist() == [0, 1]
    assert probabilities("index", [[0, 0, 0]], items=record([1, 0, 0], [1, 0, 0]))[0].tolist() == [0, 0.5, 0.5]


def test_new_items_come_first_until_each_has_been_shown_ten_times():
    found = probabilities("new_first", [[0.9, 0.1, 0.2], [0.9, 0.1]], items=record([500, 9, 0, 500, 10], [0] * 5))
    assert [each.tolist() for each in found] == [[0, 0.5, 0.5], [1, 0]]


@pytest.mark.parametrize("spread", [(0.3, 0.3), (0.01, 1.0), (1.0, 0.01), (0.0, 0.4)])
def test_thompson_between_two_is_the_probability_that_their_difference_is_positive(spread):
    assert probabilities("thompson", [[0.5, 0.3]], spread=spread)[0][0] == approx(
        norm.cdf(0.2 / math.hypot(*spread)), abs=5e-3
    )


@pytest.mark.parametrize("seed", range(3))
def test_thompson_agrees_with_drawing(seed):
    random = np.random.default_rng(seed)
    mean, spread = random.normal(0, 0.3, 20), random.uniform(0.02, 0.5, 20)
    wins = np.bincount(random.normal(mean, spread, (200_000, 20)).argmax(1), minlength=20) / 200_000
    assert probabilities("thompson", [mean], spread=spread)[0] == approx(wins, abs=5e-3)


def thompson_in_numpy(mean, spread):
    low = np.max(mean - 4.5 * spread)
    high = np.max(mean + 4.5 * spread)
    values = low + (high - low) * np.linspace(0, 1, 49) ** 2
    log_below = norm.logcdf(values[:, None], mean, spread)
    rises = np.diff(log_below, axis=0)
    shares = rises / np.maximum(rises.sum(axis=1, keepdims=True), 1e-300)
    found = np.diff(np.exp(log_below.sum(axis=1))) @ shares
    return found / found.sum()


@pytest.mark.parametrize("size", [1, 2, 20, 500])
@pytest.mark.parametrize("scale", [1e-4, 0.3, 50])
def test_thompson_gives_what_the_same_steps_give_with_scipys_normal_distribution(size, scale):
    random = np.random.default_rng(size)
    mean = random.normal(0, scale, size)
    spread = 10 ** random.uniform(-3, 0, size)
    assert probabilities("thompson", [mean], spread=spread)[0] == approx(thompson_in_numpy(mean, spread), abs=1e-8)
