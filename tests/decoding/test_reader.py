"""Avro, Protobuf and events of the user's own shape give what longplay's own JSON gives."""

import json
import sys
from decimal import Decimal

import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference

from harness.events import at, encoded, end, impression, write_log
from harness.running import plan_of, run
from longplay.config.loading import load_settings
from longplay.decoding.reader import decoder_of
from longplay.schemas.errors import SettingsError
from longplay.schemas.events import Impression, StreamEnd, as_json
from longplay.schemas.records import Form
from longplay.streams.namespace.topics import Topics
from longplay.streams.registry.schema_registry import RegistryDown
from tests.support.intake import ONE_TOPIC, assert_same, intake
from tests.support.logs import read_paths
from tests.support.serializers import avro, client_of, protobuf, registry_settings, shipped

ROLLOUT = {"id": "r", "salt": "s", "policy": "b", "control": "a", "ramp": False, "step": 0, "share": 0.5}
MIXTURE = [{"policy": "a", "share": 0.75, "probability": 0}, {"policy": "p", "share": 0.25, "probability": 1}]
FEATURES = {"genre": "jazz", "tracks": 12, "live": True, "tags": ["x", "y"], "taste": [0.5, -2]}
SHOWN = impression("i", 1.5, propensity=0.25, position=0, policy="p", snapshot="s", decision="d") | {
    "context": {"hour": "20", "taste": [1.5, 2], "age": None},
    "candidates": [{"id": "b"}, {"id": "a", "features": FEATURES, "scores": {"ranker": 0.75}}],
    "rollout": ROLLOUT | {"arm": "control"},
    "mixture": MIXTURE,
    "behind": True,
}
ENDED = end("i", 50, 0, signals={"saved": 1})
PATHS = """
[intake.impressions]
filter = { kind = "SHOWN" }
id = "meta.id"
time = "meta.at"
time_unit = "us"
user = "listener.id"
item = "shelf.0.uri"
propensity = "chance"
context = { device = "listener.device" }
candidates = "shelf"
candidate_id = "uri"
candidate_features.genre = "genre"
[intake.stream_ends]
filter.kind = ["STOPPED", "SKIPPED"]
id = "meta.id"
impression = "cause"
time = "meta.at"
time_unit = "us"
seconds_played = "heard"
"""
OWN = [
    {
        "kind": "SHOWN",
        "meta": {"id": "i", "at": at(1) * 1000 + 999},
        "listener": {"id": 7, "device": "car"},
        "chance": 0.5,
        "shelf": [{"uri": "a", "genre": "jazz"}, {"uri": "b", "genre": "pop"}],
    },
    {"kind": "SKIPPED", "meta": {"id": "e", "at": at(60) * 1000}, "cause": "i", "heard": 45.5},
    {"kind": "PAUSED", "meta": {"id": "p", "at": at(30) * 1000}},
]
CANDIDATES = [{"id": "a", "features": {"genre": "jazz"}}, {"id": "b", "features": {"genre": "pop"}}]
MEANT = [
    impression("i", 1, user=7, propensity=0.5, context={"device": "car"}, candidates=CANDIDATES),
    end("i", 60, 45.5, id="e"),
]
META = 'syntax = "proto3"; package shared; message Meta { string id = 1; int64 at = 2; }'
PLAYER = """syntax = "proto3"; package player; import "meta.proto";
message Unused {}
message Outer {
  message Event {
    enum Kind { PAUSED = 0; SHOWN = 1; SKIPPED = 2; }
    message Listener { int64 id = 1; string device = 2; }
    message Card { string uri = 1; string genre = 2; }
    Kind kind = 1; shared.Meta meta = 2; Listener listener = 3; optional double chance = 4; repeated Card shelf = 5;
    string cause = 6; double heard = 7; %s
  }
}"""


def record(name, /, **fields):
    listed = [{"name": key, "type": ["null", kind], "default": None} for key, kind in fields.items()]
    return {"type": "record", "name": name, "fields": listed}


