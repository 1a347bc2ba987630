"""This module writes each test impression, with its metrics and every model's and ranker's score, as Parquet."""

from collections.abc import Mapping
from pathlib import Path

import polars as pl

from longplay.schemas.columns import Floats
from longplay.studies.evaluation import Evaluation
from longplay.studies.sample import Reading


def write_scores(path: Path, reading: Reading, test: Evaluation, scores: Mapping[str, Floats]) -> None:
    """Writes the file. A study holds only the hashes of ids, so `reading` goes through the log again for the ids."""
    part = test.part
    ids = []
    for outcomes in reading.outcomes():
        shown = outcomes.impressions[outcomes.impressions.time_ms >= part.time_ms[0]]
        columns = {"impression": shown.id.tolist(), "user": shown.user.tolist(), "item": shown.item.tolist()}
        ids.append(pl.DataFrame(columns, dict.fromkeys(columns, pl.String)))
    pl.concat(ids).with_columns(
        pl.Series("time", part.time_ms).cast(pl.Datetime("ms", "UTC")),
        pl.Series("listen_s", part.listen_s),
        *(pl.Series(f"metric.{name}", values) for name, values in test.metrics.items()),
        *(pl.Series(f"score.{name}", values, nan_to_null=True) for name, values in scores.items()),
    ).write_parquet(path)
