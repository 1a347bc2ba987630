"""Challengers on a real broker, with a decider whose snapshot is late."""

import json
import random

import pytest
from pytest import approx

from harness.events import encoded
from longplay import Client, Decider
from longplay.serving import decision_service

pytestmark = pytest.mark.kafka

SETTINGS = """
join = {window = "1s", grace = "2s"}
learn = {snapshot_every = "2s", delay = "4s"}
history.plays = 0
goal = {metric = "played", baseline = "ranker"}
serve = {live = "ranker", challengers = {learned = 0.3}}
rewards.played = {kind = "threshold", seconds = 0.1}
policies.ranker = {scores = "mine", epsilon = 0}
policies.learned = {reward = "played", epsilon = 0.3, params = {bits = 10}}
"""
CANDIDATES = [{"id": "usual", "scores": {"mine": 1}}, {"id": "new", "scores": {"mine": 0}}]


@pytest.mark.long
def test_a_late_snapshot_breaks_no_bound_and_the_verdict_is_that_of_what_was_served(namespace, monkeypatch):
    space = namespace(SETTINGS).create()
    space.worker().wait_until_ready()
    server = space.server().wait_until_ready()
    place = {"bootstrap_servers": space.address, "namespace": space.name}
    draw = random.Random(0)
    rates = {"usual": 0.3, "new": 0.0}
    mixed = []

    def on_time(user):
        _, body = server.get("/v1/decide", encoded({"user": user, "candidates": CANDIDATES}))
        return json.loads(body)["impressions"][0]

    with Decider(space.config, **place) as decider, Client(space.config, **place) as client:

        def late(user):
            # A decider expects a snapshot only after it has logged an impression itself.
            is_logged = user % 2 == 0
            [shown] = decider.decide(user=user, candidates=CANDIDATES, log=is_logged)
            if not is_logged:
                client.send_impression(**shown)
            return shown

        def visit(count):
            for n in range(count):
                shown = (on_time, late)[n % 2](draw.randrange(2000))
                is_played = draw.random() < rates[shown["item"]]
                client.send_stream_end(id=1, impression=shown["id"], ms_played=200 * is_played)
                if "mixture" in shown:
                    mixed.append(shown | {"is_played": is_played, "is_late": n % 2})
            return count

        def prefers(item, is_late):
            last = [each for each in mixed[-60:] if each["is_late"] == is_late and each["item"] == item]
            return bool(last) and last[-1]["mixture"][1]["probability"] > 0.8

        assert "mixture" not in on_time(0), "with no snapshot it gives its share back"
        space.wait(lambda: visit(60) and prefers("usual", is_late=1), "the first snapshot")
        decider._decisions.serving.take = lambda *_: None  # it gets no more snapshots
        rates["new"] = 1.0
        space.wait(lambda: visit(120) and prefers("new", is_late=0), "a snapshot that prefers the new item")
        visit(3000)
        space.wait(lambda: visit(20) and decider._decisions.stale, "the decider to miss a snapshot")
        assert prefers("usual", is_late=1)

        working = decision_service.decide

        def failing(decisions, snapshot, key, rollout, challengers):
            assert not challengers, "the challenger's model is broken"
            working(decisions, snapshot, key, rollout)

        monkeypatch.setattr(decision_service, "decide", failing)
        [alone] = decider.decide(user=1, candidates=CANDIDATES, log=False)
        assert (alone["policy"], alone["propensity"], "mixture" in alone) == ("ranker", 1, False)

    def judged():
        status = space.status()
        return status["goal"]["policies"]["learned"]["n"] == len(mixed) and status

    status = space.wait(judged, "all impressions to close")
    own = [each["mixture"][1]["probability"] / each["propensity"] for each in mixed]
    snips = sum(weight * each["is_played"] for weight, each in zip(own, mixed, strict=True)) / sum(own)
    estimate = status["policies"]["learned"]["played"]
    assert max(own) == approx(1 / 0.3)
    assert (estimate["snips"], estimate["reason"]) == (approx(snips), None)
    assert status["goal"]["recommended"] == "learned"
    alerts = space.values("alerts")
    assert {"stale_snapshot", "policy_not_served"} <= {each["kind"] for each in alerts}
    assert not {"lost_rows", "repeated_draws"} & {each["kind"] for each in alerts}
