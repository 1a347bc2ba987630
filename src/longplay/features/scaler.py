"""Running standardisation of magnitudes, so that a sender need not scale them.

Each value is clipped before it moves its feature's mean and variance. That keeps good moments good, but cannot mend
bad ones: those that took in an outlier before there was a variance to clip by, or that date from another unit. So a
small sample of each feature's recent values is compared with its moments. While the two are far apart, a second set
of moments is learned from that sample on, and if the difference lasts, it replaces the first.

A feature with a long tail is standardised as its logarithm: see `features.tails`.
"""

import math
from typing import Self

import numpy as np
import numpy.typing as npt
from msgspec import Struct

from longplay.features.batch import FeatureBatch
from longplay.features.scan import MAGNITUDE
from longplay.features.tails import COLUMNS, SCORING_COLUMNS, learn_tail, with_tail
from longplay.kernels.compiling import inlined, kernel
from longplay.schemas.columns import Floats, Ints

_SLOTS = 4096
_PROBES = 32

# The columns of `Scaler.table`.
_KEY = 0
_COUNT = 1
_MEAN = 2
_VARIANCE = 3
_TABLE_COLUMNS = 4

# The columns of `Scaler.recent`. It holds the second set of moments in the columns in which `table` has the first.
_LAST_SEEN = 0  # the number of the last impression that had the feature
_PREVIOUS = 4  # its last value
_LAST_FAR = 5  # its last value that was more than `_FAR` out
_WAIT = 6  # how many values must pass before the next addition to the sample
_SAMPLED = 7  # how many values the sample has
_CHECKED = 8  # whether a sample has ever been compared with the moments
_SAMPLE = 9  # where the sample starts

_MEMORY = 10_000
"""A feature's mean and variance remember about so many values."""
_REACH = 6.0
"""A value is clipped at so many standard deviations. One wild value neither moves a model nor ends a feature."""
_FAR = 100.0
"""A value so many standard deviations out that keeps coming back is a sentinel, such as one for "missing"."""
_SAMPLE_SIZE = 32
_TRIMMED = 4
"""So many values at each end of a sample may be outliers."""
_SPACING = 64
"""So many values pass between two additions to any sample but the first."""
_ADMIT_ONE_IN = 16
"""One in so many new names that find no free slot may evict another. So a name that keeps coming soon gets in."""
_MIX = np.uint64(0x9E3779B97F4A7C15)
_NO_TAILS = np.zeros((_SLOTS, SCORING_COLUMNS))


class Scaler(Struct, omit_defaults=True):
    """A fixed table of means and variances. A magnitude that it has not learned, or has no room for, is 0."""

    table: Floats
    recent: Floats | None = None
    """The state that only learning needs, by slot. It is made when learning starts."""
    impressions: int = 0
    tails: Floats | None = None
    """What it knows of each feature's tail, by slot. A copy lacks it while no feature has a long one."""

    @classmethod
    def empty(cls, slots: int = _SLOTS) -> Self:
        """A scaler with one slot is for the key `MAGNITUDE` alone."""
        return cls(np.zeros((slots, _TABLE_COLUMNS)))

    @property
    def tail_table(self) -> Floats:
        return _NO_TAILS if self.tails is None else self.tails

    def copy(self) -> "Scaler":
        """Returns a copy with only what scoring needs."""
        has_tails = self.tail_table[:, 0].any()
        return Scaler(self.table.copy(), tails=self.tail_table[:, :SCORING_COLUMNS].copy() if has_tails else None)

    def scales_as(self, other: "Scaler") -> bool:
        if self.tails is not other.tails and not np.array_equal(self.tail_table, other.tail_table):
            return False
        return np.array_equal(self.table, other.table)

    def scale(self, batch: FeatureBatch) -> FeatureBatch:
        scaled = batch.values.copy()
        scale_in_place(self.table, self.tail_table, batch.keys, scaled)
        return batch._replace(values=scaled)

    def learn_and_scale(self, batch: FeatureBatch) -> FeatureBatch:
        """Learns each value and then scales it, in turn, so the batch size does not matter."""
        scaled = batch.values.copy()
        self.learn_in_place(batch.keys, scaled, batch.context)
        return batch._replace(values=scaled)

    def learn_in_place(self, keys: npt.NDArray[np.uint32], values: Floats, starts: Ints) -> None:
        """`starts` says where each impression's features start."""
        if self.recent is None:
            self.recent = np.zeros((len(self.table), _SAMPLE + _SAMPLE_SIZE))
            # A table that was stored alone has a history, which one short sample must not overrule.
            has_history = (self.table[:, _COUNT] > _SAMPLE_SIZE) & (self.table[:, _VARIANCE] > 0)
            self.recent[has_history, _CHECKED] = True
        if self.tails is None:
            self.tails = np.zeros((len(self.table), COLUMNS))
        _learn_and_scale(self.table, self.recent, self.tails, self.impressions, keys, values, starts)
        self.impressions += len(starts)


