"""Readers that turn one table of the settings into a typed value, with errors that a person can act on."""

import json
import math
import re
import tomllib
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeVar, get_args, get_origin

import msgspec
from msgspec import Struct

from longplay.schemas.errors import SettingsError, suggest
from longplay.schemas.setting_types import SettingsTable
from longplay.schemas.times import Duration

S = TypeVar("S", bound=Struct)

_MAX_DIGITS = 308
_MAX_NESTING = 50
_TYPE_WORDS = {
    "str": "text in quotes",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "array": "a list",
    "object": "a table",
}


class Override:
    """Text from a variable or a flag, whose type only the setting knows."""

    def __init__(self, text: str, origin: str) -> None:
        self.text = text
        self.origin = origin

    def value(self) -> object:
        try:
            return parse_toml(f"value = {self.text}", self.origin)["value"]
        except tomllib.TOMLDecodeError:
            return self.text


def typed(value: Any) -> Any:
    """Returns the value with each `Override` in it read as TOML, for a table whose keys have no declared types."""
    if isinstance(value, dict):
        return {key: typed(member) for key, member in value.items()}
    return value.value() if isinstance(value, Override) else value


class Secret(str):
    """Text that must reach no log and no message."""

    def __repr__(self) -> str:
        return "'***'"


def must_be_url(**urls: str | None) -> None:
    """Checks each URL that is set. The message leaves it out, since what is wrong with it may be a password."""
    for name, url in urls.items():
        if url is not None and not re.fullmatch(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/[!-~]*)?", url, re.A):
            raise ValueError(f'{name} must be one address, as in "https://example.com:8081", with no login in it.')


def parse_toml(text: str, place: str) -> SettingsTable:
    """Parses as `tomllib` does, but refuses values that could not even be quoted in a message."""
    try:
        document = tomllib.loads(text)
        if _is_within_limits(document, _MAX_NESTING):
            return document
    except tomllib.TOMLDecodeError:
        raise
    except (ValueError, RecursionError):
        pass
    raise SettingsError(
        f"{place} has an integer of over {_MAX_DIGITS} digits, or is nested over {_MAX_NESTING} deep. Mend that value."
    )


def _is_within_limits(value: object, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return not isinstance(value, int) or abs(value) < 10**_MAX_DIGITS
    members = value.values() if isinstance(value, dict) else value
    return depth > 0 and all(_is_within_limits(member, depth - 1) for member in members)


def read_table(table: Mapping[str, Any], kind: type[S], place: str, also: Iterable[str] = ()) -> S:
    """Builds `kind` from `table`. `also` names the keys that another reader of the same table takes."""
    fields = {field.encode_name: field for field in msgspec.structs.fields(kind)}
    keys = [*fields, *also]
    for key in table:
        if key not in keys:
            raise SettingsError(f'[{place}] has no setting "{key}". {suggest(key, keys)}')
    for key, field in fields.items():
        if field.required and key not in table:
            raise SettingsError(f'[{place}] needs the setting "{key}". Add it.')
    values = {
        field.name: read_value(table[key], field.type, f"[{place}] {key}")
        for key, field in fields.items()
        if key in table
    }
    try:
        return kind(**values)
    except ValueError as error:
        raise SettingsError(f"[{place}] {error}") from None


def read_choice(
    table: Mapping[str, Any], key: str, kinds: Mapping[str, type[Any]], place: str, also: Iterable[str] = ()
) -> Any:
    """Builds whichever of `kinds` the table's `key` names."""
    if key not in table:
        raise SettingsError(f'[{place}] needs the setting "{key}". {suggest("", kinds)}')
    name = read_value(table[key], str, f"[{place}] {key}")
    if name not in kinds:
        raise SettingsError(f'[{place}] {key} is "{name}", which does not exist. {suggest(name, kinds)}')
    return read_table(table, kinds[name], place, [key, *also])


def read_value(value: object, kind: Any, place: str) -> Any:
    """Converts one setting to the type `kind`. An `Override` is tried as text first, and then as TOML."""
    if isinstance(value, Override):
        try:
            return _convert(value.text, kind)
        except msgspec.ValidationError:
            return read_value(value.value(), kind, f"{place} (from {value.origin})")
    try:
        return _convert(value, kind)
    except msgspec.ValidationError as error:
        if Secret in get_args(kind):
            raise SettingsError(f"{place} must be text in quotes.") from None
        cure = _cure(value, kind, str(error))
        raise SettingsError(f"{place} is {json.dumps(value, default=str)}. {cure}") from None


def _cure(value: object, kind: Any, error: str) -> str:
    """Says what a value must be: one of the choices of `kind`, or else what msgspec's error says, in plain words."""
    for member in (kind, *get_args(kind)):
        if get_origin(member) is Literal:
            return suggest(str(value), get_args(member))
    subject = "Each of its values" if " - at `$[" in error else "It"
    cure = re.sub(r"`(\w+)(?: \| null)?`", lambda match: _TYPE_WORDS.get(match[1], match[1]), error)
    cure = cure.replace("Expected", f"{subject} must be")
    return re.split(", got | - at ", cure)[0] + "."


def _convert(value: object, kind: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        raise msgspec.ValidationError("It must be a finite number")
    try:
        return msgspec.convert(value, kind, dec_hook=_convert_custom_type)
    except UnicodeEncodeError:  # a variable may hold any bytes
        raise msgspec.ValidationError("It must be written in UTF-8") from None


def _convert_custom_type(kind: type, value: object) -> object:
    if kind is Duration:
        return Duration(str(value))
    if not isinstance(value, str | kind):
        raise ValueError("It must be text in quotes")
    return kind(value)


def must_be_positive(**durations: Duration | None) -> None:
    for name, duration in durations.items():
        if duration == 0:
            raise ValueError(f'{name} is 0. It must be longer, such as "1h".')
