"""Running standardisation of magnitudes, so that a sender need not scale them."""

from typing import Self

import numpy as np
import numpy.typing as npt
from msgspec import Struct

from longplay.bandit.features import FeatureBatch
from longplay.bandit.scan import MAGNITUDE
from longplay.kernel import inlined, kernel
from longplay.schemas.columns import Floats

_SLOTS, _PROBES = 4096, 32
_KEY, _COUNT, _MEAN, _VARIANCE = range(4)
_MEMORY = 10_000
"""About how many values a feature's mean and variance remember."""
_REACH = 6.0
"""How many standard deviations out a value can count. One wild value neither moves a model nor ends a feature."""


class Scaler(Struct):
    """A fixed table of means and variances. A magnitude that it has not learned, or has no room for, is 0."""

    table: Floats

    @classmethod
    def empty(cls) -> Self:
        return cls(np.zeros((_SLOTS, 4)))

    def copy(self) -> "Scaler":
        return Scaler(self.table.copy())

    def scale(self, batch: FeatureBatch) -> FeatureBatch:
        return FeatureBatch(batch.keys, _scale(self.table, batch.keys, batch.values, False), *batch[2:])

    def learn_and_scale(self, batch: FeatureBatch) -> FeatureBatch:
        """Each value is learned and then scaled, in turn, so the batch size does not matter."""
        return batch._replace(values=_scale(self.table, batch.keys, batch.values, True))


@inlined
def _learn(row: Floats, value: float) -> None:
    gap = value - row[_MEAN]
    if row[_COUNT] >= 10 and row[_VARIANCE] > 0:
        reach = _REACH * np.sqrt(row[_VARIANCE])
        gap = min(max(gap, -reach), reach)
    row[_COUNT] = count = min(row[_COUNT] + 1, _MEMORY)
    row[_MEAN] += gap / count
    row[_VARIANCE] = (1 - 1 / count) * (row[_VARIANCE] + gap * gap / count)


@kernel
def _scale(table: Floats, keys: npt.NDArray[np.uint32], values: Floats, learn: bool) -> Floats:
    scaled = values.copy()
    for n in range(len(keys)):
        if not keys[n] & MAGNITUDE:
            continue
        scaled[n] = 0
        for probe in range(_PROBES):
            slot = ((keys[n] >> 2) + probe) % _SLOTS
            if table[slot, _KEY] == keys[n] or table[slot, _KEY] == 0:
                if learn:
                    table[slot, _KEY] = keys[n]
                    _learn(table[slot], values[n])
                if table[slot, _VARIANCE] > 0:
                    deviations = (values[n] - table[slot, _MEAN]) / np.sqrt(table[slot, _VARIANCE])
                    scaled[n] = min(max(deviations, -_REACH), _REACH)
                break
    return scaled
