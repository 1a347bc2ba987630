"""The settings of the feature store: what history keeps, and the limits of the catalogue."""

from typing import Annotated

from msgspec import Meta, Struct

from longplay.schemas.times import Duration

MAX_PLAYS = 1024
MAX_CATEGORIES = 8


class HistorySettings(Struct, frozen=True):
    """The `[history]` section."""

    plays: Annotated[int, Meta(ge=0, le=MAX_PLAYS)] = 128
    keep: Duration = Duration("28d")
    by: Annotated[tuple[Annotated[str, Meta(min_length=1)], ...], Meta(max_length=MAX_CATEGORIES)] | None = None
    max_users: Annotated[int, Meta(ge=1)] = 2_000_000

    def __post_init__(self) -> None:
        if self.keep == 0:
            raise ValueError("keep is 0. To keep no history, set plays = 0.")


class CatalogueSettings(Struct, frozen=True):
    """The `[catalogue]` section."""

    max_items: Annotated[int, Meta(ge=1)] = 5_000_000
    max_users: Annotated[int, Meta(ge=1)] = 5_000_000
