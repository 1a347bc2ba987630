"""Features and other inputs that stop coming are missed, however long they had come."""

import numpy as np
import pytest

from harness.running import plan_of
from longplay.features.hashing import hash_candidate, hash_features
from longplay.monitor.absence import Absence
from longplay.schemas.impressions import CandidateSets
from longplay.stages.learn_processor import LearnProcessor
from tests.support.examples import examples, feed

SETTINGS = 'rewards.m.kind = "threshold"\npolicies.any.explore = "uniform"\nmoments.half_life = "4h"'
CONTEXT, ITEM = {"device": "tv", "age": 30.0}, {"genre": "jazz", "tracks": 12.0}


def features(context=CONTEXT, item=ITEM):
    return hash_features(context) + b"".join(hash_candidate(id, item) for id in "xyz")


def alerts_of(learner, made, *arguments):
    return [alert for output in feed(learner, made, *arguments) for alert in output.alerts if "drift" not in alert.kind]


@pytest.mark.parametrize(
    ("later", "words"),
    [
        (features(item={}), "about 1 categorical and 1 numeric in each candidate."),
        (features({"age": 30.0}), "about 1 categorical in the context."),
        (features({"device": "tv", "years": 30.0}), "about 1 numeric in the context."),
        (features({"device": "tv", "age": "30"}), "about 1 numeric in the context."),
    ],
)
@pytest.mark.parametrize("start", [3000, 3260])
def test_features_that_are_lost_after_a_healthy_start_raise_one_alert_until_they_return(later, words, start):
    made = examples(9000)
    made.candidate_sets = CandidateSets.of([later if start <= n < 7000 else features() for n in range(9000)])
    learner = LearnProcessor(plan_of(SETTINGS), "learn", b"")
    [alert] = alerts_of(learner, made, 333, 0, 7000)
    assert (alert.kind, words in alert.message, learner.summary().standing) == ("features_differ", True, [alert.kind])
    assert (alerts_of(learner, made, 333, 7000), learner.summary().standing) == ([], [])


@pytest.mark.slow
def test_a_loss_that_was_meant_ends_its_alert_after_a_half_life():
    made = examples(14_000)
    made.candidate_sets = CandidateSets.of([features(item=ITEM if n < 3000 else {}) for n in range(14_000)])
    learner = LearnProcessor(plan_of(SETTINGS), "learn", b"")
    assert (len(alerts_of(learner, made)), learner.summary().standing) == (1, [])


@pytest.mark.slow
def test_values_that_change_new_features_and_optional_ones_raise_nothing():
    made, random = examples(12_000), np.random.default_rng(0)
    contexts = (
        CONTEXT | {"hour": str(n // 600)} | ({"mood": 1.0} if random.random() < 0.6 * (n < 6000) else {})
        for n in range(12_000)
    )
    made.candidate_sets = CandidateSets.of(
        [features(each | ({"new": "a"} if n > 8000 else {})) for n, each in enumerate(contexts)]
    )
    assert alerts_of(LearnProcessor(plan_of(SETTINGS), "learn", b""), made) == []


def test_propensities_that_stop_are_missed_even_with_no_goal_and_those_that_never_came_are_not():
    made = examples(5000)
    made.propensity[3000:] = 0
    [alert] = alerts_of(LearnProcessor(plan_of(SETTINGS), "learn", b""), made)
    assert alert.message.startswith("None of the last 1,000 impressions has a propensity")
    made.propensity[:] = 0
    assert (
        alerts_of(learner := LearnProcessor(plan_of(SETTINGS), "learn", b""), made) == learner.summary().standing == []
    )


@pytest.mark.parametrize("seed", range(5))
def test_an_absence_is_the_same_in_batches_as_one_record_at_a_time(seed):
    random = np.random.default_rng(seed)
    have_it = (random.random(3000) < random.choice([0, 0.02, 0.5, 1], 30).repeat(100)).astype(bool)
    single, batched, rows = Absence(), Absence(), []
    expected = [row for row, has_it in enumerate(have_it) if single.add(has_it, 40)]
    for start in range(0, 3000, 70):
        rows += [start + row for row, _ in batched.add_many(have_it[start : start + 70], 40)]
    assert (rows, batched) == (expected, single)
    assert rows


def test_what_is_rare_is_missed_only_after_many_of_its_usual_gaps():
    absence = Absence()
    assert not absence.add_many(np.arange(900) % 90 == 89, 100)
    assert [row for row, _ in absence.add_many(np.zeros(3000, bool), 100)] == [20 * 90 - 1]
