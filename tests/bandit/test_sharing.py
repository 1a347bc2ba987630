"""Models that several policies share, and blends of them."""

from collections import Counter

import numpy as np
from msgspec.structs import replace
from pytest import approx

from harness.running import models_of, plan_of
from longplay.bandit.hashed import HashedRegressor
from longplay.bandit.reward_model import Predictions
from longplay.bandit.scorers import LinearScorer
from longplay.features.batch import FeatureBatch
from longplay.features.scaler import Scaler
from longplay.schemas.packing import decode, encode
from longplay.stages.learn_processor import LearnProcessor, LearnProcessorState
from tests.support.examples import FEATURES, examples, feed

BASE = 'join.window = "1m"\nlearn.snapshot_every = "30m"\nrewards = {m.kind = "threshold", other.kind = "time"}\n'
ONE, OTHER = 'policies.one.reward = "m"\n', 'policies.other = {reward = "other", explore = "softmax"}\n'
MIXED = 'policies.mixed = {blend = {other = 3, m = 1}, explore = "proportional"}\n'


def made():
    found = examples(6000)
    found.rewards["other"] = (found.chosen == 0) * 0.5
    return found


def trained(settings, after=None, start=0, stop=None):
    state = after and decode(encode(after.save()), LearnProcessorState)
    feed(learner := LearnProcessor(plan_of(BASE + settings), "learn", b"", state), made(), start=start, stop=stop)
    return learner


def test_a_model_is_trained_once_and_scored_once_for_all_policies_blends_and_estimates(monkeypatch):
    def rows(settings):
        counts.clear()
        trained(settings)
        return dict(counts)

    counts, learn, score = Counter(), HashedRegressor.learn, LinearScorer.score
    monkeypatch.setattr(HashedRegressor, "learn", lambda *a: counts.update(learned=len(a[2])) or learn(*a))
    monkeypatch.setattr(LinearScorer, "score", lambda *a: counts.update(scored=len(a[1].context)) or score(*a))
    alone = rows(ONE + "shadow.reward_models = false")
    goal = 'goal.metric = "other"\npolicies.tuned.blend = "auto"'
    assert alone["learned"] == 6000
    assert rows(ONE + OTHER + MIXED + goal) == {name: 2 * count for name, count in alone.items()}
    assert rows(ONE + 'policies.small = {reward = "m", params.bits = 9}')["learned"] == 3 * 6000


def test_sharing_changes_no_policy():
    together = trained(ONE + OTHER + MIXED)
    for name, settings in {"one": ONE, "other": OTHER, "mixed": MIXED}.items():
        alone = trained(settings)
        assert models_of([alone.save()])[name] == models_of([together.save()])[name]
        for metric, estimate in alone.summary().policies[name].items():
            shared = together.summary().policies[name][metric]
            assert (estimate.snips, estimate.doubly_robust) == (shared.snips, shared.doubly_robust)


def test_a_new_name_starts_fresh_and_a_shared_model_outlives_the_policy_that_it_began_with():
    first = trained(ONE + MIXED, stop=3000)
    second = trained('policies.late.reward = "m"\n' + MIXED, first, start=3000)
    models = models_of([second.save()])
    assert models["mixed"] == models_of([trained(MIXED).save()])["mixed"]
    assert models["late"] == models_of([trained('policies.late.reward = "m"', start=3000).save()])["late"]


def test_a_blend_ranks_by_the_weighted_mean_of_its_models():
    snapshot = trained(MIXED).state.learn.policies["mixed"].serving
    truth = (np.array([0.2, 0.3, 0.7]) + 3 * np.array([0.5, 0, 0])) / 4
    predictions = Predictions(FeatureBatch.of([FEATURES]), b"")
    assert snapshot.scores(predictions) == approx(truth, abs=0.02)
    assert snapshot.probabilities(predictions) == approx(truth / truth.sum(), abs=0.03)


def test_models_share_their_prepared_features_only_if_nothing_that_prepares_them_differs():
    models = trained(MIXED).state.learn.policies["mixed"].serving.models
    first = models["m"]
    assert first.prepares_as(models["other"])
    table = first.scaler.table
    others = {
        "history": not first.inputs.history,
        "base_score": "mine",
        "score_scaler": Scaler(first.inputs.score_scaler.table + 1),
        "names": ["history.item.time"],
        "position": 3,
        "has_slot_category": True,
        "centres": np.zeros((2, 2)),
    }
    assert set(others) == set(first.inputs.__struct_fields__)
    unlike = [replace(first, inputs=replace(first.inputs, **{name: value})) for name, value in others.items()]
    unlike += [replace(first, inputs=None), replace(first, scaler=Scaler(table + 1))]
    unlike += [replace(first, scaler=Scaler(table, tails=first.scaler.tail_table + 1))]
    assert not any(first.prepares_as(other) or other.prepares_as(first) for other in unlike)
