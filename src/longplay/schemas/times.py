"""Times are whole milliseconds since 1970, UTC. Durations are whole milliseconds."""

import re
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Self

NEVER_MS = -(2**60)
"""The value of a watermark that has not started. Windows can be added to it without overflow."""

LAST_MS = 253_402_300_799_999
"""The end of the year 9999."""

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)
HOUR_MS = 3_600_000
DAY_MS = 24 * HOUR_MS
WEEK_MS = 7 * DAY_MS
_UNITS_MS = {"d": DAY_MS, "h": HOUR_MS, "m": 60_000, "s": 1000, "ms": 1}
_AMOUNT = r"(\d+(?:\.\d+)?)\s*(ms|[dhms])\s*"


class Duration(int):
    """Milliseconds, written with units.

    >>> Duration("1h30m") + 0, str(Duration(5_400_000))
    (5400000, '90m')
    """

    def __new__(cls, value: str | int) -> Self:
        if isinstance(value, int):
            return super().__new__(cls, value)
        if not re.fullmatch(rf"\s*(?:{_AMOUNT})+", value):
            raise ValueError('It must be a duration with its unit, such as "500ms", "30s", "15m", "4h" or "7d"')
        total = sum(float(amount) * _UNITS_MS[unit] for amount, unit in re.findall(_AMOUNT, value))
        if total > 36_500 * _UNITS_MS["d"]:
            raise ValueError("It must be at most 100 years")
        return super().__new__(cls, round(total))

    def __str__(self) -> str:
        return next(f"{self // size}{unit}" for unit, size in _UNITS_MS.items() if self % size == 0)


def epoch_ms(time: datetime) -> int:
    """A time with no zone is UTC."""
    return ((time if time.tzinfo else time.replace(tzinfo=UTC)) - _EPOCH) // _MILLISECOND


@lru_cache(16)  # a server asks for the same millisecond and the same snapshot many times
def rfc3339(time_ms: int) -> str:
    """Returns a time as text, with its milliseconds only if it has some.

    >>> rfc3339(1772396100000), rfc3339(1772396100250)
    ('2026-03-01T20:15:00Z', '2026-03-01T20:15:00.250Z')
    """
    time = _EPOCH + min(max(int(time_ms), 0), LAST_MS) * _MILLISECOND
    return time.isoformat(timespec="milliseconds" if time.microsecond else "seconds").replace("+00:00", "Z")


def period_end(time_ms: int, length_ms: int) -> int:
    """Periods are aligned to 1970, so every runner agrees on them whenever it started."""
    return (time_ms // length_ms + 1) * length_ms
