"""The catalogue holds its records' texts in a short form, and gives back the very bytes that it was sent."""

import json
import random

import numpy as np
import pytest

from harness.running import plan_of
from longplay.features.store.store import FeatureStore, texts_in_effect
from longplay.schemas.catalogue import NumberedChanges
from longplay.schemas.packing import array_bytes, decode, encode
from longplay.stages.reward.forgetting import Forgetting
from longplay.stages.reward.store_writer import StoreWriter, StoreWriterState
from longplay.validation.catalogue import validate_changes
from longplay.validation.events import Validator

PLAN = plan_of('rewards.stream_30s = {kind = "threshold"}')
AWKWARD = ["", "a", "é", '"', "\\", ",", ":", '{"a":', ',"a":"', '","', "\0", "\x01", "\n", " ", "x" * 150]


def validated(texts, field="item"):
    records = [b'{"%b":%d,"time":0,"features":%b}' % (field.encode(), n, text) for n, text in enumerate(texts)]
    return validate_changes(Validator(1), records, np.full(len(texts), field == "user"), np.ones(len(texts), int))


def store_of(changes, batch):
    state = StoreWriterState()
    for start in range(0, len(changes), batch):
        StoreWriter(PLAN, state, Forgetting()).take(NumberedChanges(start, changes[start : start + batch]))
        state = decode(encode(state), StoreWriterState)
    return state.store


def read(table, keys):
    return texts_in_effect(table, keys, np.ones_like(keys)).mapped(bytes, None).tolist()


def drawn_text(draw):
    names = draw.sample([*AWKWARD[1:], *(f"name{n}" for n in range(40))], draw.randrange(6))
    features = {name: draw.choice([*AWKWARD, 1.5, 7, True, None, ["a", ",", ":"]]) for name in names}
    form = draw.choice([{}, {"separators": (",", ":")}, {"indent": "\t"}, {"ensure_ascii": False}])
    return json.dumps(features, **form).encode()


@pytest.mark.parametrize("field", ["item", "user"])
@pytest.mark.parametrize("batch", [7, 500])
def test_any_text_comes_back_as_it_was_sent_through_restarts(field, batch):
    draw = random.Random(0)
    changes = validated([drawn_text(draw) for _ in range(500)], field).changes
    table = getattr(store_of(changes, batch), f"{field}s")
    assert len(changes) > 400
    assert len(table.abbreviations.names) == 28
    assert read(table, changes.key) == changes.text.tolist()


def test_a_record_with_no_features_differs_from_one_that_was_removed():
    changes = validated([b"{}", b"null", b'{"a":12345}']).changes
    assert read(store_of(changes, 3).items, changes.key[[0, 1, 2, 0]]) == [b"{}", None, b'{"a":12345}', b"{}"]
    assert read(FeatureStore().items, changes.key) == [None] * 3


def test_long_names_take_no_more_room_than_short_ones():
    def size(name):
        texts = [json.dumps({f"{name}{k}": f"v{n}" for k in range(10)}).encode() for n in range(100)]
        return array_bytes(store_of(validated(texts).changes, 100))

    assert size("a_rather_long_name_") == size("a")


@pytest.mark.parametrize("form", [b'{"a":"x%cy"}', b'{"a%c":1}', b'{"a":%c1}', b'{"a":[1%c]}'])
def test_no_record_is_accepted_with_a_byte_that_serves_as_a_code(form):
    texts = [form % byte for byte in range(32) if byte not in b"\t\n\r"]
    assert len(validated(texts).rejected) == len(texts)
