"""Alerts on the share of the input that is late, unmatched or unusable."""

import numpy as np
from msgspec import Struct, field

from longplay.config.settings import JoinSettings
from longplay.schemas.packed import Events
from longplay.schemas.results import Alert, AlertKind, Counts
from longplay.schemas.times import NEVER_MS, rfc3339

_SHARE = 0.01
_FEWEST = 10
_HALF_LIFE_MS = 3_600_000
_LEAST_REMEMBERED = 1000
_OWN_ALERTS = "unmatched", "past_window"


class RecentShare(Struct):
    """The recent share of one fault. Its alert is active from when it passes 1% until it is down to 0.5%."""

    faults_seen: int = 0
    total_seen: int = 0
    faults: float = 0.0
    total: float = 0.0
    standing: bool = False

    def rises(self, faults: int, total: int, elapsed_ms: int, fewest: int = _FEWEST) -> bool:
        """Takes the counts since the start, and returns whether the alert begins. That needs `fewest` recent faults."""
        # Where traffic is thin, time alone would leave too few events to take a share of.
        kept = max(0.5 ** (elapsed_ms / _HALF_LIFE_MS), _LEAST_REMEMBERED / max(self.total, _LEAST_REMEMBERED))
        self.faults = kept * self.faults + faults - self.faults_seen
        self.total = kept * self.total + total - self.total_seen
        self.faults_seen, self.total_seen, stood = faults, total, self.standing
        if stood:
            self.standing = self.faults > _SHARE / 2 * self.total
        else:
            self.standing = self.faults >= fewest and self.faults > _SHARE * self.total
        return self.standing and not stood

    def __str__(self) -> str:
        return f"{self.faults / max(self.total, self.faults):.1%}"


class InputAlerts(Struct):
    records: int = 0
    checked_ms: int = NEVER_MS
    late: RecentShare = field(default_factory=RecentShare)
    unmatched: RecentShare = field(default_factory=RecentShare)
    rejected: RecentShare = field(default_factory=RecentShare)
    causes: dict[str, int] = {}
    """The dead letters at the last check, by cause."""

    def check(self, counts: Counts, watermark_ms: int, join: JoinSettings) -> list[Alert]:
        """Returns the alerts that begin. It checks only once the watermark has moved, so that no two share an id."""
        if watermark_ms <= self.checked_ms:
            return []
        elapsed_ms, self.checked_ms = watermark_ms - self.checked_ms, watermark_ms
        unmatched = counts.dead_letters_by_cause.get("unmatched", 0)
        causes = {cause: n for cause, n in counts.dead_letters_by_cause.items() if cause not in _OWN_ALERTS}
        messages: dict[AlertKind, str] = {}
        if self.late.rises(counts.late, self.records, elapsed_ms):
            messages["late_events"] = (
                f"{self.late} of recent events reached Kafka over the grace of {join.grace} after their own time. They"
                " count only if they still came within the window, so results may differ from a backtest's. Send events"
                " sooner, check the senders' clocks, or raise [join] grace."
            )
        if self.unmatched.rises(unmatched, unmatched + counts.stream_ends, elapsed_ms):
            messages["unmatched_stream_ends"] = (
                f"{self.unmatched} of recent stream ends name an impression that never came, and earned nothing. Check"
                ' that every impression is sent, and that a stream end\'s "impression" is its id. The dead letters with'
                ' the cause "unmatched" hold them.'
            )
        if self.rejected.rises(sum(causes.values()), self.records, elapsed_ms):
            cause = max(sorted(causes), key=lambda cause: causes[cause] - self.causes.get(cause, 0))
            messages["dead_letters"] = (
                f'{self.rejected} of recent events could not be used, lately most often for the cause "{cause}". Each'
                " dead letter says what is wrong with its event or row. They count once they are corrected and read"
                " again."
            )
        self.causes = causes
        return [
            Alert(f"{kind}/{watermark_ms}", rfc3339(watermark_ms), kind, "warning", text)
            for kind, text in messages.items()
        ]


def new_records(events: Events, first: int) -> int:
    """Counts the events and dead letters of a pack that are not repeats."""
    offsets = events.impression_arrivals.offset, events.end_arrivals.offset
    letters = sum((letter.offset or 0) >= first for letter in events.dead_letters)
    return letters + sum(int(np.count_nonzero(each >= first)) for each in offsets)
