"""Batches as columns: one array for each field."""

from collections.abc import Collection, Iterable, Sequence, Sized
from typing import Any, ClassVar, Self

import numpy as np
import numpy.typing as npt
from msgspec import Struct, structs
from xxhash import xxh3_128_digest

Array = npt.NDArray[Any]
Floats = npt.NDArray[np.float64]
Ints = npt.NDArray[np.int64]
Objects = npt.NDArray[np.object_]


def objects(values: Collection[object]) -> Objects:
    """A column of strings, bytes or dicts. `np.array` would look inside them."""
    return np.fromiter(values, object, len(values))


def lengths(values: Collection[Sized]) -> Ints:
    return np.fromiter(map(len, values.tolist() if isinstance(values, np.ndarray) else values), np.int64, len(values))


def id_hashes(ids: Iterable[str]) -> Ints:
    """128 bits for each id, as two columns. They are stored, so the hash is part of the format."""
    return np.frombuffer(b"".join(map(xxh3_128_digest, map(str.encode, ids))), "<i8").reshape(-1, 2)


def is_in(keys: Ints, members: Ints) -> Array:
    """`np.isin` for sorted `members`, of which there is at least one. It sorts nothing."""
    return np.asarray(members[np.minimum(np.searchsorted(members, keys), len(members) - 1)] == keys)


def add_in_order(sums: Floats, terms: Floats) -> Floats:
    """Add rows of terms one after another. `np.sum` adds in pairs, so its rounding depends on the batch size."""
    total: Floats = np.cumsum(np.concatenate([sums[None], terms]), axis=0)[-1].copy()
    return total


class Columns(Struct):
    """A table whose fields are arrays of one length."""

    types: ClassVar[str]
    """numpy's letter for each column. Only `of` needs it."""

    @classmethod
    def of(cls, rows: Sequence[tuple[Any, ...]]) -> Self:
        values = zip(*rows, strict=True) if rows else [()] * len(cls.types)
        return cls(*(objects(c) if t == "O" else np.array(c, t) for t, c in zip(cls.types, values, strict=True)))

    def __len__(self) -> int:
        return len(getattr(self, self.__struct_fields__[0]))

    def __getitem__(self, rows: slice | Array) -> Self:
        return type(self)(*(column[rows] for column in structs.astuple(self)))

    @classmethod
    def concat(cls, tables: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*map(structs.astuple, tables), strict=True)))
