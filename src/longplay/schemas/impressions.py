"""The batch of impressions that every stage works on.

Events, the rows of tables, Avro and Protobuf all end up in it through `validation.building`, and no stage reads JSON.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Self

import numpy as np
from msgspec import Struct, structs

from longplay.schemas.columns import (
    Array,
    Categories,
    Columns,
    Floats,
    Ints,
    Objects,
    Selection,
    as_slice,
    concatenated,
    lengths,
    offsets_of,
    taken,
)
from longplay.schemas.events import SentScores
from longplay.schemas.history import History
from longplay.schemas.labels import FeatureValue
from longplay.schemas.lists import WordLists, concatenated_offsets, indexes_in
from longplay.schemas.mixture import Mixture
from longplay.schemas.rollout import Assignment
from longplay.schemas.shelves import Cards, ShelfColumns

FeatureValues = dict[str, Categories[FeatureValue]]
"""Columns by "context.NAME" and "item.NAME". A row has no value if intake was not asked for that column at the time."""


class WantedColumns(Struct, frozen=True):
    """The columns that cost time to fill, and so are filled only for those who ask."""

    feature_values: tuple[str, ...] = ()
    """The features that groupings and segments read, as "context.NAME" and "item.NAME"."""
    named: bool = False
    """Whether a policy has `features = "named"`."""
    feature_names: bool = False
    """Whether to fill `CandidateSets.names`."""


class FeatureName(Struct, frozen=True):
    name: str
    is_dot_product: bool = False
    """Whether the feature is the product of the context's and the candidate's vectors of that name."""


class SentName(Struct, frozen=True, array_like=True, order=True, gc=False):
    """The name of a feature, with all else that its keys depend on."""

    name: str
    dimensions: int
    """The length of a vector, and 0 for any other feature."""


SentNames = tuple[SentName, ...]


class ScoreLists(Struct):
    """The scores that other rankers gave the candidates. Each set has a list, with one entry for each score sent."""

    offsets: Ints
    """Set n has the entries from `offsets[n]` up to `offsets[n + 1]`."""
    candidate: Array
    """The place of the entry's candidate in its set."""
    name: Categories[str]
    value: Floats
    """The score, or NaN where it was null."""

    @classmethod
    def of(cls, sets: Sequence[SentScores]) -> Self:
        by_candidate = list(chain.from_iterable(sets))
        counts = lengths(by_candidate)
        candidates = lengths(sets)
        places = indexes_in(np.zeros_like(candidates), candidates)
        return cls(
            offsets=offsets_of(counts)[offsets_of(candidates)],
            candidate=np.repeat(places.astype(np.uint16), counts),
            name=Categories.of(list(chain.from_iterable(by_candidate))),
            value=np.array(list(chain.from_iterable(map(dict.values, by_candidate))), float),
        )

    @classmethod
    def absent(cls, sets: int) -> Self:
        return cls(
            offsets=np.zeros(sets + 1, np.int64),
            candidate=np.empty(0, np.uint16),
            name=Categories.absent(0),
            value=np.empty(0),
        )

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        if not any(len(part.value) for part in parts):
            return cls.absent(sum(len(part.offsets) - 1 for part in parts))
        return cls(
            offsets=concatenated_offsets([part.offsets for part in parts]),
            candidate=np.concatenate([part.candidate for part in parts]),
            name=Categories.concat([part.name for part in parts]),
            value=np.concatenate([part.value for part in parts]),
        )

    def __getitem__(self, sets: Selection) -> Self:
        starts = self.offsets[:-1][sets]
        stops = self.offsets[1:][sets]
        if not len(self.value) or not len(starts):
            return self.absent(len(starts))
        entries = slice(starts[0], stops[-1]) if isinstance(sets, slice) else indexes_in(starts, stops)
        return type(self)(
            offsets=offsets_of(stops - starts),
            candidate=self.candidate[entries],
            name=self.name[entries],
            value=self.value[entries],
        )

    @property
    def sizes(self) -> Ints:
        return self.offsets[1:] - self.offsets[:-1]

    def only(self, chosen: Ints) -> Self:
        """Returns the scores of each set's chosen candidate alone."""
        if not len(self.value):
            return self
        is_kept = self.candidate == chosen.repeat(self.sizes)
        entries = np.flatnonzero(is_kept)
        return type(self)(
            offsets=offsets_of(is_kept)[self.offsets],
            candidate=np.zeros(len(entries), np.uint16),
            name=self.name[entries],
            value=self.value[entries],
        )

    def by_candidate(self, name: str, first: Ints) -> Floats:
        """Returns each candidate's score of that name, or NaN. `first` is as in `FeatureBatch`."""
        entries, sets = self._entries_named(name)
        scores = np.full(first[-1], np.nan)
        scores[first[sets] + self.candidate[entries]] = self.value[entries]
        return scores

    def has(self, name: str) -> Array:
        """Returns whether some candidate of each set has that score."""
        _, sets = self._entries_named(name)
        return np.bincount(sets, minlength=len(self.offsets) - 1) > 0

    def among(self, new_place: Ints, first: Ints) -> Self:
        """Returns the scores of some candidates. `new_place` has each one's place in its set, or -1 to drop it."""
        if not len(self.value):
            return self
        places = new_place[first[:-1].repeat(self.sizes) + self.candidate]
        entries = np.flatnonzero(places >= 0)
        return type(self)(
            offsets=offsets_of(places >= 0)[self.offsets],
            candidate=places[entries].astype(np.uint16),
            name=self.name[entries],
            value=self.value[entries],
        )

    def _entries_named(self, name: str) -> tuple[Ints, Ints]:
        """Returns the entries that have a score of that name, and the set of each."""
        entries = np.flatnonzero(self.name.mapped(name.__eq__, False, bool) & ~np.isnan(self.value))
        return entries, np.repeat(np.arange(len(self.offsets) - 1), self.sizes)[entries]


