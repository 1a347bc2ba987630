"""One contract for every kind of model, behind a policy."""

import itertools
import math
import pickle
import random
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from msgspec import structs
from pytest import approx

from harness.events import HOUR, offered, stream
from harness.one_policy import OnePolicy
from harness.running import plan_of, run
from longplay.bandit import model_trial, pickles
from longplay.bandit.learner import LearnerState
from longplay.bandit.policy import Schedule
from longplay.bandit.trees import BoostedTrees
from longplay.features.batch import FeatureBatch
from longplay.features.hashing import hash_candidate, hash_features
from longplay.schemas.columns import objects
from longplay.schemas.errors import FormatError, LongplayError
from longplay.schemas.packing import decode, encode

RIVER = 'model = "river.linear_model.{}"\nparams = {}'.format
MODELS = {
    "default": "",
    "river regressor": RIVER("LinearRegression", '{optimizer = {class = "river.optim.AdaGrad"}}'),
    "river classifier": RIVER("LogisticRegression", '{optimizer = {class = "river.optim.SGD", lr = 0.3}}'),
    "probit": 'model = "probit"',
    "xgboost": 'model = "xgboost"\nparams.rounds = 20\nparams.max_depth = 3',
    "pickled": RIVER("PARegressor", "{C = 0.02, eps = 0.0}"),
}
SCHEDULE = Schedule(every_ms=10, lag_ms=5)
every_model = pytest.mark.parametrize("model", MODELS)


def policy_of(model, state=None, key=b"key"):
    plan = plan_of(f'[rewards.r]\nkind = "time"\n[policies.p]\nreward = "r"\n{MODELS.get(model, model)}')
    return OnePolicy(structs.replace(plan.policies["p"], snapshot_every=None), SCHEDULE, key, state)


def batch(*candidate_sets):
    """Each offer is a context, and the candidates' features by id."""
    packed = [
        hash_features(context) + b"".join(map(hash_candidate, items, items.values()))
        for context, items in candidate_sets
    ]
    return FeatureBatch.of(objects(packed))


def teach(policy, examples, size=10**9, time_ms=0):
    """Each example is a context, an item, its features and a reward. Then let the snapshot take effect."""
    for start in range(0, len(examples), size):
        part = examples[start : start + size]
        shown = batch(*((context, {item: features}) for context, item, features, _ in part))
        policy.learn(shown, np.array([example[3] for example in part], float), time_ms)
    policy.advance(time_ms + 15)
    return policy


def tastes(count=600, seed=0):
    draw = random.Random(seed)
    pairs = [(draw.choice(["night", "day"]), draw.choice(["calm", "loud"])) for _ in range(count)]
    return [
        ({"hour": hour, "x": draw.random()}, item, {}, (hour == "night") == (item == "calm")) for hour, item in pairs
    ]


CANDIDATE_SETS = batch(*(({"hour": hour, "x": 0.3}, {"calm": {}, "loud": {}}) for hour in ("night", "day")))


@every_model
def test_it_is_uniform_until_its_first_snapshot_could_be_serving_and_then_follows_the_context(model):
    policy, examples = policy_of(model), tastes()
    policy.learn(batch(*((c, {item: f}) for c, item, f, _ in examples)), np.array([e[3] for e in examples], float), 3)
    assert policy.advance(14) == 15
    assert policy.probabilities(CANDIDATE_SETS).tolist() == [0.5] * 4
    policy.advance(15)
    assert policy.probabilities(CANDIDATE_SETS) == approx([0.95, 0.05, 0.05, 0.95])


@every_model
def test_with_no_features_it_learns_the_best_of_those_on_candidate_set(model):
    draw = random.Random(0)
    policy = teach(policy_of(model), [({}, str(n % 3), {}, draw.random() < 0.05 + n % 3 * 0.45) for n in range(900)])
    candidate_sets = [({}, dict.fromkeys(items, {})) for items in (["0", "2", "1"], ["0", "1"], ["new", "2"], ["new"])]  # noqa: RUF024
    assert policy.probabilities(batch(*candidate_sets)) == approx([1 / 30, 28 / 30, 1 / 30, 0.05, 0.95, 0.05, 0.95, 1])


@every_model
@pytest.mark.parametrize("wild", [1e-30, 1e20, -1e300, math.nan, math.inf])
def test_one_wild_feature_does_not_stop_the_learning(model, wild):
    examples = tastes()
    for place in 0, 100:
        examples.insert(place, ({"x": wild}, "calm", {"y": wild}, 1))
    assert teach(policy_of(model), examples).probabilities(CANDIDATE_SETS) == approx([0.95, 0.05, 0.05, 0.95])


@every_model
def test_a_feature_of_200_000_beside_one_of_a_third_learns_as_if_both_were_scaled(model):
    draw = random.Random(0)
    points = [(draw.random(), draw.random()) for _ in range(900)]

    def share_of_best_picks(scale):
        def features(point):
            return {"plays": point[0] * scale[0], "share": point[1] * scale[1]}

        policy = teach(policy_of(model), [({}, "a", features(point), sum(point) / 2) for point in points[:700]])
        pairs = list(zip(points[700::2], points[701::2], strict=True))
        first = policy.probabilities(batch(*(({}, {"x": features(a), "y": features(b)}) for a, b in pairs)))[::2]
        return np.mean((first > 0.5) == [sum(a) > sum(b) for a, b in pairs])

    assert share_of_best_picks((400_000, 0.6)) == approx(share_of_best_picks((1, 1)), abs=0.02)
    assert share_of_best_picks((1, 1)) > 0.75


