"""The importance weights that a decision's `mixture` gives, and their bounds."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from msgspec import Struct

from longplay.schemas.columns import Array, Categories, Floats
from longplay.schemas.mixture import Mixture, importance_weights
from longplay.schemas.named_arrays import NamedArray
from longplay.schemas.summary import LOGGED


class MixtureWeights(NamedTuple):
    """What the mixtures of some impressions say, by row and policy. A policy that a row's mixture lacks has NaN."""

    weights: Floats
    """The importance weight of the impression's whole decision."""
    shares: Floats
    is_challenger: Array

    @classmethod
    def of(cls, mixtures: Categories[Mixture], policies: list[str]) -> Self:
        places = {name: place for place, name in enumerate(policies)}
        shape = len(mixtures.values) + 1, len(policies)  # the last row is for impressions that have no mixture
        weights = np.full(shape, np.nan)
        shares = np.full(shape, np.nan)
        is_challenger = np.zeros(shape, bool)
        for code, mixture in enumerate(mixtures.values):
            own = importance_weights(mixture)
            for number, each in enumerate(mixture):
                if each.policy in places:
                    cell = code, places[each.policy]
                    weights[cell] = own[each.policy]
                    shares[cell] = each.share
                    is_challenger[cell] = number > 0
        codes = mixtures.codes
        return cls(weights=weights[codes], shares=shares[codes], is_challenger=is_challenger[codes])

    @property
    def is_mixed(self) -> Array:
        return np.asarray(~np.isnan(self.weights))

    def where(self, rows: Array) -> "MixtureWeights":
        return MixtureWeights(self.weights[rows], self.shares[rows], self.is_challenger[rows])


class MixtureBounds(Struct):
    """The highest weights and predictions that the evidence from mixtures can hold."""

    weights: NamedArray
    """One over each policy's lowest share."""
    predictions: NamedArray

    @classmethod
    def empty(cls, policies: Sequence[str], metrics: Sequence[str]) -> Self:
        return cls(weights=NamedArray.zeros(policy=policies), predictions=NamedArray.zeros(metric=metrics))

    def add(self, shares: Floats, predictions: Floats) -> None:
        self.weights.array = np.fmax(self.weights.array, np.fmax.reduce(1 / shares))
        self.predictions.array = np.fmax(self.predictions.array, np.fmax.reduce(predictions))

    def weight(self, policy: str) -> float:
        return 1.0 if policy == LOGGED else max(float(self.weights.at(policy=policy)), 1.0)

    def prediction(self, metric: str) -> float:
        return float(self.predictions.at(metric=metric))
