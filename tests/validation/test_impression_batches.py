"""Validating in columns, against validating one impression at a time."""

import json
import random

import numpy as np
import pytest
from msgspec import structs

from longplay.schemas.packed import ALL_NAMED
from longplay.validation.events import Validator
from longplay.validation.impression_batches import validate_impressions
from longplay.validation.rejected import Rejected
from tests.support.drawn_events import ESCAPED, NOW_MS, TEXTS, drawn, written

ODD = {
    "time": [
        NOW_MS - 0.5,
        "2026-03-01T01:00:00+02:00",
        "1970-01-20T00:00:00Z",
        -0.5,
        1_772_323_200,
        NOW_MS + 1001,
        1e300,
    ],
    "propensity": [1, 0.25, None, 0],
    "position": [0, 3, -1],
    "policy": ["p", 7, 10**1030],
    "user": ["é", 10**1030, ""],
    "item": ["absent"],
    "decision": ["d", 4],
    "candidates": [None, [], [{"id": "a", "features": {"v": [1.0, 2.0]}}], [{"id": "a", "scores": {"s": "high"}}]],
    "rollout": [{"id": "r", "arm": "control", "share": 0.5, "salt": 3}, "mine"],
    "other": ["x" * 300, json.loads("[" * 101 + "]" * 101), "\ud83c", "x" * 600_000],
}


def values_of(draw, count):
    for _ in range(count):
        event = drawn(draw, draw.choice([TEXTS, TEXTS + ESCAPED]))
        event |= {name: draw.choice(ODD[name]) for name in draw.sample(list(ODD), draw.choice([0, 1, 1, 3]))}
        if isinstance(event["candidates"], list) and len(event["candidates"]) == 1 and draw.random() < 0.7:
            event["item"] = event["candidates"][0]["id"]
        value = json.dumps(event).encode() if event.get("other") == "\ud83c" else written(draw, event)
        yield draw.choice([value] * 30 + [value[:-1], b"\0\0\0\0\1" + value, value.replace(b"a", b"\xff", 1), b""])


@pytest.mark.slow
@pytest.mark.parametrize("raw_features", [[], ["context.a", "item.a", ALL_NAMED]])
def test_each_gets_the_row_or_the_fault_that_it_would_get_alone(raw_features):
    validator, values = Validator(1000, raw_features), list(values_of(random.Random(0), 3000))
    rows, faults, unknown = {}, {}, {}
    for n, value in enumerate(values):
        try:
            *rows[n], unknown[n] = validator.impression(value, NOW_MS)
        except Rejected as fault:
            faults[n] = fault.letter(b"")
    found = validate_impressions(validator, values, np.full(len(values), NOW_MS))
    columns = (column.tolist() for column in structs.astuple(found.impressions))
    assert dict(zip(found.numbers.tolist(), map(list, zip(*columns, strict=True)), strict=True)) == rows
    assert {n: fault.letter(b"") for n, fault in found.rejected.items()} == faults
    assert found.with_unknown_keys == {n: text for n, text in unknown.items() if text}
    assert min(len(rows), len(faults), len(found.with_unknown_keys)) > 300


def test_escapes_in_an_item_hide_no_nesting():
    value = json.dumps({"id": 1, "time": NOW_MS, "user": 1, "item": '"' * 100, "x": ODD["other"][1]}).encode()
    assert validate_impressions(Validator(1000), [value], np.array([NOW_MS])).rejected[0].cause == "too_large"


def test_plain_impressions_are_not_validated_one_by_one(monkeypatch):
    monkeypatch.delattr(Validator, "impression")
    served = {"time": "2026-03-01T00:00:00Z", "position": 1, "policy": "p", "decision": "d" * 200, "propensity": 1}
    event = {"id": 1, "time": NOW_MS, "user": "é", "item": 'a"b'}
    listed = {"candidates": [{"id": 'a"b', "features": {"n": 1}, "scores": {"s": 2}}]}
    values = [json.dumps(each).encode() for each in (event, event | listed, event | listed | served)]
    assert len(validate_impressions(Validator(1000), values, np.full(3, NOW_MS)).impressions) == 3
