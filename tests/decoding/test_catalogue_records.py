"""Records of the catalogue, and bare ids, in every format and shape give what longplay's own JSON gives."""

import json

import pytest

from harness.events import at, impression, item, user
from harness.running import plan_of
from longplay.decoding.decoder import Decoder
from longplay.decoding.reader import decoder_of
from longplay.schemas.errors import SettingsError
from longplay.schemas.packing import encode
from longplay.schemas.records import Form
from tests.support.intake import ONE_TOPIC, assert_same, intake
from tests.support.serializers import avro, protobuf, registry_settings, shipped

ITEMS = 2
USERS = 3
FEATURES = {"genre": "ambient", "new": True, "plays": 12.5, "tags": ["a", "b"], "taste": [0.5, -0.25]}
PATHS = '[intake.items]\nitem = "uri"\ntime = "at"\ntime_unit = "s"\nfeatures = "body.traits"\n'


def assert_same_changes(events, records, input=ITEMS):
    assert events.dead_letters == []
    found = events.catalogue
    expected = intake("", records, input).catalogue
    assert len(found) == len(records)
    assert [text and json.loads(text) for text in found.text] == [text and json.loads(text) for text in expected.text]
    found.text = expected.text
    assert encode(found) == encode(expected)


@pytest.mark.parametrize("one_topic", ["", ONE_TOPIC], ids=["two topics of events", "one"])
@pytest.mark.parametrize("format", ["avro", "protobuf"])
def test_the_shipped_schemas_carry_every_kind_of_feature(registry, tmp_path, format, one_topic):
    write = shipped(registry, tmp_path, format)
    for input, make in (ITEMS, item), (USERS, user):
        records = [make("a", 1, FEATURES), make("b", 2, {})]
        events = intake(registry_settings(registry, format) + one_topic, list(map(write, records)), input)
        assert_same_changes(events, records, input)


def test_null_removes_in_avro_and_an_unset_field_of_protobuf_does_not(registry, tmp_path):
    removal = item("a", 1, None)
    value = shipped(registry, tmp_path, "avro")(removal)
    assert_same_changes(intake(registry_settings(registry, "avro"), [value], ITEMS), [removal])
    value = shipped(registry, tmp_path, "protobuf")(removal)
    events = intake(registry_settings(registry, "protobuf"), [value], ITEMS)
    assert events.catalogue is None
    assert [(letter.cause, letter.field) for letter in events.dead_letters] == [("missing_field", "features")]


def test_a_path_to_null_removes_and_a_path_that_leads_nowhere_is_a_dead_letter():
    bodies = {"traits": FEATURES}, {"traits": None}, {"trait": FEATURES}, None
    values = [{"uri": "a", "at": at(1) // 1000, "body": body} for body in bodies]
    assert_same_changes(intake(PATHS, values[:2], ITEMS), [item("a", 1, FEATURES), item("a", 1, None)])
    events = intake(PATHS, values[2:], ITEMS)
    assert events.catalogue is None
    message = 'The record has nothing at "body.traits". Check [intake.items] features.'
    assert [letter.message for letter in events.dead_letters] == [message] * 2


def test_a_flat_message_with_no_time_is_read_by_a_path_for_each_feature(registry, tmp_path):
    source = 'syntax = "proto3"; message Account { int64 number = 1; string land = 2; repeated float taste = 3; }'
    write = protobuf(registry, tmp_path, "Account", account=source)
    paths = '[intake.users]\nuser = "number"\nfeatures = { country = "land", taste = "taste" }\n'
    values = [write({"number": 7, "land": "SE", "taste": [0.5, 2]})]
    expected = {"user": "7", "time": 0, "features": {"country": "SE", "taste": [0.5, 2]}}
    assert_same_changes(intake(registry_settings(registry, "protobuf") + paths, values, USERS), [expected], USERS)


def test_paths_of_the_catalogue_leave_events_alone_and_in_a_file_need_a_filter():
    shown = impression("i")
    assert_same(intake(PATHS + ONE_TOPIC, [shown]), [shown], [])
    assert [letter.field for letter in intake(PATHS + ONE_TOPIC, [{"id": "i", "time": 0}]).dead_letters] == ["user"]

    own_shape = json.dumps({"type": "album", "uri": "a", "at": at(1) // 1000, "body": {"traits": {}}}).encode()
    read = decoder_of(plan_of(PATHS + 'filter = { type = "album" }'), of_files=True)
    assert [(form, json.loads(event)) for form, event in read(own_shape)] == [(Form.ITEM, item("a", 1, {}))]
    assert [form for form, _ in read(json.dumps(shown).encode())] == [Form.IMPRESSION]
    assert [form for form, _ in decoder_of(plan_of(PATHS), of_files=True)(own_shape)] == [Form.IMPRESSION]


@pytest.mark.parametrize("paths", [False, True], ids=["our names", "paths"])
@pytest.mark.parametrize("format", ["avro", "protobuf"])
def test_a_list_of_ids_is_a_list_of_candidates(registry, tmp_path, format, paths):
    shown = impression("i", propensity=0.5, candidates=["b", "a"])
    if format == "avro":
        kinds = {"id": "string", "time": "long", "user": "string", "item": "string", "propensity": "double"}
        kinds["candidates"] = {"type": "array", "items": "string"}
        fields = [{"name": name, "type": kind} for name, kind in kinds.items()]
        write = avro(registry, {"type": "record", "name": "Shown", "fields": fields})
    else:
        fields = "string id = 1; int64 time = 2; string user = 3; string item = 4; double propensity = 5;"
        source = f'syntax = "proto3"; message Shown {{ {fields} repeated string candidates = 6; }}'
        write = protobuf(registry, tmp_path, "Shown", shown=source)
    settings = registry_settings(registry, format)
    if paths:
        settings += "[intake.impressions]\n" + "".join(f'{name} = "{name}"\n' for name in shown)
    assert_same(intake(settings, [write(shown)]), [shown | {"candidates": [{"id": "b"}, {"id": "a"}]}], [])


def test_a_decoder_makes_records_of_the_catalogue_and_need_not_know_the_clients():
    def only_its_own(value):
        kind, id, genre = value.decode().split(";")
        return {kind: id, "time": at(0), "features": {"genre": genre}}

    def without_u7(value):
        record = json.loads(value)
        return None if record.get("user") == "u7" else record

    decoder = Decoder("ours", only_its_own)
    assert [(form, json.loads(event)) for form, event in decoder(b"item;a;pop") + decoder(b"user;u;pop")] == [
        (Form.ITEM, item("a", 0, {"genre": "pop"})),
        (Form.USER, user("u", 0, {"genre": "pop"})),
    ]
    from_client = b'{"time":1772323200000,"user":"u7","features":{}}'
    assert decoder(from_client) == [(Form.USER, from_client)]
    assert Decoder("ours", lambda _: None)(from_client) == [(Form.USER, from_client)]
    assert Decoder("ours", without_u7)(from_client) == []


@pytest.mark.parametrize("side", ["item", "user"])
def test_the_catalogues_sections_take_dotted_keys_and_refuse_misspelled_ones(side):
    section = f'[intake.{side}s]\n{side} = "id"\nfeatures.a.b = "x"\n'
    paths = getattr(plan_of(section + 'filter.meta.type = "new"').settings.intake, f"{side}s")
    assert (paths.features, paths.filter) == ({"a.b": "x"}, {"meta.type": "new"})
    with pytest.raises(SettingsError, match=rf'\[intake.{side}s\] has no setting "fliter". Did you mean "filter"'):
        plan_of(section + "fliter.kind = 1")
