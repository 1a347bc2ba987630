"""The plain values that a migration reads and writes, in place of structs and arrays."""

from collections.abc import Callable, Sequence
from typing import Any

from longplay.schemas.columns import Array
from longplay.schemas.stored_arrays import StoredArray, stored_array

Fields = dict[str, Any]
"""A struct's fields, under their stored names."""
ReadArray = Callable[[Any], Array]
"""A function that gives an array from its stored form."""


def stored(array: Array) -> StoredArray:
    return stored_array(array, store=bytes)


def named(array: StoredArray, **axes: Sequence[object]) -> Fields:
    """Returns a `NamedArray`, from an array in its stored form and the labels along its leading axes."""
    return {"axes": {axis: list(labels) for axis, labels in axes.items()}, "array": array}
