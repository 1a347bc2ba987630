"""Each slot of a decision is scored on what the reward stage gives its logged impression."""

import json
from types import SimpleNamespace

import msgspec

from harness.running import plan_of
from longplay.bandit.exploration import EpsilonGreedy, Rule
from longplay.bandit.snapshot import Snapshot
from longplay.features.named import read_named
from longplay.features.store.single import SingleLookUp
from longplay.serving import decide
from longplay.serving.live_state import LatestState
from longplay.serving.live_store import LiveStore
from longplay.validation.requests import validate_request
from tests.support.known_listeners import START_MS, Driver, parts_of, shown

PLAN = plan_of('join = {window = "1h", clock = "replay"}\nrewards.long = {kind = "threshold"}')
RECORDS = [
    {"item": "a", "time": 0, "features": {"genre": "jazz", "taste": [1, 2]}},
    {"item": "b", "time": 0, "features": {"genre": "rock"}},
    {"user": "u", "time": 0, "features": {"country": "SE", "taste": [3, 4]}},
]


def features_until(until_ms):
    features = LiveStore("features", has_wall_clock=True)
    store = Driver(PLAN).run([*RECORDS, shown(0, START_MS, "v", "a", ["a"])]).processor.feature_store
    features.live.latest = LatestState(SingleLookUp(store), until_ms)
    return features


def decided(features, snapshot, time_ms=START_MS):
    request = {"user": "u", "id": "d", "slots": 3, "candidates": ["a", "b", "unknown"]}
    decision = decide.Decision(validate_request(json.dumps(request).encode()), time_ms)
    features.fill([decision], time_ms)
    decide.decide([decision], snapshot, b"")
    return [json.loads(each) for each in decision.impressions]


def first_left_is_chosen(monkeypatch, needs_names):
    """Returns the impressions, and what the policy was asked."""
    asked = []

    def choose(_, own, key):
        asked.extend(own)
        return [[(0, 1.0)] * len(each.draws) for each in own]

    monkeypatch.setattr(decide, "choose", choose)
    snapshot = SimpleNamespace(policy="p", id=None, scores_each_slot=needs_names, needs_names=needs_names)
    return decided(features_until(START_MS + 1), snapshot), asked


def test_a_slot_that_has_no_item_left_to_pair_with_gets_the_users_vector_back(monkeypatch):
    impressions, asked = first_left_is_chosen(monkeypatch, needs_names=False)
    examples = Driver(PLAN).run([*RECORDS, *(each | {"time": START_MS, "listen_s": 0} for each in impressions)])
    assert [parts_of(each.features) for each in asked] == [words for words, _ in examples.features()]
    assert [len(parts_of(each.features)[0]) for each in asked] == [1, 3, 3]


def test_a_policy_of_named_features_gets_the_catalogue_too(monkeypatch):
    _, asked = first_left_is_chosen(monkeypatch, needs_names=True)
    second = msgspec.to_builtins(read_named(asked[1].named))
    assert second["context"] == {"country": "SE", "taste": [3, 4]}
    assert [each["features"] for each in second["candidates"]] == [{"genre": "rock"}, {}]


def test_a_decision_is_stamped_from_the_first_moment_that_the_store_does_not_cover():
    features = features_until(START_MS + 1)
    uniform = Snapshot.unlearned("p", Rule(EpsilonGreedy()))
    assert ["behind" in each for each in decided(features, uniform)] == [False] * 3
    assert (features.is_overdue(), features.behind_decisions) == (False, 0)
    assert [each["behind"] for each in decided(features, uniform, START_MS + 1)] == [True] * 3
    assert (features.is_overdue(), features.behind_decisions) == (True, 1)
    features.live.latest = features.live.latest._replace(complete_until_ms=START_MS + 2)
    assert not features.is_overdue()
