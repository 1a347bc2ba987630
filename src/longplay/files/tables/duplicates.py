"""Decides what becomes of the rows of a table that share an id."""

from collections.abc import Iterator

import polars as pl

from longplay.config.log_settings import LogSettings
from longplay.files.disk import with_leaders
from longplay.files.records import ROW, Places

_IS_FIRST = pl.col("id") != pl.col("id").shift()


class Duplicates:
    """The duplicate rows of one log, with a count of those that differ from the row that is kept."""

    def __init__(self, log: LogSettings, places: Places) -> None:
        self._log = log
        self._places = places
        self._differing = 0
        self._first_differing: tuple[int, int] | None = None
        """The places of a duplicate that differs from the row that counts, and of that row."""

    def settled(self, frames: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """Yields the rows with their duplicates replaced.

        The rows of one id must follow one another, the one that counts first.

        A later one becomes the first's impression again, which the join counts as one duplicate. Its own listening time
        is not sent. But with neither ids nor users each row is a stranger's, so rows that look alike are numbered.
        """
        last_id = None
        last_number = 0
        with_ids = (each if "id" in each.columns else each.with_columns(id=pl.lit(None, pl.String)) for each in frames)
        for rows, firsts in with_leaders(with_ids, _IS_FIRST):
            ids = rows["id"]
            later = (ids == ids.shift(fill_value=last_id)).fill_null(False)
            if firsts is None:
                last_number = 0
                yield rows
            elif not (self._log.id or self._log.user):
                count = later.cum_sum().cast(pl.Int64) + last_number
                numbers = count - count.set(later, 0).cum_max()
                last_number = numbers[-1]
                yield rows.with_columns(id=ids.str.head(-1) + numbers.cast(pl.String))
            else:
                self._count_differing(rows.filter(later), firsts.filter(later))
                yield firsts.with_columns(place=rows["place"], form=rows["form"].set(later, ROW))
            last_id = ids[-1]

    def warnings(self) -> Iterator[str]:
        if self._first_differing:
            log = self._log
            duplicate_place, first_place = self._first_differing
            duplicate = self._places.named(duplicate_place)
            first = self._places.named(first_place)
            same = log.id or ", ".join(filter(None, [log.user, log.item, log.position])) + f" and {log.time}"
            yield (
                f"{duplicate} has the same {same} as {first}, so it is left out as a duplicate, though the two differ."
                f" Rows lost in this way: {self._differing:,}. If each is an impression of its own, add a column that"
                " numbers the rows, and name it as [log] id."
            )

    def _count_differing(self, rows: pl.DataFrame, firsts: pl.DataFrame) -> None:
        cells = [rows[name].ne_missing(firsts[name]) for name in rows.columns if name != "place"]
        differs = pl.DataFrame(cells).select(pl.any_horizontal(pl.all())).to_series()
        if differs.any():
            self._differing += int(differs.sum())
            places = min(zip(rows["place"].filter(differs), firsts["place"].filter(differs), strict=True))
            self._first_differing = min(self._first_differing or places, places)
