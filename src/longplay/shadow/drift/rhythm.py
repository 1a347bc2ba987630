"""The hourly history of a series, from which its daily and weekly rhythm is read."""

import numpy as np
from msgspec import Struct, field

from longplay.schemas.columns import Array, Floats
from longplay.schemas.times import HOUR_MS

_KEPT_HOURS = 21 * 24
_LARGEST = float(np.finfo(np.float16).max)


class HourlyMeans(Struct):
    """A series' mean in each hour of the last three weeks. Blocks of any length are weighted by the time they cover.

    >>> hours = HourlyMeans()
    >>> for end_h, mean in (1, 9.0), (3, 2.0), (3.5, 4.0), (4, 8.0):
    ...     hours.add(int(end_h * HOUR_MS), mean)
    >>> hours.between(np.array([-1, 0, 2, 4]) * HOUR_MS).tolist()
    [nan, 5.5, 4.0]
    """

    means: Array = field(default_factory=lambda: np.empty(0, np.float16))
    """The means, oldest first, up to the hour of `end_ms`.

    They are float16, as a checkpoint may hold thousands of series.
    """
    end_ms: int = 0
    """When the last block ended."""

    def add(self, end_ms: int, mean: float) -> None:
        """Adds a block that began where the last one ended. The first has no known start, and fills one hour."""
        means = self.means.astype(float)
        mean = min(mean, _LARGEST)
        begun_ms = self.end_ms % HOUR_MS
        if len(means) and begun_ms:
            added_ms = min(end_ms - self.end_ms, HOUR_MS - begun_ms)
            means[-1] += (mean - means[-1]) * added_ms / (begun_ms + added_ms)
        new = min(_hour(end_ms) - _hour(self.end_ms), _KEPT_HOURS) if len(means) else 1
        self.means = np.append(means, np.full(new, mean))[-_KEPT_HOURS:].astype(np.float16)
        self.end_ms = end_ms

    def in_first_week(self, time_ms: int) -> bool:
        """Returns whether a time is within a week of the first block, as long as the first hours are still kept."""
        first_hour = _hour(self.end_ms) - len(self.means)
        return len(self.means) < _KEPT_HOURS and time_ms < (first_hour + 7 * 24) * HOUR_MS

    def between(self, edges_ms: Floats) -> Floats:
        """Returns the mean from each edge to the next, or NaN where that starts before the hours that are kept."""
        at = edges_ms / HOUR_MS - (_hour(self.end_ms) - len(self.means))
        totals = np.append(0, self.means.astype(float).cumsum())
        sums = np.interp(at, np.arange(len(totals)), totals, left=np.nan)
        means: Floats = (sums[1:] - sums[:-1]) / (at[1:] - at[:-1])
        return means


def _hour(time_ms: int) -> int:
    """Returns the hours since 1970, rounded up."""
    return -(-time_ms // HOUR_MS)
