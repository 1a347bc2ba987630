import json
import random
import time

import pytest

from harness.events import DAY, HOUR, at, impression, write_log
from longplay.files import BATCH_RECORDS, open_log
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
