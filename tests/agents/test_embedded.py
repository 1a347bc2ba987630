"""The whole pipeline on a simulated world whose truth is known."""

import itertools

import numpy as np
import pytest
from pytest import approx

from harness.running import run
from tests.support.planted import MEAN_S, START_MS, PlantedWorld, probability_of_at_least
from tests.support.settings import EVERYTHING

pytestmark = pytest.mark.slow
WORLD = PlantedWorld()


@pytest.fixture(scope="module")
def result():
    return run(WORLD.events(), EVERYTHING.replace('window = "1h"', 'window = "12h"'))


def best_candidate(values):
    """The mean over users and offers of the best candidate's value. A candidate set is drawn without replacement."""
    random = np.random.default_rng(0)
    candidate_sets = random.random((200_000, WORLD.items)).argsort(axis=1)[:, : WORLD.candidates]
    return values[:, candidate_sets % 4].max(axis=2).mean()


def test_the_running_moments_reach_the_planted_ones(result):
    last = {}
    for reward in result.values("rewards"):
        last[int(reward["user"]) % 3, int(reward["item"]) % 4] = reward["groups"]["taste"]
    assert len({(group["user"], group["item"]) for group in last.values()}) == 12
    for cell, group in last.items():
        # The thinnest cell has 250 streams, so its mean has a standard error of 6%.
        assert group["mean_s"] == approx(MEAN_S[cell], rel=0.2)
        assert group["std_s"] == approx(MEAN_S[cell], rel=0.3)
        assert group["gamma"] == approx(1 / group["mean_s"])


def test_snips_agrees_with_each_policys_true_value_and_learning_beats_probability(result):
    truth = probability_of_at_least(30)
    uniform, greedy = truth.mean(), 0.9 * best_candidate(truth) + 0.1 * truth.mean()
    assert result.summary["policies"]["uniform"]["stream_30s"]["snips"] == approx(uniform, abs=0.008)

    learned = [
        record
        for record in result.values("monitor")
        if record["kind"] == "estimate" and (record["policy"], record["metric"]) == ("baseline", "stream_30s")
    ]
    for records, true_value in (learned[:12], uniform), (learned[48:], greedy):  # hourly; the first snapshot needs 12
        weights = [each["n"] * each["mean_weight"] for each in records]
        assert np.average([each["snips"] for each in records], weights=weights) == approx(true_value, abs=0.025)
    assert greedy > 2 * uniform


def test_no_result_depends_on_the_batch_size():
    events = list(PlantedWorld(impressions=1500, days=2).events())
    small, large = run(events, EVERYTHING, batch_records=7), run(events, EVERYTHING)
    assert (small.summary, small.models) == (large.summary, large.models)
    assert [small.records[topic] == large.records[topic] for topic in ("rewards", "monitor")] == [True, True]


def test_nothing_later_changes_a_reward_or_an_estimate():
    events, cut_ms = list(PlantedWorld(impressions=3000, days=3).events()), START_MS + 40 * 3_600_000
    earlier = {event["id"] for event in events if "item" in event and event["time"] < cut_ms}
    whole = run(events, EVERYTHING)
    part = run([event for event in events if event.get("impression", event["id"]) in earlier], EVERYTHING)
    assert part.records["rewards"] == whole.records["rewards"][: len(earlier)]
    finals = [[value for _, value in each.records["monitor"] if b'"final":true' in value] for each in (part, whole)]
    assert len(finals[0]) > 300
    assert finals[0] == list(itertools.islice(finals[1], len(finals[0])))
