"""`longplay simulate` to Kafka. With a server, it is part of test_serving.py."""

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
