"""The reward `shown`, which measures exposure. It depends on the item alone, and not on what the user did."""

from typing import Annotated

from msgspec import Meta, Struct

_LARGEST_EXACT = 2**24
"""Features are stored in 32 bits, which tell apart all whole numbers up to this one."""


class ShownReward(Struct, frozen=True):
    """The reward is 1 when the shown item's `feature` has this `value`, or is a list that holds it."""

    feature: Annotated[str, Meta(min_length=1)]
    value: str | bool | int | float

    def __post_init__(self) -> None:
        if not isinstance(self.value, str) and not abs(self.value) <= _LARGEST_EXACT:
            raise ValueError(f"value is a number over {_LARGEST_EXACT:,}. Send it as text, and write it so here.")

    @property
    def grouping(self) -> None:
        return None

    @property
    def values(self) -> list[str | bool | float]:
        """The forms in which events may have the value. As with ids, 7 is "7"."""
        value = self.value
        if type(value) is int:
            return [value, str(value)]
        is_digits = isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 8
        return [value, int(value)] if is_digits and value == str(int(value)) else [value]
