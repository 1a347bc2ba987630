"""The value that a schema of proto2 declares for a field, where a record leaves that field unset."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_IDS = "id", "user", "item", "impression", "decision"
"""The fields whose defaults are never used, since all records that left one unset would be taken for the same."""


@dataclass(frozen=True)
class DeclaredDefault:
    """A value that comes from the schema, and not from the record."""

    value: Any


def with_defaults(event: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the event with each `DeclaredDefault` replaced by its value, or by None.

    A default that no impression can have is the schema's way to say that the field is absent.

    >>> with_defaults({"propensity": DeclaredDefault(0.0), "position": DeclaredDefault(0)})
    {'propensity': None, 'position': 0}
    """
    plain = dict(event)
    for name, value in event.items():
        if type(value) is DeclaredDefault:
            plain[name] = None if _means_absent(name, value) else value.value
    for name in "candidates", "shelves":
        members = plain.get(name)
        if isinstance(members, list):
            plain[name] = [with_defaults(each) if type(each) is dict else each for each in members]
    return plain


def _means_absent(name: str, given: DeclaredDefault) -> bool:
    if name in _IDS:
        return True
    if not isinstance(given.value, int | float):
        return False
    if name == "propensity":
        return not given.value > 0  # which holds for NaN too
    return name in ("position", "slots") and given.value < 0
