"""What Confluent's serializer writes is read, in whatever form a registry gives its schema."""

import pytest

from harness.events import at, end, impression
from tests.support.intake import ONE_TOPIC, assert_same, intake
from tests.support.serializers import protobuf, registry_settings, shipped
from tests.support.services import StandInRegistry

SHOWN = {"id": "i", "time": at(1), "user": "u", "item": "a"}
FIELDS = "string id = 1; int64 time = 2; string user = 3; string item = 4;"
PROTO2_FIELDS = "optional string id = 1; optional int64 time = 2; optional string user = 3; optional string item = 4;"
PATHS = '[intake.impressions]\nid = "id"\ntime = "time"\nuser = "user"\nitem = "item"\n'
ENDED = end("i", 50, 45, id="e", signals={"saved": 1})
END_FIELDS = "string id = 1; string impression = 2; int64 time = 3; double ms_played = 4;"


@pytest.fixture(params=["confluent", "karapace", "old redpanda", "apicurio"])
def any_registry(request):
    with StandInRegistry(request.param) as running:
        yield running


def read(registry, values, paths="", input=0):
    return intake(registry_settings(registry, "protobuf") + paths, values, input)


def give_as(registry, text):
    """The registry has its own way to write the last file that it was given."""
    registry.sources[next(reversed(registry.sources))] = text


def test_the_shipped_schemas_are_read_from_each_registry(any_registry, tmp_path):
    write = shipped(any_registry, tmp_path, "protobuf")
    shown = [SHOWN | {"propensity": 0.5, "candidates": [{"id": "a", "scores": {"ranker": 0.25}}]}, SHOWN | {"id": "j"}]
    assert_same(read(any_registry, map(write, [*shown, ENDED]), ONE_TOPIC), shown, [ENDED])


def test_references_are_read_from_each_registry(any_registry, tmp_path):
    sources = {
        "shared/who": 'syntax = "proto3"; package shared; message Who { optional string device = 1; }',
        "all": 'syntax = "proto3"; import public "shared/who.proto";',
        "shown": f'syntax = "proto3"; import "all.proto"; message Shown {{ {FIELDS} shared.Who context = 5; }}',
    }
    shown = SHOWN | {"context": {"device": "car"}}
    assert_same(read(any_registry, [protobuf(any_registry, tmp_path, "Shown", **sources)(shown)]), [shown], [])


@pytest.mark.parametrize("as_descriptor", ["who.proto", "shown.proto"])
def test_source_text_and_descriptors_may_refer_to_each_other(registry, tmp_path, as_descriptor):
    sources = {
        "who": 'syntax = "proto3"; message Who { optional string device = 1; }',
        "shown": f'syntax = "proto3"; import "who.proto"; message Shown {{ {FIELDS} Who context = 5; }}',
    }
    shown = SHOWN | {"context": {"device": "car"}}
    value = protobuf(registry, tmp_path, "Shown", **sources)(shown)
    registry.like = "old redpanda"
    left_out = sources[as_descriptor.removesuffix(".proto")]
    registry.sources = {descriptor: text for descriptor, text in registry.sources.items() if text != left_out}
    assert_same(read(registry, [value]), [shown], [])


@pytest.mark.parametrize("option", ["option map_entry = true;", ""])
def test_a_map_that_the_registry_spells_as_a_list_of_entries_is_a_map(registry, tmp_path, option):
    text = f'syntax = "proto3"; message Ended {{ {END_FIELDS} %s }}'
    value = protobuf(registry, tmp_path, "Ended", ended=text % "map<string, double> signals = 5;")(ENDED)
    entry = f"message SignalsEntry {{ {option} string key = 1; double value = 2; }}"
    give_as(registry, text % f"repeated .Ended.SignalsEntry signals = 5; {entry}")
    registry.like = "old redpanda"
    assert_same(read(registry, [value], input=1), [], [ENDED])


