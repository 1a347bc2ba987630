"""The published schemas: current, valid, and true of real records."""

import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import openapi_spec_validator
import pytest

from harness.events import end, impression
from harness.running import run
from longplay.schemas.descriptions import asyncapi, documents, openapi
from tests.support.planted import PlantedWorld
from tests.support.settings import EVERYTHING

FOLDER = Path(__file__).parents[2] / "docs" / "schemas"


def test_the_files_in_the_docs_are_those_of_the_types():
    found = {path.name: json.loads(path.read_text(encoding="utf-8")) for path in FOLDER.glob("*.json")}
    assert found == json.loads(json.dumps(documents())), "Run `make schemas`."


def test_the_openapi_description_is_valid():
    openapi_spec_validator.validate(openapi())


def test_the_asyncapi_payloads_are_in_its_dialect():
    """AsyncAPI 3.0 takes JSON Schema draft 7, and a `discriminator` that is a string where OpenAPI's is an object."""
    dialect = jsonschema.Draft7Validator.META_SCHEMA
    dialect = dialect | {"$id": "dialect", "properties": dialect["properties"] | {"discriminator": {"type": "string"}}}
    payloads = [channel["messages"]["record"]["payload"] for channel in asyncapi()["channels"].values()]
    for schema in *payloads, *asyncapi()["components"]["schemas"].values():
        jsonschema.validate(schema, dialect, jsonschema.Draft7Validator)


def test_real_events_and_records_fit_their_schemas():
    events = list(PlantedWorld(impressions=300, days=2).events())
    result = run([*events, b"junk"], EVERYTHING)
    samples = {
        topic.replace("_", "-"): result.values(topic) for topic in ("rewards", "monitor", "alerts", "dead_letters")
    }
    samples["impressions"] = [event for event in events if "item" in event]
    samples["stream-ends"] = [event for event in events if "item" not in event]
    for topic, records in samples.items():
        validator = jsonschema.Draft202012Validator(documents()[f"{topic}.schema.json"])
        assert records
        for record in records[-50:]:
            validator.validate(record)


@pytest.mark.parametrize(
    ("topic", "event"),
    [("impressions", impression("i", propensity=0)), ("impressions", {"id": 1}), ("stream-ends", end("i", 0, -1))],
)
def test_the_schemas_refuse_what_intake_refuses(topic, event):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(event, documents()[f"{topic}.schema.json"])


def test_importing_the_client_loads_nothing_heavy():
    code = "import sys; from longplay import Client, InvalidEvent; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "kafka" in modules
    assert not modules & {"faust", "aiokafka", "numba", "river", "polars", "scipy", "xgboost"}
