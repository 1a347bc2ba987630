"""`exclude` and `forget` on the catalogue and history: the real agents, on a broker in memory."""

import random

import numpy as np
import pytest

from harness.running import plan_of, run
from longplay.features.hashing import hash_candidate
from longplay.features.store.store import FeatureStore
from longplay.schemas.columns import id_hashes
from longplay.schemas.lists import WordLists
from longplay.schemas.records import Form
from longplay.state.checkpoint_follower import CheckpointFollower
from tests.agents.test_forget import GONE, STAYS, expire, places, until_they_leave
from tests.support import repairs
from tests.support.known_listeners import as_rows
from tests.support.repairs import END, EVENTS, SETTINGS, at, exclude, forget, play, played
from tests.support.simulation import Simulation
from tests.support.stored import feed

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_models")]
USERS = [*map(str, range(12)), GONE, STAYS]


def with_catalogue(events, users):
    """The same log with bare ids, among changes of the catalogue."""
    draw = random.Random(0)
    bare = [each | {"candidates": [one["id"] for one in each.get("candidates", [])] or None} for each in events]
    bare = [new if "candidates" in old else old for old, new in zip(events, bare, strict=True)]
    changes = []
    for hour in range(END - 2):
        changes.append({"item": draw.randrange(8), "time": at(hour), "features": {"genre": draw.choice("abc")}})
        changes.append({"user": users[hour % len(users)], "time": at(hour), "features": {"plan": draw.choice("xy")}})
    return sorted([*changes, *bare], key=lambda event: event["time"])


def served(simulation, hour):
    """What a server that starts now gives each user, for all items."""
    follower = CheckpointFollower("features", FeatureStore)
    for key, value in simulation.broker.records(simulation.topics.features):
        follower.add(key, value)
    features = WordLists.of([b"".join(hash_candidate(str(item), {}) for item in range(8))] * len(USERS))
    found = follower.changed().look_up(features, id_hashes(USERS)[:, 0].copy(), np.full(len(USERS), at(hour)))
    return dict(zip(USERS, as_rows(found.features, found.history), strict=True))


@pytest.mark.long
@pytest.mark.parametrize("shards", [1, 3])
def test_exclude_takes_plays_out_of_the_history_and_leaves_the_catalogue(shards):
    last = {"id": "last", "time": at(END - 1) - 1, "user": "last", "item": "last"}
    events = [*with_catalogue(EVENTS, USERS), last]
    kept = [each for each in events if "features" in each or each in repairs.without((52.5, 59), events=[each])]
    simulation = played(shards=shards, events=events)
    before = served(simulation, END)
    exclude(simulation, 52.5, 59)
    assert repairs.models(simulation) == run(kept, SETTINGS).models
    after = served(simulation, END)
    assert after == served(played(events=kept), END)
    assert after != before
    assert [words for words, _ in after.values()] == [words for words, _ in before.values()]


def test_forget_takes_a_user_out_of_the_catalogue_the_history_and_the_servers():
    events = with_catalogue(until_they_leave(36), [STAYS])
    record = {"user": GONE, "time": at(1), "features": {"nickname": f"is {GONE}"}}
    simulation = play(Simulation(plan_of(SETTINGS), 0), 0, 36, sorted([record, *events], key=lambda e: e["time"]))
    (context, *_), history = served(simulation, 36)[GONE]
    assert context
    assert any(history)
    assert {simulation.topics.users, simulation.topics.features} <= places(simulation, GONE)

    forget(simulation, [GONE], 36)
    simulation.broker.topics[simulation.topics.users][0].append(GONE.encode(), None, at(36), Form.USER)
    feed(simulation, [], at(36.01))
    (context, *_), history = served(simulation, 36)[GONE]
    assert not context
    assert not any(history)
    assert all(any(part) for part in served(simulation, 36)[STAYS])

    play(simulation, 37, 40, events, step=1)
    play(simulation, 40, END, events)
    expire(simulation, at(40))
    simulation.broker.topics[simulation.topics.users][0].compact(keep_tombstones=False)
    assert places(simulation, GONE) == set()
