"""Validating in columns, against validating one impression at a time."""

import json
import random
from collections import Counter

import numpy as np
import pytest

from longplay.schemas.impressions import WantedColumns
from longplay.validation import impression_batches
from longplay.validation.events import Validator
from longplay.validation.impression_batches import validate_impressions
from longplay.validation.rejected import Rejected
from tests.support.drawn_events import ESCAPED, NOW_MS, TEXTS, drawn, written
from tests.support.rows import batch_of, rows_of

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
@pytest.mark.parametrize("wanted", [WantedColumns(), WantedColumns(("context.a", "item.a"), named=True)])
def test_each_gets_the_row_or_the_fault_that_the_full_checks_give_it_alone(wanted, monkeypatch):
    values = list(values_of(random.Random(0), 3000))

    def validated(numbers):
        own = [values[n] for n in numbers]
        built, rejected = validate_impressions(Validator(1000), wanted, own, np.full(len(own), NOW_MS))
        found = dict(zip(built.rows.tolist(), rows_of(built.impressions), strict=True))
        found |= {row: fault.letter(b"") for row, fault in rejected.items()}
        return [(found[row], built.with_unknown_keys.get(row)) for row in range(len(own))]

    together = validated(range(len(values)))
    monkeypatch.setattr(impression_batches, "has_plain_time", lambda *_: False)
    assert together == [found for n in range(len(values)) for found in validated([n])]
    kinds = Counter("unknown keys" if unknown else type(found).__name__ for found, unknown in together)
    assert min(kinds["Row"], kinds["DeadLetter"], kinds["unknown keys"]) > 300


def test_escapes_in_an_item_hide_no_nesting():
    value = json.dumps({"id": 1, "time": NOW_MS, "user": 1, "item": '"' * 100, "x": ODD["other"][1]}).encode()
    with pytest.raises(Rejected, match="nested"):
        batch_of([value], NOW_MS)


def test_plain_impressions_are_not_validated_one_by_one(monkeypatch):
    monkeypatch.delattr(Validator, "impression")
    served = {"time": "2026-03-01T00:00:00Z", "position": 1, "policy": "p", "decision": "d" * 200, "propensity": 1}
    event = {"id": 1, "time": NOW_MS, "user": "é", "item": 'a"b'}
    listed = {"candidates": [{"id": 'a"b', "features": {"n": 1}, "scores": {"s": 2}}]}
    values = [json.dumps(each).encode() for each in (event, event | listed, event | listed | served)]
    assert len(batch_of(values, NOW_MS)) == 3
