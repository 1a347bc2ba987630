"""Counts each item's impressions and rewards, for the explorations that use no model."""

from typing import Self

import numpy as np
from msgspec import Struct

from longplay.bandit.choices import ItemRecord
from longplay.features.batch import FeatureBatch
from longplay.kernels.searching import lower_bounds
from longplay.schemas.columns import Floats, Ints

MAX_ITEMS = 200_000
_PAST_ALL_KEYS = 2**32

# The columns of `ItemTable.rows`. The first three are the fields of `ItemRecord`.
_SHOWN = 0
_EARNED = 1
_GAIN = 2
_LAST_STEP = 3  # the number of the item's last impression
_COLUMNS = 4


class ItemTable(Struct):
    """A row of counts for each item that has been shown. `steps` counts the impressions of all items."""

    keys: Ints
    """The hashes of the ids, sorted. The last stands for every unknown item, and its row stays 0."""
    rows: Floats
    steps: int = 0

    @classmethod
    def empty(cls) -> Self:
        return cls(keys=np.array([_PAST_ALL_KEYS]), rows=np.zeros((1, _COLUMNS)))

    @property
    def mean(self) -> float:
        """The mean reward of the items that it holds."""
        return float(self.rows[:, _EARNED].sum() / max(self.rows[:, _SHOWN].sum(), 1))

    def learn(self, shown: FeatureBatch, rewards: Floats, weights: Floats) -> None:
        keys = shown.keys[shown.start].astype(np.int64)
        new = np.unique(keys[self._find(keys) < 0])
        if len(new):
            places = np.searchsorted(self.keys, new)
            self.keys = np.insert(self.keys, places, new)
            self.rows = np.insert(self.rows, places, 0, axis=0)
        found = self._find(keys)
        np.add.at(self.rows[:, _SHOWN], found, np.ones(len(keys)))
        np.add.at(self.rows[:, _EARNED], found, rewards)
        np.add.at(self.rows[:, _GAIN], found, rewards * weights)
        np.maximum.at(self.rows[:, _LAST_STEP], found, self.steps + 1.0 + np.arange(len(keys)))
        self.steps += len(keys)

    def freeze(self) -> "ItemTable":
        """Returns a copy. Past the limit, the items that were shown longest ago are forgotten, and are new again."""
        if len(self.keys) > MAX_ITEMS + 1:
            latest = np.argsort(self.rows[:, _LAST_STEP])[-MAX_ITEMS:]
            kept = np.append(np.sort(latest), -1)  # the row for unknown items stays last
            self.keys = self.keys[kept]
            self.rows = self.rows[kept]
        return ItemTable(keys=self.keys.copy(), rows=self.rows.copy(), steps=self.steps)

    def record(self, batch: FeatureBatch) -> ItemRecord:
        rows = self.rows[self._find(batch.keys[batch.start].astype(np.int64))]
        return ItemRecord(shown=rows[:, _SHOWN], earned=rows[:, _EARNED], gain=rows[:, _GAIN], steps=self.steps)

    def _find(self, keys: Ints) -> Ints:
        """Returns each key's row, or -1, which is the row for unknown items."""
        places = lower_bounds(self.keys, keys)
        return np.where(self.keys[places] == keys, places, -1)
