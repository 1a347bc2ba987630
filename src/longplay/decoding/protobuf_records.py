"""Reads Protobuf with the descriptor that it was written with, so that no generated code is needed."""

import base64
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from importlib import import_module
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from longplay.decoding.protobuf_values import MessageConverters
from longplay.schemas.records import RegisteredSchema

MAIN_FILE = "longplay-record.proto"
_MOST_MESSAGES = 100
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
    converters = MessageConverters()

    @lru_cache(_MOST_MESSAGES)
    def message_reader(*places: int) -> Callable[[bytes], Any]:
        names = [main_file.package] if main_file.package else []
        messages = main_file.message_type
        for place in places:
            message = _message_at(messages, place, schema.has_short_maps)
            names.append(message.name)
            messages = message.nested_type
        kind = pool.FindMessageTypeByName(".".join(names))
        parse = message_factory.GetMessageClass(kind).FromString
        convert = converters.of(kind)
        return lambda data: convert(parse(data))

    def read(payload: bytes) -> Any:
        places, start = _message_places(payload)
        return message_reader(*places)(payload[start:])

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
    if payload.startswith(b"\0"):  # which is short for the first message
        return [0], 1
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
