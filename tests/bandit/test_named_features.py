"""River's pipelines and bandits on named features: from events, through the pipeline, to a served decision."""

import hmac
import json
import random
from collections import Counter
from functools import cache

import numpy as np
import pytest
from pytest import approx

from harness.events import at, encoded, end, impression, write_log
from harness.running import longplay, plan_of, run
from longplay.bandit import named_models
from longplay.bandit.models import build_estimator, build_model
from longplay.bandit.reward_model import Predictions
from longplay.bandit.river_predictions import predict_reward
from longplay.bandit.river_steps import OneHot, adapted
from longplay.config.definitions import check_definitions
from longplay.features.batch import FeatureBatch
from longplay.features.hashing import hash_candidate
from longplay.features.named import NamedImpression
from longplay.monitor.missing_inputs import MissingInputs
from longplay.schemas.alerts import MISSING_NAMES
from longplay.schemas.columns import objects
from longplay.schemas.errors import SettingsError
from longplay.schemas.events import Candidate
from longplay.schemas.packed import Examples
from longplay.serving.decide import Decision, decide
from longplay.validation.requests import validate_request
from tests.support.named import examples_of
from tests.support.river_models import Recorder, two_selections

KEY = b"k" * 16
BASE = """join.window = "1m"
shadow.reward_models = false
history.plays = 0  # `served` has no feature store
rewards.r.kind = "threshold"
[policies.p]
reward = "r"
"""
GENRES = {"a": "pop", "b": "jazz", "c": "rock"}
CANDIDATES = [{"id": id, "features": {"genre": genre, "ms": 200_000}} for id, genre in GENRES.items()]
BANDITS = {
    "LinUCBDisjoint": "{}",
    "UCB": "{delta = 0.5}",
    "BayesUCB": "{}",
    "ThompsonSampling": "{}",
    "EpsilonGreedy": "{epsilon = 0.1}",
    "Exp3": "{gamma = 0.1}",
}


def own(name):
    return f'model = "tests.support.river_models:{name}"\nfeatures = "named"'


def bandit(name):
    return f'model = "river.bandit.{name}"\nparams = {BANDITS[name]}'


@cache
def events(best_in_a_car="b"):
    """Uniform logging. The best item is streamed 8 times in 10, and the others twice."""
    draw, made = random.Random(0), []
    for n in range(900):
        item, device = draw.choice("abc"), draw.choice(["car", "tv"])
        best, shown = best_in_a_car if device == "car" else "b", {"propensity": 1 / 3, "candidates": CANDIDATES}
        made.append(impression(f"i{n}", 5 * n, item=item, position=1, context={"device": device}, **shown))
        made += [end(f"i{n}", 5 * n + 45, 45)] * (draw.random() < (0.8 if item == best else 0.2))
    return made


def learned(policy, *best):
    return max(run(events(*best), BASE + policy).snapshots.values(), key=lambda snapshot: snapshot.number)


def signed_again(snapshot):
    """A backtest signs with a key of its own."""
    scorer = snapshot.models["r"].scorer
    data = scorer.signed[32:].tobytes()
    scorer.signed = np.frombuffer(hmac.digest(KEY, data, "sha256") + data, np.uint8)
    vars(scorer).clear()
    return snapshot


def served(snapshot, count=300, device="tv", slots=1):
    asked = {"user": "u", "context": {"device": device}, "candidates": CANDIDATES, "slots": slots}
    decisions = [Decision(validate_request(encoded(asked | {"id": n})), at(0)) for n in range(count)]
    decide(decisions, snapshot, KEY)
    return [json.loads(shown) for decision in decisions for shown in decision.impressions]


def test_a_pipeline_gets_each_feature_under_its_name_as_it_was_sent():
    context = {"taste": "calm", "user.age": 30, "secret": 1, "moods": ["x"], "v": [1, 2], "none": None}
    listed = [{"id": "z"}, {"id": 7, "features": {"genre": "jazz", "live": False, "v": [3, 4]}}]
    run([impression("i", item=7, position=2, context=context, candidates=listed)], BASE + own("recorded"))
    assert Recorder.rows[-1] == {
        **{"user.taste": "calm", "user.age": 30, "user.moods_x": True, "user.v_0": 1, "user.v_1": 2, "position": "2"},
        **{"item": "7", "item.genre": "jazz", "item.live": False, "item.v_0": 3, "item.v_1": 4, "dot.v": 11},
    }


