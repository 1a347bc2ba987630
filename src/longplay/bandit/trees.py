"""XGBoost as a policy's model: it keeps recent examples, and is fitted to them afresh for each snapshot."""

from typing import Any

import numpy as np

from longplay.bandit.features import FeatureBatch
from longplay.bandit.scorers import TreeScorer, tree_columns, tree_matrix
from longplay.schemas.columns import Array, Floats

_RING = 2**21
"""How many features the sample holds in all."""
_NEW_EXAMPLE = -1


class BoostedTrees:
    def __init__(
        self, max_examples: int = 50_000, rounds: int = 50, max_depth: int = 6, learning_rate: float = 0.2
    ) -> None:
        limits = (max_examples, _RING), (rounds, 10_000), (max_depth, 30)
        if not (
            all(isinstance(count, int) and 1 <= count <= most for count, most in limits) and 0 < learning_rate <= 1
        ):
            raise ValueError(
                f"max_examples must be from 1 to {_RING}, rounds from 1 to 10000, max_depth from 1 to 30, and"
                " learning_rate above 0 and at most 1"
            )
        self._max_examples, self._rounds = max_examples, rounds
        self._params: dict[str, Any] = {"max_depth": max_depth, "eta": learning_rate, "objective": "reg:logistic"}
        # (column, value) pairs, where each example starts with (_NEW_EXAMPLE, its reward). The last row says where the
        # next goes. In a ring, a checkpoint writes only what is new.
        self._ring = np.zeros((_RING + 1, 2), np.float32)

    def learn(self, shown: FeatureBatch, rewards: Floats) -> None:
        columns, values, starts = tree_columns(shown)
        heads = np.column_stack([np.full(len(rewards), _NEW_EXAMPLE), rewards])
        rows = np.insert(np.column_stack([columns, values]), starts[:-1], heads, axis=0)
        places = (int(self._ring[-1, 0]) + np.arange(len(rows))) % _RING
        self._ring[places[-_RING:]], self._ring[-1, 0] = rows[-_RING:], (places[-1] + 1) % _RING

    def freeze(self) -> TreeScorer:
        import xgboost

        rows = np.roll(self._ring[:-1], -int(self._ring[-1, 0]), axis=0)
        heads = np.flatnonzero(rows[:, 0] == _NEW_EXAMPLE)[-self._max_examples :]
        entries = np.delete(rows, heads, axis=0)[heads[0] :]
        starts = np.append(heads - heads[0] - np.arange(len(heads)), len(entries))
        known, counts = np.unique(entries[:, 0].astype(np.int64), return_counts=True)
        known = np.sort(known[np.argsort(-counts, kind="stable")[:2000]])  # a tree's cost grows with its columns
        matrix = tree_matrix(entries[:, 0].astype(np.int64), entries[:, 1].astype(float), starts, known)
        mean = float(np.clip(rows[heads, 1].mean(), 1e-4, 1 - 1e-4))
        params = self._params | {"nthread": 1, "seed": 0, "base_score": mean}
        booster = xgboost.train(params, xgboost.DMatrix(matrix, rows[heads, 1], nthread=1), self._rounds)
        return TreeScorer(np.frombuffer(booster.save_raw(), np.uint8), known)

    def save(self) -> Array:
        return self._ring

    def load(self, saved: Array) -> None:
        self._ring = saved
