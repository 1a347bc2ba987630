"""One contract for every way to explore, and values worked by hand."""

import math

import numpy as np
import pytest
from pytest import approx

from longplay.bandit.exploration import EXPLORATIONS, probabilities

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


def chances(name, decisions, floor=0.0, **settings):
    first = np.cumsum([0, *map(len, decisions)])
    return np.split(probabilities(EXPLORATIONS[name](**settings), np.concatenate(decisions), first, floor), first[1:-1])


@pytest.mark.parametrize("name", EXPLORATIONS)
@pytest.mark.parametrize("floor", [0, 0.01, 0.4])
def test_probabilities_are_finite_sum_to_1_keep_the_floor_and_follow_the_scores(name, floor):
    for scores, found in zip(DECISIONS, chances(name, DECISIONS, floor), strict=True):
        assert found.sum() == approx(1, abs=1e-12)
        assert found.min() >= min(floor, 1 / len(scores))
        assert found.tolist() == chances(name, [scores], floor)[0].tolist()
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
    ],
)
def test_values_worked_by_hand(name, settings, floor, expected):
    assert chances(name, [[0.1, 0.9, 0.5]], floor, **settings)[0] == approx(expected)
