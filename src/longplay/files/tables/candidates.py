"""Lists the candidates of a table's rows. They are made as the rows are read, since many rows share them."""

import random
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
import numpy as np
import polars as pl
from msgspec import Raw

from longplay.config.log_settings import LogSettings
from longplay.files.tables.features import members
from longplay.schemas.columns import Floats
from longplay.schemas.errors import SettingsError
from longplay.schemas.events import MAX_CANDIDATES

_CACHED_ITEMS = 2**16
_encode = msgspec.json.Encoder().encode
_decode_ids = msgspec.json.Decoder(list[str]).decode
_decode_numbers = msgspec.json.Decoder(list[int]).decode


class RowCandidates(NamedTuple):
    candidates: list[bytes | Raw]
    """Each row's list, as the text that the scanner reads."""
    propensity: Floats
    """Each row's propensity among those, or 0."""


def listed_in(cell: str | None) -> list[Any]:
    """Returns the `members` of a cell. Ids alone are the usual case, and are read ten times as fast.

    >>> listed_in('["a", "b"]'), listed_in("[7, 8]"), listed_in("a|b"), listed_in(None)
    (['a', 'b'], ['7', '8'], ['a', 'b'], [])
    """
    if not cell:
        return []
    try:
        if cell.startswith('["') and cell.endswith("]"):
            return _decode_ids(cell)
        if cell.startswith("[") and cell.endswith("]"):
            return list(map(str, _decode_numbers(cell)))
    except (ValueError, RecursionError):
        pass
    return members(cell)


class Candidates:
    """The source of each row's candidates, as `[log] candidates` says.

    `items` has the features of each item, and `catalogue` is what "all" or a number of them are taken from.
    """

    def __init__(self, log: LogSettings, items: Mapping[str, str], catalogue: Iterable[str]) -> None:
        self._items = items
        self._candidate = lru_cache(_CACHED_ITEMS)(self._written)
        self._numbers = {item: number for number, item in enumerate(sorted(catalogue))}
        self._catalogue = list(map(self._written, self._numbers))
        self._setting = log.candidates
        self._random = random.Random(0)
        count = len(self._catalogue)
        if log.candidates == "all" and count > MAX_CANDIDATES:
            raise SettingsError(
                f'[log] candidates is "all", but there are {count} items, and an impression may have {MAX_CANDIDATES}.'
                " Name a column that lists each row's, or for a uniformly random log a number, such as 20."
            )
        if isinstance(log.candidates, int) and 0 < count < log.candidates:
            raise SettingsError(f"[log] candidates is {log.candidates}, but there are only {count} items. Lower it.")

    def of(self, rows: pl.DataFrame, ids: list[str], items: list[str]) -> RowCandidates:
        """Returns the candidates of some rows. `ids` and `items` are those columns of the rows."""
        if isinstance(self._setting, int):
            drawn = [self._drawn(id, item, self._setting) for id, item in zip(ids, items, strict=True)]
            return RowCandidates(list(drawn), np.full(len(rows), 1 / self._setting))
        propensity = np.zeros(len(rows))
        if not self._setting:  # the list only carries the item's features
            return RowCandidates([b"[%b]" % self._candidate(item) for item in items], propensity)
        if "propensity" in rows.columns:
            propensity = rows["propensity"].fill_null(0).to_numpy(writable=True)
        if self._setting == "all":
            return RowCandidates([_list_of(self._catalogue)] * len(rows), propensity)
        candidates: list[bytes | Raw] = []
        for n, cell in enumerate(rows["candidates"].to_list()):
            listed = listed_in(cell)
            if not listed:
                propensity[n] = 0
            candidates.append(self._listed(listed or [items[n]]))
        return RowCandidates(candidates, propensity)

    def _listed(self, listed: list[Any]) -> bytes:
        if dict not in set(map(type, listed)):
            return _list_of(map(self._candidate, listed))
        return _list_of(self._candidate(each) if isinstance(each, str) else self._described(each) for each in listed)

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

    def _drawn(self, id: str, item: str, count: int) -> bytes:
        """Returns the shown item with `count` - 1 others, which are drawn with the row's id as the seed.

        An item that was drawn uniformly is as likely to be any of these. Their order must not give it away.
        """
        self._random.seed(id)
        shown = self._numbers[item]
        drawn = self._random.sample(range(len(self._catalogue) - 1), count - 1)
        others = [number + 1 if number >= shown else number for number in drawn]
        return _list_of([self._catalogue[number] for number in sorted([shown, *others])])


def _list_of(candidates: Iterable[bytes]) -> bytes:
    return b"[%b]" % b",".join(candidates)