def own_writers(registry, folder, format):
    """The same events under a schema, and under its next version, which has one more field."""
    if format == "json":
        return encoded, lambda event: b"\0\0\0\0\7" + encoded(event)
    if format == "protobuf":
        versions = (PLAYER % more for more in ("", "string build = 8;"))
        return [protobuf(registry, folder, "player.Outer.Event", meta=META, player=text) for text in versions]
    meta = json.dumps(record("Meta", id="string", at="long"))
    client_of(registry).register_schema("meta", Schema(meta, "AVRO"))
    fields = {
        "kind": {"type": "enum", "name": "Kind", "symbols": ["PAUSED", "SHOWN", "SKIPPED"]},
        "meta": "Meta",
        "listener": record("Listener", id="long", device="string"),
        "shelf": {"type": "array", "items": record("Card", uri="string", genre="string")},
    } | {"chance": "double", "cause": "string", "heard": "double"}
    versions = (json.dumps(record("Event", **more, **fields)) for more in ({}, {"build": "string"}))
    return [avro(registry, Schema(text, "AVRO", [SchemaReference("Meta", "meta", 1)])) for text in versions]


@pytest.mark.slow
@pytest.mark.parametrize("format", ["avro", "protobuf"])
def test_the_shipped_schemas_carry_every_field(registry, tmp_path, format):
    write, settings, bare = shipped(registry, tmp_path, format), registry_settings(registry, format), impression("j")
    assert (set(SHOWN), set(ENDED)) == (set(Impression.__struct_fields__), set(StreamEnd.__struct_fields__))
    assert [each.arm for each in intake("", [SHOWN]).impressions.assignment.values] == ["control"]
    assert_same(intake(settings, [write(SHOWN), write(bare), bare]), [SHOWN, bare, bare], [])
    assert_same(intake(settings, [write(ENDED)], 1), [], [ENDED])
    assert_same(intake(settings + ONE_TOPIC, [write(ENDED), write(SHOWN)]), [SHOWN], [ENDED])


@pytest.mark.parametrize("format", ["json", "avro", "protobuf"])
def test_paths_read_each_format_alike_through_a_change_of_schema(registry, tmp_path, format):
    old, new = own_writers(registry, tmp_path, format)
    values = [*map(old, OWN), *(new(event | {"build": "2"}) for event in OWN)]
    settings = ("" if format == "json" else registry_settings(registry, format)) + PATHS + ONE_TOPIC
    events = intake(settings, values)
    assert values[0][:5] != values[3][:5]
    assert_same(events, MEANT[:1] * 2, MEANT[1:] * 2)
    assert events.filtered == [2, 5]


def test_a_backtest_reads_files_by_the_same_paths():
    assert run(OWN, PATHS).values("rewards") == run(MEANT).values("rewards")
    assert run(OWN, PATHS).listen_s == {"i": 45.5}


def test_a_kind_without_paths_and_longplays_own_events_are_read_as_they_are():
    only_ends, from_client = PATHS[PATHS.index("[intake.stream_ends]") :], as_json({"time": at(0)} | impression("c"))
    assert_same(intake(only_ends + ONE_TOPIC, [SHOWN, *OWN[1:]]), [SHOWN], MEANT[1:])
    assert_same(intake(only_ends, [SHOWN]), [SHOWN], [])
    assert_same(intake(PATHS, [from_client]), [impression("c")], [])


def test_a_topic_of_one_kind_needs_no_filter_and_a_mixed_source_does():
    unfiltered = PATHS.replace('filter.kind = ["STOPPED", "SKIPPED"]', "")
    assert_same(intake(unfiltered, OWN[1:2], 1), [], MEANT[1:])
    with pytest.raises(SettingsError, match=r"\[intake.stream_ends\] needs a filter, since all may hold both"):
        Topics(plan_of(unfiltered + ONE_TOPIC))
    with pytest.raises(SettingsError, match=r"needs a filter, since .*log.jsonl"):
        run(OWN, unfiltered)
    present = PATHS.replace('filter.kind = ["STOPPED", "SKIPPED"]', 'filter.heard = "*"')
    assert run(OWN, present).listen_s == {"i": 45.5}


def unread(settings, records):
    """What the reader of a topic of impressions has to tell of its paths, and whether that is still so."""
    reader = decoder_of(plan_of(settings))
    for record in records:
        reader(json.dumps(record).encode(), Form.IMPRESSION)
    paths, _ = reader.unread
    return paths.take_messages(), paths.standing


def test_a_path_that_leads_nowhere_is_named():
    [letter] = intake(PATHS.replace("listener.id", "listner.id"), OWN[:1]).dead_letters
    assert (letter.cause, letter.field) == ("missing_field", "user")
    assert letter.message == 'The record has nothing at "listner.id". Check [intake.impressions] user.'
    assert unread(PATHS.replace('"chance"', '"chanse"'), OWN[:1] * 100) == (
        ['None of the first 100 records of [intake.impressions] has "chanse". Check the spelling.'],
        True,
    )


