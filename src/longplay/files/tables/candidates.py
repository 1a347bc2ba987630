"""A row as an impression. Features and candidates are added as it is read, since many rows share them."""

import random
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Raw, Struct

from longplay.config.log_settings import LogSettings
from longplay.files.tables.features import FeatureTable
from longplay.schemas.errors import SettingsError
from longplay.schemas.events import MAX_CANDIDATES

_encode = msgspec.json.Encoder().encode


class Row(Struct, array_like=True, gc=False):
    id: str
    time: int
    user: str | None
    item: str
    propensity: float | None
    position: int | None
    decision: str | None
    context: dict[str, Any]
    candidates: list[Any] | None


class _RowImpression(Struct, omit_defaults=True, gc=False):
    id: str
    time: int
    user: str
    item: str
    context: Raw
    candidates: Raw
    propensity: float | None = None
    position: int | None = None
    decision: str | None = None


encode_row, decode_row = _encode, msgspec.json.Decoder(Row).decode
"""JSON, since a candidate may hold an integer of over 64 bits."""


class Finisher:
    def __init__(
        self, log: LogSettings, users: FeatureTable | None, items: FeatureTable | None, catalogue: Iterable[str]
    ) -> None:
        self._users, self._items = users.features if users else {}, items.features if items else {}
        self._numbers = {item: number for number, item in enumerate(sorted(catalogue))}
        self._catalogue = list(map(self._candidate, self._numbers))
        self._setting, self._random = log.candidates, random.Random(0)
        count = len(self._catalogue)
        if log.candidates == "all" and count > MAX_CANDIDATES:
            raise SettingsError(
                f'[log] candidates is "all", but there are {count} items, and an impression may have {MAX_CANDIDATES}.'
                " Name a column that lists each row's, or for a uniformly random log a number, such as 20."
            )
        if isinstance(log.candidates, int) and 0 < count < log.candidates:
            raise SettingsError(f"[log] candidates is {log.candidates}, but there are only {count} items. Lower it.")
        self._everything = b",".join(self._catalogue) if log.candidates == "all" else b""

    def __call__(self, data: bytes) -> bytes:
        row = decode_row(data)
        propensity = row.propensity
        if isinstance(self._setting, int):
            candidates, propensity = self._drawn(row, self._setting), 1 / self._setting
        elif row.candidates:
            candidates = b",".join(
                [self._candidate(c) if isinstance(c, str) else self._described(c) for c in row.candidates]
            )
        elif not (candidates := self._everything):
            candidates, propensity = self._candidate(row.item), None  # it only carries the item's features
        sets = _encode(row.context)[1:-1], self._users.get(row.user or "", b"")[1:-1]
        context, listed = Raw(b"{%b}" % b",".join(filter(None, sets))), Raw(b"[%b]" % candidates)
        shown = row.id, row.time, row.user or row.decision or row.id, row.item
        return _encode(_RowImpression(*shown, context, listed, propensity, row.position, row.decision))

    def _candidate(self, item: str) -> bytes:
        return b'{"id":%b,"features":%b}' % (_encode(item), self._items.get(item, b"{}"))

    def _described(self, candidate: dict[str, Any]) -> bytes:
        """Encodes a candidate that the row gives as an object. Its own features override the table of items."""
        known, own = self._items.get(str(candidate.get("id"))), candidate.get("features") or {}
        if known and isinstance(own, dict):
            given = {name: value for name, value in own.items() if value is not None}
            candidate["features"] = msgspec.json.decode(known) | given
        return _encode(candidate)

    def _drawn(self, row: Row, count: int) -> bytes:
        """An item that was drawn uniformly is as likely to be any of these. Their order must not give it away."""
        self._random.seed(row.id)
        shown = self._numbers[row.item]
        others = self._random.sample(range(len(self._catalogue) - 1), count - 1)
        return b",".join([self._catalogue[n] for n in sorted([shown, *(n + (n >= shown) for n in others)])])
