"""A column in which each row is a list, laid out as in Arrow: the members of all rows end to end, and offsets."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Self

import numpy as np
from msgspec import Struct

from longplay.kernels.compiling import kernel
from longplay.schemas.columns import Ints, Selection, Words, lengths, offsets_of

WORD_BYTES = 8


class WordLists(Struct):
    """Each row is a list of 64-bit words.

    >>> rows = WordLists(words=np.arange(5, dtype=np.uint64), offsets=np.array([0, 2, 2, 5]))
    >>> rows[np.array([2, 0])].words.tolist()
    [2, 3, 4, 0, 1]
    """

    words: Words
    offsets: Ints
    """Row n has the words from `offsets[n]` up to `offsets[n + 1]`."""

    @classmethod
    def of(cls, rows: Sequence[bytes]) -> Self:
        words = np.frombuffer(bytearray().join(rows), np.uint64)
        return cls(words=words, offsets=offsets_of(lengths(rows) // WORD_BYTES))

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        words = np.concatenate([part.words for part in parts])
        return cls(words=words, offsets=concatenated_offsets([part.offsets for part in parts]))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: Selection) -> Self:
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(len(self))
            offsets = self.offsets[start : max(start, stop) + 1]
            return type(self)(words=self.words[offsets[0] : offsets[-1]], offsets=offsets - offsets[0])
        starts = self.offsets[:-1][rows]
        stops = self.offsets[1:][rows]
        return type(self)(words=spans_of(self.words, starts, stops), offsets=offsets_of(stops - starts))

    @property
    def sizes(self) -> Ints:
        return self.offsets[1:] - self.offsets[:-1]

    def as_bytes(self) -> list[bytes]:
        return [self.words[start:stop].tobytes() for start, stop in pairwise(self.offsets.tolist())]


def concatenated_offsets(parts: Sequence[Ints]) -> Ints:
    return offsets_of(np.concatenate([offsets[1:] - offsets[:-1] for offsets in parts]))


def indexes_in(starts: Ints, stops: Ints) -> Ints:
    """Returns every index from each start up to its stop.

    >>> indexes_in(np.array([7, 0]), np.array([9, 3])).tolist()
    [7, 8, 0, 1, 2]
    """
    sizes = stops - starts
    offsets = offsets_of(sizes)
    return np.repeat(starts - offsets[:-1], sizes) + np.arange(offsets[-1])


def spans_of(words: Words, starts: Ints, stops: Ints) -> Words:
    """Returns `words[indexes_in(starts, stops)]`. Spans that follow one another, as most do, are not copied."""
    if not len(starts):
        return words[:0]
    if (starts[1:] == stops[:-1]).all():
        return words[starts[0] : stops[-1]]
    copied = np.empty((stops - starts).sum(), np.uint64)
    _copy_spans(words, np.ascontiguousarray(starts), np.ascontiguousarray(stops), copied)
    return copied


@kernel
def _copy_spans(words: Words, starts: Ints, stops: Ints, copied: Words) -> None:
    done = 0
    for span in range(len(starts)):
        start = starts[span]
        size = stops[span] - start
        for n in range(size):
            # A signed index would be checked for counting from the end.
            copied[np.uint64(done + n)] = words[np.uint64(start + n)]
        done += size
