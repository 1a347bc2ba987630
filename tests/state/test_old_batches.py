"""Release 0.2 itself reads some events, and the records that it makes of them open as today's would."""

import json
import os
import pickle
import random
import subprocess
import sys

import pytest

from harness.release import NO_HISTORY, kept_release
from harness.running import plan_of
from longplay.features.batch import FeatureBatch
from longplay.features.named import read_named
from longplay.schemas.packed import Events, Examples, ShardOutcomes
from longplay.schemas.packing import unpack
from longplay.stages.reward_processor import RewardProcessorState
from tests.support.drawn_events import NOW_MS, TEXTS, drawn
from tests.support.rows import batch_of, rows_of, values_of

pytestmark = pytest.mark.slow
SETTINGS = """
shadow.segments = ["a"]
groupings.kinds = {method = "feature", item_feature = "a"}
rewards.r.kind = "threshold"
policies.named = {reward = "r", model = "river.bandit.BayesUCB"}
"""
AS_0_2 = """
import pickle, sys, tomllib
import numpy as np
from longplay.config.loading import read_settings
from longplay.config.plan import Plan
from longplay.schemas.packed import JoinCounters, Outcomes, ShardOutcomes, Source
from longplay.schemas.packing import pack
from longplay.schemas.records import Record
from longplay.stages.intake.stage import IntakeStage, Probe
from longplay.stages.reward_processor import RewardProcessor

settings, values, now_ms = pickle.load(sys.stdin.buffer)
plan = Plan(read_settings(tomllib.loads(settings)))
records = [Record(n, now_ms, value, None) for n, value in enumerate(values)]
intake = IntakeStage(plan.settings.join, None, plan.raw_features)
[events] = intake.pack(Source(0, "t", "t", 0), 0, len(records), records, Probe(now_ms, (1,), 0))
outcomes = Outcomes(events.impressions, np.zeros(len(values)), np.full(len(values), None))
record = ShardOutcomes(outcomes, now_ms + 1, JoinCounters())
reward = RewardProcessor(plan, 2, lambda job: job, {})
list(reward.step(0, record))
waiting = pack(reward.save())
outputs = [*reward.step(1, ShardOutcomes(Outcomes.none(), now_ms + 1, JoinCounters())), *reward.flush()]
[examples] = [output.examples for output in outputs if output.examples is not None and len(output.examples)]
pickle.dump((pack(events), pack(record), waiting, pack(examples)), sys.stdout.buffer)
"""
ROLLOUT = {"id": "r", "salt": "s", "policy": "p", "control": "c", "ramp": True, "step": 1, "share": 0.5}


def drawn_values(draw):
    for n in range(200):
        event = drawn(draw, TEXTS) | {"id": f"{n:03}", "time": NOW_MS, "position": draw.choice([None, 0, 7])}
        event["candidates"] += [{"id": f"usual-{k}", "features": dict.fromkeys("wxyz", "v")} for k in range(15)]
        if n % 3:
            event["rollout"] = ROLLOUT | {"arm": draw.choice(["control", "treatment"])}
        yield json.dumps(event).encode()


def as_models_see_it(rows):
    return [column.tolist() for column in FeatureBatch.of_rows(rows).with_positions()[:6]]


def test_events_outcomes_the_merge_and_examples_open_as_if_they_had_been_made_today():
    source = kept_release("0.2") or pytest.skip(NO_HISTORY)
    values = list(drawn_values(random.Random(0)))
    command, variables = [sys.executable, "-c", AS_0_2], os.environ | {"PYTHONPATH": str(source)}
    given = pickle.dumps((SETTINGS, values, NOW_MS))
    done = subprocess.run(command, input=given, env=variables, stdout=subprocess.PIPE, check=True)
    events, outcomes, waiting, examples = pickle.loads(done.stdout)
    today = batch_of(values, NOW_MS, plan_of(SETTINGS).wanted_columns)
    expected = [row._replace(features=None, named=read_named(row.named)) for row in rows_of(today)]
    assert all(any(getattr(row, name) for row in expected) for name in ("scores", "assignment", "feature_values"))

    [held] = unpack(waiting, RewardProcessorState, "It").merge.shards[0].held
    for old in unpack(events, Events, "It"), unpack(outcomes, ShardOutcomes, "It").outcomes, held:
        assert [
            row._replace(features=None, named=read_named(row.named)) for row in rows_of(old.impressions)
        ] == expected
        assert as_models_see_it(old.impressions) == as_models_see_it(today)
        assert old.impressions.user_hash.tolist() == today.user_hash.tolist()
        assert old.impressions.item_hash.tolist() == today.item_hash.tolist()

    old = unpack(examples, Examples, "It")
    assert as_models_see_it(old) == as_models_see_it(today)
    assert values_of(old.assignments) == values_of(today.assignment)
    assert list(map(read_named, old.named)) == list(map(read_named, today.named))
    assert old.candidate_sets.scores.sizes.tolist() == today.candidate_sets.scores_by_impression().sizes.tolist()
