"""`longplay simulate` to Kafka."""

import json
import time

import pytest

from harness.running import json_lines

pytestmark = pytest.mark.kafka


def events(space, topic):
    return [event for _, value in space.read(topic) if "id" in (event := json.loads(value))]


def test_on_the_replay_clock_kafka_gets_what_a_file_would(namespace, tmp_path):
    space, flags = namespace('join = {clock = "replay"}').create(), ("--impressions", 300, "--days", 2)
    space.do("simulate", *flags)
    space.do("simulate", *flags, "--out", tmp_path / "log.jsonl")
    sent, written = events(space, "impressions") + events(space, "stream-ends"), json_lines(tmp_path / "log.jsonl")
    assert sorted(map(json.dumps, sent)) == sorted(map(json.dumps, written))
    assert len(events(space, "impressions")) == 300 < len(sent)


def test_on_the_wall_clock_it_sends_uniform_choices_now_and_no_faster_than_its_rate(namespace):
    space, started_s = namespace().create(), time.time()
    for _ in range(2):
        space.do("simulate", "--impressions", 100, "--rate", 200)
    assert time.time() - started_s >= 1
    shown, ends = events(space, "impressions"), events(space, "stream-ends")
    assert len({each["id"] for each in shown}) == len(shown) == 200, "a second run is no duplicate of the first"
    assert {(each["policy"], each["propensity"]) for each in shown} == {("uniform", 0.1)}
    assert set() < {end["impression"] for end in ends} < {each["id"] for each in shown}
    assert all(started_s <= end["time"] / 1000 <= time.time() for end in ends)


def test_home_sends_its_catalogue_by_id_and_whole_shelves_from_its_ranker(namespace):
    space = namespace().create()
    space.do("simulate", "--world", "home", "--impressions", 100, "--rate", 400)
    shown = events(space, "impressions")
    assert sorted(each["position"] for each in shown) == sorted([*range(1, 9)] * 13)
    items = {key.decode(): json.loads(value) for key, value in space.read("items")}
    users = {key.decode(): json.loads(value) for key, value in space.read("users")}
    for each in shown:
        assert users[each["user"]]["user"] == each["user"]
        assert all(items[candidate["id"]]["item"] == candidate["id"] for candidate in each["candidates"])
    assert set() < {end["impression"] for end in events(space, "stream-ends")} < {each["id"] for each in shown}


def test_a_server_fills_the_shelves_of_home_and_only_what_it_shows_is_played(namespace):
    space = namespace().create()
    server = space.server()
    server.wait_until_ready()
    space.do("simulate", "--world", "home", "--server", server.url, "--impressions", 400, "--rate", 400)
    space.wait(lambda: len(events(space, "impressions")) == 400, "the server's impressions")
    shown = {each["id"]: each for each in events(space, "impressions")}
    assert all(each["propensity"] == pytest.approx(1 / (31 - each["position"])) for each in shown.values())
    assert set() < {end["impression"] for end in events(space, "stream-ends")} < set(shown)
