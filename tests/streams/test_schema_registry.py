"""Intake gets the schema that a record was written with, or waits and says why it cannot."""

import json

import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference

from harness.events import at
from harness.running import plan_of
from longplay.decoding.reader import decoder_of
from longplay.schemas.records import Form, Record
from longplay.streams.registry.schema_registry import RegistryDown, SchemaRegistry
from tests.support.intake import intake
from tests.support.serializers import client_of, registry_settings
from tests.support.services import StandInRegistry

TOPICS = '[topics]\nimpressions = "shown"\nstream_ends = "ended"\n'
TWO_LETTERS = b"\0\0\0\0\1" + b"\2x\2y"
"""Under schema 1, Avro's two strings "x" and "y"."""


@pytest.fixture
def registry():
    with StandInRegistry() as running:
        yield running


def two_strings(first, second, name="Pair"):
    fields = [{"name": first, "type": "string"}, {"name": second, "type": "string"}]
    return Schema(json.dumps({"type": "record", "name": name, "fields": fields}), "AVRO")


def read(registry, *topics):
    """What one reader makes of the same bytes on each of these topics, once it has the schemas of all."""
    plan = plan_of(registry_settings(registry, "avro") + TOPICS)
    reader = decoder_of(plan)
    forms = {"shown": Form.IMPRESSION, "ended": Form.STREAM_END}
    for topic in topics:
        SchemaRegistry(plan.settings.intake).supply(reader, [Record(0, at(0), TWO_LETTERS, None)], topic, forms[topic])
    return [json.loads(event) for topic in topics for _, event in reader(TWO_LETTERS, forms[topic])]


def test_each_topic_is_read_with_the_schemas_of_its_own_context(registry):
    subjects = {"other-value": ("a", "b"), ":.web:shown-value": ("user", "item"), ":.app:ended-value": ("id", "cause")}
    ids = [client_of(registry).register_schema(subject, two_strings(*names)) for subject, names in subjects.items()]
    assert ids == [1, 1, 1]
    assert read(registry, "shown", "ended") == [{"user": "x", "item": "y"}, {"id": "x", "cause": "y"}]


def test_a_reference_is_in_the_context_of_the_schema_that_names_it(registry):
    client = client_of(registry)
    client.register_schema(":.web:shown-value", Schema('["Pair"]', "AVRO", [SchemaReference("Pair", "pair", 1)]))
    client.register_schema(":.web:pair", two_strings("user", "item"))
    client.register_schema("pair", two_strings("item", "user"))
    plan = plan_of(registry_settings(registry, "avro") + TOPICS)
    reader = decoder_of(plan)
    value = TWO_LETTERS[:5] + b"\0" + TWO_LETTERS[5:]  # the union's first member
    SchemaRegistry(plan.settings.intake).supply(reader, [Record(0, at(0), value, None)], "shown", Form.IMPRESSION)
    assert reader(value, Form.IMPRESSION) == [(Form.IMPRESSION, b'{"user":"x","item":"y"}')]


def test_a_subject_need_not_be_named_after_its_topic(registry):
    client_of(registry).register_schema("app.Pair", two_strings("user", "item"))
    assert read(registry, "shown") == [{"user": "x", "item": "y"}]


@pytest.mark.parametrize(
    ("format", "text", "references", "cause"),
    [
        ("avro", '["Missing"]', [], "UnknownType.*Missing"),
        ("protobuf", 'syntax = "proto3"; message A { Missing a = 1; }', [], '"Missing" is not defined'),
        ("protobuf", 'syntax = "proto3"; import "missing.proto";', [], "missing.proto: File not found"),
        ("protobuf", 'syntax = "proto3";', [SchemaReference("../up.proto", "inner", 1)], "is no relative path"),
    ],
)
def test_a_schema_that_cannot_be_used_is_waited_for_and_makes_no_dead_letter(registry, format, text, references, cause):
    client_of(registry).register_schema("events", Schema(text, format.upper(), references))
    client_of(registry).register_schema("inner", Schema('syntax = "proto2";', "PROTOBUF"))
    with pytest.raises(RegistryDown, match=f"gives schema 1 in a form that cannot be used: .*{cause}"):
        intake(registry_settings(registry, format), [TWO_LETTERS])


def test_a_reference_that_the_registry_lacks_is_named(registry):
    client_of(registry).register_schema("events", Schema('["Pair"]', "AVRO", [SchemaReference("Pair", "gone", 3)]))
    with pytest.raises(RegistryDown, match=r"subjects/gone/versions/3 \(status 404: Subject not found\)"):
        intake(registry_settings(registry, "avro"), [TWO_LETTERS])
