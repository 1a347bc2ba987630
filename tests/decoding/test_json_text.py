"""Whichever library reads or writes a record's JSON, intake makes of it what it does of Python's own `json`."""

import json
import math
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from harness.events import at, end, impression
from longplay.decoding.declared_defaults import DeclaredDefault
from longplay.decoding.json_text import event_json, parse
from longplay.schemas.events import MAX_EVENT_BYTES
from longplay.validation.rejected import Rejected, parse_record
from tests.support.intake import intake
from tests.support.rows import rows_of

AS_THEY_ARE = [math.nan, -math.inf, 1e-5, 1e22, -0.0, 2**70, "", 'é\\"\x7f🎵', "\ud800", None, [math.nan], {"a": 1}]
CONVERTED = [
    (b"\xab\xcd", "abcd"),
    (datetime(2026, 3, 1, tzinfo=UTC), "2026-03-01T00:00:00+00:00"),
    (timedelta(seconds=1.5), 1500.0),
    (Decimal("2.0"), 2),
    (DeclaredDefault(1), 1),
]


def places_of(value):
    """Impressions that each have the value in another place, and such stream ends."""
    shown = [impression("i") | {name: value} for name in ("id", "time", "user", "propensity", "position", "context")]
    shown.append(impression("i", context={"x": value}))
    shown.append(impression("i", context={"x": [value]}))
    shown.append(impression("i", candidates=["a", value]))
    shown.append(impression("i", candidates=[{"id": "a", "features": {"x": value}, "scores": {"y": 1}}]))
    shown.append(impression("i", candidates=[{"id": "a", "scores": {"y": value}}]))
    ended = [end("i", 5, 3, id="e") | {name: value} for name in ("impression", "time", "ms_played")]
    ended.append(end("i", 5, 3, id="e", signals={"saved": value}))
    ended.append({"time": at(5), "unseen": [value]})
    return shown, ended


def outcome(values, input=0):
    events = intake("", values, input)
    letters = [(letter.offset, letter.cause, letter.field, letter.message) for letter in events.dead_letters]
    return rows_of(events.impressions), events.ends.ms_played.tolist(), events.ends.signals.tolist(), letters


@pytest.mark.parametrize(("value", "meant"), [*zip(AS_THEY_ARE, AS_THEY_ARE, strict=True), *CONVERTED], ids=ascii)
def test_an_odd_value_anywhere_in_an_event_gives_what_standard_json_gives(value, meant):
    for input, (events, plain) in enumerate(zip(places_of(value), places_of(meant), strict=True)):
        assert outcome(map(event_json, events), input) == outcome([json.dumps(each).encode() for each in plain], input)


def test_the_limit_on_an_events_size_is_on_its_standard_json():
    event = impression("i", note="é" * (MAX_EVENT_BYTES // 5))
    [(*_, message)] = outcome([event_json(event)])[-1]
    assert f"The event has {len(json.dumps(event))} bytes" in message


@pytest.mark.parametrize(
    "text",
    [b"NaN", b"1e999", b"-0", b"1.0", b"9" * 30, b"9" * 309, b'"\\ud800"', b'"\xff"', b"[1,]", b'{"b":1,"c":2,"b":3}'],
    ids=lambda text: ascii(text[:12]),
)
def test_a_record_is_parsed_as_the_standard_decoder_would(text):
    def result(read):
        try:
            [value] = read(b"[%b]" % text)
        except Rejected as rejected:
            return str(rejected)
        return type(value), json.dumps(value, default=lambda raw: bytes(raw).decode())

    assert result(parse) == result(parse_record)
