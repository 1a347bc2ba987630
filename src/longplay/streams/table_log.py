"""Tables of one impression a row, as the events of the contract. So a backtest and a publish see the same bytes."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
import polars as pl
from msgspec import Raw

from longplay.schemas.columns import Ints
from longplay.schemas.errors import LongplayError, SettingsError
from longplay.schemas.events import MAX_CANDIDATES, MAX_SIGNALS
from longplay.schemas.log_settings import LogSettings
from longplay.schemas.records import Form
from longplay.schemas.times import NEVER_MS
from longplay.streams.table_files import LINE
from longplay.streams.table_rows import FILE, read_rows
from longplay.streams.table_values import feature_rows, features, read_feature_table

_encode = msgspec.json.Encoder().encode


class TableLog:
    """Its records are the impressions of all rows, then the stream ends, then the dead letters."""

    def __init__(self, paths: Sequence[Path], log: LogSettings, latest_ms: int) -> None:
        if len(log.signals) > MAX_SIGNALS:
            raise SettingsError(f"[log] signals names over {MAX_SIGNALS} columns. Keep those that rewards use.")
        item_ids, item_features = read_feature_table(log.items, log.item, log) if log.items else (None, None)
        rows = read_rows(paths, log, latest_ms, item_ids if log.candidates else None)
        self._paths, self._places, self._dead_letters = paths, rows.text.select(FILE, LINE), rows.dead_letters
        self._typed, self._signals = _with_ids(rows.typed), rows.signals
        self._context = features(rows.text, list(dict.fromkeys(log.context)), log, [paths[n] for n in rows.text[FILE]])
        self._users = self._user_features(log)
        self._candidates = self._item_features(log, item_ids, item_features)
        self._everything = Raw(_encode(list(self._candidates.values()))) if log.candidates else None

        # A later row with the same id is sent as the first row's impression again, which the join counts as one
        # duplicate. Its own listening time is not sent.
        numbered = self._typed.with_row_index("row")
        self._first = numbered.select(pl.col("row").sort_by("time", "row").first().over("id")).to_series().to_numpy()
        played = self._typed.get_column("ms_played", default=pl.zeros(len(numbered), eager=True)).fill_null(0) > 0
        for signal in self._signals.drop(LINE):
            played |= signal.fill_null(0) != 0
        self._ended = np.flatnonzero(played.to_numpy() & (self._first == np.arange(len(numbered))))
        times = self._typed["time"].to_numpy()
        self.time_ms: Ints = np.r_[times[self._first], times[self._ended], np.full(len(rows.dead_letters), NEVER_MS)]

    def read(self, rows: Ints) -> list[tuple[Form | None, bytes | None]]:
        shown, ended = len(self._first), len(self._first) + len(self._ended)
        impressions = iter(self._impressions(self._first[rows[rows < shown]]))
        ends = iter(self._ends(self._ended[rows[(rows >= shown) & (rows < ended)] - shown]))
        return [
            (Form.IMPRESSION, next(impressions))
            if row < shown
            else (Form.STREAM_END, next(ends))
            if row < ended
            else (Form.DEAD_LETTER, _encode(self._dead_letters[row - ended]))
            for row in rows.tolist()
        ]

    def place(self, row: int) -> tuple[str, int]:
        shown = len(self._first)
        if row >= shown + len(self._ended):
            letter = self._dead_letters[row - shown - len(self._ended)]
            return letter.file or "", letter.line or 0
        file, line = self._places.row(row if row < shown else int(self._ended[row - shown]))
        return str(self._paths[file]), line

    def _impressions(self, rows: Ints) -> list[bytes]:
        events = self._typed[rows].drop("ms_played", strict=False).to_dicts()
        for event, context in zip(events, feature_rows(self._context[rows]), strict=True):
            event["context"] = context | self._users.get(event["user"], {})
            event["candidates"] = self._everything or [self._candidates[event["item"]]]
            if self._everything is None:
                event.pop("propensity", None)  # the one candidate only carries the item's features
        return list(map(_encode, events))

    def _ends(self, rows: Ints) -> list[bytes]:
        """Dated with the impression, so that all of the row's time counts, up to the window."""
        return [
            _encode(
                {
                    "id": "row",
                    "impression": row["id"],
                    "time": row["time"],
                    "ms_played": row.get("ms_played") or 0,
                    "signals": signals,
                }
            )
            for row, signals in zip(self._typed[rows].to_dicts(), feature_rows(self._signals[rows]), strict=True)
        ]

    def _user_features(self, log: LogSettings) -> dict[str, dict[str, object]]:
        if not (log.users and log.user):
            return {}
        ids, table = read_feature_table(log.users, log.user, log)
        _check_overlap(self._typed["user"], ids, log.users, log.user)
        table = table.rename(lambda name: name if name == LINE else f"user.{name}")
        return dict(zip(ids, feature_rows(table), strict=True))

    def _item_features(self, log: LogSettings, ids: pl.Series | None, table: pl.DataFrame | None) -> dict[str, Raw]:
        known: dict[str, dict[str, object]] = {item: {} for item in self._typed["item"].unique()}
        if log.items and ids is not None and table is not None:
            _check_overlap(self._typed["item"], ids, log.items, log.item)
            known.update(zip(ids, feature_rows(table), strict=True))
        if log.candidates and len(known) > MAX_CANDIDATES:
            raise SettingsError(
                f'[log] candidates is "all", but there are {len(known)} items, and an impression may have'
                f" {MAX_CANDIDATES}. Remove it, or write events that list their own candidates."
            )
        return {item: Raw(_encode({"id": item, "features": known[item]})) for item in sorted(known)}


def _with_ids(typed: pl.DataFrame) -> pl.DataFrame:
    if "id" not in typed.columns:
        parts = [pl.col(name).cast(pl.String).fill_null("") for name in ("user", "item", "position") if name in typed]
        escaped = [part.str.replace_many({"%": "%25", ":": "%3A"}) for part in parts]
        typed = typed.with_columns(id=pl.concat_str(*escaped, "time", separator=":"))
        if "user" not in typed.columns:  # each row is another stranger, so no two are one impression
            typed = typed.with_columns(id=pl.concat_str("id", pl.int_range(pl.len()).over("id"), separator=":"))
    return typed if "user" in typed.columns else typed.with_columns(user=pl.col("id"))


def _check_overlap(logged: pl.Series, listed: pl.Series, path: Path, column: str) -> None:
    if len(logged) and not logged.is_in(listed.implode()).any():
        raise LongplayError(f'{path} has no {column} of the log, such as "{logged[0]}". Write ids alike in both.')
