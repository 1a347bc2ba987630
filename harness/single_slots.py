"""Gives simulated decisions of one slot straight to the evidence, as the evaluate stage does with no reward models."""

import numpy as np

from longplay.shadow.estimates.observations import Observations
from longplay.shadow.estimates.propensities import rounding_of
from longplay.shadow.verdicts.checks.fresh_draws import user_buckets
from longplay.stages.evaluate.scoring import earlier_means


def add_slots(evidence, probabilities, chosen, propensity, metrics, users=None, models=None):
    """Each policy's `probabilities`, and each metric's `models`, are by impression and candidate."""
    size, candidates = probabilities[0].shape
    first = candidates * np.arange(size + 1)
    shown = first[:-1] + chosen
    flat = np.array([each.ravel() for each in probabilities])
    weights = np.ascontiguousarray(flat[:, shown].T / propensity[:, None])
    comparisons = evidence.comparisons
    rows = Observations.of_weights(weights, np.ascontiguousarray(metrics), len(comparisons.pairs))
    rows.measure_distances(comparisons.numbered(comparisons.pairs), flat, first)
    rows.rounding = rounding_of(propensity, np.diff(first))
    rows.means = earlier_means(rows.metrics, evidence.logged.array[:, 0], evidence.logged.array[:, 3])
    rows.predict_by_means(slice(None))
    for metric, model in enumerate(models or ()):
        rows.predict_by_model(metric, model.ravel(), flat, first, shown)
    if users is not None:
        rows.user_bucket = user_buckets(users)
    evidence.propensities.add(propensity, np.diff(first))
    evidence.impressions += size
    evidence.add(rows)
    return rows
