"""Alerts on the share of the input that is late, unmatched, unusable or past the window."""

from collections.abc import Sequence

from msgspec import Struct, field

from longplay.config.settings import JoinSettings
from longplay.schemas.alerts import (
    DEAD_LETTERS,
    LATE_EVENTS,
    PLAYED_PAST_WINDOW,
    UNMATCHED_STREAM_ENDS,
    Alert,
)
from longplay.schemas.packed import JoinCounters, PlayingTime
from longplay.schemas.results import Counts
from longplay.schemas.standing import Latch, Standing
from longplay.schemas.times import HOUR_MS, NEVER_MS, Duration

_SHARE = 0.01
_FEWEST = 10
_HALF_LIFE_MS = HOUR_MS
_HALF_LIFE_WINDOWS = 6
_LEAST_REMEMBERED = 1000
_OWN_ALERTS = "unmatched", "past_window"
"""The causes of dead letters that have alerts of their own."""


class RecentShare(Latch):
    """The recent share of events with one fault. Its alert begins above 1%, and ends at 0.5%."""

    faults_seen: int = 0
    total_seen: int = 0
    """This and `faults_seen` are the counts since the start, as of the last check."""
    faults: float = 0.0
    total: float = 0.0
    """This and `faults` are the recent counts, which fade with time."""

    def rises(self, faults: int, total: int, elapsed_ms: int, fewest: int = _FEWEST) -> bool:
        """Takes the counts since the start, and returns whether the alert begins. That needs `fewest` recent faults."""
        # Where traffic is thin, time alone would leave too few events to take a share of.
        kept = max(0.5 ** (elapsed_ms / _HALF_LIFE_MS), _LEAST_REMEMBERED / max(self.total, _LEAST_REMEMBERED))
        self.faults = kept * self.faults + faults - self.faults_seen
        self.total = kept * self.total + total - self.total_seen
        self.faults_seen = faults
        self.total_seen = total
        if self.standing:
            return self.update(self.faults > _SHARE / 2 * self.total)
        return self.update(self.faults >= fewest and self.faults > _SHARE * self.total)

    def __str__(self) -> str:
        return f"{self.faults / max(self.total, self.faults):.1%}"


class PastWindow(Latch):
    """The recent share of playing time that the window cuts off. It alerts at 1%, and again only after that halved."""

    seen: PlayingTime = PlayingTime()
    """The totals since the start, as of the last check."""
    recent: PlayingTime = PlayingTime()
    checked_ms: int = NEVER_MS

    def check(self, shards: Sequence[JoinCounters], watermark_ms: int, window: Duration) -> str | None:
        """Takes the shards' totals, and returns a message if the alert begins."""
        total = PlayingTime(
            played_ms=sum(shard.playing.played_ms for shard in shards),
            missed_ms=sum(shard.playing.missed_ms for shard in shards),
            cut_ms=sum(shard.playing.cut_ms for shard in shards),
        )
        played_ms = self.recent.played_ms + max(total.played_ms - self.seen.played_ms, 0)
        missed_ms = self.recent.missed_ms + max(total.missed_ms - self.seen.missed_ms, 0)
        cut_ms = self.recent.cut_ms + max(total.cut_ms - self.seen.cut_ms, 0)
        share = missed_ms / (missed_ms + played_ms) if missed_ms else 0.0
        has_begun = self.update(share > (_SHARE / 2 if self.standing else _SHARE))
        # At most one half-life a step, so that the first step or a long silence leaves something to compare with.
        kept = 0.5 ** min((watermark_ms - self.checked_ms) / (_HALF_LIFE_WINDOWS * window), 1)
        self.recent = PlayingTime(played_ms=played_ms * kept, missed_ms=missed_ms * kept, cut_ms=cut_ms * kept)
        self.seen = total
        self.checked_ms = watermark_ms
        if not has_begun:
            return None
        if cut_ms > missed_ms / 2:
            return _streams_are_cut(share, shards, window)
        return (
            f"{share:.1%} of recent playing time came after the window of {window}, and earned nothing."
            " Raise [join] window, or have players report long plays in pieces."
        )


