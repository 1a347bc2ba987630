"""A model of each metric, for the direct method and the doubly robust estimate."""

from typing import Self

import numpy as np
from msgspec import Struct

from longplay.bandit.hashed import HashedRegressor
from longplay.bandit.scorers import Scorer
from longplay.features.hashing import FeatureBatch
from longplay.features.scaler import Scaler
from longplay.schemas.columns import Array, Floats

_FIRST_FREEZE, _FREEZE_EVERY = 16, 4096
_BITS = 16
"""A quarter of a policy's, so that it stays in the cache. A poorer model leaves doubly robust unbiased."""


class RewardModel(Struct):
    """It predicts from a frozen copy, which has seen only earlier impressions, and is renewed by their count."""

    scaler: Scaler
    model: Array
    frozen_scaler: Scaler
    frozen: Scorer
    seen: int = 0

    @classmethod
    def empty(cls) -> Self:
        model = HashedRegressor(_BITS)
        return cls(Scaler.empty(), model.save(), Scaler.empty(), model.freeze())

    def room(self) -> int:
        """How many impressions are left until the copy is renewed: after 16, 32, 64 and so on, then every 4,096."""
        if self.seen >= _FREEZE_EVERY:
            return _FREEZE_EVERY - self.seen % _FREEZE_EVERY
        return max(_FIRST_FREEZE, 1 << self.seen.bit_length()) - self.seen

    def predict(self, batch: FeatureBatch) -> Floats:
        """The metric's mean for every candidate."""
        return np.ascontiguousarray(self.frozen.score(self.frozen_scaler.scale(batch), b""))

    def learn(self, shown: FeatureBatch, metric: Floats) -> None:
        """Learns from at most `room` impressions."""
        renew, model = len(metric) == self.room(), HashedRegressor(bits=4)  # `load` brings the size
        model.load(self.model)
        model.learn(self.scaler.learn_and_scale(shown), metric)
        self.model, self.seen = model.save(), self.seen + len(metric)
        if renew:
            self.frozen_scaler, self.frozen = self.scaler.copy(), model.freeze()
