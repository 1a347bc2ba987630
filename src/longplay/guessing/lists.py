"""Finds the lists in a log's first rows that name the item, or that hold it among its candidates."""

from collections.abc import Iterable

import polars as pl

from longplay.files.tables.candidates import lacks_item
from longplay.files.tables.sql_types import lists_in
from longplay.guessing import roles
from longplay.guessing.columns import Column
from longplay.guessing.draft import Draft
from longplay.guessing.roles import Fit

_CANDIDATES = "candidates?(ids|items|list)?"
_MOST_LACKING = 0.1
_ROWS_TRIED = 200


class FirstMembers(Column):
    """The first members of a column of lists, under that column's name."""

    def __init__(self, lists: Column) -> None:
        super().__init__(lists_in(lists.cells).list.first())
        self.lists = lists

    @property
    def sql(self) -> str:
        return f"{self.lists.sql}[1]"


def first_members(column: Column) -> FirstMembers | None:
    """Returns the first members of a column of lists of ids, if few of those have a second."""
    if not column.present.str.contains(r"^\[[^{\[]*\]$").all():
        return None
    sizes = lists_in(column.present).list.len()
    return FirstMembers(column) if (sizes == 1).sum() > (sizes > 1).sum() else None


def _lacking(column: Column, item: Column, rows: int | None = None) -> int:
    """Counts the rows that have an item and a list, and whose list does not hold that item."""
    ids = item.cells.str.strip_suffix(".0") if item.is_whole else item.cells  # as the reader will have them
    both = pl.DataFrame({"list": column.cells, "item": ids}).drop_nulls()[:rows]
    return int(lacks_item(both["list"], both["item"]).sum())


def lists_holding(item: Column, columns: Iterable[Column]) -> list[Column]:
    """Returns the columns of lists that mostly have several members, among which nearly always is the row's item."""
    found = []
    for column in columns:
        cells = column.cells.filter(item.cells.is_not_null()).drop_nulls()[:_ROWS_TRIED]
        if 2 * cells.str.contains(r"[,|;]|^\[.* ").sum() <= len(cells):
            continue
        has_several = 2 * (lists_in(cells).list.len() > 1).sum() > len(cells)
        if has_several and _lacking(column, item, _ROWS_TRIED) <= _MOST_LACKING * len(cells):
            found.append(column)
    return found


def assign_candidates(draft: Draft, item: Column) -> None:
    """Takes a list that holds each row's item for its candidates."""
    holding = lists_holding(item, draft.unassigned)

    def fit(column: Column) -> Fit | None:
        if column not in holding:
            return None
        is_named = column.holds(_CANDIDATES)
        doubts = [] if is_named else ["it holds each row's item, and so is taken for what was on offer"]
        if count := _lacking(column, item):
            doubts.append(f"in {count:,} of these rows it lacks the item, and those will not be used")
        return Fit(2 * roles.CLOSE if is_named else 0, doubts=tuple(doubts))

    if draft.assign("candidates", fit):
        return
    if named := next((each for each in draft.unassigned if each.is_named(_CANDIDATES)), None):
        draft.guess.warnings.append(f"{named.name} is left out: it does not list each row's item among others.")
