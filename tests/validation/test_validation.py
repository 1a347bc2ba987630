"""Events at validation: what is let in, and what becomes a dead letter that disturbs nothing else."""

import base64
import json
import math
import random
from decimal import Decimal
from functools import partial

import msgspec
import numpy as np
import pytest

from harness.events import HOUR, at, encoded, end, impression, offered, stream
from harness.running import run
from longplay.config.settings import JoinSettings
from longplay.schemas import events as limits
from longplay.schemas.errors import InvalidEvent
from longplay.schemas.packed import Source
from longplay.schemas.records import Form, Record
from longplay.stages.intake.stage import IntakeStage, Probe
from longplay.validation.candidate_sets import CandidateSetReader
from longplay.validation.events import Validator
from longplay.validation.rejected import Rejected
from longplay.validation.requests import validate_request
from tests.support.rows import row_of

EVALUATED = {"propensity": 0.5, "candidates": offered("a", "b")}
GOOD = [*stream("good", 0, 45, **EVALUATED), impression("quiet", 60, **EVALUATED)]
NOW_MS, WINDOW_MS = at(0), 4 * HOUR * 1000


def bad(**fields):
    return impression("bad", 30, **EVALUATED) | fields


def nested(depth):
    return encoded(bad()).replace(b"{", b'{"extra":' + b"[" * depth + b"]" * depth + b",", 1)