@pytest.mark.slow
def test_a_path_or_a_filter_that_stops_matching_is_named_however_long_it_had_matched():
    healthy, renamed = OWN[:1] * 3000, [OWN[0] | {"chance": None}] * 1000
    message = 'None of the last 1,000 records of [intake.impressions] has "chance". Earlier ones had.'
    assert unread(PATHS, healthy + renamed) == ([f"{message} Check for a new schema."], True)
    assert unread(PATHS, healthy + renamed + OWN[:1])[1] is False
    assert unread(PATHS, (OWN[:1] + renamed[:999]) * 3) == ([], False)
    assert "took none of the last 1,000 records" in unread(PATHS, healthy + OWN[2:] * 1000)[0][0]


@pytest.mark.parametrize("format", ["avro", "protobuf"])
def test_a_record_that_cannot_be_read_is_a_dead_letter_with_its_bytes(registry, tmp_path, format):
    good = shipped(registry, tmp_path, format)(SHOWN)
    other = shipped(registry, tmp_path, {"avro": "protobuf", "protobuf": "avro"}[format])(SHOWN)
    bad = {
        b"\0\0\0\0\x63" + good[5:]: ("unknown_schema", "Schema 99 is not in the registry"),
        b"\0\xff\0\0\0": ("unknown_schema", "is not in the registry"),
        other: ("unknown_schema", f'[intake] format is "{format}"'),
        good[6:]: ("unknown_schema", "does not start with a zero byte"),
        good[:-3]: ("decoder_failed", "does not fit schema 1"),
        good + b"\xff": ("decoder_failed", "does not fit schema 1"),
    }
    events = intake(registry_settings(registry, format), [*bad, good])
    assert len(events.impressions) == 1
    for letter, (value, (cause, words)) in zip(events.dead_letters, bad.items(), strict=True):
        assert (letter.cause, letter.value_base64) == (cause, value)
        assert words in letter.message


@pytest.mark.parametrize(
    ("change", "words"),
    [(("tr0ub4dor", "wrong"), "refused the login"), (('"\nregistry_user', '/v2"\nregistry_user'), "status 404")],
)
def test_a_registry_that_does_not_know_of_the_schema_either_way_is_waited_for(registry, tmp_path, change, words):
    with pytest.raises(RegistryDown, match=words):
        intake(registry_settings(registry, "avro").replace(*change), [shipped(registry, tmp_path, "avro")(SHOWN)])


def test_in_protobuf_any_value_is_none_that_a_field_has_unset(registry, tmp_path):
    write, _ = own_writers(registry, tmp_path, "protobuf")
    paths = PATHS.replace('{ kind = "SHOWN" }', '{ shelf = "*" }').replace(
        'kind = ["STOPPED", "SKIPPED"]', 'heard = "*"'
    )
    settings = registry_settings(registry, "protobuf") + paths + ONE_TOPIC
    assert_same(intake(settings, map(write, OWN)), MEANT[:1], MEANT[1:])
    [letter] = intake(settings, [write(OWN[1] | {"meta": {"id": "e"}})]).dead_letters
    assert (letter.cause, letter.field) == ("missing_field", "time")


def test_avros_logical_types_lose_no_good_record_and_stop_nothing(registry):
    whole, id = {"type": "bytes", "logicalType": "decimal", "precision": 38}, "00000000-0000-0000-0000-00000000000a"
    uuid, time = {"type": "string", "logicalType": "uuid"}, {"type": "long", "logicalType": "timestamp-millis"}
    write = avro(registry, record("E", id=uuid, other=uuid, expires=time, at=whole, user=whole))
    good = {"id": id, "other": "", "expires": 2**63 - 1, "at": Decimal(at(1) * 1000), "user": Decimal(12345)}
    paths = f'filter.id = "{id}"\nid = "id"\ntime = "at"\ntime_unit = "us"\nuser = "user"\nitem = "user"'
    settings = f"{registry_settings(registry, 'avro')}[intake.impressions]\n{paths}"
    assert_same(intake(settings, [write(good)]), [impression(id, 1, user=12345, item=12345)], [])
    assert [each.cause for each in intake(settings, [write(good | {"at": Decimal(10**35)})]).dead_letters] == [
        "decoder_failed"
    ]


