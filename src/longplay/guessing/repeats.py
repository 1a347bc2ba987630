"""Finds what several rows have in common: the play whose heartbeats they are, or the request that showed them."""

from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from longplay.guessing import roles
from longplay.guessing.columns import Column
from longplay.guessing.draft import Choice, Draft
from longplay.guessing.names import ID
from longplay.guessing.times import PLAY_START

_PLAY = f"(impression|view|play|playback|stream|listen|watch)(session)?({ID})"
_SESSION = f".*session({ID})?"
_REQUEST = f"(request|req|decision|slate|impression|recommendation|response|query|search|pageview)({ID})"
_FEWEST_RISES = 3
_ENOUGH_RISES = 10
_MANY_ALIKE = 0.05


class RunningTotal(NamedTuple):
    """A listening time that rises through the rows of each play."""

    key: Column | None
    """The column that the rows of one play share, if there is one."""
    shared_with: list[Column]
    """The user's and the item's columns, where the key alone does not tell them apart."""


class RowKeys:
    """The columns by which the first rows of a log may belong together."""

    def __init__(self, draft: Draft, item: Column, user: Column | None, time: Column) -> None:
        self._draft = draft
        self._item = item
        self._user = user
        self._time = time
        self._has_shared_id = False
        self._owners = [user, item] if user else [item]
        self._keys = [each for each in draft.columns if len(each.present) and each is not time and _is_key(each)]
        # Of keys that do equally well, one that is named for a play is taken.
        self._keys.sort(key=lambda each: (not each.holds(_PLAY), not each.holds(_SESSION)))

    def running_total(self, played: Column) -> RunningTotal | None:
        """Returns what the rows of a play share, if their listening time is a total so far."""
        rises = {}
        for key in self._keys:
            if key.holds(f"{_PLAY}|{_SESSION}") or not self._told_apart_by(key):
                rises[key] = self._clear_rises(played, key)
        best = max(rises, key=rises.__getitem__, default=None)
        if best and rises[best]:
            return RunningTotal(key=best, shared_with=self._told_apart_by(best))
        return RunningTotal(key=None, shared_with=[]) if self._clear_rises(played, None) else None

    def assign_by_total(self, played: Column, total: RunningTotal) -> None:
        """Makes the rows of each play one impression, or warns that nothing tells which rows those are."""
        if total.key is None:
            self._draft.guess.warnings.append(
                f"{played.name} rises through a user's rows of one item, as a total so far does, but no column seems"
                " to name the play. If one does, set it as id. Otherwise each row counts as a play of its own."
            )
            return
        shared = " and ".join(each.name for each in (total.key, *total.shared_with))
        why = f"CHECK: {played.name} rises through the rows of one {shared}, so they are taken for one play"
        self._set_id(total.key, why, total.shared_with)

    def assign_by_names(self) -> None:
        """Sets `id` and `decision` from columns that are named so, and that several rows share."""
        for key in self._keys:
            told_apart_by = self._told_apart_by(key) if key.holds(f"{_PLAY}|{_REQUEST}") else None
            names_plays = key.holds(_PLAY) and key.repeats and not key.follows_from(self._item)
            if names_plays and not (told_apart_by or self._has_shared_id):
                self._set_id(key, f"CHECK: {key.repeats:,} rows repeat one, and are merged into their first")
            elif key.holds(_REQUEST) and told_apart_by == [self._item]:
                self._set_decision(key)
        if self._user and not (self._has_shared_id or self._time.has_whole_days):
            self._merge_rows_of_one_time(self._user)

    def _merge_rows_of_one_time(self, user: Column) -> None:
        """Has the rows of one user, item and time merged if there are many, even if each has an id of its own."""
        guess = self._draft.guess
        rows = pl.DataFrame({"user": user.cells, "item": self._item.cells, "time": self._time.cells}).drop_nulls()
        alike = len(rows) - rows.n_unique()
        if alike <= _MANY_ALIKE * guess.rows:
            return
        if PLAY_START in guess.columns:  # which differs between such rows, as their listening times do
            why = f"CHECK: {alike:,} rows have another's user, item and {self._time.name}, and are merged with it"
            self._set_id(self._time, why, self._owners)
        elif name := self._take_back_id():
            guess.warnings.append(
                f"{name} is left out: {alike:,} of these rows have another's user, item and time, and so are merged"
                " with it. If each is an impression of its own, set it as id."
            )

    def _take_back_id(self) -> str | None:
        """Removes the setting `id`, and returns the name of its column."""
        own = self._draft.guess.settings.pop("id", None)
        if own is None:
            return None
        self._draft.unassigned += [each for each in self._draft.columns if each.name == own.value]
        return str(own.value)

    def _set_id(self, key: Column, why: str, shared_with: Sequence[Column] = ()) -> None:
        """Sets `id` to a key in place of each row's own. With `shared_with`, it is derived from the key and those."""
        draft = self._draft
        self._has_shared_id = True
        self._take_back_id()
        draft.take_all(lambda column: column is key)
        if gaps := self._gaps(key):
            why += f". CHECK: {gaps:,} of these rows have none, and will not be used"
        if not shared_with:
            draft.guess.settings["id"] = Choice(key.name, why)
            return
        joined = " || ' ' || ".join(f"CAST({each.sql} AS VARCHAR)" for each in (key, *shared_with))
        draft.guess.columns["play_key"] = Choice(joined, why)
        draft.guess.settings["id"] = Choice("play_key")
        draft.codes += [each for each in (key, *shared_with) if each.numbers.count()]

    def _set_decision(self, key: Column) -> None:
        guess = self._draft.guess
        if "decision" in guess.settings:
            return
        if gaps := self._gaps(key):
            guess.warnings.append(
                f"{key.name} seems to name each row's slate. It is not set as decision, since the {gaps:,} rows that"
                " have none would not be used."
            )
            return
        if "id" in guess.settings and guess.settings["id"].value == key.name:
            self._take_back_id()
        self._draft.take_all(lambda column: column is key)
        guess.settings["decision"] = Choice(key.name, f"{key.example}, which the rows of one slate share")

    def _gaps(self, key: Column) -> int:
        """Counts the rows that have an item and no key."""
        return int((key.cells.is_null() & self._item.cells.is_not_null()).sum())

    def _told_apart_by(self, key: Column) -> list[Column]:
        """Returns those of the user's and the item's columns that differ among the rows of one key."""
        found = []
        for owner in self._owners:
            pairs = pl.DataFrame({"key": key.cells, "owner": owner.cells}).drop_nulls()
            if pairs.n_unique() > pairs["key"].n_unique():
                found.append(owner)
        return found

    def _clear_rises(self, played: Column, key: Column | None) -> int:
        """Counts how often the time rises within a play, less its falls. It is 0 if chance could give as much.

        It is also 0 if the time goes on rising from one play to the next, as a user's total does.
        """
        rows = pl.DataFrame(
            {
                "time": self._time.times_ms,
                "length": played.lengths_ms,
                "user": self._user.cells if self._user else "",
                "item": self._item.cells,
                "key": key.cells if key else "",
            }
        )
        rows = rows.drop_nulls().sort("time", "length")
        play = "user", "item", "key"
        step = pl.when(pl.col("time").diff() > 0).then(pl.col("length").diff())
        within = rows.select(step.over(*play)).to_series()
        rises = int((within > 0).sum()) - 4 * int((within < 0).sum())
        if rises < min(max(len(rows) / 10, _FEWEST_RISES), _ENOUGH_RISES):
            return 0
        starts = pl.struct(*play).is_first_distinct()
        between = rows.select(pl.col("length").diff().over("user").filter(starts)).to_series().drop_nulls()
        return 0 if len(between) >= _FEWEST_RISES and 10 * (between > 0).sum() > 9 * len(between) else rises


def _is_key(column: Column) -> bool:
    is_named = column.is_named(f".*({ID})") or column.holds(f"{_PLAY}|{_SESSION}|{_REQUEST}")
    is_another_role = roles.user_fit(column) or roles.item_fit(column) or column.is_named(roles.MAKERS)
    return is_named and not (is_another_role or column.is_constant)
