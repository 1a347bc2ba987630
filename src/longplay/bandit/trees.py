"""XGBoost as a policy's model: it keeps recent examples, and is fitted to them afresh for each snapshot."""

import math
from typing import Any

import numpy as np

from longplay.bandit.scorers import TreeScorer
from longplay.bandit.terms import BASE_WEIGHT
from longplay.bandit.tree_matrix import BASE_SCORE_COLUMN, SparseRows, in_known_columns, tree_columns, tree_matrix
from longplay.features.batch import FeatureBatch
from longplay.schemas.columns import Array, Floats, Ints

_RING = 2**21
"""The ring buffer of recent examples holds so many features in all."""

# The two fields of an entry in the ring.
_COLUMN = 0
_VALUE = 1
_NEW_EXAMPLE = -1
_HOURS_PASS = -2

# A tree's cost grows with its columns, so both the features and their pairs are limited.
_MAX_COLUMNS = 2000
_MAX_PAIRS = 100

_HIDDEN_SHARE = 0.1
_CACHED_NODES = 64
"""This covers a tree of the default depth. A node's histogram takes up to 8 MB, and XGBoost would keep 65,536."""


class BoostedTrees:
    """Gradient-boosted trees on the latest `max_examples` impressions. `learn` only stores, and `freeze` fits.

    An impression's weight halves in `half_life_days`, so that the trees follow a change however light the traffic is.
    """

    def __init__(
        self,
        max_examples: int = 50_000,
        rounds: int = 50,
        max_depth: int = 6,
        learning_rate: float = 0.2,
        half_life_days: float = 2.0,
    ) -> None:
        limits = (max_examples, _RING), (rounds, 10_000), (max_depth, 30)
        are_counts_valid = all(isinstance(count, int) and 1 <= count <= most for count, most in limits)
        if not (are_counts_valid and 0 < learning_rate <= 1):
            raise ValueError(
                f"max_examples must be from 1 to {_RING}, rounds from 1 to 10000, max_depth from 1 to 30, and"
                " learning_rate above 0 and at most 1"
            )
        if not half_life_days > 0:
            raise ValueError("half_life_days must be above 0")
        self._half_life_hours = 24 * half_life_days
        self._max_examples = max_examples
        self._rounds = rounds
        self._params: dict[str, Any] = {"max_depth": max_depth, "eta": learning_rate, "objective": "reg:logistic"}
        # The ring holds (column, value) pairs, where each example starts with (_NEW_EXAMPLE, its reward). Between
        # two may stand (_HOURS_PASS, how many). The last row says where the next goes.
        # In a ring, a checkpoint writes only what is new.
        self._ring = np.zeros((_RING + 1, 2), np.float32)

    def learn(self, shown: FeatureBatch, rewards: Floats) -> None:
        features = tree_columns(shown)
        heads = np.column_stack([np.full(len(rewards), _NEW_EXAMPLE), rewards])
        example_starts = features.starts[:-1:2]  # an example has two rows: its context and its shown candidate
        rows = np.insert(np.column_stack([features.columns, features.values]), example_starts, heads, axis=0)
        self._append(rows)

    def age(self, hours: int) -> None:
        self._append(np.array([[_HOURS_PASS, hours]]))

    def _append(self, rows: Floats) -> None:
        places = (int(self._ring[-1, 0]) + np.arange(len(rows))) % _RING
        self._ring[places[-_RING:]] = rows[-_RING:]
        self._ring[-1, 0] = (places[-1] + 1) % _RING

    def freeze(self) -> TreeScorer:
        import xgboost

        examples, rewards, age_hours = self._recent_examples()
        known, counts = np.unique(examples.columns, return_counts=True)
        known = np.sort(known[np.argsort(-counts, kind="stable")[:_MAX_COLUMNS]])
        rows = in_known_columns(examples._replace(columns=_with_hidden_ids(examples.columns, examples.starts)), known)
        pairs = _interactions(tree_matrix(rows, len(known)).sorted_indices(), known % 2 == 1, rewards)
        params = self._params | {
            "nthread": 1,
            "seed": 0,
            "base_score": float(np.clip(rewards.mean(), 1e-4, 1 - 1e-4)),
            "max_cached_hist_node": _CACHED_NODES,
        }
        weights = 0.5 ** (age_hours / self._half_life_hours)
        data = xgboost.DMatrix(
            tree_matrix(rows, len(known), pairs).sorted_indices(), rewards, weight=weights, nthread=1
        )
        base_scores = tree_matrix(in_known_columns(examples, np.array([BASE_SCORE_COLUMN])), 1).toarray()[:, 0]
        margin = None
        if base_scores.any():
            margin = math.log(params["base_score"] / (1 - params["base_score"]))
            data.set_base_margin(margin + BASE_WEIGHT * base_scores)
        booster = xgboost.train(params, data, self._rounds)
        stored = np.frombuffer(booster.save_raw(), np.uint8)
        return TreeScorer(booster=stored, columns=known, pairs=pairs, margin=margin)

    def _recent_examples(self) -> tuple[SparseRows, Floats, Floats]:
        """Returns the features of the latest examples in the ring, with a row for each, their rewards and ages."""
        rows = np.roll(self._ring[:-1], -int(self._ring[-1, 0]), axis=0)
        is_pause = rows[:, _COLUMN] == _HOURS_PASS
        hours = np.cumsum(rows[:, _VALUE] * is_pause, dtype=float)[~is_pause]
        rows = rows[~is_pause]
        heads = np.flatnonzero(rows[:, _COLUMN] == _NEW_EXAMPLE)[-self._max_examples :]
        entries = np.delete(rows, heads, axis=0)[heads[0] :]
        examples = SparseRows(
            columns=entries[:, _COLUMN].astype(np.int64),
            values=entries[:, _VALUE].copy(),
            starts=np.append(heads - heads[0] - np.arange(len(heads)), len(entries)),
        )
        return examples, rows[heads, _VALUE].astype(float), hours[-1] - hours[heads]

    def save(self) -> Array:
        return self._ring

    def load(self, saved: Array) -> None:
        self._ring = saved