@pytest.mark.parametrize("is_map_counted", [True, False])
@pytest.mark.parametrize(
    ("others", "is_certain"), [(["", ""], True), (["message Other {}"] * 2, False)], ids=["alone", "among others"]
)
def test_a_nested_message_after_a_map_is_read_if_it_is_certain_and_never_as_another(
    registry, tmp_path, is_map_counted, others, is_certain
):
    nested = f"{others[0]} message Shown {{ {FIELDS} }} {others[1].replace('Other', 'Last')}"
    map_first = f'syntax = "proto3"; message Outer {{ map<string, int32> counts = 1; {nested} }}'
    map_last = f'syntax = "proto3"; message Outer {{ {nested} map<string, int32> counts = 1; }}'
    value = protobuf(registry, tmp_path, "Outer.Shown", outer=map_first if is_map_counted else map_last)(SHOWN)
    give_as(registry, map_first)
    events = read(registry, [value])
    if is_certain:
        assert_same(events, [SHOWN], [])
    else:
        assert ["since a map is declared before them" in each.message for each in events.dead_letters] == [True]


@pytest.mark.parametrize("paths", ["", PATHS + 'candidates = "candidates"'], ids=["own", "paths"])
@pytest.mark.parametrize("unset", ["id", "user", "item", "candidates"])
def test_a_declared_default_is_never_taken_for_an_id(registry, tmp_path, unset, paths):
    text = """syntax = "proto2"; message Shown { message Offer { optional string id = 1 [default = "a"]; }
    optional string id = 1 [default = "none"]; optional int64 time = 2; optional string user = 3 [default = "none"];
    optional string item = 4 [default = "a"]; repeated Offer candidates = 5; }"""
    shown = SHOWN | {"candidates": [{}]} if unset == "candidates" else {k: v for k, v in SHOWN.items() if k != unset}
    [letter] = read(registry, [protobuf(registry, tmp_path, "Shown", shown=text)(shown)], paths).dead_letters
    assert letter.field.startswith(unset)


@pytest.mark.parametrize("imports", ['import "confluent/meta.proto"; import "confluent/type/decimal.proto";', ""])
def test_confluents_own_types_and_options_need_no_reference(registry, tmp_path, imports):
    text = f'syntax = "proto3"; %s message Shown {{ {FIELDS} %s price = 5 %s; }}'
    value = protobuf(registry, tmp_path, "Shown", shown=text % ("", "bytes", ""))(SHOWN | {"price": "CgEF"})
    option = '[(confluent.field_meta) = { params: [{ key: "scale", value: "2" }], tags: ["PII"] }]'
    give_as(registry, text % (imports, "confluent.type.Decimal", option))
    registry.like = "old redpanda"
    assert_same(
        read(registry, [value], PATHS + 'context.price = "price"'), [SHOWN | {"context": {"price": "0a0105"}}], []
    )


def test_an_enum_of_googles_common_types_is_its_number(any_registry, tmp_path):
    sources = {
        "google/type/dayofweek": 'syntax = "proto3"; package google.type; enum DayOfWeek { NONE = 0; MONDAY = 1; }',
        "shown": f"""syntax = "proto3"; import "google/type/dayofweek.proto";
            message Shown {{ {FIELDS} google.type.DayOfWeek day = 5; }}""",
    }
    value = protobuf(any_registry, tmp_path, "Shown", **sources)(SHOWN | {"day": "MONDAY"})
    assert_same(read(any_registry, [value], PATHS + 'context.day = "day"'), [SHOWN | {"context": {"day": 1}}], [])


def test_source_text_that_protoc_refuses_is_asked_for_as_a_descriptor(registry, tmp_path):
    text = f'syntax = "proto3"; message Shown {{ {FIELDS} %s }}'
    value = protobuf(registry, tmp_path, "Shown", shown=text % "")(SHOWN)
    give_as(registry, text % "option (never.declared) = 1;")
    assert_same(read(registry, [value]), [SHOWN], [])


