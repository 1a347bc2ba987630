"""This module turns examples, and what each policy would have shown, into the observations behind all evidence."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from longplay.bandit.reward_model import Predictions
from longplay.features.offers import Offered
from longplay.schemas.columns import Floats
from longplay.schemas.packed import Examples
from longplay.shadow.estimates.mixture_weights import MixtureWeights
from longplay.shadow.estimates.observations import Observations
from longplay.shadow.estimates.propensities import rounding_of
from longplay.shadow.verdicts.checks.fresh_draws import user_buckets
from longplay.shadow.verdicts.comparisons import Comparisons


class ScoredExamples(NamedTuple):
    """One or more examples that can be evaluated, with what the policies and the models make of their candidates."""

    examples: Examples
    offered: Offered
    predictions: Predictions
    probabilities: Floats
    """The probabilities by policy and candidate. They are NaN for a policy that is not evaluated here."""
    predicted: Mapping[str, Floats]
    """What each metric's model expects of every candidate."""
    mixtures: MixtureWeights | None = None

    @property
    def propensity(self) -> Floats:
        """What divides a policy's probability. It is infinite for a card that broke its rules, whose weight is 0."""
        is_allowed = self.offered.is_allowed
        logged = self.examples.propensity
        return logged if is_allowed is None else np.where(is_allowed, logged, np.inf)


def metrics_of(examples: Examples, names: list[str]) -> Floats:
    """Returns the metrics by example and name. An example from before a reward was added has NaN for it."""
    metrics = np.empty((len(examples), len(names)))
    for m, name in enumerate(names):
        metrics[:, m] = examples.rewards.get(name, np.nan)
    return metrics


def earlier_means(metrics: Floats, counts: Floats, totals: Floats) -> Floats:
    """Returns the mean of each metric before each example. `counts` and `totals` are those of earlier batches.

    >>> earlier_means(np.array([[1.0], [0.0]]), counts=np.array([3.0]), totals=np.array([0.0]))
    array([[0.  ],
           [0.25]])
    """
    earlier = np.cumsum(np.vstack([totals, metrics[:-1]]), axis=0)
    means: Floats = earlier / np.maximum(counts + np.arange(len(metrics))[:, None], 1)
    return means


def observations_of(
    scored: ScoredExamples, metrics: Floats, means: Floats, comparisons: Comparisons, with_models: bool
) -> Observations:
    """Returns an observation for each example.

    Without `with_models`, each metric's mean so far is all that is predicted.
    """
    examples = scored.examples
    first = scored.offered.first
    shown = scored.offered.shown
    weights = np.ascontiguousarray(scored.probabilities.take(shown, axis=1).T) / scored.propensity[:, None]
    rows = Observations.of_weights(weights, metrics, len(comparisons.pairs))
    place_in_log(rows, examples)
    rows.rounding = rounding_of(examples.propensity, np.diff(first))
    if examples.slots is not None:  # ε / (slots × K) is as exact as ε / K
        shared = rounding_of(examples.propensity, np.diff(first) * np.maximum(examples.slots, 1))
        rows.rounding = np.minimum(rows.rounding, shared)
    rows.measure_distances(comparisons.numbered(comparisons.pairs), scored.probabilities, first)
    rows.means = means
    rows.predict_by_means(slice(None))
    if with_models:
        for m, name in enumerate(comparisons.metrics):
            if name in scored.predicted:
                rows.predict_by_model(m, scored.predicted[name], scored.probabilities, first, shown)
    place_in_segments(rows, examples, comparisons)
    return rows


def place_in_segments(rows: Observations, examples: Examples, comparisons: Comparisons) -> None:
    rows.segments = np.full((len(examples), len(comparisons.segments)), -1)
    for column, (name, segment) in enumerate(comparisons.segments.items()):
        if name in examples.segments:
            rows.segments[:, column] = segment.places(examples.segments[name])


def place_in_log(rows: Observations, examples: Examples) -> None:
    """Fills in the columns that say whose impression each row is, and of which decision."""
    rows.time_ms = examples.time_ms
    rows.decision = examples.decision
    rows.set_positions(examples.position, examples.cards)
    rows.is_counted = examples.counted
    if examples.user_hashes is not None:
        rows.user_bucket = user_buckets(examples.user_hashes)


def unevaluated(examples: Examples, comparisons: Comparisons) -> Observations:
    """Returns rows that give no evidence. Among the slots of a decision, they show that it is not whole."""
    weights = np.zeros((len(examples), len(comparisons.policies)))
    rows = Observations.of_weights(weights, metrics_of(examples, comparisons.metrics), len(comparisons.pairs))
    place_in_log(rows, examples)
    rows.is_evaluated[:] = False
    rows.segments = np.full((len(examples), len(comparisons.segments)), -1)
    return rows
