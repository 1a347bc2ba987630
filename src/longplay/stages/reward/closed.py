"""Counts the closed impressions, and sums their listening time. The sums need one order, so no shard can keep them."""

import math

import numpy as np
from msgspec import Struct, field

from longplay.schemas.columns import Floats, add_in_order
from longplay.schemas.packed import Outcomes
from longplay.schemas.results import Counts, ListenTime


class ClosedImpressions(Struct):
    counts: Counts = field(default_factory=Counts)
    first_stream_s: float = 0.0
    """The listening time of the first stream."""
    listen_sums: Floats = field(default_factory=lambda: np.zeros(2))
    """Two sums over all streams: of each one's listening time minus `first_stream_s`, and of that difference squared.

    They give the mean and the variance. With sums of the times themselves, rounding could cancel the variance away.
    """

    def add(self, outcomes: Outcomes, skipped: int) -> None:
        listen_s = outcomes.listen_s
        streams = listen_s[listen_s > 0]
        if len(streams) and not self.counts.streams:
            self.first_stream_s = float(streams[0])
        gaps = streams - self.first_stream_s
        self.listen_sums = add_in_order(self.listen_sums, np.column_stack([gaps, gaps * gaps]))
        self.counts.impressions += len(listen_s)
        self.counts.streams += len(streams)
        self.counts.skipped += skipped
        if outcomes.is_unseen is not None:
            self.counts.unseen += int(outcomes.is_unseen.sum())

    def listen_time(self) -> ListenTime:
        if not self.counts.streams:
            return ListenTime(mean=None, std=None)
        gap, square = (self.listen_sums / self.counts.streams).tolist()
        return ListenTime(mean=self.first_stream_s + gap, std=math.sqrt(max(square - gap * gap, 0)))
