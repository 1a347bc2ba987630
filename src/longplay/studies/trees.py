"""This module trains XGBoost, with the same settings for every reward."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import polars
import xgboost

from longplay.bandit.withholding import POSITION
from longplay.features.offers import Offers
from longplay.schemas.columns import Floats
from longplay.studies.matrix import Vocabulary
from longplay.studies.scoring import Rankers

_ROUNDS = 100
_MOST_AT_ONCE = 4
"""The most models that train at once. Each holds a copy of the matrix."""
_PARAMS = {"objective": "reg:logistic", "eta": 0.1, "max_depth": 6, "min_child_weight": 10, "seed": 0}


class Trees:
    """The trees are one trained model."""

    def __init__(self, booster: xgboost.Booster) -> None:
        self._booster = booster

    def predict(self, matrix: Any) -> Floats:
        return np.asarray(self._booster.inplace_predict(matrix), float)

    def importance(self, names: Sequence[str]) -> dict[str, float]:
        """Returns each feature's share of the gain of all splits, the largest first. `names` are the columns'."""
        gains: dict[str, float] = defaultdict(float)
        for column, gain in self._booster.get_score(importance_type="total_gain").items():
            gains[names[int(column.removeprefix("f"))]] += float(np.sum(gain))
        gains.pop(POSITION, None)  # it is held fixed, and so ranks nothing
        total = sum(gains.values())
        return {name: gains[name] / total for name in sorted(gains, key=lambda name: -gains[name])}


def train(matrix: Any, rewards: Sequence[Floats]) -> Iterator[Trees]:
    """Yields a trained model of each reward.

    Each trains and predicts on one thread. XGBoost's own threads spin while they wait for each other, which on a busy
    machine takes many times the work's CPU time. The size of polars' pool respects a container's CPU limit.
    """
    stop = _Stop()

    def trained(reward: Floats) -> Trees:
        data = xgboost.DMatrix(matrix, reward, nthread=1)
        start = float(np.clip(reward.mean(), 1e-6, 1 - 1e-6))
        return Trees(xgboost.train(_PARAMS | {"base_score": start, "nthread": 1}, data, _ROUNDS, callbacks=[stop]))

    with ThreadPoolExecutor(min(polars.thread_pool_size(), _MOST_AT_ONCE)) as pool:
        try:
            yield from pool.map(trained, rewards)
        finally:
            stop.asked = True


class _Stop(xgboost.callback.TrainingCallback):
    """This callback ends training when asked, so that Ctrl-C waits for a round, and not for whole models."""

    asked = False

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        return self.asked


def tree_rankers(trees: Mapping[str, Trees], vocabulary: Vocabulary) -> Rankers:
    def scores(offers: Offers) -> dict[str, Floats]:
        matrix = vocabulary.candidates(offers.batch)
        return {name: each.predict(matrix) for name, each in trees.items()}

    return scores
