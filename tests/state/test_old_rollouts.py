"""Release 0.2 itself measures a ramp and checkpoints it, and today's code goes on from that."""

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
from harness.ramp_worlds import PER_USER_GUARDRAILS, new_ramp
from harness.release import NO_HISTORY, kept_release
from harness.running import plan_of
from longplay.schemas.columns import Categories, objects
from longplay.shadow.rollouts.buckets import buckets_of
from longplay.stages.learn_processor import LearnProcessor, LearnProcessorState
from longplay.state.chunks import assemble
from longplay.state.promotions import in_force
from tests.state.test_old_evidence import AS_0_2, in_format_2
from tests.support.rows import values_of

pytestmark = pytest.mark.slow
SETTINGS = logs.SETTINGS.format(goal=logs.SAVES, bound="")
SALTS = "0123456789abcdef", "fixed-0123456789abcdef"
"""The first is one that release 0.2 made. Upgraded servers may log the second before the workers are upgraded."""
STORED = 4000


def examples_of(salt):
    made = logs.examples_of(logs.turning(np.random.default_rng(0), day=99, size=20_000))
    made.user_hashes = np.random.default_rng(1).choice(np.random.default_rng(2).integers(2**63, size=3000), len(made))
    made.listen_s = 60 * made.rewards["streamed"]
    treatment = msgspec.structs.replace(in_force(new_ramp("a", 0.5), []).assignment, salt=salt)
    arms = Categories.of([msgspec.structs.replace(treatment, arm="control"), treatment])
    made.assignments = arms[(buckets_of(made.user_hashes, salt) < 5000).astype(int)]
    return made


@pytest.fixture(scope="module")
def stored():
    """For each salt, a way to resume from what 0.2 made of the first days, and 0.2's report of those."""
    source = kept_release("0.2") or pytest.skip(NO_HISTORY)
    records = []
    for salt in SALTS:
        first = examples_of(salt).rows(0, STORED)
        first.assignments = objects([msgspec.json.encode(each) for each in values_of(first.assignments)])
        records.append(in_format_2(first))
    variables = os.environ | {"PYTHONPATH": str(source)}
    given = pickle.dumps((SETTINGS, records))
    done = subprocess.run(
        [sys.executable, "-c", AS_0_2], input=given, env=variables, stdout=subprocess.PIPE, check=True
    )
    results = dict(zip(SALTS, pickle.loads(done.stdout), strict=True))

    def resume(salt, settings=""):
        names, chunks, summary = results[salt]
        state = assemble(names, LearnProcessorState, 2, chunks.__getitem__)
        return LearnProcessor(plan_of(f"{SETTINGS}\n{settings}"), "learn", b"", state), json.loads(summary)["rollout"]

    return resume


def go_on(learner, salt):
    made = examples_of(salt)
    return [alert.kind for output in learner.step(made.rows(STORED, len(made))) for alert in output.alerts]


def test_a_ramp_keeps_its_last_look_and_goes_on_to_the_lifts_of_an_unbroken_run(stored):
    learner, old = stored(SALTS[0])
    new = msgspec.to_builtins(learner.summary().rollout)
    assert (new["metrics"], new["look"]["impressions"]) == (old["metrics"], old["look"]["impressions"])
    assert not {"wrong_arm", "sample_ratio_mismatch"} & set(go_on(learner, SALTS[0]))
    list((unbroken := LearnProcessor(plan_of(SETTINGS), "learn", b"")).step(examples_of(SALTS[0])))
    found, expected = learner.summary().rollout, unbroken.summary().rollout
    assert (found.metrics, found.per_bucket) == (expected.metrics, expected.per_bucket)
    assert found.look.impressions == expected.look.impressions != old["look"]["impressions"]
    name = "listen_s_per_user"
    assert found.per_user[name].relative == approx(expected.per_user[name].relative)
    assert found.per_user["days_per_user"].lower < 0 < found.per_user["days_per_user"].upper


def test_a_guardrail_that_is_added_at_the_upgrade_waits_for_the_next_look(stored):
    learner, _ = stored(SALTS[0], PER_USER_GUARDRAILS)
    assert learner.ramp(None).ramp_steps == []
    assert "the last look has no listen_s_per_user" in learner.summary().rollout.message


def test_a_ramp_that_upgraded_servers_began_under_old_workers_starts_its_step_again(stored):
    learner, old = stored(SALTS[1])
    assert (old["waiting_for"], learner.summary().rollout.waiting_for) == ("arms", "hold")
    assert not {"wrong_arm", "sample_ratio_mismatch"} & set(go_on(learner, SALTS[1]))
    assert learner.summary().rollout.metrics["streamed"].upper is not None
