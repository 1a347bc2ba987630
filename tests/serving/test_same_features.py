"""Servers follow the catalogue and history, on a real broker and the wall clock."""

import json
import random
import signal
import time
from contextlib import ExitStack
from datetime import datetime

import pytest

from harness.events import encoded, write_log
from longplay import Client, Decider, InvalidEvent
from longplay.agents.embedded.pipeline import Pipeline, backtest
from longplay.files import open_log
from longplay.schemas.columns import id_hash
from longplay.schemas.packed import Examples
from longplay.schemas.packing import unpack
from longplay.schemas.times import epoch_ms
from longplay.serving import decide
from tests.support.known_listeners import as_rows, history_of, parts_of

pytestmark = pytest.mark.kafka

SETTINGS = """
join = {window = "3s", grace = "3s"}
learn = {snapshot_every = "2s", delay = "4s"}
topics = {shards = 3, partitions = 2}
shadow = {reward_models = false}
groupings.level = {method = "levels", users = 2, items = 2, every = "3s", delay = "1s"}
rewards.long = {kind = "mean", grouping = "level"}
policies.learned = {reward = "long", epsilon = 0.5, params = {bits = 8}}
"""
USERS = [f"u{n}" for n in range(8)]
ITEMS = [f"i{n}" for n in range(10)]


def now_ms():
    return time.time_ns() // 1_000_000


def programs(space, stack):
    where = {"bootstrap_servers": space.address, "namespace": space.name}
    return [stack.enter_context(kind(space.config, **where)) for kind in (Decider, Client)]


class Traffic:
    """Makes decisions, plays and changes of the catalogue, and notes what the policy was given for each slot."""

    def __init__(self, decider, client, monkeypatch):
        self._decider = decider
        self._client = client
        self._draw = random.Random(0)
        self._asked = []
        self.count = 0
        self.used = {}
        """The features of each slot that was not stamped as behind, by its user's hash, time and position."""
        choose = decide.choose

        def noting(snapshot, asked, key):
            self._asked += asked
            return choose(snapshot, asked, key)

        monkeypatch.setattr(decide, "choose", noting)

    def step(self):
        """Returns whether the last decision was stamped."""
        if self.used:  # an earlier record would be in effect from the start, and in a log it would not
            self._change_catalogue()
        for user in self._draw.sample(USERS, 3):
            slate = self._decide(user)
        return slate[0].get("behind", False)

    def until_all_is_used(self, space):
        """Goes on until 100 more slots are not stamped, which have had every kind of feature among them."""
        start = len(self.used)

        def has_all():
            used = list(self.used.values())[start:]
            kinds = {name.split(".")[1] for _, history, _ in used for each in history for name in each}
            kinds |= {"user" for (context, *_), _, cluster in used if context and cluster >= 0}
            return len(used) >= 100 and kinds == {"all", "item", "cluster", "genre", "user"}

        space.wait(lambda: not self.step() and has_all(), "decisions that are not behind")

    def _change_catalogue(self):
        draw = self._draw
        ahead_ms = now_ms() + 2000  # so that even a slow broker has it in time, and it is seen at its own time
        taste = {"taste": [draw.random(), draw.random()]}
        features = {"genre": draw.choice("abc"), "energy": draw.random()} | (taste if draw.random() < 0.3 else {})
        self._client.send_item(item=draw.choice(ITEMS), features=draw.choice([None, *[features] * 9]), time=ahead_ms)
        self._client.send_user(user=draw.choice(USERS), features={"age": draw.randrange(9)} | taste, time=ahead_ms)

    def _decide(self, user):
        draw = self._draw
        self._asked.clear()
        slate = self._decider.decide(user=user, candidates=draw.sample(ITEMS, 4), slots=draw.choice([1, 3]))
        scored = {each.position: each for each in self._asked}
        for shown in slate:
            if asked := scored.get(shown["position"]):
                context, *candidates = parts_of(asked.features)
                history = history_of(asked.history, 0)
                cluster = asked.history and int(asked.history.user_cluster[0])
            if not shown.get("behind"):
                key = id_hash(user), epoch_ms(datetime.fromisoformat(shown["time"])), shown["position"]
                self.used[key] = [context, *candidates], history, cluster
            # A slate that is scored once gives its later slots the same, without the items that were shown.
            place = shown["candidates"].index(shown["item"])
            candidates = candidates[:place] + candidates[place + 1 :]
            history = history and history[:place] + history[place + 1 :]
            if draw.random() < 0.5:
                played_ms = draw.randrange(1, 3000)
                self._client.send_stream_end(id=0, impression=shown["id"], ms_played=played_ms, time=shown["time"])
        self.count += len(slate)
        return slate