BAD = {
    "propensity 0": (bad(propensity=0), "invalid_field", "propensity"),
    "propensity below 0": (bad(propensity=-0.1), "invalid_field", "propensity"),
    "propensity above 1": (bad(propensity=1.01), "invalid_field", "propensity"),
    "propensity NaN": (bad(propensity=math.nan), "invalid_field", "propensity"),
    "propensity as text": (bad(propensity="0.5"), "invalid_field", "propensity"),
    "item not on offer": (bad(item="c"), "invalid_field", "item"),
    "candidate twice": (bad(candidates=offered("a", "b", "b")), "invalid_field", "candidates"),
    "candidate as a fraction": (bad(candidates=["a", 1.5]), "invalid_field", "candidates"),
    "nested feature": (bad(context={"place": {"city": "x"}}), "invalid_field", "context"),
    "empty id": (bad(user=""), "invalid_field", "user"),
    "id as a fraction": (bad(user=1.5), "invalid_field", "user"),
    "no user": ({"id": 1, "time": at(0), "item": "a"}, "missing_field", "user"),
    "time in seconds": (bad(time=at(0) // 1000), "invalid_field", "time"),
    "time in words": (bad(time="yesterday"), "invalid_field", "time"),
    "time in microseconds": (bad(time=at(0) * 1000), "invalid_field", "time"),
    "clock says 2099": (bad(time="2099-01-01T00:00:00Z"), "future_time", "time"),
    "negative ms_played": (end("good", 50, -1, id="more"), "invalid_field", "ms_played"),
    "infinite ms_played": (end("good", 50, math.inf, id="more"), "invalid_field", "ms_played"),
    "signal as text": (end("good", 50, 1, id="more", signals={"saved": "yes"}), "invalid_field", "signals"),
    "cut off": (encoded(bad())[:-9], "invalid_json", None),
    "not UTF-8": (encoded(bad(user="?")).replace(b"?", b"\xff"), "invalid_json", None),
    "an array": (b"[1, 2]", "invalid_json", None),
    "integer of 4,301 digits": (
        encoded(bad(context={"n": "?"})).replace(b'"?"', b"9" * 4301),
        "invalid_field",
        "context",
    ),
    "too many bytes": (bad(extra="x" * limits.MAX_EVENT_BYTES), "too_large", None),
    "too deep": (nested(100_000), "too_large", None),
    "id too long": (bad(id="x" * 1025), "invalid_field", "id"),
    "too many candidates": (bad(candidates=offered("a", *range(2000))), "invalid_field", "candidates"),
    "too many features": (bad(context={"tags": list(map(str, range(1025)))}), "too_large", "context"),
}


@pytest.fixture(scope="module")
def clean():
    return run(GOOD)


@pytest.mark.parametrize("case", BAD)
def test_a_bad_event_is_one_dead_letter_and_changes_nothing_else(case, clean):
    event, cause, field = BAD[case]
    result = run([GOOD[0], event, *GOOD[1:]])
    [letter] = result.values("dead_letters")
    assert (letter["cause"], letter["field"], letter["line"]) == (cause, field, 2)
    assert (field or "") in letter["message"]
    assert base64.b64decode(letter["value_base64"]) == encoded(event)[: limits.MAX_EVENT_BYTES]
    assert (result.records["rewards"], result.models) == (clean.records["rewards"], clean.models)
    assert result.summary == clean.summary | {"dead_letters": 1, "dead_letters_by_cause": {cause: 1}}


def holding(event, text):
    """With this JSON text in the place of "?"."""
    return encoded(event).replace(b'"?"', text.encode())


def with_candidate(**fields):
    return bad(candidates=[{"id": "a"} | fields, {"id": "b"}])


@pytest.mark.parametrize("digits", [309, 4301])
@pytest.mark.parametrize("beside", [{}, {"extra": math.nan}], ids=["strict", "with NaN"])
@pytest.mark.parametrize(
    ("event", "field"),
    [
        (bad(context={"hour": 1, "n": "?"}), "context"),
        (with_candidate(features={"n": "?"}), "candidates"),
        (with_candidate(scores={"n": "?"}), "candidates"),
        (end("good", 50, 1, signals={"n": "?"}), "signals"),
    ],
)
def test_an_integer_that_no_float_holds_is_named_with_its_cure(event, field, beside, digits):
    read = Validator(WINDOW_MS).impression if "user" in event else Validator(WINDOW_MS).stream_end
    with pytest.raises(Rejected) as refused:
        read(holding(event | beside, "-" + "9" * digits), NOW_MS)
    assert (refused.value.cause, refused.value.field) == ("invalid_field", field)
    assert str(refused.value) == (
        f'{field} holds an integer of {digits:,} digits in "n", which is too large for a number.'
        " Send at most 308 digits."
    )


@pytest.mark.parametrize("number", ["9" * 4301, "1e" + "9" * 30], ids=["integer", "exponent"])
@pytest.mark.parametrize("field", ["id", "user", "item", "time", "propensity", "position", "impression", "ms_played"])
def test_a_huge_number_in_a_field_is_refused_with_that_field(field, number):
    event, read = (
        (end(1, 0, 1), Validator.stream_end) if field in ("impression", "ms_played") else (bad(), Validator.impression)
    )
    with pytest.raises(Rejected, match=f"^{field} is .*It must be") as refused:
        read(Validator(WINDOW_MS), holding(event | {field: "?"}, number), NOW_MS)
    assert (refused.value.cause, refused.value.field) == ("invalid_field", field)


def test_a_request_with_an_integer_of_4301_digits_is_refused_with_its_field():
    with pytest.raises(Rejected, match="4,301 digits") as refused:
        validate_request(holding(bad(context={"n": "?"}), "9" * 4301))
    assert (refused.value.cause, refused.value.field) == ("invalid_field", "context")


def test_a_huge_integer_in_an_unknown_field_is_ignored_beside_a_nan_too():
    read, event = partial(row_of, window_ms=WINDOW_MS), bad(context={"n": math.nan})
    assert read(holding(event | {"extra": "?"}, "9" * 4301), NOW_MS) == read(encoded(event), NOW_MS)


@pytest.mark.parametrize(
    ("event", "field", "words"),
    [
        (bad(context={"title": "a\ud83c"}), "context", r'context holds "\ud83c", half of a surrogate pair'),
        (bad(note="\udfb5"), None, r'"note" holds "\udfb5", half of a surrogate pair'),
        (bad(propensity=1e-101), "propensity", "The least that can be used is 1e-100."),
    ],
)
def test_a_value_that_looks_right_is_refused_with_the_cause(event, field, words):
    with pytest.raises(Rejected) as refused:
        Validator(WINDOW_MS).impression(encoded(event), NOW_MS)
    assert refused.value.field == field
    assert words in str(refused.value)


def packed(*records):
    records = [Record(offset, NOW_MS, encoded(value), form) for offset, (value, form) in enumerate(records, 40)]
    intake, probe = IntakeStage(JoinSettings(), None), Probe(NOW_MS, (1, 1), 0)
    return list(intake.pack(Source(0, "impressions", "id", 0), 40, 40 + len(records), records, probe))


def test_whatever_validation_raises_is_a_dead_letter_with_its_offset(monkeypatch):
    monkeypatch.setattr("longplay.validation.candidate_sets.plain_candidates", lambda *_: 1 / 0)
    [events] = packed((impression("before"), None), (bad(context=1), None), (impression("after"), None))
    [letter] = events.dead_letters
    assert (letter.offset, events.impressions.id.tolist()) == (41, ["before", "after"])
    assert "ZeroDivisionError" in letter.message
    with pytest.raises(Rejected, match="ZeroDivisionError"):
        validate_request(encoded(bad(context=1)))


def test_a_scanner_that_cannot_be_loaded_is_not_blamed_on_the_events(monkeypatch):
    def scan(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("longplay.features.scan._scan", scan)
    monkeypatch.setattr("longplay.validation.requests._candidate_sets", CandidateSetReader())
    with pytest.raises(OSError, match="No space"):
        packed((impression("good"), None))
    with pytest.raises(OSError, match="No space"):
        validate_request(encoded(bad()))


@pytest.mark.parametrize("fields", [{"line": 2**64}, {"value_base64": "AAAA" * 260_000}], ids=["integer", "size"])
def test_a_record_with_the_header_of_a_dead_letter_that_could_not_be_written_is_a_dead_letter_itself(fields):
    given = {"cause": "bad_row", "field": None, "message": "Mend it."}
    packs = packed((given, Form.DEAD_LETTER), (given | fields, Form.DEAD_LETTER))
    letters = [letter for events in packs for letter in events.dead_letters]
    assert [(letter.offset, letter.cause) for letter in letters] == [(40, "bad_row"), (41, "invalid_json")]
    assert len(msgspec.json.encode(letters[1])) < 1_000_000


def test_a_request_that_outgrows_the_limit_when_it_is_rewritten_is_refused():
    request = {"user": 1, "context": {"n": math.nan}, "candidates": [{"id": 1, "extra": "?"}]}
    with pytest.raises(Rejected, match="once its NaN") as refused:  # or else its impression would have 1.3 MB
        validate_request(holding(request, "[" + ",".join(["1e15"] * 70_000) + "]"))
    assert refused.value.cause == "too_large"


@pytest.mark.parametrize(
    "spelling",
    [
        {"time": "2026-03-01T00:00:00Z"},
        {"time": "2026-03-01T01:00:00.000+01:00"},
        {"time": "2026-03-01T00:00:00"},
        {"time": float(at(0))},
        {"user": 7},
        {"unknown": [{"deep": 1}]},
        {"context": {"on": "true", "n": 2.0, "tags": ["y", "x", "x"]}},
        {"context": {"tags": ["x", "y"], "n": 2, "on": True, "gone": None, "nan": math.nan, "huge": math.inf}},
    ],
)
def test_spellings_of_one_event_read_alike(spelling):
    event = impression("i", user="7", context={"on": True, "n": 2, "tags": ["x", "y"]})
    read = partial(row_of, window_ms=WINDOW_MS)
    assert read(encoded(event | spelling), NOW_MS) == read(encoded(event), NOW_MS)


def test_on_the_wall_clock_too_a_device_in_2099_is_one_dead_letter_and_moves_no_clock():
    record = Record(0, NOW_MS, encoded(bad(time="2099-01-01T00:00:00Z")), None)
    an_hour_on = Probe(at(HOUR), (1, 1), end_offset=2)
    [events] = IntakeStage(JoinSettings(), None).pack(Source(0, "impressions", "id", 0), 0, 1, [record], an_hour_on)
    assert [letter.cause for letter in events.dead_letters] == ["future_time"]
    assert (len(events.impressions), events.watermark_ms) == (0, at(-30))  # its Kafka timestamp, less the grace


def test_events_at_the_limits_are_let_in():
    features = {f"f{n}": n for n in range(19)}
    candidates = [{"id": n, "features": features} for n in range(1500)]
    large = bad(id="x" * 1024, item=1499, candidates=candidates, context={f"c{n}": "v" for n in range(1024)})
    summary = run([large, nested(99), bad(id="wide", item=0, candidates=offered(*range(2000)))]).summary
    assert (summary["impressions"], summary["dead_letters"]) == (3, 0)


ODD = [
    None,
    True,
    -1,
    0,
    1e308,
    -1e999,
    math.nan,
    2**64,
    -(10**30),
    10**400,
    "",
    "\ud800",
    "\0",
    "9" * 30,
    [],
    {},
    [[]],
]
ODD += [
    [None],
    {"": None},
    {"id": None},
    [{"id": "a", "features": 1}],
    {"x": 10**400},
    {"\ud800": 1},
    {"x": ["\udfff"]},
]
ODD += ["0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59", [{"id": "a", "scores": {"s": 10**400}}]]
SAMPLES = [
    impression(1, position=2, policy="p", context={"a": "b", "c": 1.5, "d": ["e"]}, **EVALUATED),
    impression(2, candidates=[{"id": "a", "features": {"f": 1}, "scores": {"s": 0.5}}]),
    end(1, 5, 5, signals={"saved": True}),
]


def mangled(draw):
    event = json.loads(json.dumps(draw.choice(SAMPLES)))
    for _ in range(draw.randrange(3)):
        event[draw.choice(list(event))] = draw.choice(ODD)
    data = bytearray(encoded(event))
    for _ in range(draw.choice([0, 0, 1, 3])):
        place = draw.randrange(len(data))
        data[place : place + draw.randrange(3)] = draw.choice(
            [b"", b'"', b"\\", b"e9", b"{", b"]", b"\xc3", b"\0", b"-"]
        )
    return bytes(data)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_mangled_events_are_each_used_or_dead_lettered(seed):
    draw, reader = random.Random(seed), Validator(WINDOW_MS)
    values = [mangled(draw) for _ in range(3000)]
    for value in values:
        for read in reader.impression, reader.stream_end:
            try:
                read(value, NOW_MS)
            except Rejected as rejected:
                str(rejected).encode()
    summary = run(values).summary
    assert sum(summary[name] for name in ("impressions", "stream_ends", "duplicates", "dead_letters")) == len(values)
    assert summary["impressions"] > 0


@pytest.mark.parametrize(
    ("event", "words"),
    [
        ({"propensity": np.float32("nan")}, "propensity is nan"),
        ({"ms_played": np.timedelta64(30 * 10**9, "ns")}, "timedelta64"),
        ({"impression": b"imp-1"}, "impression is bytes"),
        ({"candidates": range(2**64)}, "cannot be written as JSON"),
    ],
)
def test_a_value_that_json_would_change_is_refused(event, words):
    with pytest.raises(InvalidEvent, match=words):
        limits.as_json(event)


def test_a_decimal_from_a_database_is_a_magnitude_and_no_category():
    assert json.loads(limits.as_json({"context": {"price": Decimal("9.99")}})) == {"context": {"price": 9.99}}