@pytest.mark.long
@pytest.mark.parametrize(
    "policy",
    [
        *map(own, ["by_genre", "scaled", "by_function", "scaled_later", "bagged", "crossed"]),
        'model = "river.facto.FFMClassifier"\nfeatures = "named"',
        'model = "river.linear_model.LogisticRegression"\nfeatures = "named"',
        'model = "river.tree.HoeffdingTreeClassifier"\nfeatures = "named"',
        'model = "river.naive_bayes.MultinomialNB"\nfeatures = "named"',
        'model = "river.naive_bayes.MultinomialNB"',
        *map(bandit, BANDITS),
    ],
)
def test_it_learns_the_best_item_and_shadow_gives_what_was_served_its_logged_propensity(policy):
    snapshot = signed_again(learned(policy))
    shown = served(snapshot, 100, slots=2)
    assert Counter(each["item"] for each in shown if each["position"] == 1)["b"] > 70
    assert shown == served(snapshot, 100, slots=2)
    features, named = examples_of(map(encoded, shown[::-1]))
    batch = FeatureBatch.of(features)
    chosen = [[one["id"] for one in each["candidates"]].index(each["item"]) for each in shown[::-1]]
    choices = snapshot.choices(Predictions(batch, KEY, named)).among(None, batch.first, np.full(len(chosen), 2))
    in_shadow = snapshot.rule(choices)[batch.first[:-1] + chosen]
    assert in_shadow.tolist() == [each["propensity"] for each in shown[::-1]]


def test_select_skips_an_absent_feature_and_names_one_that_never_comes(caplog):
    assert run([impression("bare")], BASE + own("by_genre")).listen_s == {"bare": 0}
    assert not caplog.messages
    learned(own("by_genre") + '\nparams.name = "item.gerne"')
    assert caplog.messages == ['Select names item.gerne, which none of 300 impressions had. Did you mean "item.genre"?']


@pytest.mark.parametrize("policy", [own("scaled"), bandit("LinUCBDisjoint")])
def test_one_huge_number_ruins_no_model(policy):
    odd = [impression(f"x{n}", n, context={"x": x, "v": [x]}) for n, x in enumerate([1.0, 1e200, -1e200, 2.0])]
    last = max(run([*odd, *events()], BASE + policy).snapshots.values(), key=lambda snapshot: snapshot.number)
    assert Counter(each["item"] for each in served(signed_again(last), 50))["b"] > 35


def test_linucb_follows_the_context():
    snapshot = signed_again(learned(bandit("LinUCBDisjoint") + "\nepsilon = 0", "c"))
    assert [served(snapshot, 1, device)[0]["item"] for device in ("car", "tv")] == ["c", "b"]


@pytest.mark.slow
def test_a_bandits_draw_is_independent_of_the_exploration_so_that_the_propensity_is_exact():
    policy = 'model = "river.bandit.EpsilonGreedy"\nparams.epsilon = 0.6\nepsilon = 0.6'
    shown = served(signed_again(learned(policy)), 4000)
    assert {round(each["propensity"], 9) for each in shown} == {0.2, 0.6}
    # The bandit picks b 0.6 of the time, so it is shown 0.2 + 0.4 × 0.6 of the time.
    assert Counter(each["item"] for each in shown)["b"] / 4000 == approx(0.44, abs=0.03)
    for item in "abc":
        assert sum(1 / each["propensity"] for each in shown if each["item"] == item) / 4000 == approx(1, abs=0.1)


@pytest.mark.slow
def test_the_sample_changes_no_named_model():
    whole, sampled = (run(events(), f"shadow.sample = {share}\n{BASE}{bandit('Exp3')}") for share in (1, 0.3))
    first, second = (max(each.snapshots.values(), key=lambda one: one.number) for each in (whole, sampled))
    assert served(signed_again(first)) == served(signed_again(second))


def shown_one(item, propensity=0.5):
    return NamedImpression(0, None, {}, [Candidate(item), Candidate("other")], 0, propensity).packed()


def test_exp3s_weights_never_overflow():
    model = build_model("river.bandit.Exp3", {"gamma": 0.5}, "named", KEY, "")
    model.learn(objects([shown_one("a")] * 3000), np.ones(3000))
    scores = model.freeze().score(FeatureBatch.of([b"\2\0\0\0\0\0\0\0" * 2]), KEY, objects([shown_one("a")]))
    assert sorted(scores) == [0, 1]
    assert 1 < model._model._policy._weights["a"] <= 1e100


def test_names_past_the_limit_share_a_few_weights(monkeypatch, caplog):
    monkeypatch.setattr(named_models, "MAX_NAMES", 10)
    model = build_model("river.linear_model.LogisticRegression", {}, "named", KEY, "")
    model.learn(objects([shown_one(f"i{n}") for n in range(5000)]), np.ones(5000))
    assert 1000 < len(model._model._pipeline[-1].weights) <= 10 + 1024
    assert len(caplog.messages) == 1


def test_only_a_namespace_that_asks_carries_names_and_a_policy_says_when_they_never_come():
    plan = plan_of(BASE + bandit("UCB"))
    assert (plan_of(BASE).wanted_columns.named, plan.wanted_columns.named) == (False, True)
    missing, examples = MissingInputs(), Examples.none(0, None)
    examples.time_ms, examples.rewards = np.arange(1000), {"r": np.zeros(1000)}
    examples.propensity = np.zeros(1000)
    missing.follow(plan, "learn")
    assert [alert.kind for alert in missing.observe(plan, "learn", examples, np.ones(1000))] == ["missing_names"]
    assert missing.standing()[MISSING_NAMES]


