"""JSON Schemas, OpenAPI and AsyncAPI, generated from the types.

`python -m longplay.schemas.descriptions FOLDER` writes them.
"""

import json
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from longplay.schemas.alerts import Alert
from longplay.schemas.events import CatalogueItem, CatalogueUser, DecisionRequest, Impression, StreamEnd
from longplay.schemas.moments import CellMoments, MomentsAnswer
from longplay.schemas.monitor import MonitorRecord
from longplay.schemas.pages import Page, PageAnswer, PageRequest, Unseen
from longplay.schemas.results import DeadLetter, Reward

Document = dict[str, Any]

_TOPICS: dict[str, Any] = {
    "impressions": Impression,
    "stream-ends": StreamEnd,
    "items": CatalogueItem,
    "users": CatalogueUser,
    "rewards": Reward,
    "monitor": MonitorRecord,
    "alerts": Alert,
    "dead-letters": DeadLetter,
    "moments": CellMoments,
}
_OTHER_RECORDS: dict[str, dict[str, Any]] = {"impressions": {"page": Page}, "stream-ends": {"unseen": Unseen}}
"""What else some topics take, by the name of the message."""
_INPUTS = "impressions", "stream-ends", "items", "users"


class DecisionAnswer(Struct):
    """One complete impression for each slot. `logged` is false if that was asked for, or if the buffer is full."""

    impressions: list[Impression]
    logged: bool


class Refusal(Struct):
    """What is wrong with a request, and with which of its fields."""

    field: str | None
    message: str


def openapi() -> Document:
    kinds = PageRequest, PageAnswer, DecisionRequest, DecisionAnswer, MomentsAnswer, Refusal
    (page_request, page_answer, request, decision, moments, refusal), schemas = _components(*kinds)

    def operation(id: str, summary: str, *own: tuple[str, str, Document]) -> Document:
        refused = (
            ("401", "The token is missing or wrong.", refusal),
            ("403", "The request comes from another site's page, or names another host.", refusal),
        )
        responses = {
            status: {"description": meaning, "content": {"application/json": {"schema": schema}}}
            for status, meaning, schema in sorted([*own, *refused], key=lambda response: response[0])
        }
        return {"operationId": id, "summary": summary, "responses": responses, "security": [{}, {"token": []}]}

    page = operation(
        "page",
        "Fill the shelves of a page within their rules, and log it as one record.",
        ("200", "The page.", page_answer),
        ("400", "A field is missing, unknown or wrong, or the rules cannot all hold.", refusal),
        ("413", "The request is past a limit.", refusal),
    )
    page["requestBody"] = {"required": True, "content": {"application/json": {"schema": page_request}}}
    decide = operation(
        "decide",
        "Choose among candidates, and log the impressions.",
        ("200", "The decision.", decision),
        ("400", "A field is missing or wrong.", refusal),
        ("413", "The request is past a limit.", refusal),
    )
    decide["requestBody"] = {"required": True, "content": {"application/json": {"schema": request}}}
    look_up = operation(
        "moments",
        "Look up the clusters of a user and an item, and the moments of listening time there.",
        ("200", "The moments.", moments),
        ("400", "A parameter is unknown, or is given twice.", refusal),
        ("503", "No worker has published any yet.", refusal),
    )
    look_up["parameters"] = [
        {"name": name, "in": "query", "description": "Its id. Without one it is unknown.", "schema": {"type": "string"}}
        for name in ("user", "item")
    ]
    return {
        "openapi": "3.1.0",
        "info": {"title": "longplay decisions", "version": version("longplay")},
        "paths": {"/v1/page": {"post": page}, "/v1/decide": {"post": decide}, "/v1/moments": {"get": look_up}},
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def asyncapi() -> Document:
    kinds = {topic: {"record": kind} | _OTHER_RECORDS.get(topic, {}) for topic, kind in _TOPICS.items()}
    names = [(topic, message) for topic in kinds for message in kinds[topic]]
    payloads, schemas = _components(*(kinds[topic][message] for topic, message in names))
    messages: dict[str, Document] = {topic: {} for topic in kinds}
    for (topic, message), payload in zip(names, payloads, strict=True):
        messages[topic][message] = {"payload": payload}
        # msgspec writes OpenAPI's. AsyncAPI's would need each kind to be a schema's name, and `anyOf` says it all.
        payload.pop("discriminator", None)
    return {
        "asyncapi": "3.0.0",
        "info": {"title": "longplay topics", "version": version("longplay")},
        "defaultContentType": "application/json",
        "channels": {
            topic: {
                "address": f"{{namespace}}.{topic}",
                "parameters": {"namespace": {"default": "longplay"}},
                "messages": messages[topic],
            }
            for topic in _TOPICS
        },
        "operations": {
            topic: {"action": "receive" if topic in _INPUTS else "send", "channel": {"$ref": f"#/channels/{topic}"}}
            for topic in _TOPICS
        },
        "components": {"schemas": schemas},
    }


def documents() -> dict[str, Document]:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    kinds = _TOPICS | {name: kind for others in _OTHER_RECORDS.values() for name, kind in others.items()}
    schemas = {f"{name}.schema.json": dialect | msgspec.json.schema(kind) for name, kind in kinds.items()}
    return {"openapi.json": openapi(), "asyncapi.json": asyncapi(), **schemas}


def _components(*kinds: Any) -> tuple[tuple[Document, ...], Document]:
    return msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")


if __name__ == "__main__":
    for name, document in documents().items():
        Path(sys.argv[1], name).write_text(json.dumps(document, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
