"""The value that a schema of proto2 declares for a field, where a record leaves that field unset."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class DeclaredDefault:
    value: Any


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, DeclaredDefault) else value


def with_defaults(event: Mapping[str, Any]) -> dict[str, Any]:
    """A default that no impression can have is the schema's way to say that the field is absent.

    >>> with_defaults({"propensity": DeclaredDefault(0.0), "position": DeclaredDefault(0)})
    {'propensity': None, 'position': 0}
    """
    return {name: None if _means_absent(name, value) else _plain(value) for name, value in event.items()}


def _means_absent(name: str, given: object) -> bool:
    if not (isinstance(given, DeclaredDefault) and isinstance(given.value, int | float)):
        return False
    return (name == "propensity" and not given.value > 0) or (name == "position" and given.value < 0)