def by_slot(user_hashes, rows, history):
    keys = zip(user_hashes.tolist(), rows.time_ms.tolist(), rows.position.tolist(), strict=True)
    features = as_rows(rows.candidate_sets.features_by_impression(), history)
    for key, (words, affinities), cluster in zip(keys, features, history.user_cluster.tolist(), strict=True):
        yield key, (words, affinities, cluster)


def of_examples(space):
    found = {}
    for _, value in space.read("internal.examples"):
        if examples := unpack(value, Examples, "examples"):
            for key, features in by_slot(examples.user_hashes, examples, examples.candidate_sets.history):
                assert found.setdefault(key, features) == features, "an example came again with other features"
    return found


def of_backtest(space):
    events = [value for topic in ("impressions", "stream-ends", "items", "users") for _, value in space.read(topic)]
    plan = space.plan
    found = {}
    with open_log([write_log(space.folder / "log.jsonl", events)], plan, now_ms()) as log:
        for output in backtest(log, Pipeline(plan, b"key")):
            if output.rewarded:
                shown = output.rewarded.outcomes.impressions
                found.update(by_slot(shown.user_hash, shown, shown.candidate_sets.history))
    return found


def test_what_is_not_stamped_has_the_features_of_its_example_and_of_a_backtest(namespace, monkeypatch):
    space = namespace(SETTINGS).create()
    worker = space.worker()
    with ExitStack() as stack:
        traffic = Traffic(*programs(space, stack), monkeypatch)
        traffic.until_all_is_used(space)
        worker.end(signal.SIGKILL)
        space.wait(traffic.step, "a stamp")
        space.worker(home="another disk")
        traffic.until_all_is_used(space)
    space.wait_for_status(impressions=traffic.count, open_impressions=0, dead_letters=0)

    examples = of_examples(space)
    assert {key: examples[key] for key in traffic.used} == traffic.used
    assert of_backtest(space) == examples
    logged = [json.loads(value) for _, value in space.read("impressions")]
    assert sum("behind" in shown for shown in logged) == traffic.count - len(traffic.used) > 0
    assert {candidate for shown in logged for candidate in shown["candidates"]} == set(ITEMS), "ids stay bare"


def test_a_server_says_when_it_is_behind_and_forget_reaches_it(namespace):
    """A request is too large only with its user's record, which shows from outside whether a server has that."""
    space = namespace(SETTINGS.replace("shards = 3", "shards = 1")).create()
    server = space.server().wait_until_ready()
    candidates = [{"id": n, "features": dict.fromkeys(map(str, range(38)), 1)} for n in range(1000)]

    def ask(user, candidates=("a",)):
        status, body = server.get("/v1/decide", encoded({"user": user, "candidates": candidates, "log": False}))
        return status, json.loads(body)

    def is_stamped():
        return ask("anyone")[1]["impressions"][0].get("behind", False)

    def is_reported():
        return "features_behind" in server.get("/readyz")[1], server.metric("longplay_features_behind") == 1

    with ExitStack() as stack:
        decider, client = programs(space, stack)
        for user in "gone", "stays":
            client.send_user(user=user, features={f"f{n}": 1 for n in range(1020)})
        assert is_stamped(), "no worker has run yet"
        time.sleep(1)
        assert (is_reported(), server.metric("longplay_behind_decisions_total")) == ((False, False), 1)

        worker = space.worker()
        status, refusal = space.wait(lambda: (found := ask("gone", candidates))[0] != 200 and found, "the record")
        assert (status, refusal["field"], "With the catalogue's" in refusal["message"]) == (400, "candidates", True)
        with pytest.raises(InvalidEvent, match="With the catalogue's"):
            programs(space, stack)[0].decide(user="gone", candidates=candidates, log=False)

        space.do("forget", "gone")
        space.wait(lambda: ask("gone", candidates)[0] == 200, "the server to forget")
        assert ask("stays", candidates)[0] == 400
        [shown] = decider.decide(user="anyone", candidates=["a"], log=False)
        client.send_impression(**shown | {"behind": True})
    space.wait_for_status(impressions=1, dead_letters=0)

    worker.end()
    space.wait(lambda: is_stamped() and is_reported() == (True, True), "the alert")
    assert server.get("/readyz")[0] == 200
    space.wait(lambda: "features_behind stands" in space.do("status").stderr, "the status")
    assert "features_behind" in {alert["kind"] for alert in space.values("alerts")}
