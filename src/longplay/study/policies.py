"""The two policies that each model is evaluated as, and their probabilities of the logged items."""

import numpy as np

from longplay.bandit.choices import Choices
from longplay.features.hashing import FeatureBatch
from longplay.schemas.columns import Floats, Ints
from longplay.study.matrix import Vocabulary
from longplay.study.sample import Reading
from longplay.study.trees import Trees

_SCORED_BYTES = 8 * 2**20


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
    reading: Reading, from_ms: int, vocabulary: Vocabulary, trees: dict[str, Trees]
) -> dict[str, Floats]:
    """Returns each model's `probabilities`, for the impressions from `from_ms` on that can evaluate a policy."""
    parts: dict[str, list[Floats]] = {name: [] for name in trees}
    for outcomes in reading.outcomes():
        shown = outcomes.impressions
        shown = shown[(shown.time_ms >= from_ms) & (shown.propensity > 0)]
        pieces = min(sum(map(len, shown.features)) // _SCORED_BYTES + 1, len(shown))
        for rows in np.array_split(np.arange(len(shown)), pieces) if pieces else ():
            batch = FeatureBatch.of(shown.features[rows])
            matrix = vocabulary.candidates(batch)
            for name, each in trees.items():
                parts[name].append(probabilities(each.predict(matrix), batch.first, shown.chosen[rows]))
    return {name: np.concatenate(each, axis=1) for name, each in parts.items()}
