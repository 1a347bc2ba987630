"""This module scores candidates by the policies as they would be served, by logged scores and by popularity."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from longplay.bandit.reward_model import Predictions, named_errors
from longplay.bandit.snapshot import Blend, Snapshot
from longplay.features.batch import FeatureBatch
from longplay.features.offers import Offers
from longplay.schemas.columns import Floats
from longplay.schemas.study import POPULARITY, SCORE
from longplay.studies.design import ITEM_COUNTS, Design
from longplay.studies.sample import Sample
from longplay.studies.service_run import ServiceRun

MAX_SCORES = 8
_PRIOR_IMPRESSIONS = 20
"""An item's popularity starts with so many impressions at the mean of all items."""


class Weighted(NamedTuple):
    """A declared policy, and the weights that its models are to get."""

    policy: str
    weights: Blend


class ServedRankers:
    """These rankers go by the snapshots that a run has in effect. `policies` and the results are by a ranker's key."""

    def __init__(
        self, design: Design, run: ServiceRun, policies: Mapping[str, Weighted], scores: Sequence[str]
    ) -> None:
        self._design = design
        self._run = run
        self._policies = policies
        self._scores = scores

    def __call__(self, offers: Offers) -> dict[str, Floats]:
        batch = offers.batch
        predictions = Predictions.of_offers(offers, self._run.key)
        found = {}
        for key, (policy, weights) in self._policies.items():
            snapshot = self._run.serving(policy)
            learned = {reward: weight for reward, weight in weights.items() if reward in snapshot.models}
            snapshot = snapshot.with_weights(learned)
            logged = snapshot.acting_rule.scores
            with named_errors(policy, self._design.declared.policies[policy].model):
                found[key] = batch.score(logged) if logged else snapshot.scores(predictions)
        for name in self._scores:
            found[SCORE + name] = batch.score(name)
        found[POPULARITY] = _running_means(self._run.serving(ITEM_COUNTS), batch)
        return found


def score_names(part: Sample) -> list[str]:
    """Returns the names of the scores that the shown items have, the commonest first."""
    scores = part.shown.scores
    counts = np.bincount(scores.name.codes[~np.isnan(scores.value)], minlength=len(scores.name.values))
    by_name = Counter(dict(sorted(zip(scores.name.values, counts.tolist(), strict=True))))
    return [name for name, count in by_name.most_common() if count]


def _running_means(snapshot: Snapshot, batch: FeatureBatch) -> Floats:
    if snapshot.items is None:
        return np.zeros(len(batch.start))
    record = snapshot.items.record(batch)
    return (record.earned + _PRIOR_IMPRESSIONS * snapshot.items.mean) / (record.shown + _PRIOR_IMPRESSIONS)
