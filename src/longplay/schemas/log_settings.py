"""The `[log]` section of the settings."""

from pathlib import Path
from typing import Literal

from msgspec import Struct


class LogSettings(Struct, frozen=True):
    """Which columns of a table make an impression."""

    item: str = "item"
    time: str = "time"
    id: str | None = None
    user: str | None = None
    ms_played: str | None = None
    seconds_played: str | None = None
    position: str | None = None
    propensity: str | None = None
    context: tuple[str, ...] = ()
    signals: tuple[str, ...] = ()
    users: Path | None = None
    items: Path | None = None
    categorical: tuple[str, ...] = ()
    lists: tuple[str, ...] = ()
    candidates: Literal["all"] | None = None

    def __post_init__(self) -> None:
        if self.ms_played and self.seconds_played:
            raise ValueError("has both ms_played and seconds_played. Keep the one that has the column's unit.")
        if self.users and not self.user:
            raise ValueError('has a table of users but no user column to join it on. Add user = "COLUMN".')
