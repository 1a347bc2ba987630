"""Release 0.2 itself gathers evidence and checkpoints it, and today's code goes on from that."""

import json
import os
import pickle
import subprocess
import sys

import msgspec
import numpy as np
import pytest
from pytest import approx

from harness import broken_logs as logs
from harness.release import NO_HISTORY, kept_release
from harness.running import plan_of
from longplay.features.batch import FeatureBatch
from longplay.features.hashing import with_positions
from longplay.schemas.columns import objects
from longplay.schemas.packing import encode
from longplay.stages.learn_processor import LearnProcessor, LearnProcessorState
from longplay.state.chunks import assemble
from tests.support.rows import values_of

pytestmark = pytest.mark.slow
SETTINGS = (
    logs.SETTINGS.format(goal=logs.SAVES, bound=', min_propensity = 0.5, segments = ["kind"]').replace('"2d"', '"1d"')
    + 'policies.any.explore = "uniform"\npolicies.zealous = {scores = "new", epsilon = 0}'
    + '\npolicies.tuned.blend = "auto"'
)
AS_0_2 = """
import pickle, sys, tomllib, msgspec
from longplay.config.loading import read_settings
from longplay.config.plan import Plan
from longplay.schemas.packed import Examples
from longplay.schemas.packing import decode
from longplay.stages.learn_processor import LearnProcessor
from longplay.state.chunks import split

settings, logs = pickle.load(sys.stdin.buffer)
results = []
for examples in logs:
    learner, chunks = LearnProcessor(Plan(read_settings(tomllib.loads(settings))), "learn", b""), {}
    list(learner.step(decode(examples, Examples)))
    names = split(learner.save(), chunks)
    chunks = {name: bytes(each) for name, each in chunks.items()}
    results.append((names, chunks, msgspec.json.encode(learner.summary())))
pickle.dump(results, sys.stdout.buffer)
"""
RANDOM = np.random.default_rng(0)
LOGS = {
    "better": logs.turning(RANDOM, day=99, size=40_000),
    "turned": logs.turning(RANDOM, day=14, size=40_000),
    "slates": logs.shelves(RANDOM, slots=2, items=3, epsilon=1, count=20_000),
}
STORED = 30_000