class CandidateSets(Struct, omit_defaults=True):
    """The column of each impression's context and candidates.

    A set is held once, however many impressions were chosen from it. What belongs to one slot, such as its position and
    its chosen candidate, is in the other columns.
    """

    number: Ints
    """The number of each impression's set. Every set is that of at least one impression."""
    features: WordLists
    """Each set's hashed context and then its candidates, each led by the hash of its id: see `features.scan`."""
    scores: ScoreLists
    names: dict[int, FeatureName] = {}
    """The names of the features of the contexts and the shown items, by the keys that `features.names` gives them."""
    shelves: ShelfColumns | None = None
    """The rules of the sets that are shelves of a page. It is None if none is."""
    history: History | None = None
    """What each set's user had listened to. `reward` fills it in, unless `[history] plays` is 0."""

    @classmethod
    def of(cls, features: Sequence[bytes], scores: Sequence[SentScores] | None = None) -> Self:
        """Returns a column in which each impression has a set of its own."""
        return cls(
            number=np.arange(len(features)),
            features=WordLists.of(features),
            scores=ScoreLists.of(scores) if scores else ScoreLists.absent(len(features)),
        )

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        numbers = []
        names: dict[int, FeatureName] = {}
        sets_before = 0
        for part in parts:
            numbers.append(part.number + sets_before)
            names |= part.names
            sets_before += len(part.features)
        histories = [part.history for part in parts if part.history is not None]
        return cls(
            number=np.concatenate(numbers),
            features=WordLists.concat([part.features for part in parts]),
            scores=ScoreLists.concat([part.scores for part in parts]),
            names=names,
            shelves=concatenated([part.shelves for part in parts], [len(part.features) for part in parts]),
            history=History.concat(histories) if len(histories) == len(parts) else None,
        )

    def __len__(self) -> int:
        return len(self.number)

    def __getitem__(self, rows: Selection) -> Self:
        """The sets keep their order, so that sorting the impressions copies no features."""
        number = self.number[rows]
        used = as_slice(number)
        if isinstance(used, slice):
            number = np.arange(len(number))
        elif len(number) and np.ptp(number) < len(number):  # the cards of a shelf share a set, and need no sorting
            above_lowest = number - number.min()
            is_used = np.bincount(above_lowest) > 0
            used = as_slice(np.flatnonzero(is_used) + number.min())
            number = np.cumsum(is_used)[above_lowest] - 1
        else:
            used, number = np.unique(number, return_inverse=True)
            used = as_slice(used)
        return self._of_sets(used, number)

    def _of_sets(self, sets: Selection, number: Ints) -> Self:
        return type(self)(
            number=number,
            features=self.features[sets],
            scores=self.scores[sets],
            names=self.names,
            shelves=taken(self.shelves, sets),
            history=taken(self.history, sets),
        )

    @property
    def size_bytes(self) -> int:
        """About how much memory the sets take."""
        return self.features.words.nbytes + 2 * self.scores.value.nbytes

    @property
    def is_card(self) -> Array:
        """Whether each impression's set is a shelf."""
        if self.shelves is None:
            return np.zeros(len(self), bool)
        return self.shelves.rules.sizes[self.number] > 0

    def in_order(self) -> tuple[Self, Ints | slice]:
        """Returns the same column with its sets in the order of their first impressions, and the rows of those.

        Only the cards of a shelf then share a set. That is one copy, which spares each later reader its own.
        """
        rows = np.arange(len(self))
        is_card = self.is_card
        if not is_card.any():
            return structs.replace(self, shelves=None)._of_sets(as_slice(self.number), rows), slice(None)
        first_rows = np.empty(len(self.features), np.int64)
        first_rows[self.number[::-1]] = rows[::-1]
        owner = np.where(is_card, first_rows[self.number], rows)
        is_first = owner == rows
        return self._of_sets(as_slice(self.number[is_first]), np.cumsum(is_first)[owner] - 1), rows[is_first]

    def history_by_impression(self) -> History | None:
        return None if self.history is None else self.history[as_slice(self.number)]

    def features_by_impression(self) -> WordLists:
        return self.features[as_slice(self.number)]

    def scores_by_impression(self) -> ScoreLists:
        return self.scores[as_slice(self.number)]


