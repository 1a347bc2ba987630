"""Names reach a server's reasons and a learner's summary, on a real broker."""

import json
import random
import time
from itertools import count

import pytest
from pytest import approx

from harness.events import encoded
from longplay import Client, Decider

pytestmark = pytest.mark.kafka

SETTINGS = """
join = {window = "2s", grace = "2s"}
learn = {snapshot_every = "2s", delay = "4s"}
rewards.played = {kind = "threshold", seconds = 0.1}
policies.learned = {reward = "played", epsilon = 1.0, history = false, params = {bits = 12}}
"""
GENRES = {f"i{n}": "xyz"[n % 3] for n in range(600)}


def test_pages_and_the_summary_name_the_catalogue_s_feature_that_matters(namespace):
    space = namespace(SETTINGS).create()
    space.worker()
    draw = random.Random(0)
    users = count()
    where = {"bootstrap_servers": space.address, "namespace": space.name}
    shelves = [{"name": "top", "slots": 2, "candidates": ["i0", "i1"]}]
    with Client(space.config, **where) as client, Decider(space.config, **where) as decider:
        for id, genre in GENRES.items():
            client.send_item(item=id, features={"genre": genre, "loudness": draw.random()})

        def relies_on_genre():
            for _ in range(20):
                listed = draw.sample(list(GENRES), 30)
                page = decider.page(user=next(users), shelves=[{"name": "top", "slots": 10, "candidates": listed}])
                for card in page["shelves"][0]["items"]:
                    if GENRES[card["item"]] == "x":
                        client.send_stream_end(id=1, impression=card["impression"], ms_played=200)
            time.sleep(0.2)
            shares = (space.status() or {}).get("relies_on", {}).get("learned", {}).get("shares", {})
            return shares.get("item.genre", 0) > 0.5

        space.wait(relies_on_genre, "the genre in the summary")
        in_process = decider.page(user="u", shelves=shelves, explain=True)
    server = space.server()
    server.wait_until_ready()
    status, body = server.get("/v1/page", encoded({"user": "u", "shelves": shelves, "explain": True}))
    assert status == 200, body
    for answer in in_process, json.loads(body):
        for card in answer["shelves"][0]["items"]:
            name, effect = next(iter(card["reasons"].items()))
            assert (name, effect > 0) == ("item.genre", card["item"] == "i0")
            assert sum(card["reasons"].values()) == approx(card["score"]) == card["parts"]["played"]
    assert not [value for _, value in space.read("impressions") if b"reasons" in value]
