"""The published schemas: current, valid, and true of real records."""

import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import openapi_spec_validator
import pytest

from harness.events import at, end, impression
from harness.running import run
from longplay.bandit.exploration import Rule
from longplay.bandit.snapshot import Snapshot
from longplay.schemas.descriptions import asyncapi, documents, openapi
from tests.support.home_pages import decided, logged_page, shelf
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


@pytest.mark.slow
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


def test_a_real_page_fits_its_schemas_from_the_request_to_the_rewards():
    candidates = ["a", 7, {"id": "b", "features": {"artist": "x"}, "scores": {"s": 0.5}}]
    shelves = [shelf("top", 2, candidates, pin={"a": 2}, max_per={"artist": 1}), shelf("empty", 1, [])]
    answer, record = decided(Snapshot("p", Rule()), shelves, context={"hour": "20"})
    unseen = {"time": at(5), "unseen": ["page-2", 7]}
    api = openapi()
    for name, value in ("PageRequest", {"user": "u", "shelves": shelves}), ("PageAnswer", answer):
        jsonschema.validate(value, {"$ref": f"#/components/schemas/{name}", "components": api["components"]})
    for page in record, logged_page("own"):
        jsonschema.validate(page, documents()["page.schema.json"])
    jsonschema.validate(unseen, documents()["unseen.schema.json"])
    rewards = run([record, unseen]).values("rewards")
    assert [reward.get("seen", True) for reward in rewards] == [True, False]
    for reward in rewards:
        jsonschema.validate(reward, documents()["rewards.schema.json"])


@pytest.mark.parametrize(
    ("kind", "record"),
    [
        ("page", logged_page("p") | {"shelves": []}),
        ("page", logged_page("p", 0, [{"items": ["a"]}])),
        ("page", logged_page("p", 0, [{"name": "top", "items": ["a"], "propensities": [0]}])),
        ("page", logged_page("p", 0, [{"name": "top", "items": ["a"], "pin": {"a": 0}}])),
        ("unseen", {"time": at(0), "unseen": "p-1"}),
        ("unseen", {"unseen": ["p-1"]}),
    ],
)
def test_the_schemas_and_intake_refuse_the_same_pages_and_unseen_cards(kind, record):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(record, documents()[f"{kind}.schema.json"])
    assert len(run([record, impression("good")]).values("dead_letters")) == 1


def test_importing_the_client_loads_nothing_heavy():
    code = "import sys; from longplay import Client, InvalidEvent; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "kafka" in modules
    assert not modules & {"faust", "aiokafka", "numba", "river", "polars", "scipy", "xgboost"}
