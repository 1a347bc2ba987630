"""Lists the candidates of a table's rows, as bare ids or in full, with their features from the table of items."""

import random
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import msgspec
import numpy as np
import polars as pl
from msgspec import Raw

from longplay.config.log_settings import LogSettings
from longplay.features.catalogue import HashedCatalogue
from longplay.files.tables.features import members
from longplay.files.tables.table import as_json
from longplay.schemas.columns import Array, Floats, Ints
from longplay.schemas.errors import SettingsError
from longplay.schemas.events import MAX_CANDIDATES
from longplay.validation.building import hashed_catalogue

_CACHED_ITEMS = 2**16
_ID = r'("[^"\\\x00-\x1f]+"|0|[1-9][0-9]{0,17})'
_IDS_IN_JSON = rf"^\[{_ID}(, ?{_ID})*\]$"
"""A cell that the scanner can read as it is. A Parquet file's lists come so too."""

_encode = msgspec.json.Encoder().encode
_decode_ids = msgspec.json.Decoder(list[str | int]).decode

_Write = Callable[[str], bytes]
"""A function from an item's id to its text in a list of candidates."""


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
    listed = _listed_in(cell)
    if not listed or item in listed:
        return False
    return item not in [str(each.get("id")) for each in listed if isinstance(each, dict)]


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

    `items` has the features of each item, and `choice` is the ids from which "all" or a number of them are taken.
    """

    def __init__(self, log: LogSettings, items: Mapping[str, str], choice: Iterable[str]) -> None:
        self._items = items
        self._in_full = lru_cache(_CACHED_ITEMS)(self._written)
        self._choice = sorted(choice)
        self._numbers = {item: number for number, item in enumerate(self._choice)}
        self._setting = log.candidates
        self._random = random.Random(0)
        self._longest_features = max((len(features.encode()) for features in items.values()), default=0)
        count = len(self._choice)
        if log.candidates == "all" and count > MAX_CANDIDATES:
            raise SettingsError(
                f'[log] candidates is "all", but there are {count} items, and an impression may have {MAX_CANDIDATES}.'
                " Name a column that lists each row's, or for a uniformly random log a number, such as 20."
            )
        if isinstance(log.candidates, int) and 0 < count < log.candidates:
            raise SettingsError(f"[log] candidates is {log.candidates}, but there are only {count} items. Lower it.")

    @cached_property
    def catalogue(self) -> HashedCatalogue | None:
        """The items, each hashed once. It is None if some cannot be hashed alone, as a vector cannot."""
        return hashed_catalogue(list(self._items), [b"[%b]" % self._written(item) for item in self._items])

    def most_added_bytes(self, candidates: Ints) -> Array:
        """Returns how much longer lists of so many bare ids could be, if they were written in full."""
        return candidates * (len('{"id":"","features":{}}') + self._longest_features)

    def of(self, rows: pl.DataFrame, *, as_bare_ids: bool) -> RowCandidates:
        write = _encode if as_bare_ids else self._in_full
        if isinstance(self._setting, int):
            pairs = zip(rows["id"].to_list(), rows["item"].to_list(), strict=True)
            drawn = [self._drawn(id, item, self._setting) for id, item in pairs]
            return RowCandidates([_list_of(map(write, each)) for each in drawn], np.full(len(rows), 1 / self._setting))
        propensity = np.zeros(len(rows))
        if not self._setting:  # the list only carries the item's features
            if as_bare_ids:
                return RowCandidates(("[" + as_json(rows["item"]) + "]").cast(pl.Binary).to_list(), propensity)
            return RowCandidates([b"[%b]" % write(item) for item in rows["item"].to_list()], propensity)
        if "propensity" in rows.columns:
            propensity = rows["propensity"].fill_null(0).to_numpy(writable=True)
        if self._setting == "all":
            return RowCandidates([_list_of(map(write, self._choice))] * len(rows), propensity)

        cells = rows["candidates"]
        candidates = cells.cast(pl.Binary).to_list()
        is_ready = cells.str.contains(_IDS_IN_JSON).fill_null(False).to_numpy() & as_bare_ids
        others = np.flatnonzero(~is_ready)
        for row, cell, item in zip(
            others.tolist(), cells[others].to_list(), rows["item"][others].to_list(), strict=True
        ):
            listed = _listed_in(cell)
            if not listed:
                propensity[row] = 0
            candidates[row] = self._listed(listed or [item], write)
        return RowCandidates(candidates, propensity)

    def _listed(self, listed: list[Any], write: _Write) -> bytes:
        if dict in set(map(type, listed)):
            return _list_of(self._in_full(each) if isinstance(each, str) else self._described(each) for each in listed)
        return _encode(listed) if write is _encode else _list_of(map(write, listed))

    def _written(self, item: str) -> bytes:
        return b'{"id":%b,"features":{%b}}' % (_encode(item), self._items.get(item, "").encode())

    def _described(self, candidate: dict[str, Any]) -> bytes:
        """Encodes a candidate that the row gives as an object. Its own features override the table of items."""
        known = self._items.get(str(candidate.get("id")))
        own = candidate.get("features") or {}
        if known is not None and isinstance(own, dict):
            given = {name: value for name, value in own.items() if value is not None}
            candidate["features"] = msgspec.json.decode(f"{{{known}}}") | given
        return _encode(candidate)

    def _drawn(self, id: str, item: str, count: int) -> list[str]:
        """Returns the shown item with `count` - 1 others, which are drawn with the row's id as the seed.

        An item that was drawn uniformly is as likely to be any of these. Their order must not give it away.
        """
        self._random.seed(id)
        shown = self._numbers[item]
        drawn = self._random.sample(range(len(self._choice) - 1), count - 1)
        others = [number + 1 if number >= shown else number for number in drawn]
        return [self._choice[number] for number in sorted([shown, *others])]


def _list_of(candidates: Iterable[bytes]) -> bytes:
    return b"[%b]" % b",".join(candidates)