class Impressions(Columns):
    id: Objects
    user: Objects
    item: Objects
    user_hash: Ints
    """The first 64 bits of `id_hashes`. State knows a user by them, and the text is only for the public records."""
    item_hash: Ints
    time_ms: Ints
    propensity: Floats
    """The logged propensity, or 0 where the impression cannot evaluate a policy."""
    policy: Objects
    """The name of the policy that chose the item, or ""."""
    decision: Ints
    """A hash of the impression's user and its `decision`, or 0 if it names no decision."""
    position: Ints
    """The slot, or -1 if the impression names none."""
    candidate_sets: CandidateSets
    chosen: Ints
    """The place of the shown item among the candidates."""
    dropped_candidates: Ints
    """How many candidates an impression outside `[shadow] sample` had. It keeps only the shown one. Others have 0."""
    assignment: Categories[Assignment]
    """The rollout under which the item was shown, if there was one."""
    feature_values: FeatureValues
    named: Objects
    """The packed `NamedImpression` if a policy asked for that, or else b""."""
    cards: Cards | None = None
    slots: Ints | None = None
    """How many slots of its shelf or its slate were drawn, which share the exploration. It is 0 for a lone one."""
    sent_names: Categories[SentNames] | None = None
    """The names of the context's and the shown item's features, for the few rows of `features.name_sample`."""
    mixtures: Categories[Mixture] | None = None
    """The policies that shared each impression's decision. The column is None if there were no challengers."""

    def __getitem__(self, rows: Selection) -> Self:
        """Impressions mostly come in order, and rows that follow one another need not be copied."""
        return super().__getitem__(as_slice(rows))

    @classmethod
    def none(cls) -> Self:
        texts = np.empty(0, object)
        numbers = np.empty(0, np.int64)
        return cls(
            id=texts,
            user=texts,
            item=texts,
            user_hash=numbers,
            item_hash=numbers,
            time_ms=numbers,
            propensity=np.empty(0),
            policy=texts,
            decision=numbers,
            position=numbers,
            candidate_sets=_NO_SETS,
            chosen=numbers,
            dropped_candidates=numbers,
            assignment=Categories.absent(0),
            feature_values={},
            named=texts,
        )


_NO_SETS = CandidateSets.of([])
