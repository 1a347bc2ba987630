"""The join's counters of its input, and the alerts that follow from it."""

import math

import numpy as np
from msgspec import Struct, field, structs

from longplay.schemas.columns import Floats, add_in_order
from longplay.schemas.packed import Progress
from longplay.schemas.results import Alert, Counts, DeadLetter, ListenTime
from longplay.schemas.times import NEVER_MS, Duration, rfc3339

_MISSED_SHARE = 0.01
_HALF_LIFE_WINDOWS = 6


class JoinCounters(Struct):
    counts: Counts = field(default_factory=Counts)
    first_stream_s: float = 0.0
    listen_sums: Floats = field(default_factory=lambda: np.zeros(2))
    """Σ gap and Σ gap² from the first stream, which keeps the variance from cancelling away."""
    played_ms: float = 0.0
    missed_ms: float = 0.0
    """Recent playing time that lay past the window, beside `played_ms` that lay within it."""
    checked_ms: int = NEVER_MS
    alerting: bool = False
    cut_ms: float = 0.0
    """The part of `missed_ms` that came in time, in streams that were longer than the window."""
    last_cut: tuple[str, float] = ("", 0.0)
    """One of the latest such streams: its impression, and the milliseconds that it reported."""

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

    def cut_to_window(self, played_ms: Floats, window: Duration, longest_id: str) -> Floats:
        """A stream loses at most one window in this account, so that one wild value cannot outweigh all others."""
        within_ms = np.minimum(played_ms, window)
        self.played_ms += float(within_ms.sum())
        if cut_ms := float(np.minimum(played_ms - within_ms, window).sum()):
            self.missed_ms, self.cut_ms = self.missed_ms + cut_ms, self.cut_ms + cut_ms
            self.last_cut = longest_id, float(played_ms.max())
        return within_ms

    def progress(self, offset: int, until_ms: int) -> Progress:
        listen_s = ListenTime(None, None)
        if self.counts.streams:
            gap, square = (self.listen_sums / self.counts.streams).tolist()
            listen_s = ListenTime(self.first_stream_s + gap, math.sqrt(max(square - gap * gap, 0)))
        counts = structs.replace(self.counts, dead_letters_by_cause=dict(self.counts.dead_letters_by_cause))
        return Progress(offset, until_ms, counts, listen_s)

    def check_window(self, watermark_ms: int, window: Duration) -> list[Alert]:
        """Alert once when the window cuts off over 1% of playing time, and again only after that has halved."""
        share = self.missed_ms and self.missed_ms / (self.missed_ms + self.played_ms)
        was_alerting, self.alerting = self.alerting, share > _MISSED_SHARE / (2 if self.alerting else 1)
        # At most one half-life a step, so that the first step or a long silence leaves something to compare with.
        kept = 0.5 ** min((watermark_ms - self.checked_ms) / (_HALF_LIFE_WINDOWS * window), 1)
        self.played_ms, self.missed_ms, self.checked_ms = self.played_ms * kept, self.missed_ms * kept, watermark_ms
        self.cut_ms *= kept
        if was_alerting or not self.alerting:
            return []
        message = self._explained(share, window)
        return [
            Alert(f"played_past_window/{watermark_ms}", rfc3339(watermark_ms), "played_past_window", "warning", message)
        ]

    def _explained(self, share: float, window: Duration) -> str:
        if self.cut_ms <= self.missed_ms / 2:
            return (
                f"{share:.1%} of recent playing time came after the window of {window}, and earned nothing."
                " Raise [join] window, or have players report long plays in pieces."
            )
        impression, played_ms = self.last_cut
        cure = (
            "Check the unit of the listening time: ms_played is a duration in milliseconds, and [log] seconds_played"
            " one in seconds. If the time is right, raise [join] window."
            if played_ms > 2 * window
            else "Raise [join] window to count it."
        )
        return (
            f"At least {share:.1%} of recent playing time earned nothing, since a stream is cut to the window of"
            f' {window}. That of the impression "{impression}" reports {played_ms / 1000:,.0f} s. {cure}'
        )


def data_lost(topic: str, partition: int, start: int, end: int, time_ms: int) -> Alert:
    message = (
        f"Offsets {start} to {end - 1} of {topic}, partition {partition}, were deleted before longplay was done with"
        " them. What they held is missing from the results. Raise the topic's retention, and keep the workers running."
    )
    return Alert(f"data_lost/{topic}/{partition}/{start}-{end}", rfc3339(time_ms), "data_lost", "critical", message)
