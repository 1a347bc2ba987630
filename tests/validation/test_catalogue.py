"""Records of the catalogue become the words that the same features have in an event, or else dead letters."""

import json

import numpy as np
import pytest

from longplay.features.hashing import hash_candidate, hash_features
from longplay.schemas.catalogue import VectorShape
from longplay.schemas.columns import id_hashes
from longplay.schemas.events import MAX_RECORD_BYTES
from longplay.schemas.impressions import WantedColumns
from longplay.schemas.records import Form, form_of
from longplay.validation.catalogue import validate_changes
from longplay.validation.events import Validator
from longplay.validation.impression_batches import validate_impressions
from longplay.validation.rejected import Rejected
from longplay.validation.requests import validate_request

NOW_MS = 1_772_323_200_000
HOUR_MS = 3_600_000


def validated(*records):
    values = [each if isinstance(each, bytes) else json.dumps(each).encode() for each in records]
    is_user = np.array([b'"user"' in value for value in values])
    return validate_changes(Validator(HOUR_MS), values, is_user, np.full(len(values), NOW_MS))


def test_record_has_the_words_that_its_features_have_in_an_event():
    features = [
        {"genre": "ambient", "plays": 12, "tags": ["b", "a", "b"], "new": True, "gone": None},
        {"taste": [0.1, -0.4], "artist": 'Björk "B"', "audio": [1, 2, 3]},
        {},
        {"audio": [4.0, 5.0, 6.0], "taste": [1e39, 0.0]},
        {"taste": [1.0], "plays": 1e39},
    ]
    ids = ["a", 'ö"\\', 17, -3, "x" * 1024]
    items = [{"item": id, "time": NOW_MS, "features": own} for id, own in zip(ids, features, strict=True)]
    users = [
        {"user": id, "time": "2026-03-01T00:00:00Z", "features": own} for id, own in zip(ids, features, strict=True)
    ]
    changes, rows, rejected = validated(*items, *users)

    assert not rejected
    assert rows.tolist() == list(range(10))
    assert changes.time_ms.tolist() == [NOW_MS] * 10
    assert changes.is_user.tolist() == [False] * 5 + [True] * 5
    assert changes.features.as_bytes() == [hash_features(own) for own in features] * 2
    assert [json.loads(text) for text in changes.text] == features * 2
    assert changes.key[:5].tobytes() == b"".join(hash_candidate(str(id), {}) for id in ids)
    assert changes.key[5:].tolist() == id_hashes(map(str, ids))[:, 0].tolist()
    both = VectorShape("audio", 3), VectorShape("taste", 2)
    assert changes.vectors.mapped(list, None).tolist()[:5] == [None, [*both], None, [*both], [VectorShape("taste", 1)]]


def test_only_null_removes():
    changes, rows, rejected = validated(
        {"item": "a", "time": NOW_MS},
        {"item": "a", "time": NOW_MS, "features": None},
        {"item": "a", "time": NOW_MS, "feature": {"genre": "pop"}},
        {"item": "a", "time": NOW_MS, "features": {}},
    )
    assert rows.tolist() == [1, 3]
    assert changes.text.tolist() == [b"", b"{}"]
    assert str(rejected[0]).startswith("features is missing. It must be an object")
    assert str(rejected[2]).startswith('features is missing. There is "feature": rename it.')


@pytest.mark.parametrize("number", [b"NaN", b"-Infinity", b"1e999"])
def test_number_that_is_not_finite_is_no_null_and_removes_nothing(number):
    _, rows, rejected = validated(b'{"item":"a","time":0,"features":%b}' % number)
    assert not len(rows)
    assert (rejected[0].cause, rejected[0].field) == ("invalid_field", "features")


def test_number_that_is_not_finite_is_absent_from_the_words_and_the_text():
    changes, _, _ = validated(
        b'{"item":"a","time":0,"features":{"x":NaN,"y":1}}', b'{"item":"a","time":0,"features":{"x":1e999,"y":1}}'
    )
    assert changes.features.as_bytes() == [hash_features({"y": 1})] * 2
    assert [json.loads(text) for text in changes.text] == [{"x": None, "y": 1}] * 2


