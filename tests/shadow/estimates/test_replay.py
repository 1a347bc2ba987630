"""Replay and bootstrapped replay, against policies whose value is known."""

import json

import numpy as np
import pytest
from pytest import approx

from harness.events import impression, offered, stream, write_log
from harness.running import longplay, plan_of
from longplay.bandit.policy import Policy
from longplay.bandit.reward_model import RewardModel
from longplay.features.batch import FeatureBatch
from longplay.features.hashing import hash_candidate, hash_features
from longplay.schemas.errors import LongplayError
from longplay.schemas.impressions import CandidateSets
from longplay.shadow.estimates import replay
from longplay.shadow.estimates.replay import Replays
from tests.support.examples import FEATURES, RATES, examples

SETTINGS = """
join.window = "1m"
learn.snapshot_every = "10m"
rewards.m.kind = "threshold"
policies.uniform.explore = "uniform"
policies.learner = {reward = "m", epsilon = 0.3}
"""


def replayed(made, resamples=0, batch=10**9, settings=SETTINGS):
    plan = plan_of(settings)
    replays = Replays(plan.policies, plan.schedule, plan.metrics, resamples)
    for start in range(0, len(made), batch):
        replays.add(made.rows(start, start + batch))
    return {policy: by_metric["m"] for policy, by_metric in replays.results().items()}


def test_replay_keeps_one_in_k_and_finds_each_policys_value():
    results = replayed(examples(30_000))
    for policy, truth in ("uniform", RATES.mean()), ("learner", 0.7 * RATES.max() + 0.3 * RATES.mean()):
        each = results[policy]
        assert each.kept == approx(10_000, abs=250)
        assert each.se == approx(np.sqrt(truth * (1 - truth) / 10_000), rel=0.05)
        assert each.mean == approx(truth, abs=0.018)


@pytest.fixture
def learned(monkeypatch):
    """The rewards that policies are given."""
    learned, learn = [], RewardModel.learn

    def counted(self, shown, rewards, *others):
        learned.extend(rewards)
        learn(self, shown, rewards, *others)

    monkeypatch.setattr(RewardModel, "learn", counted)
    return learned


def test_a_learner_learns_from_what_is_kept_alone(learned):
    result = replayed(examples(3000))["learner"]
    assert (len(learned), np.mean(learned)) == (result.kept, approx(result.mean))


def test_a_learner_of_streams_learns_from_the_kept_streams_alone(learned):
    made = examples(3000)
    made.listen_s = 60 * made.rewards["m"]
    result = replayed(made, settings=SETTINGS.replace("epsilon = 0.3", 'learn_from = "streams"'))["learner"]
    assert learned == [1] * round(result.kept * result.mean)


def test_short_lists_of_candidates_count_for_no_more_than_long_ones():
    made = examples(20_000)
    made.candidate_sets = CandidateSets.of([hash_candidate("x", {}), FEATURES] * 10_000)
    made.chosen[::2], made.propensity[::2], made.rewards["m"][::2] = 0, 1, 1
    assert replayed(made)["uniform"].mean == approx((1 + RATES.mean()) / 2, abs=0.02)


@pytest.mark.slow
def test_the_bootstrap_gives_the_value_and_the_spread_of_a_run_as_long_as_the_log():
    made = examples(2000)
    result = replayed(made, resamples=40)["uniform"]
    mean = made.rewards["m"].mean()
    assert result.bootstrap_mean == approx(mean, abs=0.005)
    assert result.bootstrap_std == approx(np.sqrt(mean * (1 - mean) / 2000), rel=0.3)


def test_the_bootstrap_shakes_the_numeric_context_and_nothing_else(monkeypatch):
    made, seen, probabilities = examples(2000), [], Policy.probabilities
    candidate_set = b"".join(hash_candidate(item, {"length": 5.0}) for item in "xyz")
    made.candidate_sets = CandidateSets.of(
        [hash_features({"age": 20.0 * (n % 2), "city": "a"}) + candidate_set for n in range(2000)]
    )
    plain = FeatureBatch.of_rows(made.rows(0, 1)).values

    def watched(self, predictions):
        batch = predictions.batch
        seen.append(batch.values.reshape(-1, len(plain)))
        return probabilities(self, predictions)

    monkeypatch.setattr(Policy, "probabilities", watched)
    replayed(made, resamples=2)
    values = np.concatenate(seen)[4000:]
    assert (values[:, 1:] == plain[1:]).all()
    assert np.std(values[:, 0] - 20 * (values[:, 0] > 10)) == approx(0.1 * 10, rel=0.05)


def test_no_result_depends_on_the_batch_size():
    assert replayed(examples(1500), 2, batch=77) == replayed(examples(1500), 2)


def test_a_log_too_long_for_a_bootstrap_is_refused(monkeypatch):
    monkeypatch.setattr(replay, "MAX_BOOTSTRAP_BYTES", 100_000)
    with pytest.raises(LongplayError, match="use --replay"):
        replayed(examples(1000), 2)


def test_the_backtest_replays_when_asked_and_writes_its_report(tmp_path):
    events = [event for n in range(60) for event in stream(f"i{n}", n, 45, propensity=0.5, candidates=offered(*"ab"))]
    log = write_log(tmp_path / "a.jsonl", events)
    assert json.loads(longplay("backtest", log, "--json").stdout)["replay"] == {}
    assert "replay of stream_30s" in longplay("backtest", log, "--bootstrap", 2, "--out", tmp_path).stdout
    result = json.loads((tmp_path / "summary.json").read_text())["replay"]["baseline"]["stream_30s"]
    assert (result["mean"], result["bootstrap_mean"], 15 < result["kept"] < 45) == (1, 1, True)
    assert "above_mean" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("fields", "words"),
    [({"propensity": 0.9, "candidates": offered(*"ab")}, "propensity of 0.9 among 2"), ({}, "this log has none")],
)
def test_a_log_that_is_not_uniformly_random_is_refused(tmp_path, fields, words):
    result = longplay("backtest", write_log(tmp_path / "a.jsonl", [impression("a", **fields)]), "--replay")
    assert (result.exit_code, words in result.stderr) == (1, True)
