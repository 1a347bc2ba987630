"""What is valid Avro is read. The bytes come from Apache's own library, which shares no code with fastavro."""

import json
from io import BytesIO

import avro.io
import avro.schema
import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference

from harness.events import at, end, impression
from tests.support.intake import ONE_TOPIC, assert_same, intake
from tests.support.serializers import client_of, registry_settings

SHOWN = impression("i", 1.5)
FIELDS = {"id": "string", "time": "long", "user": "string", "item": "string"}
PATHS = '[intake.impressions]\nid = "id"\ntime = "time"\nuser = "user"\nitem = "item"\n'
BARE = {name: SHOWN[name] for name in FIELDS}


def record(name, fields):
    return {"type": "record", "name": name, "fields": [{"name": key, "type": kind} for key, kind in fields.items()]}


def logical(name, stored_as="long", **more):
    return {"type": stored_as, "logicalType": name, **more}


def register(registry, subject, schema, references=()):
    listed = [SchemaReference(name, name, 1) for name in references]
    return client_of(registry).register_schema(subject, Schema(json.dumps(schema), "AVRO", listed))


def framed(id, schema, value):
    payload = BytesIO()
    avro.io.DatumWriter(avro.schema.parse(json.dumps(schema))).write(value, avro.io.BinaryEncoder(payload))
    return b"\0" + id.to_bytes(4) + payload.getvalue()


def with_field(registry, name, kind, stored_as, value):
    """An impression with a field of a logical type, whose plain value is written as it is."""
    id = register(registry, "events", record("Shown", FIELDS | {name: kind}))
    return framed(id, record("Shown", FIELDS | {name: stored_as}), BARE | {name: value})


def test_a_union_of_references_carries_several_kinds_of_event_in_one_topic(registry):
    meta = record("app.Meta", {"build": "int"})
    shown = record("app.Shown", FIELDS | {"meta": meta})
    ended = record("app.Ended", {"id": "string", "impression": "string", "time": "long", "ms_played": "double"})
    register(registry, "app.Shown", shown)
    register(registry, "app.Ended", ended | {"fields": [*ended["fields"], {"name": "meta", "type": meta}]})
    ended["fields"].append({"name": "meta", "type": "app.Meta"})
    id = register(registry, "all-value", ["app.Shown", "app.Ended"], ["app.Shown", "app.Ended"])
    stopped = end("i", 50, 45, id="e")
    values = [framed(id, [shown, ended], event | {"meta": {"build": 3}}) for event in (stopped, BARE)]
    assert_same(intake(registry_settings(registry, "avro") + ONE_TOPIC, values), [BARE], [stopped])


def test_a_schema_may_be_no_more_than_the_name_of_its_reference(registry):
    shown = record("Shown", FIELDS)
    register(registry, "Shown", shown)
    value = framed(register(registry, "events", "Shown", ["Shown"]), shown, BARE)
    assert_same(intake(registry_settings(registry, "avro"), [value]), [BARE], [])


@pytest.mark.parametrize(
    ("kind", "default", "value"),
    [
        ("string", None, "x"),
        ("int", "0", 1),
        (["null", "double"], "null", None),
        ({"type": "array", "items": "int"}, "[]", [1]),
    ],
)
def test_a_mistyped_default_spoils_no_record(registry, kind, default, value):
    schema = record("Shown", FIELDS | {"other": kind})
    mistyped = schema | {"fields": [*schema["fields"][:-1], {"name": "other", "type": kind, "default": default}]}
    written = framed(register(registry, "events", mistyped), schema, BARE | {"other": value})
    assert_same(intake(registry_settings(registry, "avro"), [written]), [BARE], [])


@pytest.mark.parametrize("paths", ["", PATHS], ids=["own names", "paths"])
@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (logical("date", "int"), 2**31 - 1),
        (logical("date", "int"), -800_000),
        (logical("time-millis", "int"), 86_400_000),
        (logical("time-micros"), -1),
        (logical("timestamp-micros"), 2**63 - 1),
        (logical("local-timestamp-micros"), -(2**63)),
        (logical("timestamp-nanos"), 2**63 - 1),
        (logical("decimal", "bytes"), b"\1"),
        (logical("decimal", "bytes", precision=2, scale=5), b"\1"),
        (logical("decimal", "bytes", precision="9", scale="2"), b"\1"),
    ],
    ids=str,
)
def test_an_odd_value_of_a_logical_type_that_nothing_reads_spoils_no_record(registry, kind, value, paths):
    written = with_field(registry, "other", kind, kind["type"], value)
    assert_same(intake(registry_settings(registry, "avro") + paths, [written]), [BARE], [])


@pytest.mark.parametrize("paths", ["", PATHS], ids=["own names", "paths"])
@pytest.mark.parametrize("zone", ["", "local-"])
@pytest.mark.parametrize(("unit", "per_ms"), [("millis", 1), ("micros", 1000), ("nanos", 1_000_000)])
def test_each_timestamp_is_a_time(registry, zone, unit, per_ms, paths):
    last_in_its_ms = (at(1.5) + 1) * per_ms - 1
    written = with_field(registry, "time", logical(f"{zone}timestamp-{unit}"), "long", last_in_its_ms)
    assert_same(intake(registry_settings(registry, "avro") + paths, [written]), [BARE], [])


def test_nanoseconds_may_still_name_their_unit(registry):
    written = with_field(registry, "time", logical("timestamp-nanos"), "long", at(1.5) * 1_000_000)
    assert_same(intake(registry_settings(registry, "avro") + PATHS + 'time_unit = "ns"', [written]), [BARE], [])


def test_a_time_that_is_out_of_range_is_a_dead_letter_that_says_so(registry):
    written = with_field(registry, "time", logical("timestamp-micros"), "long", 2**62)
    [letter] = intake(registry_settings(registry, "avro"), [written]).dead_letters
    assert (letter.cause, letter.field) == ("invalid_field", "time")
    assert letter.message.startswith(f'time is "timestamp-micros {2**62}, which is out of range".')