@every_model
def test_save_load_and_go_on_equals_an_unbroken_run_at_any_batch_size(model):
    model = MODELS[model] + '\nexplore = "squarecb"\ngamma = 5'
    first, second = tastes(50, 1), [(*example[:3], example[3] * 0.6) for example in tastes(50, 2)]
    unbroken = teach(teach(policy_of(model), first), second, time_ms=20)
    saved = encode(teach(policy_of(model), first, size=7).save())
    resumed = teach(policy_of(model, decode(saved, LearnerState)), second, size=1, time_ms=20)
    assert resumed.probabilities(CANDIDATE_SETS).tolist() == unbroken.probabilities(CANDIDATE_SETS).tolist()
    assert len(set(resumed.probabilities(CANDIDATE_SETS))) == 4


@pytest.mark.parametrize("explore", ['"exp3"', '"index"', '"new_first"', '"thompson"'])
def test_what_exploration_has_counted_is_saved_too(explore):
    model, first, second = f"explore = {explore}", [({}, "calm", {}, 1)] * 30, [({}, "loud", {}, 0.5)] * 12
    unbroken = teach(teach(policy_of(model), first), second, time_ms=20)
    saved = encode(teach(policy_of(model), first, size=7).save())
    resumed = teach(policy_of(model, decode(saved, LearnerState)), second, size=1, time_ms=20)
    assert encode(resumed.save()) == encode(unbroken.save())
    assert resumed.probabilities(CANDIDATE_SETS).tolist() == unbroken.probabilities(CANDIDATE_SETS).tolist()
    assert unbroken.probabilities(CANDIDATE_SETS)[0] > 0.5


@every_model
def test_scoring_leaves_the_model_as_it_was(model):
    policy = teach(policy_of(model), tastes(50))
    before = encode(policy.save())
    policy.probabilities(batch(({"new": 5, "hour": "dawn"}, {"stranger": {"z": 1}, "calm": {}})))
    assert encode(policy.save()) == before


def test_a_tiny_propensity_weighs_in_the_estimate_and_not_in_the_training():
    def result(propensity):
        probabilities = [propensity, 0.5, 0.5]
        return run(
            e
            for n, p in enumerate(probabilities)
            for e in stream(n, n * HOUR, 60, propensity=p, candidates=offered("a", "b"))
        )

    assert result(1e-6).models == result(0.5).models
    assert result(1e-6).summary["policies"]["baseline"]["stream_30s"]["ips"] == approx((500_000 + 1 + 1) / 3)


def forbid_unpickling(monkeypatch):
    """The trial of a model unpickles what it has just pickled, so it is left out."""
    monkeypatch.setattr(model_trial, "try_model", lambda *_: None)
    monkeypatch.setattr(pickle, "loads", lambda data: pytest.fail("it was unpickled"))
    monkeypatch.setattr(pickles, "_ReadOnlyUnpickler", lambda *_: pytest.fail("it was unpickled"))


def test_nothing_is_unpickled_unless_its_signature_checks(monkeypatch):
    saved = encode(teach(policy_of("pickled"), tastes(5)).save())
    forbid_unpickling(monkeypatch)
    with pytest.raises(FormatError, match="signing_key"):
        policy_of("pickled", decode(saved, LearnerState), key=b"another")
    state = decode(saved, LearnerState)
    state.models[0].saved, state.policies["p"].serving.models["r"].scorer.signed[-2] = None, 0
    with pytest.raises(FormatError, match="signing_key"):
        policy_of("pickled", state).probabilities(CANDIDATE_SETS)


def test_a_worker_that_has_no_key_unpickles_nothing(monkeypatch):
    state = teach(policy_of("pickled", key=b""), tastes(5)).save()
    state.models[0].saved = None
    forbid_unpickling(monkeypatch)
    with pytest.raises(FormatError, match="signing_key"):
        policy_of("default", state, key=b"").probabilities(CANDIDATE_SETS)


def test_a_river_model_that_fails_is_named_with_its_policy():
    with pytest.raises(LongplayError, match=r"\[policies.p\] model .* failed with"):
        teach(policy_of('model = "tests.support.river_models:Tiring"'), tastes(300))
    with pytest.raises(LongplayError, match=r"\[policies.p\] model .* was tried, and failed to learn: TypeError"):
        policy_of('model = "river.linear_model.LinearRegression"\nparams.intercept_init = "x"')


@pytest.mark.parametrize("seed", range(5))
def test_trees_find_a_taste_that_neither_side_shows_alone_among_ten_features_of_noise(seed):
    draw = random.Random(seed)
    examples = [(context | {f"n{n}": draw.random() for n in range(10)}, *rest) for context, *rest in tastes(seed=seed)]
    assert teach(policy_of("xgboost"), examples).probabilities(CANDIDATE_SETS) == approx([0.95, 0.05, 0.05, 0.95])