def test_paths_and_filters_may_be_variables_and_a_filter_that_takes_nothing_says_so():
    keys = {key: key for key in ("id", "time", "user", "item")} | {"context": '{d = "a.b"}', "filter": '{a.k = "x"}'}
    paths = load_settings(None, {f"LONGPLAY_INTAKE__IMPRESSIONS__{k.upper()}": v for k, v in keys.items()}, {})
    assert (paths.intake.impressions.context, paths.intake.impressions.filter) == ({"d": "a.b"}, {"a.k": "x"})
    messages, _ = unread(PATHS, OWN[2:] * 1001)
    assert messages == ["The filter of [intake.impressions] took none of the first 1,000 records. Check it."]


def test_protobuf_types_that_have_a_meaning_keep_it(registry, tmp_path):
    imports = "".join(f'import "google/protobuf/{name}.proto";' for name in ("duration", "wrappers"))
    text = f"""syntax = "proto3"; {imports} import "money.proto"; message Stop {{ bytes id = 1; int64 at = 2;
    google.protobuf.Duration heard = 3; google.protobuf.BoolValue saved = 4; google.protobuf.BoolValue liked = 5;
    google.type.Price price = 6; }}"""
    money = 'syntax = "proto3"; package google.type; message Price { int64 cents = 1; }'
    sources = {"google/type/price": money, "stop": text.replace("money", "google/type/price")}
    write = protobuf(registry, tmp_path, "Stop", **sources)
    value = write({"id": "q80=", "at": at(9) // 1000, "heard": "2.5s", "saved": False, "price": {"cents": 5}})
    paths = 'id = "id"\nimpression = "id"\ntime = "at"\ntime_unit = "s"\nseconds_played = "heard"\n'
    paths += 'signals = { saved = "saved", liked = "liked" }'
    events = intake(f"{registry_settings(registry, 'protobuf')}[intake.stream_ends]\n{paths}", [value], 1)
    assert_same(events, [], [end("abcd", 9, 2.5, id="abcd", signals={"saved": 0})])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ('[intake]\nformat = "avro"', "Add registry_url"),
        ('[intake]\nregistry_url = "http://127.0.0.1"', "JSON needs no registry"),
        ('[intake]\nformat = "avro"\nregistry_url = "https://me:tr0ub4dor@127.0.0.1"', "with no login in it"),
        ('[intake]\ndecoder = "json:loads"\n' + PATHS, "has a decoder"),
        (PATHS.replace("user =", "usr ="), r'\[intake.impressions\] has no setting "usr". Did you mean "user"'),
        (PATHS.replace('seconds_played = "heard"', ""), "needs one of ms_played and seconds_played"),
        (PATHS.replace('"SHOWN"', "[]"), 'filter has no value for "kind"'),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, words):
    with pytest.raises(SettingsError, match=words) as refusal:
        plan_of(settings)
    assert "tr0ub4dor" not in str(refusal.value)


def test_a_missing_library_is_named_with_its_extra(registry, monkeypatch):
    monkeypatch.setitem(sys.modules, "fastavro", None)
    monkeypatch.delitem(sys.modules, "longplay.decoding.avro_records", raising=False)
    with pytest.raises(SettingsError, match=r'pip install "longplay\[avro\]"'):
        decoder_of(plan_of(registry_settings(registry, "avro"))).load_format()


@pytest.mark.parametrize(
    ("old", "new", "warning"),
    [
        ("", "", None),
        ('"chance"', '"chanse"', """None of the log's 1,002 records of [intake.impressions] has "chanse"."""),
        ('"SKIPPED"', '"SKIPED"', "The filter of [intake.stream_ends] took none of the log's 1,003 records."),
    ],
)
def test_on_files_the_whole_log_decides_whether_a_path_or_a_filter_gets_a_warning(tmp_path, old, new, warning):
    log = write_log(tmp_path / "a.jsonl", [*[OWN[0] | {"chance": None}] * 1001, *OWN[:2]])
    found = read_paths([log], PATHS.replace(old, new)).warnings
    assert [each.startswith(warning) for each in found] == [True] * bool(warning)


@pytest.mark.parametrize("unit", ["s", "us"])
def test_a_time_in_another_unit_names_the_setting(unit):
    record = OWN[0] | {"meta": {"id": "i", "at": at(1)}}
    [letter] = intake(PATHS.replace('"us"', f'"{unit}"'), [record]).dead_letters
    assert (
        letter.message == f'time is {at(1)}, which is no recent time in "{unit}". Check [intake.impressions] time_unit.'
    )
