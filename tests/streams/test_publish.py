import json
import random
import time

import pytest

from harness.events import DAY, HOUR, at, impression, write_log
from longplay.files import BATCH_RECORDS, open_log
from longplay.schemas.records import MARKER_KEY
from longplay.streams.commands.publish import publish
from longplay.streams.namespace.topics import Topics

pytestmark = pytest.mark.kafka
REPLAY = '[join]\nwindow = "1h"\nclock = "replay"\n'


def sent(space, field):
    return [record[field] for _, value in space.read("impressions") if field in (record := json.loads(value))]


def test_an_interrupted_run_resumes_from_its_highest_marker(namespace, tmp_path):
    space, size = namespace(REPLAY).create(), 2 * BATCH_RECORDS + 10
    path = write_log(tmp_path / "log.jsonl", [impression(n, size - n) for n in range(size)])

    def interrupt(_):
        raise KeyboardInterrupt

    with open_log([path], space.plan, int(time.time() * 1000)) as log, pytest.raises(KeyboardInterrupt):
        publish(log, space.plan.settings, Topics(space.plan), False, interrupt)
    resumed, again = (json.loads(space.do("publish", path, "--json").stdout) for _ in range(2))
    assert (resumed["already_sent"], again["records"]) == (BATCH_RECORDS, 0)
    assert sorted(sent(space, "id")) == list(range(size))


@pytest.mark.parametrize(("flags", "last_ms"), [((), at(60 + HOUR) + 1), (("--more",), at(60))])
def test_the_last_marker_follows_the_latest_valid_event_on_every_partition(namespace, tmp_path, flags, last_ms):
    space = namespace(REPLAY).create()
    events = [
        impression("a", 60),
        impression("bad", DAY, propensity=2),
        impression("2099", time="2099-01-01T00:00:00Z"),
    ]
    space.do("publish", write_log(tmp_path / "log.jsonl", events), *flags)
    assert sent(space, "clock_ms") == [last_ms] * 4
    assert len(list(space.read("stream-ends"))) == 4


@pytest.mark.parametrize(("clock", "cure"), [("wall", 'clock = "replay"'), ("replay", "new --namespace")])
def test_a_log_from_before_the_clock_is_refused_whole(namespace, tmp_path, clock, cure):
    space = namespace(REPLAY.replace("replay", clock)).create()
    space.do("publish", write_log(tmp_path / "new.jsonl", [impression("new", time=int(time.time() * 1000))]))
    result = space.attempt("publish", write_log(tmp_path / "old.jsonl", [impression("old")]))
    assert result.exit_code == 1
    assert cure in result.stderr
    assert sent(space, "id") == ["new"]


@pytest.mark.parametrize("sizes", [{}, {100: 30_000, 400: 30_000}, {100: 30_000, 400: 600_000}], ids=str)
def test_a_topic_with_a_low_limit_gets_every_record_that_fits_and_the_first_other_is_named(namespace, tmp_path, sizes):
    space, draw = namespace(REPLAY).create(), random.Random(0)
    space.configure("impressions", {"max.message.bytes": "20000"})
    events = [impression(n, n, context={"pad": draw.randbytes(sizes.get(n, 1000)).hex()}) for n in range(600)]
    result = space.attempt("publish", write_log(tmp_path / "log.jsonl", events))
    assert sorted(sent(space, "id")) == [n for n in range(600) if n not in sizes]
    assert sent(space, "clock_ms") == [at(599 + HOUR) + 1] * 4
    assert result.exit_code == bool(sizes)
    if sizes:
        assert "log.jsonl, line 101: the record is too large for Kafka. 2 such records" in result.stderr
        assert "max.message.bytes" in result.stderr


def catalogue_in(space, topic):
    return [(key, json.loads(value)["features"]) for key, value in space.read(topic) if key != MARKER_KEY]


def test_items_and_users_are_sent_by_key_with_no_log_and_move_no_watermark(namespace, tmp_path):
    space = namespace(REPLAY + '[log]\nitem = "track"\ncategorical = ["label"]').create()
    (tmp_path / "tracks.csv").write_text("Track;label;length\n007;12;1,5\n")
    (tmp_path / "users.csv").write_text("user,age\nu,30\n")
    result = space.do("publish", "--items", tmp_path / "tracks.csv", "--users", tmp_path / "users.csv")
    assert result.stdout == "Sent 2 records. 1 are of items, and 1 of users.\n"
    records = [{"user": 7, "time": at(9), "features": None}, {"user": 7, "time": at(0), "features": {"age": 1}}]
    space.do("publish", "--users", write_log(tmp_path / "users.jsonl", records))
    assert catalogue_in(space, "items") == [(b"007", {"label": "12", "length": 1.5})]
    assert catalogue_in(space, "users") == [(b"u", {"user.age": 30}), (b"7", {"age": 1}), (b"7", None)]
    assert [len(list(space.read(topic))) for topic in ("impressions", "items")] == [0, 1]

    for wrong, words in ({"item": "b", "features": {}}, "time is missing"), (impression(1), "no record of the"):
        path = write_log(tmp_path / "items.jsonl", [{"item": "a", "time": at(0), "features": {}}, wrong])
        result = space.attempt("publish", "--items", path)
        assert (result.exit_code, "items.jsonl, line 2: " in result.stderr, words in result.stderr) == (1, True, True)
    assert len(catalogue_in(space, "items")) == 1


def test_an_invalid_record_of_a_log_is_a_dead_letter_and_cannot_replace_a_valid_one(namespace, tmp_path):
    space = namespace(REPLAY).create()
    records = [{"item": "a", "time": at(n), "features": features} for n, features in enumerate([{"x": 1}, [2]])]
    space.do("publish", write_log(tmp_path / "log.jsonl", [*records, impression(1, 60)]))
    assert catalogue_in(space, "items") == [(b"a", {"x": 1})]
    assert sent(space, "line") == [2]
    for topic in "items", "users":
        markers = [json.loads(value)["clock_ms"] for key, value in space.read(topic) if key == MARKER_KEY]
        assert markers == [at(60 + HOUR) + 1]
