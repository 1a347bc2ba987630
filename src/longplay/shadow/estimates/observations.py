"""Evaluated impressions as the columns that every estimate, interval and check reads."""

from typing import Self

import numpy as np

from longplay.kernels.compiling import kernel
from longplay.schemas.columns import Array, Columns, Floats, Ints
from longplay.schemas.shelves import Cards
from longplay.shadow.estimates.intervals import AS_LOGGED


class Observations(Columns):
    """A table of evaluated impressions. Each row is one slot, until `OpenSlates` has made one row of each decision."""

    time_ms: Ints
    decision: Ints
    """The hash of the decision's id, or 0 if the impression has none."""
    position: Ints
    is_evaluated: Array
    """Whether the slot has its propensity and its candidates."""
    is_counted: Array
    """Whether it counts. It does not once its account has had its share of the evidence."""
    user_bucket: Ints
    """The bucket of its user, or -1 if that is unknown."""
    rounding: Floats
    """The share of itself by which its propensity may have been rounded."""
    weights: Floats
    """The importance weights, by row and policy. They are NaN for a policy that is not evaluated on the row."""
    distances: Floats
    """The total variation distance of two policies, by row and pair. It is NaN where it is unknown."""
    metrics: Floats
    """What was earned, by row and metric. It is NaN for a metric that the row does not have."""
    means: Floats
    """The mean of the earlier impressions, by row and metric."""
    is_modelled: Array
    """Whether `predicted` and `expected` come from a model, by row and metric. If not, they are `means`."""
    predicted: Floats
    """What was expected of the logged item, by row and metric."""
    expected: Floats
    """What was expected of the policy's own choice, by row, policy and metric."""
    segments: Ints
    """The index of the row's segment or -1, by row and feature."""
    cards: Cards | None = None
    """Which rows are the cards of a page. Their `position` is their number on it."""

    @classmethod
    def of_weights(cls, weights: Floats, metrics: Floats, pairs: int) -> Self:
        """Returns decisions of one slot, of which nothing else is known. The caller fills in what it knows."""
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

    def set_positions(self, position: Ints, cards: Cards | None) -> None:
        """Takes the logged positions. A card's is within its shelf, so it gets its number on the page instead."""
        self.position = position if cards is None else np.where(cards.page != 0, cards.number, position)
        self.cards = cards

    def predict_by_means(self, rows: slice | Array) -> None:
        """Predicts the mean so far for these rows, whichever item is chosen."""
        self.is_modelled[rows] = False
        self.predicted[rows] = self.means[rows]
        self.expected[rows] = self.means[rows, None]

    def predict_by_model(self, metric: int, model: Floats, probabilities: Floats, first: Ints, shown: Ints) -> None:
        """Predicts one metric by its model.

        `model` has a value for every candidate, and `probabilities` has one for every policy and candidate.
        """
        self.is_modelled[:, metric] = True
        self.predicted[:, metric] = model[shown]
        _find_expected(probabilities, model, first, metric, self.expected)

    def measure_distances(self, pairs: Ints, probabilities: Floats, first: Ints) -> None:
        """Fills in the distance of each pair of policies. The log's own probabilities are not known."""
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
        if b == AS_LOGGED:
            continue
        for i in range(len(distances)):
            total = 0.0
            for candidate in range(np.uint64(first[i]), np.uint64(first[i + 1])):
                total += abs(probabilities[a, candidate] - probabilities[b, candidate]) / 2
            distances[i, pair] = total
