"""This module turns hashed features and history into a sparse matrix, and names the feature behind each column."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from scipy import sparse

from longplay.bandit.withholding import ITEM, POSITION, USER_CLUSTER, label
from longplay.features.batch import FeatureBatch
from longplay.features.hashing import hash_position
from longplay.features.names import ID, feature_keys, name_keys
from longplay.schemas.columns import Array, Ints
from longplay.schemas.history import History
from longplay.schemas.impressions import FeatureName
from longplay.schemas.lists import WordLists, indexes_in

MAX_COLUMNS = 2000
_CHUNK_ROWS = 50_000
_ITEM = 1 << 32
"""This is added to the keys of a candidate, since it and the context may each have a feature of one name."""


class Vocabulary:
    """The vocabulary gives a column to each of the commonest features of the training part, and then to its history.

    Each value of a category is a feature. `positions` are those of the whole log, with -1 for none.
    """

    def __init__(self, shown: WordLists, positions: Ints, history: History | None = None) -> None:
        counted = [np.unique(_keys(batch), return_counts=True) for batch in _batches(shown)]
        keys, owners = np.unique(np.concatenate([keys for keys, _ in counted]), return_inverse=True)
        counts = np.bincount(owners, np.concatenate([counts for _, counts in counted]))
        self._keys: Ints = np.sort(keys[np.argsort(-counts, kind="stable")[:MAX_COLUMNS]])
        self._position_keys = feature_keys(WordLists.of([hash_position(slot) for slot in by_use(positions)]).words)
        self._history_names: list[str] = []
        self._user_clusters = np.empty(0, np.int64)
        if history is not None:
            self._history_names = [history.names[column] for column in np.flatnonzero(history.values.any(axis=0))]
            self._user_clusters = np.unique(history.user_cluster[history.user_cluster >= 0])

    def as_logged(self, features: WordLists, history: History | None) -> Any:
        """Returns the matrix to train on. It has each item's own position, so that no item gets the credit for that."""
        parts = []
        for start, batch in zip(range(0, len(features), _CHUNK_ROWS), _batches(features), strict=True):
            own = history[start : start + _CHUNK_ROWS] if history else None
            parts.append(self._with_history(self._matrix(batch, _keys(batch)), own))
        return sparse.vstack(parts, format="csr")

    def candidates(self, batch: FeatureBatch) -> Any:
        """Returns the matrix to score. All rows have one position, or a model would rank slots and not items."""
        batch = batch.with_positions()
        keys = _keys(batch)
        if len(self._position_keys):
            keys[np.isin(keys, self._position_keys)] = self._position_keys[0]
        return self._with_history(self._matrix(batch, keys), batch.history)

    def _with_history(self, matrix: Any, history: History | None) -> Any:
        """Adds the columns of history. No listening is left missing, which takes no memory."""
        if history is None:
            return matrix
        clusters = np.repeat(history.user_cluster, np.diff(history.first))
        dense = history.columns(self._history_names), clusters[:, None] == self._user_clusters
        return sparse.hstack([matrix, *(sparse.csr_matrix(each, dtype=np.float32) for each in dense)], format="csr")

    def _matrix(self, batch: FeatureBatch, keys: Ints) -> Any:
        """Returns a row for each candidate, with its context. An absent feature is missing, which 0 is not."""
        owners = np.repeat(np.arange(len(batch.context)), np.diff(batch.first))
        starts = np.column_stack([batch.context[owners], batch.start]).ravel()
        stops = np.column_stack([batch.start[batch.first[owners]], batch.stop]).ravel()
        entries = indexes_in(starts, stops)
        rows = np.repeat(np.arange(len(starts)) // 2, stops - starts)

        columns, is_known = self._columns(keys)
        known = is_known[entries]
        values = batch.values[entries[known]].astype(np.float32)
        columns = columns[entries[known]]
        return sparse.csr_matrix((values, (rows[known], columns)), (len(owners), len(self._keys)))

    def names(self, shown: WordLists, names: Mapping[int, FeatureName]) -> list[str]:
        """Returns the feature of each column. `shown` are the features that this vocabulary was made from."""
        name_key_of = np.full(len(self._keys), -1)
        for chunk in _chunks(shown):
            columns, is_known = self._columns(_keys(FeatureBatch.of_lists(chunk)))
            name_key_of[columns[is_known]] = name_keys(chunk.words)[is_known]
            if (name_key_of >= 0).all():
                break
        pairs = zip(self._keys.tolist(), name_key_of.tolist(), strict=True)
        hashed = [self._name(key, name_key, names) for key, name_key in pairs]
        return hashed + self._history_names + [USER_CLUSTER] * len(self._user_clusters)

    def _name(self, key: int, name_key: int, names: Mapping[int, FeatureName]) -> str:
        if name_key == ID:
            return ITEM
        if key in self._position_keys:
            return POSITION
        return label(names[name_key], is_item=key >= _ITEM)

    def _columns(self, keys: Ints) -> tuple[Ints, Array]:
        """Returns the column of each key, and whether it has one at all."""
        columns = np.minimum(np.searchsorted(self._keys, keys), len(self._keys) - 1)
        return columns, self._keys[columns] == keys


def by_use(positions: Ints) -> list[int]:
    """Returns the positions that occur. The commonest comes first, and of equals the highest on the page.

    >>> by_use(np.array([-1, -1, -1, 3, 2, 1, 2]))
    [2, 1, 3]
    """
    slots, uses = np.unique(positions[positions >= 0], return_counts=True)
    return list(slots[np.argsort(-uses, kind="stable")].tolist())


def _chunks(features: WordLists) -> Iterator[WordLists]:
    return (features[start : start + _CHUNK_ROWS] for start in range(0, len(features), _CHUNK_ROWS))


def _batches(features: WordLists) -> Iterator[FeatureBatch]:
    return map(FeatureBatch.of_lists, _chunks(features))


def _keys(batch: FeatureBatch) -> Ints:
    """Returns the keys of the batch's features, with `_ITEM` added to those of candidates."""
    edges = np.column_stack([batch.context, batch.start[batch.first[:-1]]]).ravel()
    of_item = np.repeat(np.arange(len(edges)) % 2, np.diff(edges, append=len(batch.keys)))
    keys: Ints = batch.keys + _ITEM * of_item
    return keys
