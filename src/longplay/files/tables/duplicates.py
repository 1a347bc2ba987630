"""Merges the rows of a table that are one impression."""

from collections.abc import Iterator

import polars as pl

from longplay.config.log_settings import LogSettings
from longplay.files.records import ROW, Places
from longplay.files.tables.rows import forms_of, is_outcome
from longplay.schemas.times import DAY_MS

_MOST_HELD = 2**16
"""The most rows of one impression that wait for the next frame. More are merged in parts, so that memory has an end."""
_STARTS = (pl.col("id") != pl.col("id").shift()).fill_null(True)
"""Whether a row is the first of its id. An entry that is no row has no id, and stands alone."""


class Duplicates:
    """The rows of one log that share an id, and the counts that its warnings need."""

    def __init__(self, log: LogSettings, places: Places) -> None:
        self._log = log
        self._places = places
        self._merged = 0
        self._left_out = 0
        """How many rows had the id of another user's or another item's row."""
        self._rises = 0
        self._others = 0
        """How many rows came later than the row before them, with no more listening time than it had."""
        self._has_times_of_day = False
        self._examples: dict[str, tuple[int, int]] = {}
        """The places of a row that differs and of the row that counts, under "merged" and "left out"."""

    def settled(self, frames: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """Yields as many rows as it is given. Those of one id must follow one another, in order of time.

        With neither ids nor users each row is a stranger's, so rows that look alike are numbered, and not merged.
        """
        with_ids = (each if "id" in each.columns else each.with_columns(id=pl.lit(None, pl.String)) for each in frames)
        return self._merged_frames(with_ids) if self._log.id or self._log.user else _numbered(with_ids)

    def warnings(self) -> Iterator[str]:
        log = self._log
        if "merged" in self._examples:
            same = log.id or ", ".join(filter(None, [log.user, log.item, log.position])) + f" and {log.time}"
            yield (
                f"{self._example('merged', same)}, so the two are one impression, with the greatest listening time and"
                f" the greatest of each signal. Rows merged in this way: {self._merged:,}.{self._other_reading()}"
            )
        if "left out" in self._examples:
            yield (
                f"{self._example('left out', str(log.id))}, but another user or item, so it is left out as a duplicate."
                f" Rows lost in this way: {self._left_out:,}. Remove [log] id, or derive one that tells them apart. If"
                f" {log.id} is what the rows of a slate share, name it as decision."
            )

    def _example(self, kind: str, same: str) -> str:
        duplicate, first = map(self._places.named, self._examples[kind])
        return f"{duplicate} has the same {same} as {first}"

    def _other_reading(self) -> str:
        """Returns advice if the merged rows show that the greatest may be the wrong thing to take."""
        if not (self._log.id or self._has_times_of_day):
            return (
                " Their times are dates alone. If each is an impression of its own, add a column that numbers the rows,"
                " and name it as [log] id."
            )
        if self._others > self._rises:
            return (
                " Their listening time mostly does not rise. If each row has only its own part of it, give the log as"
                " [log.plays] file too, and name the listening time there: those rows add up."
            )
        return ""

    def _merged_frames(self, frames: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """Holds back the rows of each frame's last id, since the next frame may have more of them."""
        held = pl.DataFrame()
        for frame in frames:
            rows = pl.concat([held, frame], how="diagonal")
            last_start = rows.select(_STARTS.arg_true().last()).item()
            if len(rows) - last_start > _MOST_HELD:
                rows = self._merged_rows(rows)
                whole = rows[:-1]
            else:
                whole = self._merged_rows(rows[:last_start])
            held = rows[len(whole) :]
            if len(whole):
                yield whole
        if len(held):
            yield self._merged_rows(held)

    def _merged_rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Makes each row of an id the earliest one's impression again, which the join counts as a duplicate.

        The last of them has the outcome of all, and the others have no stream end.
        """
        starts = rows.select(_STARTS).to_series()
        if starts.all():
            return rows
        is_shared = ~(starts & starts.shift(-1, fill_value=True))
        rows = rows.with_row_index("row")
        shared = rows.with_columns(group=starts.cum_sum()).filter(is_shared)
        outcomes = list(filter(is_outcome, rows.columns))
        cells = [name for name in rows.columns if name not in (*outcomes, "row", "id", "time", "place", "form")]
        # Of rows with one time the fullest counts, and then the least, so that the order of the file cannot matter.
        gaps = pl.sum_horizontal(pl.col(cells).is_null())
        ordered = shared.sort("group", "time", gaps, *cells, "place")
        firsts = ordered[ordered.select(pl.when(_STARTS).then(pl.int_range(pl.len())).forward_fill()).to_series()]
        is_own = ordered["item"] == firsts["item"]
        if "user" in cells:
            is_own &= ordered["user"] == firsts["user"]
        self._count(ordered, firsts, is_own)
        own = ordered.select("group", *(pl.when(is_own).then(name).alias(name) for name in outcomes))
        greatest = own.select(pl.col(outcomes).max().over("group"))
        is_last = shared["group"].is_last_distinct()
        merged = firsts.with_columns(*greatest, shared["row"], shared["place"]).drop("group")
        merged = merged.with_columns(form=forms_of(greatest).set(~is_last, ROW))
        return rows.filter(~is_shared).merge_sorted(merged, "row").drop("row")

    def _count(self, rows: pl.DataFrame, firsts: pl.DataFrame, is_own: pl.Series) -> None:
        is_merged = is_own & (rows["place"] != firsts["place"])
        self._merged += int(is_merged.sum())
        self._left_out += int((~is_own).sum())
        self._has_times_of_day |= (rows["time"] % DAY_MS != 0).any()
        is_later = is_merged & (rows["time"].diff() > 0) & (rows["played"] > 0)
        rises = int((is_later & (rows["played"].diff() > 0)).sum())
        self._rises += rises
        self._others += int(is_later.sum()) - rises
        cells = [rows[name].ne_missing(firsts[name]) for name in rows.columns if name not in ("row", "place")]
        differs = pl.DataFrame(cells).select(pl.any_horizontal(pl.all())).to_series()
        places = pl.DataFrame({"own": rows["place"], "first": firsts["place"]})
        for kind, found in {"merged": is_own & differs, "left out": ~is_own}.items():
            if found.any():
                example = places.filter(found).bottom_k(1, by="own").row(0)
                self._examples[kind] = min(self._examples.get(kind, example), example)


def _numbered(frames: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Raises the number at the end of an id for each row that has the id of the row before it."""
    last_id = None
    last_number = 0
    for rows in frames:
        ids = rows["id"]
        later = (ids == ids.shift(fill_value=last_id)).fill_null(False)
        count = later.cum_sum().cast(pl.Int64) + last_number
        numbers = count - count.set(later, 0).cum_max()
        last_id = ids[-1]
        last_number = numbers[-1]
        yield rows.with_columns(id=ids.str.head(-1) + numbers.cast(pl.String)) if later.any() else rows
