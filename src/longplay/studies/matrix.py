"""Hashed features as the columns of a sparse matrix, and the name of the feature behind each column."""

import json
import struct
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct
from scipy import sparse

from longplay.features.hashing import FeatureBatch, hash_candidate, hash_features, hash_position
from longplay.features.vectors import hash_dot_product
from longplay.files import Log
from longplay.schemas.columns import Ints, Objects
from longplay.schemas.events import is_vector
from longplay.schemas.records import Form

MAX_COLUMNS = 2000
POSITION = "position"
_CHUNK_ROWS = 50_000
_ITEM = 1 << 32
"""Added to the keys of a candidate, since it and the context may each have a feature of one name."""


class Vocabulary:
    """The commonest features of the training part. Each value of a category is one."""

    def __init__(self, shown: Objects, positions: Ints) -> None:
        """`positions` are those of the whole log, with -1 for none."""
        counted = [np.unique(_keys(batch), return_counts=True) for batch in _batches(shown)]
        keys, owners = np.unique(np.concatenate([keys for keys, _ in counted]), return_inverse=True)
        counts = np.bincount(owners, np.concatenate([counts for _, counts in counted]))
        self._keys: Ints = np.sort(keys[np.argsort(-counts, kind="stable")[:MAX_COLUMNS]])
        slots, uses = np.unique(positions[positions >= 0], return_counts=True)
        # The commonest comes first, and of equals the highest on the page.
        by_use = slots[np.argsort(-uses, kind="stable")].tolist()
        self._position_keys = np.frombuffer(b"".join(map(hash_position, by_use)), np.uint32)[::2].astype(np.int64)

    def as_logged(self, features: Objects) -> Any:
        """The matrix to train on. It has each item's own position, so that no item gets the credit for that."""
        return sparse.vstack([self._matrix(batch, _keys(batch)) for batch in _batches(features)], format="csr")

    def shown(self, features: Objects) -> Any:
        return sparse.vstack([self.candidates(batch) for batch in _batches(features)], format="csr")

    def candidates(self, batch: FeatureBatch) -> Any:
        """The matrix to score. All rows have one position, or a model would rank the slots and not the items."""
        keys = _keys(batch)
        if len(self._position_keys):
            keys[np.isin(keys, self._position_keys)] = self._position_keys[0]
        return self._matrix(batch, keys)

    def _matrix(self, batch: FeatureBatch, keys: Ints) -> Any:
        """A row for each candidate, with its impression's context. An absent feature is missing, which 0 is not."""
        owners = np.repeat(np.arange(len(batch.context)), np.diff(batch.first))
        starts = np.column_stack([batch.context[owners], batch.start]).ravel()
        sizes = np.column_stack([batch.start[batch.first[owners]], batch.stop]).ravel() - starts
        entries = np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())
        rows = np.repeat(np.arange(len(sizes)) // 2, sizes)

        columns = np.minimum(np.searchsorted(self._keys, keys), len(self._keys) - 1)
        known = (self._keys[columns] == keys)[entries]
        values = batch.values[entries[known]].astype(np.float32)
        columns = columns[entries[known]]
        return sparse.csr_matrix((values, (rows[known], columns)), (len(owners), len(self._keys)))

    def names(self, log: Log) -> list[str]:
        """The feature of each column. A hash does not say, so the log is read until each has come up."""
        wanted = set(self._keys.tolist())
        found: dict[int, str] = {}
        for _, records, _ in log.batches():
            for form, value in records:
                for key, name in _named_keys(value) if form is Form.IMPRESSION and value else ():
                    if key in wanted:
                        found.setdefault(key, name)
            if len(found) == len(wanted):
                break
        return [found.get(key, "(unnamed)") for key in self._keys.tolist()]


def _batches(features: Objects) -> Iterator[FeatureBatch]:
    return (FeatureBatch.of(features[start : start + _CHUNK_ROWS]) for start in range(0, len(features), _CHUNK_ROWS))


def _keys(batch: FeatureBatch) -> Ints:
    edges = np.column_stack([batch.context, batch.start[batch.first[:-1]]]).ravel()
    of_item = np.repeat(np.arange(len(edges)) % 2, np.diff(edges, append=len(batch.keys)))
    keys: Ints = batch.keys + _ITEM * of_item
    return keys


class _NamedCandidate(Struct):
    id: str | int
    features: dict[str, Any] | None = None


class _ImpressionFeatures(Struct):
    item: str | int
    position: int | None = None
    context: dict[str, Any] | None = None
    candidates: list[_NamedCandidate] | None = None


def _named_keys(value: bytes) -> list[tuple[int, str]]:
    try:
        event = msgspec.convert(json.loads(value), _ImpressionFeatures)  # the standard decoder, since it reads NaN
        item = str(event.item)
        shown = next((each.features for each in event.candidates or () if str(each.id) == item), None)
        parts = [(_ITEM, "item", hash_candidate(item, {}))]
        if event.position is not None:
            parts.append((0, POSITION, hash_position(event.position)))
        for side, prefix, features in (0, "context", event.context), (_ITEM, "item", shown):
            parts += [
                (side, f"{prefix}.{name}", hash_features({name: each})) for name, each in (features or {}).items()
            ]
        for name, vector in (shown or {}).items():
            if is_vector(vector) and is_vector((event.context or {}).get(name)):
                parts.append((_ITEM, f"context.{name} · item.{name}", hash_dot_product(name)))
    except (ValueError, TypeError, OverflowError, RecursionError, struct.error):
        return []  # a dead letter, which the join has counted
    return [(side + key, name) for side, name, packed in parts for key, _ in struct.iter_unpack("<If", packed)]