@pytest.mark.parametrize("means", [(0.1, 0.9), (0.9, 0.1), (0.1, 0.2, 0.9), (0.9, 0.8, 0.1)])
def test_trees_give_a_new_item_the_mean_of_the_others(means):
    policy = teach(policy_of("xgboost"), [({}, str(n), {}, mean) for n, mean in enumerate(means)] * 1000)
    scores = policy.serving.models["r"].scorer.score(batch(({}, {str(n): {} for n in range(len(means) + 1)})))
    assert scores == approx([*means, np.mean(means)], abs=0.06)


@pytest.mark.parametrize("params", ["params.max_examples = 100", ""])
def test_trees_forget_what_is_past_their_count_of_examples_or_of_features(params, monkeypatch):
    if not params:
        monkeypatch.setattr("longplay.bandit.trees._RING", 402)
    policy = policy_of(f'model = "xgboost"\n{params or "params.max_examples = 402"}')
    teach(policy, [(*example[:3], not example[3]) for example in tastes(2000, 1)] + tastes(100), size=70)
    assert policy.probabilities(CANDIDATE_SETS) == approx([0.95, 0.05, 0.05, 0.95])


def test_trees_score_many_candidates_as_xgboost_scores_each_row_written_out(monkeypatch):
    import xgboost

    def example(context, item, _, reward):
        sent = draw.choice([{}, {"x": 0}, {"x": 1}])  # a 0 is not a missing value
        return {"hour": context["hour"]} | sent, item, {"y": draw.random()}, 0.5 * reward + 0.4 * (sent == {"x": 0})

    def side(offers, start, stop, is_item):
        return {int(offers.keys[n] >> 9) * 2 + is_item: offers.values[n] for n in range(start, stop)}

    draw, model = random.Random(0), BoostedTrees()
    examples = [example(*each) for each in tastes()]
    model.learn(batch(*((c, {item: f}) for c, item, f, _ in examples)), np.array([each[3] for each in examples]))
    scorer, rows = model.freeze(), []
    items = {"calm": {"y": 0}, "loud": {"y": 0.7, "unknown": 1}, "new": {}}
    offers = batch(({}, items), *((c, dict(list(items.items())[n % 3 :])) for n, (c, *_) in enumerate(examples[:30])))
    for impression, (first, last) in enumerate(itertools.pairwise(offers.first)):
        context = side(offers, offers.context[impression], offers.start[first], 0)
        for candidate in range(first, last):
            features = context | side(offers, offers.start[candidate], offers.stop[candidate], 1)
            row = np.array([features.get(column, np.nan) for column in scorer.columns.tolist()])
            rows.append([*row, *row[scorer.pairs].prod(axis=0)])
    expected = xgboost.Booster(model_file=bytearray(scorer.booster)).inplace_predict(np.array(rows)).tolist()
    assert scorer.pairs.size
    assert scorer.score(offers).tolist() == expected
    monkeypatch.setattr("longplay.bandit.scorers._ENTRIES_AT_ONCE", 20)
    assert scorer.score(offers).tolist() == expected


def test_trees_do_not_hold_a_copy_of_the_context_for_every_candidate():
    context = {f"n{n}": "yes" for n in range(1024)}
    policy = teach(policy_of("xgboost"), [(context, str(n % 2), {}, n % 2) for n in range(40)])
    offers = batch(*[(context, {str(n): {} for n in range(2000)})] * 10)
    tracemalloc.start()
    try:
        policy.probabilities(offers)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 4 * 1024 * 2000 * 10 / 2  # half of what the copies' values alone would take


FIT_A_DEEP_TREE = """
import re, numpy as np, xgboost
from longplay.features.batch import FeatureBatch
from longplay.features.hashing import hash_candidate, hash_features
from longplay.bandit.trees import BoostedTrees

def peak_mb():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024

draw, model = np.random.default_rng(0), BoostedTrees(rounds=1, max_depth=30)
contexts = [{str(n): value for n, value in enumerate(row)} for row in draw.random((5000, 200)).tolist()]
model.learn(FeatureBatch.of([hash_features(each) + hash_candidate("a", {}) for each in contexts]), draw.random(5000))
before = peak_mb()
model.freeze()
print(peak_mb() - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads the peak of memory from /proc.")
def test_fitting_a_deep_tree_does_not_keep_a_histogram_for_every_node():
    assert int(subprocess.check_output([sys.executable, "-c", FIT_A_DEEP_TREE])) < 300


@pytest.mark.parametrize("model", ["hashed", "probit"])
@pytest.mark.parametrize("bits", [4, 22])
def test_a_stored_model_keeps_its_own_size_whatever_the_settings_say(model, bits):
    settings = f'model = "{model}"\nparams.bits = {{}}'.format
    saved = encode(teach(policy_of(settings(10)), tastes(50)).save())
    same, other = (teach(policy_of(settings(n), decode(saved, LearnerState)), tastes(), time_ms=20) for n in (10, bits))
    assert encode(other.save()) == encode(same.save())
