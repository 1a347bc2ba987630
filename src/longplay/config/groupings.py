"""The definition of a grouping, which is read and checked from one `[groupings.NAME]` table."""

from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from longplay.config.tables import must_be_positive, read_choice, read_table
from longplay.groups.methods import METHODS, GroupingMethod
from longplay.schemas.setting_types import SettingsTable
from longplay.schemas.times import Duration


class Timing(Struct, frozen=True):
    """The settings that say how often a grouping is recomputed, and from how much history."""

    every: Duration = Duration("1d")
    delay: Duration | None = None
    history: Duration = Duration("28d")
    max_streams: Annotated[int, Meta(ge=1, le=100_000_000)] = 10_000_000

    def __post_init__(self) -> None:
        must_be_positive(every=self.every, history=self.history)
        if self.delay_ms > self.every:
            raise ValueError("delay is longer than every. Each result must take effect before the next job starts.")
        if self.history < self.every:
            raise ValueError("history is shorter than every, so some streams would never be clustered. Raise it.")

    @property
    def delay_ms(self) -> int:
        return min(self.every // 10, Duration("10m")) if self.delay is None else self.delay


class GroupingDefinition(NamedTuple):
    method: GroupingMethod
    timing: Timing


def read_grouping(name: str, table: SettingsTable) -> GroupingDefinition:
    place = f"groupings.{name}"
    method = read_choice({"method": "itcc"} | table, "method", METHODS, place, also=Timing.__struct_fields__)
    return GroupingDefinition(method=method, timing=read_table(table, Timing, place, also=table))
