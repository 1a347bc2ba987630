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


def cards_of(pages):
    return {f"{page['id']}-{card}" for page in pages for card in range(1, 25)}


def test_home_sends_its_catalogue_by_id_and_whole_pages_from_its_ranker(namespace):
    space = namespace().create()
    space.do("simulate", "--world", "home", "--impressions", 300, "--rate", 1200)
    pages = events(space, "impressions")
    assert [[len(shelf["items"]) for shelf in page["shelves"]] for page in pages] == [[8, 8, 8]] * 13
    items = {key.decode(): json.loads(value) for key, value in space.read("items")}
    users = {key.decode(): json.loads(value) for key, value in space.read("users")}
    for page in pages:
        assert users[page["user"]]["user"] == page["user"]
        assert all(items[each["id"]]["item"] == each["id"] for shelf in page["shelves"] for each in shelf["candidates"])
    assert set() < {end["impression"] for end in events(space, "stream-ends")} < cards_of(pages)


def test_a_server_fills_the_pages_of_home_and_only_what_is_scrolled_to_is_played(namespace):
    space = namespace().create()
    server = space.server()
    server.wait_until_ready()
    space.do("simulate", "--world", "home", "--server", server.url, "--impressions", 1200, "--rate", 1200)
    space.wait(lambda: len(events(space, "impressions")) == 50, "the server's pages")
    pages = events(space, "impressions")
    tops = [page["shelves"][0] for page in pages]
    assert 0 < sum("pin" in shelf for shelf in tops) < 50
    for shelf in tops:  # with no worker the server has no catalogue, and so knows of no artist
        assert "pin" in shelf or shelf["propensities"] == pytest.approx([1 / left for left in range(30, 22, -1)])
    played = {end["impression"] for end in events(space, "stream-ends")}
    unseen = {id for _, value in space.read("stream-ends") for id in json.loads(value).get("unseen", [])}
    assert set() < unseen < cards_of(pages)
    assert set() < played < cards_of(pages) - unseen


def test_home_waits_until_its_catalogue_has_reached_a_running_server_which_then_keeps_the_limit(namespace):
    space = namespace('join = {window = "3s", grace = "3s"}\nlearn = {snapshot_every = "2s", delay = "6s"}').create()
    space.worker()
    server = space.server().wait_until_ready()

    def two_of_an_artist(candidates):
        limited = {"name": "top", "slots": 2, "candidates": candidates, "max_per": {"artist": 1}}
        return server.get("/v1/page", json.dumps({"user": "u0", "log": False, "shelves": [limited]}).encode())

    flags = "--world", "home", "--server", server.url, "--impressions", 480, "--rate", 1200
    space.wait(lambda: two_of_an_artist(["p0"])[0] == 400, "a server that knows the catalogue to be empty")
    assert space.do("simulate", *flags).stderr.count("Waiting for the catalogue") == 1
    space.wait(lambda: len(events(space, "impressions")) == 20, "the server's pages")

    artists = {key.decode(): json.loads(value)["features"]["artist"] for key, value in space.read("items")}
    same = [item for item, artist in artists.items() if artist == artists["p0"]]
    assert len(same) > 1
    space.wait(lambda: len(json.loads(two_of_an_artist(same)[1])["shelves"][0]["items"]) == 1, "the catalogue's effect")
    first_run = {page["id"] for page in events(space, "impressions")}
    assert "Waiting" not in space.do("simulate", *flags).stderr
    space.wait(lambda: len(events(space, "impressions")) == 40, "the server's pages")
    shelves = [
        shelf for page in events(space, "impressions") if page["id"] not in first_run for shelf in page["shelves"]
    ]
    assert {len({artists[item] for item in shelf["items"]}) for shelf in shelves} == {8}
