"""This module gives the logged items' probabilities under the two policies that each model is evaluated as."""

from collections import defaultdict

import numpy as np

from longplay.bandit.choices import Choices
from longplay.features.batch import FeatureBatch
from longplay.schemas.columns import Floats, Ints
from longplay.studies.matrix import Vocabulary
from longplay.studies.sample import Reading
from longplay.studies.trees import Predict

_SCORED_FEATURES = 2**20
"""About how many features are scored at once."""


def probabilities(scores: Floats, first: Ints, chosen: Ints) -> Floats:
    """Returns each logged item's probability under the paper's policy (proportional to scores) and the greedy one.

    >>> probabilities(np.array([0.1, 0.3, 0.5, 0.5]), first=np.array([0, 2, 4]), chosen=np.array([0, 1])).round(2)
    array([[0.25, 0.5 ],
           [0.  , 0.5 ]])
    """
    choices = Choices(np.maximum(scores, 1e-30), first)
    both = np.array([choices.scores / choices.total(choices.scores), choices.greedy(choices.scores)])
    return both[:, first[:-1] + chosen]


def probabilities_by_model(
    reading: Reading, first_ms: int, last_ms: int, vocabulary: Vocabulary, predict: Predict
) -> dict[str, Floats]:
    """Returns each model's `probabilities`, for the impressions of that span that can evaluate a policy."""
    parts: defaultdict[str, list[Floats]] = defaultdict(list)
    for outcomes in reading.outcomes():
        shown = outcomes.impressions
        shown = shown[(shown.time_ms >= first_ms) & (shown.time_ms <= last_ms) & (shown.propensity > 0)]
        if not len(shown):
            continue
        features = int(shown.candidate_sets.features.sizes[shown.candidate_sets.number].sum())
        pieces = min(features // _SCORED_FEATURES + 1, len(shown))
        for rows in np.array_split(np.arange(len(shown)), pieces):
            batch = FeatureBatch.of_rows(shown[rows]).with_positions()
            for name, scores in predict(vocabulary.candidates(batch)).items():
                parts[name].append(probabilities(scores, batch.first, shown.chosen[rows]))
    return {name: np.concatenate(each, axis=1) for name, each in parts.items()}
