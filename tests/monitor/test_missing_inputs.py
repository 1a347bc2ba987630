"""A policy that lacks its reward or its scores is not evaluated wrongly, and says what it lacks."""

import json

import numpy as np
import pytest

from harness.events import impression
from harness.running import plan_of, run
from longplay.dashboard.state import Dashboard
from longplay.dashboard.view import view_json
from longplay.schemas.impressions import CandidateSets
from longplay.schemas.packing import decode, encode
from longplay.stages.learn_processor import LearnProcessor, LearnProcessorState
from tests.support.examples import FEATURES, examples, feed

NEW_REWARD = """
join.window = "1m"
learn.snapshot_every = "10m"
groupings.g = {users = 2, items = 3}
rewards = {m.kind = "threshold", new.kind = "time"}
policies = {old.reward = "m", waiting.reward = "new"}
"""
LOGGING = 0.2, 0.2, 0.6
"""Better than the uniform choice of a policy that has learned nothing."""


def alerts_of(outputs):
    return [alert for output in outputs for alert in output.alerts if alert.kind.startswith("missing")]


@pytest.mark.slow
def test_a_policy_is_evaluated_only_on_examples_that_carry_its_reward_and_says_what_it_waits_for():
    stage = LearnProcessor(plan := plan_of(NEW_REWARD), "learn", b"")
    [alert] = alerts_of(feed(stage, examples(30_000, logging=LOGGING), 1000, stop=20_000))
    assert (alert.kind, "[rewards.new]" in alert.message) == ("missing_reward", True)
    stage = LearnProcessor(plan, "learn", b"", decode(encode(stage.save()), LearnProcessorState))
    summary = stage.summary()
    for estimate in *summary.policies["waiting"].values(), summary.policies["old"]["new"]:
        assert (estimate.n, estimate.reason.startswith("It waits for the reward new.")) == (0, True)
    assert summary.policies["old"]["m"].n == 20_000
    assert {(each.n, each.verdict) for each in summary.comparisons if each.policy == "waiting"} == {(0, "undecided")}
    assert summary.cells["g"]["waiting"]["m"].n == []
    (board := Dashboard(plan)).add(summary)
    assert summary.standing == ["missing_reward"]
    assert [notice["title"] for notice in json.loads(view_json(board))["notices"]] == ["Reward missing"]

    assert not alerts_of(feed(stage, examples(30_000, logging=LOGGING, metrics=("m", "new")), start=20_000))
    summary = stage.summary()
    assert (summary.standing, summary.policies["waiting"]["m"].n) == ([], 10_000)
    assert summary.comparison("waiting", "old", "m").n == 10_000
    assert summary.comparison("waiting", "logged", "m").verdict == "better"
    assert np.isfinite(stage.state.evaluate.evidence.values.sums.array).all()


@pytest.mark.parametrize(
    ("scores", "words"),
    [
        ({"prod_v2": 1}, 'Did you mean "prod_v2"?'),
        ({"prod": None}, "in 100.0% of recent decisions"),
        ({'a"prod': 1, "x,": 2}, "chooses at random"),
        (None, "ranks by scores.prod"),
        ({"prod": 0, "a": 1}, None),
    ],
)
def test_scores_that_never_come_under_their_name_raise_one_alert_in_shadow(scores, words):
    candidates = [{"id": "a"}, {"id": "b", "scores": scores}]
    events = [impression(n, 600 * n, propensity=0.5, candidates=candidates) for n in range(50)]
    events.append(impression("no choice", propensity=1, candidates=candidates[:1]))
    result = run(events, 'rewards.m.kind = "threshold"\npolicies.ours.scores = "prod"')
    assert [(each["kind"], words in each["message"]) for each in result.values("alerts")] == (
        [("missing_scores", True)] if words else []
    )
    assert result.values("monitor")[-1]["standing"] == (["missing_scores"] if words else [])


@pytest.mark.slow
def test_the_alert_on_scores_ends_once_they_come_and_a_rare_gap_raises_none():
    made = examples(40_000)
    has_score = np.arange(40_000) >= 2000
    has_score[30_000::500] = False
    made.candidate_sets = CandidateSets.of([FEATURES] * 2, [[], [{"prod": 1.0}, {}, {}]])[has_score.astype(int)]
    stage = LearnProcessor(plan_of('rewards.m.kind = "threshold"\npolicies.ours.scores = "prod"'), "learn", b"")
    assert (len(alerts_of(feed(stage, made, 100))), stage.summary().standing) == (1, [])


@pytest.mark.kafka
@pytest.mark.parametrize("policy", ['{scores = "prod"}', '{reward = "m", base_score = "prod"}'])
def test_a_server_and_a_worker_say_that_the_scores_do_not_come_and_stay_ready(namespace, policy):
    settings = f'join = {{window = "2s", grace = "1s"}}\nrewards.m.kind = "threshold"\npolicies.ours = {policy}'
    space = namespace(f'{settings}\nserve.live = "ours"').create()
    server, worker = space.server().wait_until_ready(), space.worker().wait_until_ready()
    request = {"user": "u", "candidates": [{"id": id, "scores": {"prod_v2": 1}} for id in "ab"]}
    assert server.get("/v1/decide", json.dumps(request))[0] == 200
    warning = "ok\nmissing_scores: a policy chooses at random, because the candidates lack its scores\n"
    space.wait(lambda: server.get("/readyz") == worker.get("/readyz") == (200, warning), "both warnings")
    alerts = space.wait(lambda: len(found := space.values("alerts")) == 2 and found, "both alerts")
    assert {(each["kind"], 'Did you mean "prod_v2"?' in each["message"]) for each in alerts} == {
        ("missing_scores", True)
    }
