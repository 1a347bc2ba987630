"""Reads Avro with the schema that it was written with."""

import json
from collections.abc import Callable
from io import BytesIO
from typing import Any

import fastavro

from longplay.schemas.records import RegisteredSchema

_LEFT_PLAIN = "uuid", "timestamp-millis", "local-timestamp-millis"
"""Their plain values serve as they are, and an odd one in a field that nobody reads then spoils no record."""


def payload_reader(schema: RegisteredSchema) -> Callable[[bytes], Any]:
    named: dict[str, Any] = {}
    for text in schema.references.values():
        fastavro.parse_schema(_loaded(text), named)
    parsed = fastavro.parse_schema(_loaded(schema.text), named)

    def read(payload: bytes) -> Any:
        record = fastavro.schemaless_reader(stream := BytesIO(payload), parsed, None)
        if stream.tell() < len(payload):  # Avro has no tags, so this may be the only sign of another schema's bytes
            raise ValueError(f"{len(payload) - stream.tell()} bytes are left over")
        return record

    return read


def _loaded(text: str) -> Any:
    def plain(kind: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in kind.items() if key != "logicalType" or value not in _LEFT_PLAIN}

    return json.loads(text, object_hook=plain)