def _streams_are_cut(share: float, shards: Sequence[JoinCounters], window: Duration) -> str:
    """Returns the message for when most of the lost time was in streams that are longer than the window."""
    _, impression, reported_ms = max(shard.last_cut for shard in shards)
    stream = f'That of the impression "{impression}"' if impression else "One"
    if reported_ms > 2 * window:
        cure = (
            "Check the unit of the listening time: ms_played is a duration in milliseconds, and [log] seconds_played"
            " one in seconds. If the time is right, raise [join] window."
        )
    else:
        cure = "Raise [join] window to count it."
    return (
        f"At least {share:.1%} of recent playing time earned nothing, since a stream is cut to the window of"
        f" {window}. {stream} reports {reported_ms / 1000:,.0f} s. {cure}"
    )


class InputAlerts(Struct):
    """Watches the counters of all shards of the join for input that is late, lost or unusable."""

    past_window: PastWindow = field(default_factory=PastWindow)
    checked_ms: int = NEVER_MS
    late: RecentShare = field(default_factory=RecentShare)
    unmatched: RecentShare = field(default_factory=RecentShare)
    rejected: RecentShare = field(default_factory=RecentShare)
    causes: dict[str, int] = {}
    """The dead letters at the last check, by cause."""

    def standing(self) -> Standing:
        return Standing(
            {
                LATE_EVENTS: self.late.standing,
                PLAYED_PAST_WINDOW: self.past_window.standing,
                UNMATCHED_STREAM_ENDS: self.unmatched.standing,
                DEAD_LETTERS: self.rejected.standing,
            }
        )

    def check(self, shards: Sequence[JoinCounters], watermark_ms: int, join: JoinSettings) -> list[Alert]:
        """Returns the alerts that begin. It checks only once the watermark has moved, so that no two share an id."""
        if watermark_ms <= self.checked_ms:
            return []
        elapsed_ms = watermark_ms - self.checked_ms
        self.checked_ms = watermark_ms
        counts = Counts.total([shard.counts for shard in shards])
        records = sum(shard.records for shard in shards)
        unmatched = counts.dead_letters_by_cause.get("unmatched", 0)
        causes = {cause: n for cause, n in counts.dead_letters_by_cause.items() if cause not in _OWN_ALERTS}
        alerts = []
        if message := self.past_window.check(shards, watermark_ms, join.window):
            alerts.append(PLAYED_PAST_WINDOW.alert(watermark_ms, message))
        if self.late.rises(counts.late, records, elapsed_ms):
            message = (
                f"{self.late} of recent events reached Kafka over the grace of {join.grace} after their own time. They"
                " count only if they still came within the window, so results may differ from a backtest's. Send events"
                " sooner, check the senders' clocks, or raise [join] grace."
            )
            alerts.append(LATE_EVENTS.alert(watermark_ms, message))
        if self.unmatched.rises(unmatched, unmatched + counts.stream_ends, elapsed_ms):
            message = (
                f"{self.unmatched} of recent stream ends name an impression that never came, and earned nothing. Check"
                ' that every impression is sent, and that a stream end\'s "impression" is its id. The dead letters with'
                ' the cause "unmatched" hold them. A play that ends over two windows late counts here too.'
            )
            alerts.append(UNMATCHED_STREAM_ENDS.alert(watermark_ms, message))
        if self.rejected.rises(sum(causes.values()), records, elapsed_ms):
            cause = max(sorted(causes), key=lambda cause: causes[cause] - self.causes.get(cause, 0))
            message = (
                f'{self.rejected} of recent events could not be used, lately most often for the cause "{cause}". Each'
                " dead letter says what is wrong with its event or row. They count once they are corrected and read"
                " again."
            )
            alerts.append(DEAD_LETTERS.alert(watermark_ms, message))
        self.causes = causes
        return alerts
