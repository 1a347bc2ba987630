"""The `[log]` section of the settings. docs/logs.md says what each means."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct

from longplay.schemas.events import MAX_CANDIDATES, MAX_SIGNALS

Column = Annotated[str, Meta(min_length=1)]


class Played(Struct, frozen=True, kw_only=True):
    """The settings that a table of impressions and a table of plays have in common."""

    time_format: str | None = None
    ms_played: Column | None = None
    seconds_played: Column | None = None
    signals: Annotated[tuple[str, ...], Meta(max_length=MAX_SIGNALS)] = ()

    def __post_init__(self) -> None:
        if self.ms_played and self.seconds_played:
            raise ValueError("has both ms_played and seconds_played. Keep the one that has the column's unit.")

    @property
    def played(self) -> str | None:
        """The column that has the listening time, in either unit."""
        return self.ms_played or self.seconds_played


class PlaySettings(Played, frozen=True, kw_only=True):
    """The `[log.plays]` section, which says which columns of a second table make a stream end."""

    file: Path
    impression: Column | None = None
    user: Column | None = None
    item: Column | None = None
    time: Column | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.played or self.signals):
            raise ValueError("needs ms_played or seconds_played: the column that has the listening time.")
        matches_by_id = self.impression and not (self.user or self.item)
        matches_by_time = not self.impression and self.user and self.item and self.time
        if not (matches_by_id or matches_by_time):
            raise ValueError("must say whose play a row is. Name either the column impression, or user, item and time.")


class LogSettings(Played, frozen=True, kw_only=True):
    """The `[log]` section, which says which columns of a table make an impression."""

    item: Column = "item"
    time: Column = "time"
    id: Column | None = None
    user: Column | None = None
    position: Column | None = None
    decision: Column | None = None
    propensity: Column | None = None
    context: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    scores: tuple[str, ...] = ()
    users: Path | None = None
    items: Path | None = None
    categorical: tuple[str, ...] = ()
    lists: tuple[str, ...] = ()
    vectors: tuple[str, ...] = ()
    candidates: str | Annotated[int, Meta(ge=2, le=MAX_CANDIDATES)] | None = None
    decimal: Literal[".", ","] | None = None
    quoting: bool | None = None
    filter: str | None = None
    sample: Annotated[float, Meta(gt=0, le=1)] = 1.0
    columns: dict[str, str] = {}
    plays: PlaySettings | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.users and not self.user:
            raise ValueError('has a table of users but no user column to join it on. Add user = "COLUMN".')
        if isinstance(self.candidates, int) and self.propensity:
            raise ValueError(
                f"has candidates = {self.candidates}, which makes every propensity 1/{self.candidates} and is right"
                ' only for a uniformly random log. Remove propensity, or else set candidates = "all".'
            )
        if self.features and self.candidates:
            raise ValueError(
                "has both features and candidates. Only the shown item would have those features, which would tell"
                " every policy which one it was. List each candidate as an object with its own features in a column of"
                " candidates, or put them in the table of items. Or else remove candidates."
            )
        if self.scores and self.candidates:
            raise ValueError(
                "has both scores and candidates. Only the shown item would have those scores, and so would always rank"
                " first. List each candidate as an object with its own scores in a column of candidates. Or else remove"
                " candidates."
            )
        if self.plays and self.plays.played and self.played:
            raise ValueError("has a listening time, and so has [log.plays]. Keep one, or it would count twice.")
        if self.plays:
            key = "id" if self.plays.impression else "user"
            if not getattr(self, key):
                raise ValueError(f'has a table of plays but no {key} column to join it on. Add {key} = "COLUMN".')

    @property
    def maps_a_table(self) -> bool:
        return bool(self.played or self.signals or self.plays)

    @property
    def tables(self) -> list[Path]:
        """The files that are read beside the log."""
        plays = self.plays.file if self.plays else None
        return [path for path in (self.users, self.items, plays) if path]

    @property
    def candidate_column(self) -> str | None:
        return self.candidates if isinstance(self.candidates, str) and self.candidates != "all" else None
