"""This module writes each test impression, with its metrics and every model's and ranker's score, as Parquet."""

from collections.abc import Mapping
from pathlib import Path

import polars as pl

from longplay.schemas.columns import Floats
from longplay.schemas.impressions import Impressions
from longplay.studies.evaluation import Evaluation


class ScoresFile:
    """A study holds only the hashes of ids, so this keeps the ids from `from_ms` on as the log goes by."""

    def __init__(self, path: Path, from_ms: int) -> None:
        self._path = path
        self._from_ms = from_ms
        self._ids: list[pl.DataFrame] = []

    def add(self, impressions: Impressions) -> None:
        kept = impressions.time_ms >= self._from_ms
        ids = {"impression": impressions.id, "user": impressions.user, "item": impressions.item}
        columns = {name: column[kept].tolist() for name, column in ids.items()}
        self._ids.append(pl.DataFrame(columns, dict.fromkeys(columns, pl.String)))

    def write(self, test: Evaluation, scores: Mapping[str, Floats]) -> None:
        pl.concat(self._ids).with_columns(
            pl.Series("time", test.part.time_ms).cast(pl.Datetime("ms", "UTC")),
            pl.Series("listen_s", test.part.listen_s),
            pl.Series("seen", test.part.is_seen),
            *(pl.Series(f"metric.{name}", values) for name, values in test.metrics.items()),
            *(pl.Series(f"score.{name}", values, nan_to_null=True) for name, values in scores.items()),
        ).write_parquet(self._path)