@kernel
def scale_in_place(table: Floats, tails: Floats, keys: npt.NDArray[np.uint32], values: Floats) -> None:
    for n in range(len(keys)):
        if keys[n] & MAGNITUDE:
            slot = _find(table, keys[n])
            values[n] = _scaled(table[slot], tails[slot], values[n]) if slot >= 0 else 0.0


@inlined
def scale_score(moments: Floats, tail: Floats, value: float) -> float:
    """Scales a value as `scale_in_place` does, but keeps the order of those that it would clip."""
    deviations = _deviations(moments, tail, value)
    excess = abs(deviations) - _REACH
    return math.copysign(_REACH + math.log1p(math.log1p(excess)), deviations) if excess > 0 else deviations


@kernel
def _learn_and_scale(
    table: Floats,
    recent: Floats,
    tails: Floats,
    earlier: int,
    keys: npt.NDArray[np.uint32],
    values: Floats,
    starts: Ints,
) -> None:
    """Learns and scales `values` in place.

    `starts` says where each impression starts, and `earlier` how many came before the first.
    """
    for impression in range(len(starts)):
        now = earlier + impression
        stop = starts[impression + 1] if impression + 1 < len(starts) else len(keys)
        for n in range(starts[impression], stop):
            if not keys[n] & MAGNITUDE:
                continue
            slot = _find(table, keys[n])
            if slot < 0:
                slot = _evict(table, recent, keys[n], now)
                if slot < 0:
                    values[n] = 0.0
                    continue
                tails[slot, :] = 0.0
            table[slot, _KEY] = keys[n]
            recent[slot, _LAST_SEEN] = now
            _learn(table[slot], recent[slot], values[n])
            if recent[slot, _COUNT]:
                _learn(recent[slot], recent[slot], values[n])
            if _sample(recent[slot], values[n]) and _check(table, recent, slot):
                tails[slot, :] = 0.0
            learn_tail(tails[slot], values[n], table[slot, _MEAN], np.sqrt(table[slot, _VARIANCE]), _REACH)
            values[n] = _scaled(table[slot], tails[slot], values[n])


@inlined
def _find(table: Floats, key: np.uint32) -> int:
    """Returns the key's slot, or else the free one that it would take, or else -1."""
    for probe in range(_PROBES):
        slot = (np.int64(key >> 2) + probe) % _SLOTS
        if table[slot, _KEY] == key or table[slot, _KEY] == 0:
            return slot  # type: ignore[return-value]
    return -1


@inlined
def _evict(table: Floats, recent: Floats, key: np.uint32, now: int) -> int:
    """Empties and returns the slot, of those that the key may take, that has been idle longest for its count.

    It returns -1 if none is emptied. A feature is safe for as many impressions as it has had values.
    """
    draw = (np.uint64(key) + np.uint64(now) * _MIX) * _MIX
    draw = (draw ^ (draw >> np.uint64(32))) * _MIX
    if (draw >> np.uint64(32)) % np.uint64(_ADMIT_ONE_IN) != 0:
        return -1
    idlest = -1
    longest = 1.0
    for probe in range(_PROBES):
        slot = (np.int64(key >> 2) + probe) % _SLOTS
        idle = (now - recent[slot, _LAST_SEEN]) / table[slot, _COUNT]
        if idle > longest:
            idlest = slot  # type: ignore[assignment]
            longest = idle
    if idlest >= 0:
        table[idlest, :] = 0.0
        recent[idlest, :] = 0.0
    return idlest


@inlined
def _deviations(moments: Floats, tail: Floats, value: float) -> float:
    if moments[_VARIANCE] > 0:
        return with_tail(tail, value, (value - moments[_MEAN]) / np.sqrt(moments[_VARIANCE]))
    return 0.0


