"""A guess at `[log]` while it is being made, and the columns that have no role yet."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import polars as pl

from longplay.guessing import roles
from longplay.guessing.columns import Column
from longplay.guessing.roles import Fit


class Choice(NamedTuple):
    """The guessed value of a setting, and the comment that is written beside it."""

    value: str | list[str]
    why: str = ""


class _Pick(NamedTuple):
    """The column that fits a role best, and the comment on that choice."""

    column: Column
    why: str


@dataclass
class Guess:
    """The guessed settings of a table, and what the user must be told about them."""

    rows: int
    """The number of rows that were looked at."""
    settings: dict[str, Choice] = field(default_factory=dict)
    columns: dict[str, Choice] = field(default_factory=dict)
    """The derived columns, for `[log.columns]`."""
    missing: list[str] = field(default_factory=list)
    """The required settings that no column fits."""
    unused: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """The things to be checked, other than the choice of one column."""
    needs: list[str] = field(default_factory=list)
    """The columns that these settings read."""
    suggested: dict[str, str] = field(default_factory=dict)
    """The paths of tables that fit `users` and `items`."""

    @property
    def played(self) -> str | None:
        choice = self.settings.get("ms_played") or self.settings.get("seconds_played")
        return str(choice.value) if choice else None

    @property
    def signals(self) -> list[str]:
        return list(self.settings["signals"].value) if "signals" in self.settings else []

    @property
    def only_signal(self) -> str | None:
        """The signal that stands for success in a log that has no listening time."""
        return self.signals[0] if self.signals and not self.played else None


def _are_one_to_one(first: Column, second: Column) -> bool:
    return first.follows_from(second) and second.follows_from(first)


class Draft:
    """The state of one guess, which the steps of `guess_settings` share."""

    def __init__(self, rows: pl.DataFrame) -> None:
        self.guess = Guess(len(rows))
        self.columns = list(map(Column, rows))
        self.unassigned = [column for column in self.columns if len(column.present)]
        self.outcome: pl.Series | None = None
        """For each row, a number that rises with its listening time, or else its first signal."""
        self.codes: list[Column] = []
        """The columns that SQL must read as text, though they are mostly numbers."""

    def take_best(self, fit: Callable[[Column], Fit | None], agree: Callable[[Column, Column], bool]) -> _Pick | None:
        """Takes the column that fits best. A close rival is named, unless the two `agree`, so that either would do."""
        fits: dict[Column, Fit] = {}
        for column in self.unassigned:
            if found := fit(column):
                fits[column] = found
        if not fits:
            return None
        best, *others = sorted(fits, key=lambda column: -fits[column].points)
        rivals = []
        for other in others:
            is_close = fits[other].points + fits[other].withheld >= fits[best].points - roles.CLOSE
            if is_close and not agree(best, other):
                rivals.append(other.name)
        why = best.example
        for doubt in fits[best].doubts:
            why += f". CHECK: {doubt}"
        if rivals:
            why += f". CHECK: it could also be {' or '.join(rivals[:3])}"
        self.unassigned.remove(best)
        return _Pick(best, why)

    def assign(
        self, role: str, fit: Callable[[Column], Fit | None], agree: Callable[[Column, Column], bool] = _are_one_to_one
    ) -> Column | None:
        """Sets the setting `role` to the column that fits best, and returns that column."""
        pick = self.take_best(fit, agree)
        if pick is None:
            return None
        self.guess.settings[role] = Choice(pick.column.name, pick.why)
        return pick.column

    def take_all(self, fits: Callable[[Column], bool]) -> list[Column]:
        found = list(filter(fits, self.unassigned))
        self.unassigned = [column for column in self.unassigned if column not in found]
        return found
