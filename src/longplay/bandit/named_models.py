"""River's estimators and bandits on named features.

Snapshots and checkpoints hold pickles of these classes, so their names are part of the stored format.
"""

import logging
import math
import random
from typing import Any

from river import bandit, base, preprocessing, proba
from xxhash import xxh3_64_intdigest

from longplay.bandit.river_steps import OnNumbers, adapted, one_hot
from longplay.bandit.scorers import predict_reward
from longplay.features.named import NamedImpression, NamedRow

log = logging.getLogger(__name__)

MAX_NAMES = 50_000
_SHARED_NAMES = 1024
_LARGEST_WEIGHT = 1e100


class KnownNames:
    """A river model keeps something for each name and category. Those past the limit share a few, by their hash."""

    def __init__(self) -> None:
        self._known: set[str] = set()

    def __call__(self, row: NamedRow, learn: bool = False) -> NamedRow:
        bounded = {}
        for name, value in row.items():
            word = f"{name}={value}" if isinstance(value, str) else name
            if word in self._known or len(self._known) < MAX_NAMES:
                bounded[name] = value
                if learn:
                    self._add(word)
            else:
                shared = f"#{xxh3_64_intdigest(word.encode()) % _SHARED_NAMES}"
                bounded |= {name: shared} if name == "item" else {shared: 1.0 if isinstance(value, str) else value}
        return bounded

    def _add(self, word: str) -> None:
        self._known.add(word)
        if len(self._known) == MAX_NAMES:
            log.warning("A river model knows %d features. New ones now share %d weights.", MAX_NAMES, _SHARED_NAMES)


class NamedEstimator:
    def __init__(self, estimator: Any) -> None:
        self._pipeline, self._known_names, self._random = adapted(estimator), KnownNames(), random.Random(0)

    def learn(self, shown: NamedImpression, reward: float) -> None:
        row = self._known_names(shown.shared() | shown.own(shown.candidates[shown.chosen]), learn=True)
        classifies = isinstance(self._pipeline, base.Classifier)
        self._pipeline.learn_one(row, self._random.random() < reward if classifies else reward)

    def score(self, asked: NamedImpression) -> list[float]:
        shared = asked.shared()
        return [
            predict_reward(self._pipeline, self._known_names(shared | asked.own(each))) for each in asked.candidates
        ]


class NamedBandit:
    """Its arms are the items. Its pick scores 1, and the other candidates 0."""

    def __init__(self, policy: Any) -> None:
        if isinstance(policy, bandit.ThompsonSampling) and not isinstance(policy.reward_obj, proba.base.Distribution):
            policy = policy.clone({"reward_obj": proba.Beta()})  # its default cannot be sampled from
        self._policy, self._known_names, self._random = policy, KnownNames(), random.Random(0)
        self._scaler = OnNumbers(preprocessing.StandardScaler())

    def learn(self, shown: NamedImpression, reward: float) -> None:
        policy = self._policy
        if isinstance(policy, bandit.BayesUCB) or isinstance(policy.reward_obj, proba.Beta):
            reward = self._random.random() < reward  # a Beta would count any reward above 0 as a whole success
        arm = self._arm(shown.candidates[shown.chosen].id, learn=True)
        if isinstance(policy, bandit.Exp3):
            self._learn_exp3(shown, arm, reward)
        else:
            policy.update(arm, *self._context(shown, learn=True), reward)

    def score(self, asked: NamedImpression) -> list[float]:
        arms = [self._arm(each.id) for each in asked.candidates]
        pick = self._policy.pull(arms, *self._context(asked))
        return [float(arm == pick) for arm in arms]

    def _arm(self, id: str | int, learn: bool = False) -> str:
        return str(self._known_names({"item": id}, learn)["item"])

    def _context(self, impression: NamedImpression, learn: bool = False) -> list[NamedRow]:
        """The argument that only a contextual policy takes. River's has no intercept, so it gets a constant."""
        if not isinstance(self._policy, bandit.base.ContextualPolicy):
            return []
        row = self._known_names(impression.shared(), learn)
        if learn:
            self._scaler.learn_one(row)
        return [{"constant": 1.0} | one_hot(self._scaler.transform_one(row))]

    def _learn_exp3(self, shown: NamedImpression, arm: str, reward: float) -> None:
        """River divides by the probability at its own last pull, and lets its weights overflow."""
        policy, count = self._policy, len(shown.candidates)
        weights = policy._weights
        for each in shown.candidates:
            weights.setdefault(self._arm(each.id, learn=True), 1.0)
        policy._probabilities = {arm: max(shown.propensity or 1 / count, policy.gamma / count)}
        policy.update(arm, reward)
        if weights[arm] > _LARGEST_WEIGHT:
            shrink = math.sqrt(_LARGEST_WEIGHT)
            weights.update({other: max(weight / shrink, 1 / _LARGEST_WEIGHT) for other, weight in weights.items()})