@inlined
def _scaled(moments: Floats, tail: Floats, value: float) -> float:
    return min(max(_deviations(moments, tail, value), -_REACH), _REACH)


@inlined
def _learn(moments: Floats, recent: Floats, value: float) -> None:
    """Adds a value, clipped, to one set of moments.

    A sentinel is left out. Even when clipped, one in every 36 values would widen the spread without end.
    """
    gap = value - moments[_MEAN]
    if moments[_COUNT] >= 10 and moments[_VARIANCE] > 0:
        spread = np.sqrt(moments[_VARIANCE])
        if abs(gap) > _FAR * spread and value != recent[_PREVIOUS]:
            if value == recent[_LAST_FAR]:
                return
            recent[_LAST_FAR] = value
        gap = min(max(gap, -_REACH * spread), _REACH * spread)
    count = min(moments[_COUNT] + 1, _MEMORY)
    moments[_COUNT] = count
    moments[_MEAN] += gap / count
    moments[_VARIANCE] = (1 - 1 / count) * (moments[_VARIANCE] + gap * gap / count)


@inlined
def _sample(recent: Floats, value: float) -> bool:
    """Now and then adds the values before and after a change to the sample. Returns whether that completes it.

    Sampling changes keeps the rare values of a feature that is mostly 0 from looking like outliers.
    """
    previous = recent[_PREVIOUS]
    recent[_PREVIOUS] = value
    if recent[_WAIT] > 0 or value == previous:
        recent[_WAIT] -= 1
        return False
    place = int(recent[_SAMPLED])
    recent[_SAMPLE + place] = previous
    recent[_SAMPLE + place + 1] = value
    recent[_SAMPLED] = (place + 2) % _SAMPLE_SIZE
    recent[_WAIT] = _SPACING if recent[_CHECKED] else 1
    return place + 2 == _SAMPLE_SIZE


@inlined
def _check(table: Floats, recent: Floats, slot: int) -> bool:
    """Compares a feature's moments with its sample, and starts, ends or adopts the second set. Returns the last.

    The first sample covers the feature's whole past, so it corrects too wide a spread at once. Later, a narrow sample
    may be a quiet hour. A spread that is off tenfold must then stay so for `_MEMORY` values, a hundredfold for half as
    many, and so on.
    """
    first = table[slot]
    second = recent[slot]
    count, mean, variance = _moments_without_outliers(second[_SAMPLE:])
    is_first_sample = not second[_CHECKED]
    second[_CHECKED] = True
    # Both are ratios of standard deviations, in powers of ten.
    sample_off = (np.log10(variance) - np.log10(first[_VARIANCE])) / 2
    second_off = (np.log10(second[_VARIANCE]) - np.log10(first[_VARIANCE])) / 2 if second[_COUNT] else 0.0
    both_off = min(abs(sample_off), abs(second_off)) if sample_off * second_off > 0 else 0.0
    # A second set that is much wider than the sample has taken in values of both units. Where the first is wider by
    # far, that matters less than that a long-tailed feature, whose samples are all narrow, should recover.
    if both_off < 1 or second_off - sample_off > max(0.5, -sample_off / 4):
        second[_COUNT] = count if abs(sample_off) >= 1 else 0
        second[_MEAN] = mean
        second[_VARIANCE] = variance
    # If the two disagree, the feature may only be moving slowly.
    agreed_off = both_off - 2 * abs(sample_off - second_off)
    if (is_first_sample and sample_off <= -1) or second[_COUNT] * agreed_off >= _MEMORY:
        first[_COUNT] = second[_COUNT]
        first[_MEAN] = second[_MEAN]
        first[_VARIANCE] = second[_VARIANCE]
        second[_COUNT] = 0
        return True
    return False


@inlined
def _moments_without_outliers(sample: Floats) -> tuple[int, float, float]:
    """Returns the count, mean and variance of the values that lie near the trimmed range. It sorts the sample."""
    for n in range(1, len(sample)):  # numba's own sort takes seconds to compile
        value = sample[n]
        while n and sample[n - 1] > value:
            sample[n] = sample[n - 1]
            n -= 1
        sample[n] = value
    low = sample[_TRIMMED]
    high = sample[-1 - _TRIMMED]
    count = 0
    total = 0.0
    squares = 0.0
    for value in sample:
        if low - (high - low) <= value <= high + (high - low):
            count += 1
            total += value - low
            squares += (value - low) ** 2
    return count, low + total / count, squares / count - (total / count) ** 2
