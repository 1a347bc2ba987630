"""Reads Avro with the schema that it was written with."""

import json
from collections.abc import Callable
from io import BytesIO
from typing import Any

import fastavro
from fastavro.read import LOGICAL_READERS

from longplay.schemas.records import RegisteredSchema
from longplay.validation.rejected import out_of_range

_LEFT_PLAIN = "uuid", "timestamp-millis", "local-timestamp-millis"
"""The logical types whose stored values need no conversion."""
_OWN_TYPE = "longplay"
"""Every other logical type gets this name, so that `_logical_value` reads it. Other users of fastavro see no change."""


def payload_reader(schema: RegisteredSchema) -> Callable[[bytes], Any]:
    """Returns a function that decodes the payload of a record that was written with this schema."""
    named: dict[str, Any] = {}
    for text in schema.references.values():
        fastavro.parse_schema(_load_schema(text), named)
    # Only a record keeps the types that it refers to. One with a single field has the same bytes as that field.
    field = {"name": "value", "type": _load_schema(schema.text)}
    parsed = fastavro.parse_schema({"type": "record", "name": "LongplayPayload", "fields": [field]}, named)

    def read(payload: bytes) -> Any:
        stream = BytesIO(payload)
        record: Any = fastavro.schemaless_reader(stream, parsed, None)
        if stream.tell() < len(payload):  # Avro has no tags, so this may be the only sign of another schema's bytes
            raise ValueError(f"{len(payload) - stream.tell()} bytes are left over")
        return record["value"]

    return read


def _load_schema(text: str) -> Any:
    return json.loads(text, object_hook=_for_reading)


def _for_reading(part: dict[str, Any]) -> dict[str, Any]:
    """Removes the default from one object of a schema, and hands its logical type to `_logical_value`.

    A writer's defaults are never used, so a mistyped one must not be checked. Registries let it pass.
    """
    part.pop("default", None)
    logical = part.pop("logicalType", None)
    if logical is None or logical in _LEFT_PLAIN:
        return part
    return part | {"logicalType": _OWN_TYPE, _OWN_TYPE: str(logical)}


def _logical_value(value: Any, kind: Any, _: object) -> Any:
    """Converts a value of a logical type. It never fails, since the field may be one that nothing reads."""
    logical = kind[_OWN_TYPE]
    in_nanoseconds = logical.endswith("timestamp-nanos")
    convert: Any = LOGICAL_READERS.get(f"{kind['type']}-{logical.replace('timestamp-nanos', 'timestamp-micros')}")
    if convert is None:
        return value
    try:
        return convert(value // 1000 if in_nanoseconds else value, kind, None)
    except (ArithmeticError, ValueError):
        return out_of_range(logical, value)
    except (KeyError, TypeError):  # the specification says to ignore a logical type that is not valid
        return value


LOGICAL_READERS.update({f"{stored_as}-{_OWN_TYPE}": _logical_value for stored_as in ("int", "long", "bytes", "fixed")})
