"""Reads Protobuf with the descriptor that it was written with, so that no generated code is needed."""

import base64
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC
from importlib import import_module
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from longplay.decoding.declared_defaults import DeclaredDefault
from longplay.schemas.records import RegisteredSchema
from longplay.validation.rejected import out_of_range

MAIN_FILE = "longplay-record.proto"
_WELL_KNOWN = re.compile(r"google/protobuf/(\w+)\.proto")
_BUILT_INTO_THE_REGISTRY = "confluent.", "google.type."
"""The packages to which a registry lists no reference. A field of one of their types is read as its bytes."""
_BUILT_IN_ENUMS = "google.type.CalendarPeriod", "google.type.DayOfWeek", "google.type.Month"
"""The enums of those packages, which are read as their numbers."""


def payload_reader(schema: RegisteredSchema) -> Callable[[bytes], Any]:
    """Returns a function that decodes the payload of a record that was written with this schema."""
    pool = descriptor_pool.DescriptorPool()
    added: set[str] = set()
    for name, text in schema.references.items():
        _add_to_pool(_file_descriptor(name, text), pool, added)
    main_file = _file_descriptor(MAIN_FILE, schema.text)
    _add_to_pool(main_file, pool, added)

    def read(payload: bytes) -> Any:
        places, start = _message_places(payload)
        names = [main_file.package] if main_file.package else []
        messages = main_file.message_type
        for place in places:
            message = _message_at(messages, place, schema.has_short_maps)
            names.append(message.name)
            messages = message.nested_type
        kind = message_factory.GetMessageClass(pool.FindMessageTypeByName(".".join(names)))
        return _message(kind.FromString(payload[start:]))

    return read


def _file_descriptor(name: str, base64_text: str) -> Any:
    file = descriptor_pb2.FileDescriptorProto.FromString(base64.b64decode(base64_text, validate=True))
    file.name = name
    return file


def _message_at(messages: Sequence[Any], place: int, has_short_maps: bool) -> Any:
    """Returns the descriptor of the message at a place among its siblings.

    Serializers differ on whether the entry of a map has a place among the nested messages. So both are tried.
    """
    numberings = [messages]
    if has_short_maps:
        numberings.append([message for message in messages if not message.options.map_entry])
    found = {}
    for numbered in numberings:
        if place < len(numbered) and not numbered[place].options.map_entry:
            found[numbered[place].name] = numbered[place]
    if len(found) > 1:
        raise ValueError(
            f"its message may be {' or '.join(found)}, since a map is declared before them. Register the schema with"
            " its maps after its nested messages"
        )
    if not found:
        raise ValueError(f"the schema has no message at place {place}")
    [message] = found.values()
    return message


def messages_in(messages: Iterable[Any]) -> Iterator[Any]:
    """Yields the descriptors of these messages, and of all that are nested in them."""
    for message in messages:
        yield message
        yield from messages_in(message.nested_type)


def _add_to_pool(file: Any, pool: Any, added: set[str]) -> None:
    """Adds a file to the pool, after the well-known files that it imports. `added` names the files in the pool."""
    for name in list(file.dependency):
        well_known = _WELL_KNOWN.fullmatch(name)
        if well_known and name not in added:
            serialized = import_module(f"google.protobuf.{well_known[1]}_pb2").DESCRIPTOR.serialized_pb
            _add_to_pool(descriptor_pb2.FileDescriptorProto.FromString(serialized), pool, added)
        elif name.replace("/", ".").startswith(_BUILT_INTO_THE_REGISTRY):
            file.dependency.remove(name)
    for message in messages_in(file.message_type):
        for field in message.field:
            _replace_built_in_type(field)
            for nested in message.nested_type:
                if _is_map(field, nested):
                    nested.options.map_entry = True
    if file.name not in added:
        added.add(file.name)
        pool.Add(file)


def _replace_built_in_type(field: Any) -> None:
    """Gives a field whose type is built into the registry a scalar type of the same wire format."""
    type_name = field.type_name.lstrip(".")
    if type_name.startswith(_BUILT_INTO_THE_REGISTRY):
        field.ClearField("type_name")
        field.type = field.TYPE_INT32 if type_name in _BUILT_IN_ENUMS else field.TYPE_BYTES


def _is_map(field: Any, entry: Any) -> bool:
    """Returns whether a field is a map, with `entry` as the type of its entries.

    A map is short for a list of entries of this name and shape. Some registries give only the long form.
    """
    return (
        field.label == field.LABEL_REPEATED
        and field.type_name.rpartition(".")[2] == entry.name
        and entry.name.lower() == f"{field.name.replace('_', '').lower()}entry"
        and [(member.name, member.number) for member in entry.field] == [("key", 1), ("value", 2)]
        and all(member.label == member.LABEL_OPTIONAL for member in entry.field)
        and not entry.field[0].type_name
        and entry.field[0].type not in (field.TYPE_FLOAT, field.TYPE_DOUBLE, field.TYPE_BYTES)
    )


def _message_places(payload: bytes) -> tuple[list[int], int]:
    """Returns the places that say which message of the file a payload holds, and the byte at which that starts.

    A payload begins with a count and that many places, as zigzag varints.

    >>> _message_places(b"\\x00..."), _message_places(b"\\x04\\x02\\x80\\x01...")
    (([0], 1), ([1, 64], 4))
    """
    numbers: list[int] = []
    number = 0
    shift = 0
    for at, byte in enumerate(payload[:200]):
        number |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            numbers.append(number >> 1)
            number = 0
            shift = 0
            if len(numbers) > numbers[0]:
                return numbers[1:] or [0], at + 1
    raise ValueError("it does not say which message it is")


def _message(message: Any) -> Any:
    """Converts a message to plain values.

    Without `optional`, a field cannot be absent. Its 0 then counts, as a play of no time must, but "" does not.
    """
    kind = message.DESCRIPTOR
    match kind.file.name:
        case "google/protobuf/timestamp.proto" | "google/protobuf/duration.proto":
            return _time(message)
        case "google/protobuf/wrappers.proto":
            return message.value
        case "google/protobuf/struct.proto":
            return _json_value(message)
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
        elif field.has_default_value and not field.containing_oneof and value not in ("", b""):
            record[field.name] = DeclaredDefault(_value(field, value))
    return record


def _time(message: Any) -> Any:
    """Converts a `Timestamp` or a `Duration`. It never fails, since the field may be one that nothing reads."""
    name = message.DESCRIPTOR.name
    try:
        return message.ToDatetime(UTC) if name == "Timestamp" else message.ToTimedelta()
    except (OverflowError, ValueError):
        return out_of_range(name, f"of {message.seconds} s and {message.nanos} ns")


def _json_value(message: Any) -> Any:
    """Reads a `Struct`, a `ListValue` or a `Value`. Google's conversion refuses NaN, which in a feature is absent."""
    if message.DESCRIPTOR.name == "Struct":
        return {name: _json_value(value) for name, value in message.fields.items()}
    if message.DESCRIPTOR.name == "ListValue":
        return [_json_value(value) for value in message.values]
    member = message.WhichOneof("kind")
    match member:
        case None | "null_value":
            return None
        case "struct_value" | "list_value":
            return _json_value(getattr(message, member))
        case "number_value" if message.number_value.is_integer():
            return int(message.number_value)
    return getattr(message, member)


def _value(field: Any, value: Any) -> Any:
    if field.enum_type:
        named = field.enum_type.values_by_number.get(value)
        return named.name if named else str(value)
    return _message(value) if field.message_type else value
