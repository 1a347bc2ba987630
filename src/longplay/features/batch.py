"""Unpacks hashed features into the arrays of keys and values that models read."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from longplay.features.hashing import position_keys
from longplay.features.scan import CANDIDATE, MAGNITUDE
from longplay.kernels.compiling import eight_bytes, kernel
from longplay.schemas.columns import Array, Floats, Ints, Objects, lengths, offsets_of
from longplay.schemas.history import History
from longplay.schemas.impressions import Impressions, ScoreLists
from longplay.schemas.lists import WORD_BYTES, WordLists, indexes_in
from longplay.schemas.packed import Examples

_ALL = slice(None)
Keys = npt.NDArray[np.uint32]
Singles = npt.NDArray[np.float32]


class FeatureBatch(NamedTuple):
    """The features of some impressions, as arrays for the kernels."""

    keys: Keys
    values: Floats
    context: Ints
    """Where each impression's context starts. It stops where its first candidate starts."""
    first: Ints
    """The number of each impression's first candidate, and at the end the number of candidates."""
    start: Ints
    """Where each candidate's features start."""
    stop: Ints
    position: Ints | None = None
    """Each impression's slot, or -1. It is not among the keys."""
    history: History | None = None
    scores: ScoreLists | None = None
    """The scores that came with each impression's candidates."""
    time_ms: Ints | None = None
    terms: Singles | None = None
    """Each candidate's uncrossed inputs. They are filled in for one model: see `bandit.terms`."""

    @classmethod
    def of(cls, impressions: Sequence[bytes] | Objects) -> "FeatureBatch":
        return cls._unpacked(np.frombuffer(bytearray().join(impressions), np.uint8), lengths(impressions))

    @classmethod
    def of_lists(cls, features: WordLists) -> "FeatureBatch":
        words = np.require(features.words, requirements=["C_CONTIGUOUS", "WRITEABLE"])  # numba has one type for those
        return cls._unpacked(words.view(np.uint8), features.sizes * WORD_BYTES)

    @classmethod
    def of_rows(cls, rows: Impressions | Examples) -> "FeatureBatch":
        """Gives each row its whole set. For a card that is its whole shelf: see `Offers`."""
        sets = rows.candidate_sets
        return cls.of_lists(sets.features[sets.number])._replace(
            position=rows.position,
            history=sets.history_by_impression(),
            scores=sets.scores_by_impression(),
            time_ms=rows.time_ms,
        )

    @classmethod
    def _unpacked(cls, data: Array, sizes: Ints) -> "FeatureBatch":
        size = len(data) // WORD_BYTES
        keys = np.empty(size, np.uint32)
        values = np.empty(size)
        context = np.empty(len(sizes), np.int64)
        first = np.empty(len(sizes) + 1, np.int64)
        start = np.empty(size + 1, np.int64)
        stop = np.empty(size + 1, np.int64)
        count = unpack_into(data, sizes, keys, values, context, first, start, stop)
        return cls(keys=keys, values=values, context=context, first=first, start=start[:count], stop=stop[:count])

    def only(self, chosen: Ints, rows: Ints | slice = _ALL) -> "FeatureBatch":
        """Returns the impressions in `rows`, each with its chosen candidate alone."""
        first = self.first[:-1][rows]
        # Each impression gives two spans: its context, and its chosen candidate.
        starts = np.column_stack([self.context[rows], self.start[first + chosen]]).ravel()
        stops = np.column_stack([self.start[first], self.stop[first + chosen]]).ravel()
        kept = indexes_in(starts, stops)
        offsets = offsets_of(stops - starts)
        return FeatureBatch(
            keys=self.keys[kept],
            values=self.values[kept],
            context=offsets[:-1:2].copy(),
            first=np.arange(len(chosen) + 1),
            start=offsets[1::2].copy(),
            stop=offsets[2::2].copy(),
            position=None if self.position is None else self.position[rows],
            history=None if self.history is None else self.history.only(chosen, rows),
            scores=None if self.scores is None else self.scores[rows].only(chosen),
            time_ms=None if self.time_ms is None else self.time_ms[rows],
        )

    def score(self, name: str) -> Floats:
        """Returns each candidate's score of that name, or NaN."""
        if self.scores is None:
            return np.full(len(self.start), np.nan)
        return self.scores.by_candidate(name, self.first)

    def with_positions(self) -> "FeatureBatch":
        """Returns the batch with each position as a category of its context."""
        return self if self.position is None else self.with_category(position_keys(self.position))

    def with_category(self, added: Keys) -> "FeatureBatch":
        """Returns the batch with one more category at the start of each context. A key of 0 adds none."""
        is_added = added != 0
        if not is_added.any():
            return self
        moved = offsets_of(is_added)
        keys = np.empty(len(self.keys) + moved[-1], np.uint32)
        values = np.empty(len(keys))
        _insert(self.keys, self.values, self.context, added, keys, values)
        by_candidate = moved[1:].repeat(np.diff(self.first))
        return self._replace(
            keys=keys,
            values=values,
            context=self.context + moved[:-1],
            start=self.start + by_candidate,
            stop=self.stop + by_candidate,
        )


@kernel
def _insert(keys: Keys, values: Floats, context: Ints, added: Keys, new_keys: Keys, new_values: Floats) -> None:
    moved = 0
    for impression in range(len(context)):
        if added[impression]:
            new_keys[context[impression] + moved] = added[impression]
            new_values[context[impression] + moved] = 1.0
            moved += 1
        stop = context[impression + 1] if impression + 1 < len(context) else len(keys)
        for n in range(context[impression], stop):
            new_keys[np.uint64(n + moved)] = keys[np.uint64(n)]
            new_values[np.uint64(n + moved)] = values[np.uint64(n)]


@kernel
def unpack_into(
    data: bytes | Array,
    sizes: Ints,
    keys: Keys,
    values: Floats,
    context: Ints,
    first: Ints,
    start: Ints,
    stop: Ints,
) -> int:
    """Fills the fields of a `FeatureBatch`. `sizes` are each impression's bytes. Returns the number of candidates."""
    for n in range(len(keys)):
        word = eight_bytes(data, WORD_BYTES * n)
        number = np.uint32(word >> np.uint64(32)).view(np.float32)
        keys[n] = word
        values[n] = number if word & np.uint64(MAGNITUDE) else np.float32(1)
    end = 0
    count = 0
    first[0] = 0
    for impression in range(len(sizes)):
        context[impression] = end
        end = end + sizes[impression] // WORD_BYTES
        for n in range(context[impression], end):
            start[np.uint64(count)] = n  # which the next overwrites, unless a candidate starts here
            count += keys[np.uint64(n)] & CANDIDATE != 0
        for candidate in range(first[impression], count):
            stop[candidate] = start[candidate + 1] if candidate + 1 < count else end
        first[impression + 1] = count
    return count
