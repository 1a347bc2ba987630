"""Converts parsed Protobuf messages to plain values. Descriptors are slow to read, so each is read only once."""

from collections.abc import Callable
from datetime import UTC
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from longplay.decoding.declared_defaults import DeclaredDefault
from longplay.validation.rejected import out_of_range

Converter = Callable[[Any], Any]


class _Field(NamedTuple):
    name: str
    convert: Converter | None
    """This is None for a scalar, which is plain already."""
    has_presence: bool
    is_text: bool
    """Without `optional`, a field cannot be absent. Its 0 then counts, as a play of no time must, but "" does not."""
    default: DeclaredDefault | None


class MessageConverters:
    """The converters for the messages of one schema."""

    def __init__(self) -> None:
        self._by_name: dict[str, Converter] = {}

    def of(self, kind: Any) -> Converter:
        """Returns the converter for the messages that have this descriptor."""
        match kind.file.name:
            case "google/protobuf/timestamp.proto" | "google/protobuf/duration.proto":
                return _time
            case "google/protobuf/wrappers.proto":
                return attrgetter("value")
            case "google/protobuf/struct.proto":
                return {"Struct": _struct, "ListValue": _list_value}.get(kind.name, _json_value)
        if kind.full_name not in self._by_name:
            self._by_name[kind.full_name] = self._of_record(kind)
        return self._by_name[kind.full_name]

    def _of_record(self, kind: Any) -> Converter:
        fields: list[_Field] = []

        def convert_record(message: Any) -> dict[str, Any]:
            if not fields:  # they wait for the first message, since a message may hold others of its own kind
                fields[:] = map(self._field, kind.fields)
            record = {}
            for name, convert, has_presence, is_text, default in fields:
                if has_presence and not message.HasField(name):
                    if default:
                        record[name] = default
                    continue
                value = getattr(message, name)
                if convert:
                    record[name] = convert(value)
                elif has_presence or not is_text or value:
                    record[name] = value
            return record

        return convert_record

    def _field(self, field: Any) -> _Field:
        convert = self._of_value(field)
        default = None
        if field.message_type and field.message_type.GetOptions().map_entry:
            convert = partial(_map, self._of_value(field.message_type.fields_by_name["value"]))
        elif field.is_repeated:
            convert = partial(_repeated, convert)
        elif field.has_default_value and not field.containing_oneof and field.default_value not in ("", b""):
            default = DeclaredDefault(convert(field.default_value) if convert else field.default_value)
        return _Field(
            name=field.name,
            convert=convert,
            has_presence=field.has_presence,
            is_text=field.type in (field.TYPE_STRING, field.TYPE_BYTES),
            default=default,
        )

    def _of_value(self, field: Any) -> Converter | None:
        """Returns the converter for one value of a field, which may be repeated."""
        if field.enum_type:
            return partial(_enum_name, field.enum_type.values_by_number)
        return self.of(field.message_type) if field.message_type else None


def _map(convert: Converter | None, members: Any) -> dict[str, Any]:
    if not members:
        return {}
    return {str(key): convert(members[key]) if convert else members[key] for key in members}


def _repeated(convert: Converter | None, members: Any) -> list[Any]:
    listed: list[Any] = members[:]  # a slice is quicker than iteration, which ends in an exception
    return list(map(convert, listed)) if convert else listed


def _enum_name(by_number: Any, number: int) -> str:
    named = by_number.get(number)
    return named.name if named else str(number)


def _time(message: Any) -> Any:
    """Converts a `Timestamp` or a `Duration`. It never fails, since the field may be one that nothing reads."""
    name = message.DESCRIPTOR.name
    try:
        return message.ToDatetime(UTC) if name == "Timestamp" else message.ToTimedelta()
    except (OverflowError, ValueError):
        return out_of_range(name, f"of {message.seconds} s and {message.nanos} ns")


def _struct(message: Any) -> dict[str, Any]:
    """Google's own conversion of a `Struct` refuses NaN, which in a feature is absent."""
    values = message.fields
    return {name: _json_value(values[name]) for name in values}


def _list_value(message: Any) -> list[Any]:
    return _repeated(_json_value, message.values)


def _json_value(message: Any) -> Any:
    """Most values are text or numbers, and reading one is quicker than asking for its kind."""
    if text := message.string_value:
        return text
    number = message.number_value
    match "number_value" if number else message.WhichOneof("kind"):
        case "number_value":
            return int(number) if number.is_integer() else number
        case "string_value":
            return text
        case "bool_value":
            return message.bool_value
        case "struct_value":
            return _struct(message.struct_value)
        case "list_value":
            return _list_value(message.list_value)
    return None