def test_a_policy_cannot_change_its_features_under_one_name():
    policy = BASE + 'model = "river.linear_model.PARegressor"\n'
    stored, same, other = (
        plan_of(policy + more).learn_definitions("learn") for more in ("", 'features = "hashed"', 'features = "named"')
    )
    assert stored == same
    with pytest.raises(SettingsError, match="has changed"):
        check_definitions(stored, other)


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        (own("Counting"), "changes as it scores"),
        (own("by_genre") + '\nparams.name = "genre"', 'KeyError.*names such as "user.age" and "item.genre"'),
        (own("Drawing"), "changes as it scores"),
        (own("with_a_lambda"), "failed to be pickled.*cannot hold a lambda"),
        ('model = "river.facto.FFMClassifier"', 'unless you set features = "named"'),
        ('features = "named"', "which is for river's models"),
        ('model = "river.bandit.UCB"', 'UCB needs "delta". Add it, as in params.delta'),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(policy, words):
    with pytest.raises(SettingsError, match=words):
        plan_of(BASE + policy)


def test_a_models_doubt_is_a_warning_of_the_backtest_and_of_its_report(tmp_path):
    log = write_log(tmp_path / "a.jsonl", [impression(n, n) for n in range(300)])
    (tmp_path / "s.toml").write_text(BASE + own("by_genre"))
    said = longplay("backtest", log, "--config", tmp_path / "s.toml", "--out", tmp_path).stderr
    assert "Warning: Select names item.genre" in said
    assert "Select names item.genre" in (tmp_path / "report.html").read_text()


def test_a_pipeline_that_selects_by_name_is_refused_on_hashed_features():
    with pytest.raises(SettingsError, match='unless you set features = "named"'):
        check_definitions(plan_of(BASE + own("by_genre").replace('"named"', '"hashed"')))


@pytest.mark.parametrize("name", ["river.linear_model.LogisticRegression", "tests.support.river_models:scaled"])
def test_a_classifier_in_a_pipeline_scores_by_its_probability_and_not_by_its_label(name):
    model = build_model(name, {}, "named", KEY, "")
    shown = objects([NamedImpression(0, None, {}, [Candidate("a")]).packed()] * 2000)
    model.learn(shown, np.full(len(shown), 0.3))
    batch = FeatureBatch.of([hash_candidate("a", {})])
    assert model.freeze().score(batch, KEY, shown[:1]) == approx([0.3], abs=0.08)


@pytest.mark.parametrize("name", ["linear_model.LogisticRegression", "tree.HoeffdingTreeRegressor"])
@pytest.mark.parametrize("most_names", [30, 50_000])
def test_a_model_scores_each_candidate_as_its_whole_pipeline_does(name, most_names, monkeypatch):
    monkeypatch.setattr(named_models, "MAX_NAMES", most_names)
    monkeypatch.setattr(named_models, "_CACHED_FEATURES", 50)
    draw = random.Random(0)

    def features():
        tags = draw.sample("wxyz", 2)
        return {"kind": f"k{draw.randrange(3)}", "n": draw.gauss(5, 2), "tags": tags, "v": [draw.random(), 1.0]}

    def drawn():
        return NamedImpression(0, 1, features(), [Candidate(f"i{id}", features()) for id in draw.sample(range(40), 4)])

    model = named_models.NamedEstimator(build_estimator(f"river.{name}", {}, ""))
    for shown in (drawn() for _ in range(450)):
        model.learn(shown, float(shown.candidates[0].features["kind"] == "k0"))
    list(model.score(shown))
    model.learn(shown, 1.0)
    in_another_context = NamedImpression(0, 1, features(), shown.candidates)
    flag_and_number = [Candidate("i0", {"n": True}), Candidate("i0", {"n": 1.0})]
    asked = [shown, in_another_context, NamedImpression(0, 1, {}, flag_and_number), *(drawn() for _ in range(10))]
    rows = [model._known_names(each.shared() | each.own(one)) for each in asked for one in each.candidates]
    expected = [predict_reward(model._pipeline, row) for row in rows]
    assert np.ptp(expected) > 0.1
    assert [score for each in asked for score in model.score(each)] == approx(expected, rel=1e-12)


def test_a_nested_selection_skips_a_feature_that_is_absent():
    model = named_models.NamedEstimator(two_selections())
    shown = NamedImpression(0, None, {}, [Candidate("a")])
    model.learn(shown, 1.0)
    assert list(model.score(shown)) > [0.5]


@pytest.mark.parametrize("params", [{}, {"l2": 0.1}, {"optimizer": {"class": "river.optim.Adam"}}])
def test_a_linear_model_learns_what_it_would_with_a_zero_for_each_absent_category(params):
    draw = random.Random(0)
    given = build_estimator("river.linear_model.LinearRegression", params, "")
    with_zeros = OneHot() | given.clone()
    model = adapted(given)
    for _ in range(300):
        row = {"genre": draw.choice("abcde"), "mood": draw.choice("xyz")}
        for each in model, with_zeros:
            each.learn_one(row, float(row["genre"] == "a"))
    assert given.weights == approx(with_zeros["LinearRegression"].weights)
