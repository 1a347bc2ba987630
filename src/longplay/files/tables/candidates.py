"""The candidates of a table's row, as JSON. They are made as it is read, since many rows share them."""

import random
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from longplay.config.log_settings import LogSettings
from longplay.files.tables.features import members
from longplay.schemas.errors import SettingsError
from longplay.schemas.events import MAX_CANDIDATES

_encode = msgspec.json.Encoder().encode


class Candidates:
    """`items` has the features of each, and `catalogue` is what "all" or a number of them are taken from."""

    def __init__(self, log: LogSettings, items: Mapping[str, str], catalogue: Iterable[str]) -> None:
        self._items = items
        self._numbers = {item: number for number, item in enumerate(sorted(catalogue))}
        self._catalogue = list(map(self._candidate, self._numbers))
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
        self._everything = b",".join(self._catalogue) if log.candidates == "all" else b""

    def of(self, id: str, item: str, cell: str | None, propensity: float | None) -> tuple[bytes, float | None]:
        """The members of an impression's list, and its propensity."""
        if isinstance(self._setting, int):
            return self._drawn(id, item, self._setting), 1 / self._setting
        if cell and (listed := members(cell)):
            texts = [self._candidate(each) if isinstance(each, str) else self._described(each) for each in listed]
            return b",".join(texts), propensity
        # With no others, the list only carries the item's features.
        return (self._everything, propensity) if self._everything else (self._candidate(item), None)

    def _candidate(self, item: str) -> bytes:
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
        """An item that was drawn uniformly is as likely to be any of these. Their order must not give it away."""
        self._random.seed(id)
        shown = self._numbers[item]
        others = self._random.sample(range(len(self._catalogue) - 1), count - 1)
        return b",".join([self._catalogue[n] for n in sorted([shown, *(n + (n >= shown) for n in others)])])
