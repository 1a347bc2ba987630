"""A table's checked rows as events: in JSON, or as the columns that intake would make of that.

A row has `id`, `time`, `item` and `played`, and what the settings name of `user`, `propensity`, `position`, `decision`
and `candidates`. Its signals are "signal 0" and so on, and the cells of its context "context 0" and so on.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import polars as pl
from msgspec import Raw, Struct

from longplay.features.hashing import hash_position
from longplay.features.scan import NOT_PLAIN, PADDING, scan
from longplay.files.records import PLAYED_ROW, LogRecord
from longplay.files.tables.candidates import Candidates
from longplay.files.tables.features import Features, joined
from longplay.files.tables.table import as_json
from longplay.schemas.columns import Ints, Objects, objects
from longplay.schemas.events import LOOKS_LIKE_SECONDS, MAX_EVENT_BYTES, MAX_ID_LENGTH
from longplay.schemas.packed import Impressions, StreamEnds
from longplay.schemas.records import Form
from longplay.schemas.times import rfc3339
from longplay.validation.events import decision_hash

_END_ID = "row"
_encode = msgspec.json.Encoder().encode


class _RowImpression(Struct, omit_defaults=True, gc=False):
    id: str
    time: int | str
    user: str
    item: str
    context: Raw
    candidates: Raw
    propensity: float | None = None
    position: int | None = None
    decision: str | None = None


def end_json(id: str, impression: str, time_ms: int, played_ms: float, signals: dict[str, Any]) -> bytes:
    return _encode(
        {"id": id, "impression": impression, "time": _time(time_ms), "ms_played": played_ms, "signals": signals}
    )


def signal_dicts(rows: pl.DataFrame, names: Sequence[str]) -> list[dict[str, float]]:
    """An empty cell is left out."""
    columns = {name: rows[f"signal {n}"].to_list() for n, name in enumerate(names)}
    cells = zip(*columns.values(), strict=True) if columns else [()] * len(rows)
    return [{name: value for name, value in zip(columns, row, strict=True) if value is not None} for row in cells]


class TableRows:
    """`users` and `items` have the features of each."""

    def __init__(
        self,
        context: Features,
        signals: Sequence[str],
        users: Mapping[str, str],
        items: Mapping[str, str],
        candidates: Candidates,
    ) -> None:
        self._context = context
        self._signals = signals
        self._candidates = candidates
        self._users = users
        self._items = items

    def as_json(self, rows: pl.DataFrame) -> Iterator[LogRecord]:
        """A stream end is dated with its impression, so that all its time counts, up to the window."""
        names = "form", "id", "time", "item", "played", "propensity", "position", "decision", "candidates"
        columns = [rows[name].to_list() if name in rows.columns else [None] * len(rows) for name in names]
        contexts = self._contexts(rows).cast(pl.Binary).to_list()
        for form, id, time_ms, item, played_ms, propensity, position, decision, cell, user, context, signals in zip(
            *columns, _users(rows).to_list(), contexts, signal_dicts(rows, self._signals), strict=True
        ):
            candidates, propensity = self._candidates.of(id, item, cell, propensity)
            sets = Raw(context), Raw(b"[%b]" % candidates)
            yield (
                Form.IMPRESSION,
                _encode(_RowImpression(id, _time(time_ms), user, item, *sets, propensity, position, decision)),
            )
            if form == PLAYED_ROW:
                yield Form.STREAM_END, end_json(_END_ID, id, time_ms, played_ms, signals)

    def impressions(self, rows: pl.DataFrame) -> Impressions | None:
        """Only for rows that have no candidates."""
        shown = '[{"id":' + as_json(rows["item"])
        if self._items:
            shown += ',"features":{' + _looked_up(self._items, rows["item"]).fill_null("") + "}"
        contexts, context_stops = _plain(self._contexts(rows))
        items, item_stops = _plain(shown + "}]")
        longest = np.diff(context_stops + item_stops, prepend=0).max()
        if longest > MAX_EVENT_BYTES // 2 or (rows["id"].str.len_chars() > MAX_ID_LENGTH).any():
            return None
        lists = len(contexts) + np.append(0, item_stops[:-1])
        starts = np.column_stack([np.append(0, context_stops[:-1]), lists, lists + len('[{"id":')])
        scanned = scan(b"".join((contexts, items, PADDING)), starts, True)
        if NOT_PLAIN in scanned.rows[:, 1]:
            return None
        features = scanned.features_by_row()
        zeros = np.zeros(len(rows), np.int64)
        users = _objects(_users(rows))
        positions = zeros - 1
        decisions = zeros
        if "position" in rows.columns:
            positions = rows["position"].fill_null(-1).to_numpy(writable=True)
            slots = zip(positions.tolist(), features, strict=True)
            features = [hash_position(position) + own if position >= 0 else own for position, own in slots]
        if "decision" in rows.columns:
            decisions = np.fromiter(map(decision_hash, users, rows["decision"].to_list()), np.int64)
        empty = objects([b""] * len(rows))
        return Impressions(
            id=_objects(rows["id"]),
            user=users,
            item=_objects(rows["item"]),
            time_ms=rows["time"].to_numpy(writable=True),
            propensity=np.zeros(len(rows)),
            chosen=zeros,
            features=objects(features),
            policy=objects([""] * len(rows)),
            scores=empty,
            raw_features=empty,
            decision=decisions,
            position=positions,
            dropped_candidates=zeros,
        )

    def stream_ends(self, rows: pl.DataFrame) -> StreamEnds:
        signals = (
            [dict(sorted(each.items())) or None for each in signal_dicts(rows, self._signals)]
            if self._signals
            else [None] * len(rows)
        )
        amounts = rows["time"].to_numpy(writable=True), rows["played"].to_numpy(writable=True)
        return StreamEnds(objects([_END_ID] * len(rows)), _objects(rows["id"]), *amounts, objects(signals))

    def _contexts(self, rows: pl.DataFrame) -> pl.Series:
        cells = [rows[f"context {n}"] for n in range(len(self._context.names))]
        members = self._context.members(cells, len(rows))
        if self._users:
            parts = members, _looked_up(self._users, rows["user"])
            members = joined([pl.lit(part.replace("", None)) for part in parts], len(rows))
        return "{" + members + "}"


def _users(rows: pl.DataFrame) -> pl.Series:
    """With no user column, each decision or else each row is a stranger."""
    return rows[next(name for name in ("user", "decision", "id") if name in rows.columns)]


def _time(time_ms: int) -> int | str:
    """Intake takes such a number for seconds, and a log that counts from its own start has them."""
    return rfc3339(time_ms) if time_ms in LOOKS_LIKE_SECONDS else time_ms


def _looked_up(features: Mapping[str, str], ids: pl.Series) -> pl.Series:
    return pl.Series(list(map(features.get, ids.to_list())), dtype=pl.String)


def _objects(text: pl.Series) -> Objects:
    return objects(text.to_list())


def _plain(texts: pl.Series) -> tuple[bytes, Ints]:
    """All as one text with the escapes of `plain_json`, and where each stops."""
    if texts.str.contains("\\", literal=True).any():
        texts = texts.str.replace_all("\\\\", "\\u005c", literal=True).str.replace_all('\\"', "\\u0022", literal=True)
    return texts.str.join("").cast(pl.Binary).item(), texts.str.len_bytes().cast(pl.Int64).cum_sum().to_numpy()
