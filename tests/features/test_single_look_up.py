"""One decision has a kernel of its own in the feature store. It must get, to the last bit, what the examples get."""

import numpy as np
import pytest

from harness.running import plan_of
from longplay.features.hashing import hash_candidate
from longplay.features.store.single import SingleLookUp
from longplay.schemas.lists import WordLists
from tests.support.known_listeners import START_MS, Driver, drawn_events, is_change, outcomes_of, shown

SETTINGS = """
join = {window = "1h", clock = "replay"}
rewards.stream_30s = {kind = "threshold"}
groupings.taste = {users = 2, items = 3, every = "6h"}
"""


def with_vectors(events):
    """Every user and most items of the catalogue get one."""
    return [
        event | {"features": event["features"] | {"taste": [n, 0.5]}} if event.get("features") and n % 4 else event
        for n, event in enumerate(events)
    ]


def both_ways(store, features, candidates, user_hash, time_ms):
    def plain(features, history, is_too_large):
        columns = history and (history.names, history.values.tolist(), history.first.tolist(), *history.user_cluster)
        return features, columns, is_too_large

    general = store.look_up(WordLists.of([features]), np.array([user_hash]), np.array([time_ms]))
    alone = SingleLookUp(store)(features, candidates, user_hash, time_ms)
    in_a_batch = plain(general.features.words.tobytes(), general.history, general.is_too_large[0])
    return plain(alone.features, alone.history, alone.is_too_large), in_a_batch


@pytest.mark.parametrize(
    ("settings", "prepared"),
    [
        ("", list),
        ("", with_vectors),
        ("", lambda events: [event for event in events if not is_change(event)]),
        ("history.plays = 0", list),
    ],
    ids=["plain", "vectors", "no catalogue", "no history"],
)
def test_alone_a_decision_gets_what_it_gets_in_a_batch(settings, prepared):
    events = prepared(drawn_events(0, count=400))
    store = Driver(plan_of(SETTINGS + settings)).run(events).processor.feature_store
    rows = outcomes_of([event for event in events if not is_change(event)]).impressions
    features = rows.candidate_sets.features_by_impression().as_bytes()
    found = []
    for sent, user_hash, time_ms in zip(features, rows.user_hash.tolist(), rows.time_ms.tolist(), strict=True):
        alone, general = both_ways(store, sent, 4, user_hash, time_ms)
        assert alone == general
        found.append(alone)
    assert (features != [words for words, _, _ in found]) == any(map(is_change, events))
    assert any(history and np.any(history[1]) for _, history, _ in found) == (not settings)


@pytest.mark.parametrize(("candidates", "is_too_large"), [(81, False), (82, False), (396, False), (397, True)])
def test_a_large_decision_gets_the_same_too(candidates, is_too_large):
    """Each candidate has 101 words once it is filled. The kernel takes 8,192, and an event 40,000."""
    record = {"item": "wide", "time": 0, "features": {f"f{n}": n for n in range(1, 101)}}
    store = Driver(plan_of(SETTINGS)).run([record, shown(0, START_MS, "u", "wide", ["wide"])]).processor.feature_store
    alone, general = both_ways(store, hash_candidate("wide", {}) * candidates, candidates, 0, START_MS)
    assert alone == general
    assert (len(alone[0]) // 8, alone[2]) == (candidates * (1 if is_too_large else 101), is_too_large)