def _with_hidden_ids(columns: Ints, starts: Ints) -> Ints:
    """Returns the columns with the item's id hidden in some examples, so that trees learn what a new item is worth.

    Otherwise they know one item as "none of the others", and every new item gets that one's score.
    """
    of_items = np.flatnonzero(columns % 2)
    ids = of_items[np.searchsorted(of_items, starts[:-1])]
    is_hidden = np.random.default_rng(0).random(len(ids)) < _HIDDEN_SHARE
    columns = columns.copy()
    columns[ids[is_hidden]] = -1
    return columns


def _interactions(matrix: Any, of_item: Array, rewards: Floats) -> Ints:
    """Returns the pairs of a context's and an item's category that earn most unlike what each does alone, as two rows.

    A tree takes the best single split, so it misses an effect that neither side shows alone (calm by night, loud by
    day), and spends its depth on noise. With a column of its own, such a pair is one split.
    """
    is_category = np.bincount(matrix.indices, matrix.data != 1, matrix.shape[1]) == 0
    context_columns = np.flatnonzero(is_category & ~of_item)
    item_columns = np.flatnonzero(is_category & of_item)
    context = matrix[:, context_columns].T.astype(float)
    item = matrix[:, item_columns].T.astype(float)
    rewards = rewards - rewards.mean()
    by_context = context @ rewards / np.maximum(context.getnnz(axis=1), 1)
    by_item = item @ rewards / np.maximum(item.getnnz(axis=1), 1)
    together = (context @ item.T).toarray()
    earned = (context.multiply(rewards) @ item.T).toarray()
    surprise = (earned - together * np.add.outer(by_context, by_item)) ** 2 / (together + 1)
    # This threshold is seldom reached by chance among so many pairs.
    significant = np.flatnonzero(surprise > 2 * np.log(surprise.size + 1) * rewards.var())
    best = significant[np.argsort(-surprise.flat[significant], kind="stable")[:_MAX_PAIRS]]
    best_contexts, best_items = np.unravel_index(best, surprise.shape)
    return np.array([context_columns[best_contexts], item_columns[best_items]], np.int64)