@pytest.mark.parametrize(
    ("change", "cause", "field"),
    [
        ({"item": ""}, "invalid_field", "item"),
        ({"item": "x" * 1025}, "invalid_field", "item"),
        ({"item": 1.5}, "invalid_field", "item"),
        ({"time": NOW_MS // 1000}, "invalid_field", "time"),
        ({"time": NOW_MS + HOUR_MS + 1}, "future_time", "time"),
        ({"features": ["genre"]}, "invalid_field", "features"),
        ({"features": "null"}, "invalid_field", "features"),
        ({"features": {"album": {"year": 1999}}}, "invalid_field", "features"),
        ({"features": {"mixed": ["a", 1]}}, "invalid_field", "features"),
        ({"features": {"text": "x" * MAX_RECORD_BYTES}}, "too_large", "features"),
        ({"features": {f"f{n}": n for n in range(1025)}}, "too_large", "features"),
        ({"features": {f"v{n}": [0] * 1000 for n in range(9)}}, "too_large", "features"),
        ({"other": json.loads("[" * 101 + "]" * 101)}, "too_large", None),
    ],
)
def test_bad_record_is_named_and_its_neighbours_pass(change, cause, field):
    good = {"item": "a", "time": NOW_MS, "features": {"genre": "pop"}}
    changes, rows, rejected = validated(good, good | change, good)
    assert rows.tolist() == [0, 2]
    assert changes.features.as_bytes() == [hash_features({"genre": "pop"})] * 2
    assert (rejected[1].cause, rejected[1].field) == (cause, field)


def test_text_that_is_not_json_in_utf_8_is_rejected():
    _, rows, rejected = validated(b"\xff", b"[]", b'{"item":"a","time":0,"features":{"x":"\xff"}}')
    assert not len(rows)
    assert [fault.cause for fault in rejected.values()] == ["invalid_json"] * 3


@pytest.mark.parametrize(
    ("fields", "form"),
    [
        ("item time features", Form.ITEM),
        ("user time features source", Form.USER),
        ("id user item time features", Form.IMPRESSION),
        ("id item time features", Form.IMPRESSION),  # an impression that lacks its user must not change an item
        ("user item time features", Form.IMPRESSION),
        ("id impression ms_played user time features", Form.STREAM_END),
    ],
)
def test_record_of_the_catalogue_is_told_from_an_event_by_its_fields(fields, form):
    assert form_of(fields.split()) is form


@pytest.mark.parametrize("context", [{"hour": 9}, {"taste": [1.0, 2.0]}], ids=["plain", "checked in full"])
def test_bare_id_is_a_candidate_with_no_features(context):
    own = {"id": "c", "features": {"genre": "pop"}, "scores": {"ours": 0.5}, "note": 1}
    wanted = WantedColumns(named=True, feature_values=("item.genre",), feature_names=True)
    event = {"id": "i", "time": NOW_MS, "user": "u", "item": 7, "propensity": 0.5, "context": context}
    lists = ["a", 7, own], [{"id": "a"}, {"id": 7}, own]
    values = [json.dumps(event | {"candidates": each}).encode() for each in lists]
    built, rejected = validate_impressions(Validator(HOUR_MS), wanted, values, np.full(2, NOW_MS))

    assert not rejected
    expected = hash_features(context) + hash_candidate("a", {}) + hash_candidate("7", {})
    expected += hash_candidate("c", {"genre": "pop"})
    assert built.impressions.candidate_sets.features.as_bytes() == [expected] * 2
    assert built.impressions.chosen.tolist() == [1, 1]
    assert built.impressions.named[0] == built.impressions.named[1]
    asked = validate_request(json.dumps({"user": "u", "context": context, "candidates": lists[0]}).encode())
    assert asked.candidate_set.features == expected
    assert [asked.candidate_set.item(place) for place in range(3)] == ["a", "7", "c"]
    assert list(asked.candidate_set.scores) == [{}, {}, {"ours": 0.5}]


@pytest.mark.parametrize(
    "candidates", [["a", None], ["a", ""], ["a", 1.5], ["a", True], [["a"]], [7, "7"], ["x" * 1025]]
)
def test_bare_candidate_that_is_no_id_or_is_there_twice_is_refused(candidates):
    with pytest.raises(Rejected) as raised:
        validate_request(json.dumps({"user": "u", "candidates": candidates}).encode())
    assert (raised.value.cause, raised.value.field) == ("invalid_field", "candidates")
