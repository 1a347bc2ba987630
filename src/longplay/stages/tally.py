"""The join's account of its input, and the alerts that follow from it."""

import math

import numpy as np
from msgspec import Struct, field, structs

from longplay.schemas.columns import Floats, add_in_order
from longplay.schemas.packed import Progress
from longplay.schemas.results import Alert, Counts, DeadLetter, ListenTime
from longplay.schemas.times import NEVER_MS, Duration, rfc3339

_MISSED_SHARE = 0.01
_HALF_LIFE_WINDOWS = 6


class Tally(Struct):
    counts: Counts = field(default_factory=Counts)
    first_stream_s: float = 0.0
    listen_sums: Floats = field(default_factory=lambda: np.zeros(2))
    """Σ gap and Σ gap² from the first stream, which keeps the variance from cancelling away."""
    played_ms: float = 0.0
    missed_ms: float = 0.0
    """Recent playing time that came after the window, beside `played_ms` that came within it."""
    checked_ms: int = NEVER_MS
    alerting: bool = False

    def count_dead_letters(self, letters: list[DeadLetter]) -> None:
        by_cause = self.counts.dead_letters_by_cause
        for letter in letters:
            by_cause[letter.cause] = by_cause.get(letter.cause, 0) + 1
        self.counts.dead_letters += len(letters)

    def count_outcomes(self, listen_s: Floats) -> None:
        streams = listen_s[listen_s > 0]
        if len(streams) and not self.counts.streams:
            self.first_stream_s = float(streams[0])
        gaps = streams - self.first_stream_s
        self.listen_sums = add_in_order(self.listen_sums, np.column_stack([gaps, gaps * gaps]))
        self.counts.impressions += len(listen_s)
        self.counts.streams += len(streams)

    def progress(self, offset: int, until_ms: int) -> Progress:
        listen_s = ListenTime(None, None)
        if self.counts.streams:
            gap, square = (self.listen_sums / self.counts.streams).tolist()
            listen_s = ListenTime(self.first_stream_s + gap, math.sqrt(max(square - gap * gap, 0)))
        counts = structs.replace(self.counts, dead_letters_by_cause=dict(self.counts.dead_letters_by_cause))
        return Progress(offset, until_ms, counts, listen_s)

    def check_window(self, clock_ms: int, window: Duration) -> list[Alert]:
        """Alert once when the window cuts off over 1% of playing time, and again only after that has halved."""
        share = self.missed_ms and self.missed_ms / (self.missed_ms + self.played_ms)
        was_alerting, self.alerting = self.alerting, share > _MISSED_SHARE / (2 if self.alerting else 1)
        # At most one half-life a step, so that the first step or a long silence leaves something to compare with.
        kept = 0.5 ** min((clock_ms - self.checked_ms) / (_HALF_LIFE_WINDOWS * window), 1)
        self.played_ms, self.missed_ms, self.checked_ms = self.played_ms * kept, self.missed_ms * kept, clock_ms
        if was_alerting or not self.alerting:
            return []
        message = (
            f"{share:.1%} of recent playing time came after the window of {window}, and earned nothing."
            " Raise [join] window, or have players report long plays in pieces."
        )
        return [Alert(f"played_past_window/{clock_ms}", rfc3339(clock_ms), "played_past_window", "warning", message)]


def data_lost(topic: str, partition: int, start: int, end: int, time_ms: int) -> Alert:
    message = (
        f"Offsets {start} to {end - 1} of {topic}, partition {partition}, were deleted before longplay was done with"
        " them. What they held is missing from the results. Raise the topic's retention, and keep the workers running."
    )
    return Alert(f"data_lost/{topic}/{partition}/{start}-{end}", rfc3339(time_ms), "data_lost", "critical", message)
