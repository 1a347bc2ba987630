"""Evaluated impressions as the columns that every estimate, interval and check reads."""

from typing import Self

import numpy as np

from longplay.kernels.compiling import kernel
from longplay.schemas.columns import Array, Columns, Floats, Ints
from longplay.shadow.estimates.intervals import AS_LOGGED


class Observations(Columns):
    """Each row is one slot, until `OpenSlates` has made one row of all the slots of a decision."""

    time_ms: Ints
    decision: Ints
    """0 if it has none."""
    position: Ints
    is_evaluated: Array
    """False for a slot that lacks its propensity or its candidates."""
    is_counted: Array
    """False if its account has had its share of the evidence."""
    user_bucket: Ints
    """-1 if that is unknown."""
    rounding: Floats
    """By what share of itself its propensity may have been rounded."""
    weights: Floats
    """By row and policy. NaN for a policy that is not evaluated on it."""
    distances: Floats
    """By row and pair of policies, their total variation distance. NaN where that is unknown."""
    metrics: Floats
    """By row and metric. NaN for a metric that it does not have."""
    means: Floats
    """By row and metric, the mean of the earlier impressions."""
    is_modelled: Array
    """By row and metric, whether the next two come from a model. If not, they are `means`."""
    predicted: Floats
    """By row and metric, what was expected of the logged item."""
    expected: Floats
    """By row, policy and metric, what was expected of the policy's own choice."""
    segments: Ints
    """By row and feature, the place of its segment, or -1."""

    @classmethod
    def of_weights(cls, weights: Floats, metrics: Floats, pairs: int) -> Self:
        """Decisions of one slot, of which nothing else is known. The caller fills in what it knows."""
        rows, policies = weights.shape
        return cls(
            time_ms=np.zeros(rows, np.int64),
            decision=np.zeros(rows, np.int64),
            position=np.full(rows, -1),
            is_evaluated=np.ones(rows, bool),
            is_counted=np.ones(rows, bool),
            user_bucket=np.full(rows, -1),
            rounding=np.zeros(rows),
            weights=weights,
            distances=np.full((rows, pairs), np.nan),
            metrics=metrics,
            means=np.zeros(metrics.shape),
            is_modelled=np.zeros(metrics.shape, bool),
            predicted=np.zeros(metrics.shape),
            expected=np.zeros((rows, policies, metrics.shape[1])),
            segments=np.zeros((rows, 0), np.int64),
        )

    def predict_by_means(self, rows: slice | Array) -> None:
        self.is_modelled[rows] = False
        self.predicted[rows] = self.means[rows]
        self.expected[rows] = self.means[rows, None]

    def predict_by_model(self, metric: int, model: Floats, probabilities: Floats, first: Ints, shown: Ints) -> None:
        """`model` has a value for every candidate, and `probabilities` has one for every policy and candidate."""
        self.is_modelled[:, metric] = True
        self.predicted[:, metric] = model[shown]
        _find_expected(probabilities, model, first, metric, self.expected)

    def measure_distances(self, pairs: Ints, probabilities: Floats, first: Ints) -> None:
        _find_distances(probabilities, pairs, first, self.distances)


@kernel
def _find_expected(probabilities: Floats, model: Floats, first: Ints, metric: int, expected: Floats) -> None:
    for policy in range(len(probabilities)):
        for i in range(len(expected)):
            total = 0.0
            for candidate in range(np.uint64(first[i]), np.uint64(first[i + 1])):
                total += probabilities[policy, candidate] * model[candidate]
            expected[i, policy, metric] = total


@kernel
def _find_distances(probabilities: Floats, pairs: Ints, first: Ints, distances: Floats) -> None:
    for pair in range(len(pairs)):
        a = pairs[pair, 0]
        b = pairs[pair, 1]
        for i in range(0 if b == AS_LOGGED else len(distances)):
            total = 0.0
            for candidate in range(np.uint64(first[i]), np.uint64(first[i + 1])):
                total += abs(probabilities[a, candidate] - probabilities[b, candidate]) / 2
            distances[i, pair] = total
