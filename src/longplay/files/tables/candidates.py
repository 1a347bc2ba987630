"""Lists the candidates of a table's rows, which are bare ids unless the row itself describes them."""

import random
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
import numpy as np
import polars as pl
from msgspec import Raw, Struct

from longplay.config.log_settings import LogSettings
from longplay.files.tables.features import Features, members
from longplay.files.tables.table import as_json
from longplay.schemas.columns import Floats
from longplay.schemas.errors import SettingsError
from longplay.schemas.events import MAX_CANDIDATES

_ID = r'("[^"\\\x00-\x1f]+"|0|[1-9][0-9]{0,17})'
_IDS_IN_JSON = rf"^\[{_ID}(, ?{_ID})*\]$"
"""A cell that the scanner can read as it is. A Parquet file's lists come so too."""


class _Described(Struct, gc=False, forbid_unknown_fields=True):
    id: str | int
    features: Raw = Raw()
    scores: Raw = Raw()


_encode = msgspec.json.Encoder().encode
_decode_described = msgspec.json.Decoder(list[_Described]).decode
_decode_ids = msgspec.json.Decoder(list[str | int]).decode


class RowCandidates(NamedTuple):
    candidates: list[bytes | Raw]
    """Each row's list, as the text that the scanner reads."""
    propensity: Floats
    """Each row's propensity among those, or 0."""


def lacks_item(cells: pl.Series, items: pl.Series) -> pl.Series:
    """Returns which cells list candidates, among which the row's item is not."""
    is_quoted_there = cells.str.contains(pl.lit('"' + items + '"'), literal=True)
    is_quoted_there &= ~items.str.contains(r'^,[ ,0-9]*$|"')  # such an id could be what stands between two others
    surely_has = cells.is_null() | (is_quoted_there & cells.str.contains(_IDS_IN_JSON))
    doubtful = (~surely_has.fill_null(False)).arg_true()
    lacks = np.zeros(len(cells), bool)
    lacks[doubtful.to_numpy()] = list(map(_lacks_item, cells[doubtful].to_list(), items[doubtful].to_list()))
    return pl.Series(lacks)


def _lacks_item(cell: str, item: str | None) -> bool:
    listed: list[Any] = _ids_of_objects(cell) or _listed_in(cell)
    if not listed or item in listed:
        return False
    return item not in [str(each.get("id")) for each in listed if isinstance(each, dict)]


def _ids_of_objects(cell: str | None) -> list[str]:
    """Returns the ids in a list of objects that the scanner can read as it is, and nothing for any other cell.

    >>> _ids_of_objects('[{"id": 7, "features": {"a": 1}}]'), _ids_of_objects('[{"id": 7}, "b"]')
    (['7'], [])
    """
    if not cell or not cell.startswith("[{") or "\\u" in cell:  # an escape may be half of a surrogate pair
        return []
    try:
        return [str(each.id) for each in _decode_described(cell)]
    except (ValueError, RecursionError):
        return []


def _listed_in(cell: str | None) -> list[Any]:
    """Returns the `members` of a cell. Ids in JSON are the usual case, and are read ten times as fast.

    >>> _listed_in('["a", 7]'), _listed_in("a|b"), _listed_in(None)
    (['a', '7'], ['a', 'b'], [])
    """
    if not cell:
        return []
    if cell.startswith("[") and cell.endswith("]"):
        try:
            return list(map(str, _decode_ids(cell)))
        except (ValueError, RecursionError):
            pass
    return members(cell)


class Candidates:
    """The source of each row's candidates, as `[log] candidates` says.

    `shown` writes the columns of `[log] features`, and `choice` is the ids from which "all" or a number are taken.
    """

    def __init__(self, log: LogSettings, shown: Features, choice: Iterable[str]) -> None:
        self._shown = shown
        self._scores = log.scores
        self._choice = sorted(choice)
        self._numbers = {item: number for number, item in enumerate(self._choice)}
        self._setting = log.candidates
        self._random = random.Random(0)
        count = len(self._choice)
        if log.candidates == "all" and count > MAX_CANDIDATES:
            raise SettingsError(
                f'[log] candidates is "all", but there are {count} items, and an impression may have {MAX_CANDIDATES}.'
                " Name a column that lists each row's, or for a uniformly random log a number, such as 20."
            )
        if isinstance(log.candidates, int) and 0 < count < log.candidates:
            raise SettingsError(f"[log] candidates is {log.candidates}, but there are only {count} items. Lower it.")

    def of(self, rows: pl.DataFrame) -> RowCandidates:
        if isinstance(self._setting, int):
            pairs = zip(rows["id"].to_list(), rows["item"].to_list(), strict=True)
            drawn: list[bytes | Raw] = [_encode(self._drawn(id, item, self._setting)) for id, item in pairs]
            return RowCandidates(drawn, np.full(len(rows), 1 / self._setting))
        propensity = np.zeros(len(rows))
        if not self._setting:
            return RowCandidates(("[" + self._shown_items(rows) + "]").cast(pl.Binary).to_list(), propensity)
        if "propensity" in rows.columns:
            propensity = rows["propensity"].fill_null(0).to_numpy(writable=True)
        if self._setting == "all":
            return RowCandidates([_encode(self._choice)] * len(rows), propensity)

        cells = rows["candidates"]
        candidates = cells.cast(pl.Binary).to_list()
        others = np.flatnonzero(~cells.str.contains(_IDS_IN_JSON).fill_null(False).to_numpy())
        for row, cell, item in zip(
            others.tolist(), cells[others].to_list(), rows["item"][others].to_list(), strict=True
        ):
            if _ids_of_objects(cell):
                continue
            listed = _listed_in(cell)
            if not listed:
                propensity[row] = 0
            candidates[row] = _encode(listed or [item])
        return RowCandidates(candidates, propensity)

    def _shown_items(self, rows: pl.DataFrame) -> pl.Series:
        """Returns each row's item as a candidate in JSON."""
        ids = as_json(rows["item"])
        if not (self._shown.names or self._scores):
            return ids
        described = '{"id":' + ids
        if self._shown.names:
            cells = [rows[f"feature {n}"] for n in range(len(self._shown.names))]
            described += ',"features":{' + self._shown.members(cells, len(rows)) + "}"
        if self._scores:
            scores = pl.DataFrame({name: rows[f"score {n}"] for n, name in enumerate(self._scores)})
            described += ',"scores":' + scores.to_struct().struct.json_encode()
        return described + "}"

    def _drawn(self, id: str, item: str, count: int) -> list[str]:
        """Returns the shown item with `count` - 1 others, which are drawn with the row's id as the seed.

        An item that was drawn uniformly is as likely to be any of these. Their order must not give it away.
        """
        self._random.seed(id)
        shown = self._numbers[item]
        drawn = self._random.sample(range(len(self._choice) - 1), count - 1)
        others = [number + 1 if number >= shown else number for number in drawn]
        return [self._choice[number] for number in sorted([shown, *others])]