def examples_of(name):
    made = logs.examples_of(LOGS[name])
    made.segments = {"kind": objects(["ab"[n // 2 % 2] for n in range(len(made))])}
    made.policy = objects(["pqq"[n % 3] for n in range(len(made))])
    return made


def in_format_2(examples):
    """It had a `bytes` of features for each example, in which a category had the value 1, and the scores as JSON."""
    sets = examples.candidate_sets
    scores = [[] for _ in range(len(sets.features))]
    owners = np.repeat(np.arange(len(scores)), sets.scores.sizes)
    for owner, place, name, value in zip(
        owners, sets.scores.candidate, values_of(sets.scores.name), sets.scores.value.tolist(), strict=True
    ):
        scores[owner] += [{}] * int(place + 1 - len(scores[owner]))
        scores[owner][place][name] = value
    fields = msgspec.structs.asdict(examples) | {"candidate_sets": None}
    features = with_positions(sets, examples.position)
    features.words = features.words.copy()
    features.words.view(np.float32)[1::2] = FeatureBatch.of_lists(features).values
    fields["features"] = objects(features.as_bytes())
    fields["scores"] = objects([msgspec.json.encode(each) for each in scores])[sets.number]
    return encode(fields)


@pytest.fixture(scope="module")
def stored():
    """For each log, a way to resume from what 0.2 made of its first three weeks, and 0.2's summary of those."""
    source = kept_release("0.2") or pytest.skip(NO_HISTORY)
    given = pickle.dumps((SETTINGS, [in_format_2(examples_of(name).rows(0, STORED)) for name in LOGS]))
    command, variables = [sys.executable, "-c", AS_0_2], os.environ | {"PYTHONPATH": str(source)}
    done = subprocess.run(command, input=given, env=variables, stdout=subprocess.PIPE, check=True)
    results = dict(zip(LOGS, pickle.loads(done.stdout), strict=True))

    def resume(name):
        names, chunks, summary = results[name]
        state = assemble(names, LearnProcessorState, 2, chunks.__getitem__)
        return LearnProcessor(plan_of(SETTINGS), "learn", b"", state), json.loads(summary)

    return resume


def test_estimates_lifts_and_a_ship_are_carried_over(stored):
    learner, old = stored("better")
    new = msgspec.to_builtins(learner.summary())
    assert new["goal"]["recommended"] == old["goal"]["recommended"] == "zealous"
    for name, lifts in old["goal"]["policies"]["new"]["lifts"].items():
        found = new["goal"]["policies"]["new"]["lifts"][name]
        assert (found["relative"], found["recent"]) == approx((lifts["relative"], lifts["recent"]))
        assert (found["lower"], found["upper"]) == approx((lifts["lower"], lifts["upper"]), abs=0.04)
    for found, each in zip(new["comparisons"], old["comparisons"], strict=True):
        assert (found["n"], found["lift"]) == (each["n"], approx(each["lift"], abs=1e-8))
    segments = (each["segments"]["kind"]["b"]["new"]["saved"] for each in (new, old))
    assert next(segments) == approx(next(segments), abs=0.005)


def test_the_blends_that_were_tried_and_what_each_served_policy_earned_are_carried_over(stored):
    learner, old = stored("better")
    new = msgspec.to_builtins(learner.summary())
    tuning = new["goal"]["policies"]["tuned"]["tuning"]
    assert tuning["tried"]
    before = old["goal"]["policies"]["tuned"]["tuning"]
    assert (tuning["tried"], tuning["chosen"]) == (before["tried"], before["chosen"])
    assert tuning["note"].partition(",")[0] == before["note"].partition(",")[0] == "It keeps its first weights"
    assert list(new["served"]) == ["p", "q"]
    for policy, by_metric in old["served"].items():
        for metric, observed in by_metric.items():
            found = new["served"][policy][metric]
            assert (found["n"], found["mean"]) == (observed["n"], observed["mean"])


def test_it_goes_on_to_the_lifts_of_an_unbroken_run_with_intervals_that_are_no_narrower(stored):
    made, (learner, _) = examples_of("better"), stored("better")
    list(learner.step(made.rows(STORED, len(made))))
    list((unbroken := LearnProcessor(plan_of(SETTINGS), "learn", b"")).step(made))
    for found, each in zip(learner.summary().comparisons, unbroken.summary().comparisons, strict=True):
        assert (found.n, found.lift) == (each.n, approx(each.lift, abs=1e-8))
        assert found.upper - found.lower > 0.9 * (each.upper - each.lower)
    assert learner.summary().comparison("new", "any", "streamed").verdict == "better"


def test_a_ship_that_the_last_week_contradicts_is_taken_back_at_once(stored):
    learner, old = stored("turned")
    goal = learner.summary().goal
    assert (old["goal"]["policies"]["new"]["verdict"], goal.policies["new"].verdict) == ("ship", "wait")
    assert "surely fails" in goal.policies["new"].reason


def test_slates_keep_their_estimates_and_their_verdict_starts_again(stored):
    learner, old = stored("slates")
    new = learner.summary()
    slate, old_slate = new.slates.policies["new"]["streamed"], old["slates"]["policies"]["new"]["streamed"]
    assert (slate.snips, slate.ess) == approx((old_slate["snips"], old_slate["ess"]), rel=0.002)
    assert slate.per_slot == approx(old["policies"]["new"]["streamed"]["snips"])
    assert (new.goal.policies["new"].verdict, new.goal.policies["new"].n) == ("wait", 0)
    list(learner.step(examples_of("slates").rows(STORED, 40_000)))
    assert learner.summary().policies["new"]["streamed"].n == 5000
