"""Impressions as a model gets them."""

from harness.events import at
from longplay.schemas.columns import objects
from longplay.schemas.impressions import WantedColumns
from tests.support.rows import batch_of, rows_of


def examples_of(events):
    """The hashed features, and the named ones."""
    batch = batch_of(list(events), at(0), WantedColumns(named=True), window_ms=10**9)
    return objects([row.features for row in rows_of(batch)]), batch.named
