"""The compiled reader of features, against a plain twin that starts from Python's own JSON parser."""

import json
import math
import random

import pytest

from longplay.stages.intake.rejected import Rejected
from longplay.stages.intake.validation import Validator
from tests.support.hashing import plain

NOW_MS = 1_772_323_200_000
TEXTS = ["", "a", "true", "7", "x y", "}", "],[", ":", "é", "日本", "🎵", "é" + "🎵" * 40, "null"]
ESCAPED = ['"', "\\", '\\"', "a\nb", "\0", "\x1f"]
NUMBERS = [0, 1, -1, 7, 0.5, -0.125, 1e-7, 1.5e22, 2**70, 1e39, -1.7e308, 5e-324, 0.1 + 0.2, math.nan, math.inf]


def drawn(draw, texts):
    def features():
        makers = (
            lambda: draw.choice(texts),
            lambda: draw.choice(NUMBERS[: draw.choice([9, 9, 9, None])]),
            lambda: draw.gauss() * 10 ** draw.randrange(-12, 12),
            lambda: draw.choices(texts, k=draw.randrange(4)),
            lambda: draw.choice([True, False, None]),
        )
        return {name: draw.choice(makers)() for name in draw.sample(texts, draw.randrange(5))}

    ids = draw.sample([*texts[1:], 0, 12, -3, 10**25], draw.randrange(1, 5))
    others = [{}] * 5 + [{"title": {"deep": [draw.choice(texts), -1e300, {}]}}, {"n": 1e22}, {"scores": {"s": 1}}]
    candidates = [
        {"id": id, "features": draw.choice([features(), features(), None])} | draw.choice(others) for id in ids
    ]
    event = {"id": 1, "time": NOW_MS, "user": 1, "item": draw.choice(ids)}
    return event | {"context": draw.choice([features(), features(), None]), "candidates": candidates}


def written(draw, event):
    spacing = draw.choice([{}, {"separators": (",", ":")}, {"indent": "\t"}, {"separators": (" ,\r\n", " : ")}])
    return json.dumps(event, sort_keys=draw.random() < 0.5, ensure_ascii=draw.random() < 0.4, **spacing).encode()


@pytest.mark.parametrize("texts", [TEXTS, TEXTS + ESCAPED], ids=["plain", "escaped"])
def test_any_writing_of_an_event_gives_the_twins_features(texts):
    draw, validator = random.Random(0), Validator(1000)
    for _ in range(1500):
        event = drawn(draw, texts)
        place, features = validator.impression(written(draw, event), NOW_MS)[5:7]
        assert (event["candidates"][place]["id"], features) == (event["item"], plain(event))
        candidate_set = validator.request(written(draw, event)).candidate_set
        assert [candidate_set.item(n) for n in range(len(candidate_set.ids))] == [
            str(each["id"]) for each in event["candidates"]
        ]
        assert json.loads(candidate_set.scores or "[]") in (
            [each.get("scores", {}) for each in event["candidates"]],
            [],
        )
        assert bool(candidate_set.scores) == any("scores" in each for each in event["candidates"])


@pytest.mark.parametrize("number", ["1E2", "1e+2", "100.000", "0.001e5", "1000e-1", "0." + "0" * 320 + "1e323"])
def test_spellings_of_a_number_read_alike(number):
    event = {"id": 1, "time": NOW_MS, "user": 1, "item": 1, "context": {"n": 100}, "candidates": [{"id": 1}]}
    value = json.dumps(event).replace("100}", number + "}").encode()
    assert Validator(1000).impression(value, NOW_MS)[6] == plain(event)


def test_the_compiled_reader_lets_in_just_what_the_full_checks_do():
    def verdict(validator, value):
        try:
            row = validator.impression(value, NOW_MS)
        except Rejected as rejected:
            return rejected.cause, rejected.field
        return row[:6] + row[7:]

    draw, quick, full, let_in = random.Random(1), Validator(1000), Validator(1000, hashing=False), 0
    pieces = [
        b"",
        b'"',
        b"[",
        b"]",
        b"{}",
        b"[[]]",
        b"null",
        b"1",
        b"-",
        b".5",
        b'""',
        b'"id":1,',
        b"\xff",
        b'{"id":0},',
        rb'"\ud83c"',
        rb'"\udfb5\/"',
        rb'"i\u0064":2,',
        b'"scores":{"s":"high"},',
        b'"x":' + b"[" * 60 + b"]" * 60 + b",",
        b'"x":' + b"[" * 99 + b"]" * 99 + b",",
    ]
    for _ in range(6000):
        value = bytearray(written(draw, drawn(draw, TEXTS + ESCAPED)))
        marks = [n + 1 for n, byte in enumerate(value) if byte in b":,[{"]
        start = draw.choice(marks)
        stop = draw.choice([start, *(n for n in range(start, min(start + 12, len(value))) if value[n] in b",]}")])
        value[start:stop] = draw.choice(pieces)
        found = verdict(quick, bytes(value))
        assert found == verdict(full, bytes(value)), value
        let_in += len(found) > 2
    assert 300 < let_in < 5000
