"""The compiled reader of features, against a plain twin that starts from Python's own JSON parser."""

import json
import random

import numpy as np
import pytest

from longplay.features import scan
from longplay.validation.events import Validator
from longplay.validation.rejected import Rejected
from longplay.validation.requests import validate_request
from tests.support.drawn_events import ESCAPED, NOW_MS, TEXTS, drawn, written
from tests.support.hashing import plain
from tests.support.rows import row_of, without_features


@pytest.mark.slow
@pytest.mark.parametrize("texts", [TEXTS, TEXTS + ESCAPED], ids=["plain", "escaped"])
def test_any_writing_of_an_event_gives_the_twins_features(texts):
    draw = random.Random(0)
    for _ in range(1500):
        event = drawn(draw, texts)
        row = row_of(written(draw, event), NOW_MS)
        assert (event["candidates"][row.chosen]["id"], row.features) == (event["item"], plain(event))
        candidate_set = validate_request(written(draw, event)).candidate_set
        assert [candidate_set.item(n) for n in range(len(candidate_set.ids))] == [
            str(each["id"]) for each in event["candidates"]
        ]
        assert list(candidate_set.scores) in (
            [each.get("scores", {}) for each in event["candidates"]],
            [],
        )
        assert bool(candidate_set.scores) == any("scores" in each for each in event["candidates"])


@pytest.mark.parametrize("number", ["1E2", "1e+2", "100.000", "0.001e5", "1000e-1", "0." + "0" * 320 + "1e323"])
def test_spellings_of_a_number_read_alike(number):
    event = {"id": 1, "time": NOW_MS, "user": 1, "item": 1, "context": {"n": 100}, "candidates": [{"id": 1}]}
    value = json.dumps(event).replace("100}", number + "}").encode()
    assert row_of(value, NOW_MS).features == plain(event)


@pytest.mark.slow
def test_the_compiled_reader_lets_in_just_what_the_full_checks_do():
    def verdict(validator, value):
        try:
            checked = validator.impression(value, NOW_MS)
        except Rejected as rejected:
            return rejected.cause, rejected.field
        return without_features(checked)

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


def test_features_that_come_again_are_the_same_from_the_cache_and_after_it_has_filled(monkeypatch):
    monkeypatch.setattr(scan, "_cache", np.zeros(scan._END + 600, np.uint64))
    draw, validator, used = random.Random(2), Validator(1000), []
    sets = [{"a": "x" * size + last, "n": 1} for size in range(17) for last in "yz}"] + [{}, None]
    for _ in range(300):
        candidates = [{"id": n, "features": own} for n, own in enumerate(draw.sample(sets, 5))]
        event = {"id": 1, "time": NOW_MS, "user": 1, "item": 0, "context": {}, "candidates": candidates}
        assert validator.impression(written(draw, event), NOW_MS).candidate_set.features == plain(event)
        used.append(int(scan._cache[scan._END]))
    assert min(np.diff(used)) < -400, "it was emptied"


def test_a_cached_text_is_compared_and_its_hash_is_not_trusted(monkeypatch):
    monkeypatch.setattr(scan, "_cache", cache := np.zeros(scan._END + 600, np.uint64))
    event = {"id": 1, "time": NOW_MS, "user": 1, "item": 0, "context": {}}
    event["candidates"] = [{"id": 0, "features": {"genre": "ambient"}}]

    def features():
        return Validator(1000).impression(json.dumps(event).encode(), NOW_MS).candidate_set.features

    assert features() == features() == plain(event)
    *_, first_word, _, _, feature = np.flatnonzero(cache)
    cache[feature] += np.uint64(4)
    assert features() != plain(event), "it is read from the cache"
    cache[first_word] += np.uint64(1)
    assert features() == plain(event)
