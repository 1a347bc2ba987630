"""A batch is a table of columns, with one array for each field. These are the kinds of column and table."""

from collections.abc import Callable, Collection, Iterable, Sequence, Sized
from functools import partial
from typing import Any, Generic, Self, TypeVar

import numpy as np
import numpy.typing as npt
from msgspec import Struct, structs
from xxhash import xxh3_128_digest

Array = npt.NDArray[Any]
Floats = npt.NDArray[np.float64]
Ints = npt.NDArray[np.int64]
Objects = npt.NDArray[np.object_]
Words = npt.NDArray[np.uint64]
Selection = slice | Array
"""Some rows of a table: a slice with no step, their numbers, or a mask."""

Value = TypeVar("Value")


def objects(values: Collection[object]) -> Objects:
    """Returns a column of strings, bytes or dicts. `np.array` would look inside them."""
    return np.fromiter(values, object, len(values))


def lengths(values: Collection[Sized]) -> Ints:
    return np.fromiter(map(len, values.tolist() if isinstance(values, np.ndarray) else values), np.int64, len(values))


def id_hashes(ids: Iterable[str]) -> Ints:
    """Returns 128 bits for each id, as two columns. They are stored, so the hash is part of the format."""
    return np.frombuffer(b"".join(map(xxh3_128_digest, map(str.encode, ids))), "<i8").reshape(-1, 2)


def id_hash(id: str) -> int:
    """Returns the first column of `id_hashes` for one id, with no array.

    >>> id_hash("u7") == id_hashes(["u7"]).item(0)
    True
    """
    return int.from_bytes(xxh3_128_digest(id.encode())[:8], "little", signed=True)


def is_in(keys: Ints, members: Ints) -> Array:
    """Returns what `np.isin` does, without sorting. `members` must be sorted, and must not be empty."""
    return np.asarray(members[np.minimum(np.searchsorted(members, keys), len(members) - 1)] == keys)


def add_in_order(sums: Floats, terms: Floats) -> Floats:
    """Adds rows of terms one after another. `np.sum` adds in pairs, so its rounding depends on the batch size."""
    total: Floats = np.cumsum(np.concatenate([sums[None], terms]), axis=0)[-1].copy()
    return total


def offsets_of(sizes: Array) -> Ints:
    """Returns where each of some consecutive spans starts, and then where the last one stops.

    >>> offsets_of(np.array([2, 0, 3])).tolist()
    [0, 2, 2, 5]
    """
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def as_slice(rows: Selection) -> Selection:
    """Returns the same rows as a slice, if they are numbers that follow one another.

    >>> as_slice(np.array([3, 4, 5])), as_slice(np.array([3, 5, 4]))
    (slice(3, 6, None), array([3, 5, 4]))
    """
    if isinstance(rows, slice) or rows.dtype == bool or not len(rows):
        return rows
    first = int(rows[0])
    if first >= 0 and rows[-1] == first + len(rows) - 1 and (rows[1:] > rows[:-1]).all():
        return slice(first, first + len(rows))
    return rows


class Categories(Struct, Generic[Value]):
    """A column whose rows take few different values. Each value is held once, and a row has its number.

    >>> column = Categories.of(["pop", None, "jazz", "pop"])
    >>> column.values, column.codes.tolist()
    (['pop', 'jazz'], [0, -1, 1, 0])
    >>> column[1:3].values
    ['jazz']
    """

    codes: Array
    """Each row's index in `values`, or -1 for a row that has no value."""
    values: list[Value]
    """Each of them is the value of at least one row."""

    @classmethod
    def of(cls, rows: Sequence[Value | None]) -> Self:
        values = [value for value in dict.fromkeys(rows) if value is not None]
        if not values:
            return cls.absent(len(rows))
        code_of: dict[Value | None, int] = {value: code for code, value in enumerate(values)}
        code_of[None] = -1
        return cls(codes=np.fromiter(map(code_of.__getitem__, rows), np.int32, len(rows)), values=values)

    @classmethod
    def absent(cls, rows: int) -> Self:
        return cls(codes=np.full(rows, -1, np.int32), values=[])

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        code_of: dict[Value, int] = {}
        codes = []
        for part in parts:
            new_codes = [code_of.setdefault(value, len(code_of)) for value in part.values]
            codes.append(np.array([*new_codes, -1], np.int32)[part.codes])
        return cls(codes=np.concatenate(codes), values=list(code_of))

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Selection) -> Self:
        codes = self.codes[rows]
        if not self.values:
            return type(self)(codes=codes, values=[])
        used = np.flatnonzero(np.bincount(codes + 1)[1:])
        if len(used) == len(self.values):
            return type(self)(codes=codes, values=self.values)
        new_codes = np.full(len(self.values) + 1, -1, np.int32)
        new_codes[used] = np.arange(len(used))
        return type(self)(codes=new_codes[codes], values=[self.values[code] for code in used.tolist()])

    def mapped(self, function: Callable[[Value], object], absent: object, dtype: npt.DTypeLike = object) -> Array:
        """Returns `function` of each row's value, or `absent`. It is called once for each different value."""
        results = np.fromiter([*map(function, self.values), absent], dtype, len(self.values) + 1)
        return np.asarray(results[self.codes])


class Columns(Struct, omit_defaults=True):
    """A table whose fields are columns of one length.

    A column is an array, a class that can be indexed and has `concat` as this one does, or a dict of `Categories`.
    One that few tables need may be None, which stands for zeros, or for what its class's `absent` gives.
    """

    def __len__(self) -> int:
        return len(getattr(self, self.__struct_fields__[0]))

    def __getitem__(self, rows: Selection) -> Self:
        return type(self)(**{name: taken(column, rows) for name, column in structs.asdict(self).items()})

    @classmethod
    def concat(cls, tables: Sequence[Self]) -> Self:
        if len(tables) == 1:
            return tables[0]
        sizes = [len(table) for table in tables]
        columns = {name: [getattr(table, name) for table in tables] for name in cls.__struct_fields__}
        return cls(**{name: concatenated(parts, sizes) for name, parts in columns.items()})


def taken(column: Any, rows: Selection) -> Any:
    """Returns some rows of a column, or of each column of a dict."""
    if isinstance(column, dict):
        return {name: each[rows] for name, each in column.items()}
    return None if column is None else column[rows]


def concatenated(parts: list[Any], sizes: list[int]) -> Any:
    """Returns one column of the same column of several tables, which have so many rows."""
    if any(part is None for part in parts):
        given = next((part for part in parts if part is not None), None)
        if given is None:
            return None
        absent = partial(np.zeros, dtype=given.dtype) if isinstance(given, np.ndarray) else given.absent
        parts = [absent(size) if part is None else part for part, size in zip(parts, sizes, strict=True)]
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    if not isinstance(parts[0], dict):
        return parts[0].concat(parts)
    # Batches from before and after a change of the settings have different columns.
    columns = {}
    for name in sorted({name for part in parts for name in part}):
        pieces = [part.get(name) or Categories.absent(size) for part, size in zip(parts, sizes, strict=True)]
        columns[name] = Categories.concat(pieces)
    return columns
