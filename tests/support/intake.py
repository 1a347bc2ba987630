"""Intake on some records, with the schemas that a registry gives for them."""

from harness.events import at, encoded
from harness.running import plan_of
from longplay.decoding.reader import decoder_of
from longplay.schemas.packed import Source
from longplay.schemas.packing import encode
from longplay.schemas.records import INPUT_FORMS, Record
from longplay.stages.intake.stage import IntakeStage, Probe
from longplay.streams.registry.schema_registry import SchemaRegistry
from tests.support.rows import rows_of

ONE_TOPIC = '[topics]\nimpressions = "all"\nstream_ends = "all"\n'


def intake(settings, values, input=0):
    plan = plan_of(settings)
    records = [Record(n, at(100), encoded(value), None) for n, value in enumerate(values)]
    reader = decoder_of(plan)
    if plan.settings.intake.registry_url:
        SchemaRegistry(plan.settings.intake).supply(reader, records, "t", INPUT_FORMS[input])
    stage = IntakeStage(plan.settings.join, reader)
    [events] = stage.pack(Source(input, "t", "t", 0), 0, len(records), records, Probe(at(0), (1, 1), 0))
    return events


def assert_same(events, impressions, ends):
    """The events are those that these give as longplay's own JSON."""
    assert events.dead_letters == []
    assert rows_of(events.impressions) == rows_of(intake("", impressions).impressions)
    assert encode(events.ends) == encode(intake("", ends, 1).ends)
    assert (len(events.impressions), len(events.ends)) == (len(impressions), len(ends))
