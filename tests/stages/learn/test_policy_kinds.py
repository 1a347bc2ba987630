"""Policies that count by item, rank by the user's own scores, or learn from streams alone."""

import math
from unittest.mock import patch

import numpy as np
import pytest
from pytest import approx

from harness.events import DAY, impression, offered, stream
from harness.running import plan_of, run
from longplay.bandit import items, trees
from longplay.bandit.policy import Policy
from longplay.features.batch import FeatureBatch
from longplay.features.hashing import hash_candidate
from longplay.schemas.errors import SettingsError

REWARD = '[rewards.r]\nkind = "threshold"\n[policies.p]\n'


def probability_of_a(settings, earlier, **fields):
    """The policy's probability of "a" against "b", days after the earlier events."""
    probe = impression("probe", 3 * DAY, propensity=1, **({"candidates": offered("a", "b")} | fields))
    answers, probabilities = [], Policy.probabilities

    def noted(*arguments):
        answers.append(probabilities(*arguments))
        return answers[-1]

    with patch.object(Policy, "probabilities", noted):
        run([*earlier, probe], REWARD + settings)
    return answers[-1][-2]


def test_a_policy_ranks_by_the_scores_that_candidates_carry_from_its_first_impression():
    def with_scores(a, b):
        candidates = [{"id": "a", "scores": a}, {"id": "b", "scores": b}]
        return probability_of_a('scores = "mine"\nepsilon = 0.2', [impression("x")], candidates=candidates)

    assert with_scores({"mine": 3, "other": 0}, {"mine": -1, "other": 9}) == approx(0.9)
    assert with_scores({"mine": None}, {"mine": -1e9}) == approx(0.1)
    assert with_scores(None, None) == approx(0.5)


def test_scores_are_not_features():
    def models(score):
        return run(stream("i", 0, 60, candidates=[{"id": "a", "scores": {"mine": score}}])).models

    assert models(1) == models(2)


def test_learning_from_streams_alone_prefers_what_holds_those_who_start_it():
    # One in five starts "a", and all of those stay. All start "b", and half stay.
    events = [e for n in range(200) for e in stream(f"a{n}", n, 60 * (n % 5 == 0), item="a")]
    events += [e for n in range(200) for e in stream(f"b{n}", n, 60 if n % 2 else 5, item="b")]
    assert probability_of_a('reward = "r"', events) == approx(0.05)
    assert probability_of_a('reward = "r"\nlearn_from = "streams"', events) == approx(0.95)


@pytest.mark.parametrize(("propensity", "step"), [(0.25, 0.2 / (2 * 0.25)), (1e-6, 1)])
def test_exp3_weighs_a_reward_by_its_propensity_up_to_a_cap(propensity, step):
    events = stream("i", 0, 60, propensity=propensity, candidates=offered("a", "b"))
    expected = 0.1 + 0.8 * math.exp(step) / (math.exp(step) + 1)
    assert probability_of_a('reward = "r"\nexplore = "exp3"\nepsilon = 0.2', events) == approx(expected, abs=1e-9)


@pytest.mark.parametrize(("times", "expected"), [(9, 1), (10, 0)])
def test_a_new_item_is_shown_ten_times_and_then_evaluated_on_its_merit(times, expected):
    events = [e for n in range(20) for e in stream(f"b{n}", n, 60, item="b")]
    events += [impression(f"a{n}", n) for n in range(times)]
    assert probability_of_a('reward = "r"\nexplore = "new_first"', events) == approx(expected)


def batch_of(*ids):
    return FeatureBatch.of([hash_candidate(id, {}) for id in ids])


def test_past_its_limit_the_table_forgets_the_items_that_were_shown_longest_ago(monkeypatch):
    monkeypatch.setattr(items, "MAX_ITEMS", 2)
    table = items.ItemTable.empty()
    table.learn(batch_of(*"aabca"), np.array([1, 0, 1, 1, 0.5]), np.ones(5))
    record = table.freeze().record(batch_of(*"abcd"))
    assert (record.shown.tolist(), record.earned.tolist(), record.steps) == ([3, 0, 1, 0], [1.5, 0, 1, 0], 5)


@pytest.mark.parametrize(("ring", "max_examples"), [(201, 201), (2**12, 100)])
def test_trees_are_fitted_to_the_recent_examples_alone(monkeypatch, ring, max_examples):
    monkeypatch.setattr(trees, "_RING", ring)
    model = trees.BoostedTrees(max_examples)
    for liked, count in ("a", 400), ("b", 50):
        model.learn(batch_of(*"ab" * count), np.array([item == liked for item in "ab" * count], float))
    a, b = model.freeze().score(batch_of("a", "b"))
    assert a < 0.05 < 0.95 < b


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("", 'needs a "reward"'),
        ('scores = "s"\nreward = "r"', "learns nothing"),
        ('scores = "s"\nexplore = "thompson"', "cannot rank by"),
        ('reward = "r"\nexplore = "thompson"\nmodel = "hashed"', 'needs model = "probit"'),
        ('reward = "r"\nexplore = "index"\nmodel = "hashed"', "uses no model"),
        ('reward = "r"\nmodel = "xgbost"', 'Did you mean "xgboost"'),
        ('reward = "r"\nmodel = "xgboost"\nparams.rounds = 0', "rounds from 1"),
        ('reward = "r"\nsnapshot_every = "1s"', r"\[policies.p\] snapshot_every"),
        ('reward = "r"\n[serve]\nlive = "q"', "no such policy"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(settings, message):
    with pytest.raises(SettingsError, match=message):
        plan_of(REWARD + settings)
