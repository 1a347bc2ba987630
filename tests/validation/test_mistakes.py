"""What a producer is told about the mistakes that are easiest to make."""

from datetime import timedelta

import pytest

from harness.events import at, encoded, end, impression, offered
from longplay import Client, InvalidEvent, LongplayError
from longplay.schemas.events import as_json
from longplay.validation.events import Validator
from longplay.validation.rejected import Rejected


def renamed(event, old, new):
    return {new if name == old else name: value for name, value in event.items()}


@pytest.mark.parametrize(
    ("read", "event", "hint"),
    [
        (Validator.impression, renamed(impression("a"), "user", "userId"), 'user is missing. There is "userId"'),
        (Validator.stream_end, renamed(end("a", 0, 1), "ms_played", "msPlayed"), 'There is "msPlayed"'),
        (Validator.stream_end, renamed(end("a", 0, 1), "impression", "impression_id"), 'There is "impression_id"'),
        (Validator.impression, renamed(impression("a"), "user", "user_agent"), "user is missing. It must"),
        (Validator.impression, end("a", 0, 1), "looks like a stream end"),
        (Validator.stream_end, impression("a", candidates=offered("a")), "looks like an impression"),
    ],
)
def test_a_missing_field_comes_with_what_was_likely_meant(read, event, hint):
    with pytest.raises(Rejected, match=hint):
        read(Validator(1000), encoded(event), at(0))


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("time", "2026-03-01T20:15:00.125", "no time zone"),
        ("time", "2026-03-01 20:15:00", "no time zone"),
        ("ms_played", timedelta(seconds=3), "is a timedelta"),
    ],
)
def test_a_program_may_send_no_local_time_and_no_timedelta(field, value, cause):
    with pytest.raises(InvalidEvent, match=cause):
        as_json({field: value})
    assert as_json({"time": "2026-03-01T20:15:00-05:00"})


@pytest.mark.parametrize(("config", "words"), [("kafka:9092", "kafka:9092: The file"), ({}, "config is a dict")])
def test_a_wrong_config_is_named(config, words):
    with pytest.raises(LongplayError, match=words):
        Client(config, bootstrap_servers="127.0.0.1:1")