def test_an_unset_field_of_proto2_has_its_declared_default(any_registry, tmp_path):
    text = """syntax = "proto2"; message Ended { enum Kind { PAUSED = 0; STOPPED = 1; }
    message Signals { optional bool heard = 1 [default = true]; optional double saved = 2; }
    required string id = 1; required string impression = 2; required int64 time = 3; optional Signals signals = 4;
    optional double ms_played = 5 [default = 0]; optional Kind kind = 6 [default = STOPPED];
    optional int32 seconds = 7 [default = 30]; }"""
    write = protobuf(any_registry, tmp_path, "Ended", ended=text)
    value = write({"id": "e", "impression": "i", "time": at(50), "signals": {}})
    assert_same(read(any_registry, [value], input=1), [], [end("i", 50, 0, id="e", signals={"heard": 1})])
    paths = '[intake.stream_ends]\nid = "id"\nimpression = "impression"\ntime = "time"\nseconds_played = "seconds"\n'
    assert_same(read(any_registry, [value], paths + 'filter.kind = "STOPPED"', 1), [], [end("i", 50, 30, id="e")])
    assert read(any_registry, [value], paths + 'filter.seconds = "*"', 1).filtered == [0]


@pytest.mark.parametrize(
    "paths", ["", PATHS + 'propensity = "propensity"\nposition = "position"\npolicy = "policy"'], ids=["own", "paths"]
)
@pytest.mark.parametrize(("chance", "slot", "meant"), [(0, -1, {}), (1, 0, {"propensity": 1.0, "position": 0})])
def test_a_default_that_no_impression_can_have_means_absent(registry, tmp_path, chance, slot, meant, paths):
    text = f"""syntax = "proto2"; message Shown {{ {PROTO2_FIELDS} optional double propensity = 5 [default = {chance}];
    optional int32 position = 6 [default = {slot}];
    oneof by {{ string policy = 7 [default = "p"]; bool hand = 8; }} }}"""
    write = protobuf(registry, tmp_path, "Shown", shown=text)
    assert_same(read(registry, [write(SHOWN | {"hand": True})], paths), [SHOWN | meant], [])
    assert [each.field for each in read(registry, [write(SHOWN | {"propensity": 0})], paths).dead_letters] == [
        "propensity"
    ]


@pytest.mark.parametrize("kind", ["Timestamp", "Duration"])
def test_a_time_out_of_range_that_nothing_reads_spoils_no_record(registry, tmp_path, kind):
    text = f"""syntax = "proto3"; import "google/protobuf/{kind.lower()}.proto";
    message Shown {{ {FIELDS} google.protobuf.{kind} expires = 5; }}"""
    value = protobuf(registry, tmp_path, "Shown", shown=text)(SHOWN)
    most_seconds = b"\x2a\x0a\x08" + b"\xff" * 8 + b"\x7f"  # field 5, of 10 bytes, whose field 1 is 2**63 - 1
    assert_same(read(registry, [value + most_seconds]), [SHOWN], [])


def test_a_feature_that_is_nan_is_absent_as_it_is_in_json(registry, tmp_path):
    shown = impression("i", context={"age": float("nan"), "plays": 3})
    assert_same(read(registry, [shipped(registry, tmp_path, "protobuf")(shown)]), [shown], [])


def test_a_message_may_hold_its_own_kind(registry, tmp_path):
    text = f'syntax = "proto3"; message Shown {{ {FIELDS} Shown before = 5; repeated Shown others = 6; }}'
    value = protobuf(registry, tmp_path, "Shown", shown=text)(SHOWN | {"before": {"others": [{"item": "b"}]}})
    paths = PATHS + 'context.last = "before.others.0.item"'
    assert_same(read(registry, [value], paths), [SHOWN | {"context": {"last": "b"}}], [])


def test_the_empty_values_of_a_struct_keep_their_kinds(registry, tmp_path):
    shown = [impression("i", context={"x": value}) for value in ("", 0, False, [], None)]
    assert_same(read(registry, map(shipped(registry, tmp_path, "protobuf"), shown)), shown, [])
