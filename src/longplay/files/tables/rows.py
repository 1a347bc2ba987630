"""A table's checked rows become the columns of a batch for a backtest, or events in JSON for Kafka.

A row has `id`, `time`, `item` and `played`, and what the settings name of `user`, `propensity`, `position`, `decision`
and `candidates`. Its signals are "signal 0" and so on. The cells of `[log] context`, `features` and `scores` are
"context 0", "feature 0", "score 0" and so on.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
import polars as pl
from msgspec import Raw, Struct

from longplay.files.records import PLAYED_ROW, ROW, LogRecord
from longplay.files.tables.candidates import Candidates
from longplay.files.tables.features import Features
from longplay.schemas.columns import objects
from longplay.schemas.events import LOOKS_LIKE_SECONDS, MAX_EVENT_BYTES, MAX_ID_LENGTH
from longplay.schemas.impressions import WantedColumns
from longplay.schemas.packed import StreamEnds
from longplay.schemas.records import Form
from longplay.schemas.times import rfc3339
from longplay.validation.building import BatchBuilder, BuiltImpressions, SentImpressions

_END_ID = "row"
_LONGEST_TEXT = MAX_EVENT_BYTES // 2
"""A row whose context and candidates are longer may be over a limit as an event, which only intake can tell."""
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
    decision: str | int | None = None


def end_json(id: str, impression: str, time_ms: int, played_ms: float, signals: dict[str, Any]) -> bytes:
    return _encode(
        {"id": id, "impression": impression, "time": _time(time_ms), "ms_played": played_ms, "signals": signals}
    )


def is_outcome(name: str) -> bool:
    """Returns whether a column of the rows is the listening time or a signal."""
    return name == "played" or name.startswith("signal ")


def forms_of(outcomes: pl.DataFrame) -> pl.Series:
    """Returns each row's form, given its listening time and its signals. It has a stream end unless all are 0."""
    has_stream_end = pl.any_horizontal(pl.all().fill_null(0) != 0)
    return outcomes.select(pl.when(has_stream_end).then(PLAYED_ROW).otherwise(ROW).cast(pl.Int8)).to_series()


def signal_dicts(rows: pl.DataFrame, names: Sequence[str]) -> list[dict[str, float]]:
    """Returns the signals of each row. An empty cell is left out."""
    signals: list[dict[str, float]] = [{} for _ in range(len(rows))]
    for n, name in enumerate(names):
        for own, value in zip(signals, rows[f"signal {n}"].to_list(), strict=True):
            if value is not None:
                own[name] = value
    return signals


class TableRows:
    """The `RowEvents` of a log's tables."""

    def __init__(self, context: Features, signals: Sequence[str], candidates: Candidates) -> None:
        self._context = context
        self._signals = signals
        self._candidates = candidates

    def impressions(self, rows: pl.DataFrame, wanted: WantedColumns) -> BuiltImpressions:
        """Returns the rows as a batch, without those that intake must validate in full, from their JSON."""
        has_valid_id = (rows["id"].str.len_chars() <= MAX_ID_LENGTH).to_numpy()
        builder = BatchBuilder(self._sent(rows), wanted, is_valid=has_valid_id)
        builder.is_included &= builder.text_bytes <= _LONGEST_TEXT
        return builder.build()

    def stream_ends(self, rows: pl.DataFrame) -> StreamEnds:
        """Returns the rows' stream ends. Each has its impression's time, so that all of it counts, up to the window."""
        signals: list[dict[str, float] | None] = [None] * len(rows)
        if self._signals:
            signals = [dict(sorted(each.items())) or None for each in signal_dicts(rows, self._signals)]
        return StreamEnds(
            id=objects([_END_ID] * len(rows)),
            impression=objects(rows["id"].to_list()),
            time_ms=rows["time"].to_numpy(writable=True),
            ms_played=rows["played"].to_numpy(writable=True),
            signals=objects(signals),
        )

    def as_json(self, rows: pl.DataFrame) -> Iterator[LogRecord]:
        sent = self._sent(rows)
        times_ms = sent.time_ms.tolist()
        propensities = sent.propensity.tolist()
        positions = sent.position.tolist()
        played_ms = rows["played"].to_list()
        signals = signal_dicts(rows, self._signals)
        for n, form in enumerate(rows["form"].to_list()):
            impression = _RowImpression(
                id=sent.id[n],
                time=_time(times_ms[n]),
                user=sent.user[n],
                item=sent.item[n],
                context=Raw(sent.context[n]),
                candidates=Raw(sent.candidates[n]),
                propensity=propensities[n] or None,
                position=positions[n] if positions[n] >= 0 else None,
                decision=sent.decision[n],
            )
            yield Form.IMPRESSION, _encode(impression)
            if form == PLAYED_ROW:
                yield Form.STREAM_END, end_json(_END_ID, sent.id[n], times_ms[n], played_ms[n], signals[n])

    def _sent(self, rows: pl.DataFrame) -> SentImpressions:
        offered = self._candidates.of(rows)
        position = rows.get_column("position", default=None)
        return SentImpressions(
            id=rows["id"].to_list(),
            user=_users(rows).to_list(),
            item=rows["item"].to_list(),
            time_ms=rows["time"].to_numpy(writable=True),
            propensity=offered.propensity,
            lists_candidates=np.ones(len(rows), bool),
            position=np.full(len(rows), -1) if position is None else position.fill_null(-1).to_numpy(writable=True),
            policy=[""] * len(rows),
            decision=rows["decision"].to_list() if "decision" in rows.columns else [None] * len(rows),
            assignment=[None] * len(rows),
            context=self._contexts(rows).cast(pl.Binary).to_list(),
            candidates=offered.candidates,
        )

    def _contexts(self, rows: pl.DataFrame) -> pl.Series:
        cells = [rows[f"context {n}"] for n in range(len(self._context.names))]
        return "{" + self._context.members(cells, len(rows)) + "}"


def _users(rows: pl.DataFrame) -> pl.Series:
    """Returns each row's user. With no user column, each decision or else each row is a user of its own."""
    return rows[next(name for name in ("user", "decision", "id") if name in rows.columns)]


def _time(time_ms: int) -> int | str:
    """Returns a time as an event must have it.

    It is a date where intake would take the number for seconds. A log that counts from its own start has such times.
    """
    return rfc3339(time_ms) if time_ms in LOOKS_LIKE_SECONDS else time_ms
