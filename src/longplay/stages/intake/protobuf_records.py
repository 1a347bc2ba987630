"""Reads Protobuf with the descriptor that it was written with, so that no generated code is needed."""

import base64
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC
from importlib import import_module
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory

from longplay.schemas.records import RegisteredSchema

_WELL_KNOWN = re.compile(r"google/protobuf/(\w+)\.proto")
_BUILT_INTO_THE_REGISTRY = "confluent.", "google.type."
"""A registry lists no reference to these packages. A field of one of their types is read as its bytes."""


def payload_reader(schema: RegisteredSchema) -> Callable[[bytes], Any]:
    pool, added = descriptor_pool.DescriptorPool(), set[str]()
    for name, text in [*schema.references.items(), ("longplay-record.proto", schema.text)]:
        file = descriptor_pb2.FileDescriptorProto.FromString(base64.b64decode(text, validate=True))
        file.name = name
        _add(file, pool, added)

    def read(payload: bytes) -> Any:
        places, start = _message_places(payload)
        names, messages = [file.package] if file.package else [], file.message_type
        for place in places:
            names.append(messages[place].name)
            messages = messages[place].nested_type
        kind = message_factory.GetMessageClass(pool.FindMessageTypeByName(".".join(names)))
        return _message(kind.FromString(payload[start:]))

    return read


def _add(file: Any, pool: Any, added: set[str]) -> None:
    for name in list(file.dependency):
        if name not in added and (known := _WELL_KNOWN.fullmatch(name)):
            serialized = import_module(f"google.protobuf.{known[1]}_pb2").DESCRIPTOR.serialized_pb
            _add(descriptor_pb2.FileDescriptorProto.FromString(serialized), pool, added)
        elif name.replace("/", ".").startswith(_BUILT_INTO_THE_REGISTRY):
            file.dependency.remove(name)
    for field in _fields(file.message_type):
        if field.type_name.lstrip(".").startswith(_BUILT_INTO_THE_REGISTRY):
            field.ClearField("type_name")
            field.type = field.TYPE_BYTES
    if file.name not in added:
        added.add(file.name)
        pool.Add(file)


def _fields(messages: Iterable[Any]) -> Iterator[Any]:
    for message in messages:
        yield from message.field
        yield from _fields(message.nested_type)


def _message_places(payload: bytes) -> tuple[list[int], int]:
    """Which message of the file it is, and where it starts: a count and that many places, as zigzag varints.

    >>> _message_places(b"\\x00..."), _message_places(b"\\x04\\x02\\x80\\x01...")
    (([0], 1), ([1, 64], 4))
    """
    numbers: list[int] = []
    number = shift = 0
    for at, byte in enumerate(payload[:200]):
        number, shift = number | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            numbers.append(number >> 1)
            number = shift = 0
            if len(numbers) > numbers[0]:
                return numbers[1:] or [0], at + 1
    raise ValueError("it does not say which message it is")


def _message(message: Any) -> Any:
    """Without `optional`, a field cannot be absent. Its 0 then counts, as a play of no time must, but "" does not."""
    kind = message.DESCRIPTOR
    match kind.file.name:
        case "google/protobuf/timestamp.proto":
            return message.ToDatetime(UTC)
        case "google/protobuf/duration.proto":
            return message.ToTimedelta()
        case "google/protobuf/wrappers.proto":
            return message.value
        case "google/protobuf/struct.proto":
            return json_format.MessageToDict(message)
    record: dict[str, Any] = {}
    for field in kind.fields:
        value = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            member = field.message_type.fields_by_name["value"]
            record[field.name] = {str(key): _value(member, each) for key, each in value.items()}
        elif field.is_repeated:
            record[field.name] = [_value(field, each) for each in value]
        elif message.HasField(field.name) if field.has_presence else value not in ("", b""):
            record[field.name] = _value(field, value)
    return record


def _value(field: Any, value: Any) -> Any:
    if field.enum_type:
        named = field.enum_type.values_by_number.get(value)
        return named.name if named else str(value)
    return _message(value) if field.message_type else value
