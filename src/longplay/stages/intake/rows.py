"""Holds what intake found in some records, and cuts it into packs that fit Kafka."""

from bisect import bisect_left
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct, field, structs

from longplay.features.name_sample import packed_bytes
from longplay.schemas.catalogue import CatalogueChanges
from longplay.schemas.columns import Array, Ints, Objects, lengths
from longplay.schemas.impressions import Impressions, ScoreLists
from longplay.schemas.lists import WORD_BYTES
from longplay.schemas.packed import Arrivals, Events, Source, StreamEnds
from longplay.schemas.results import DeadLetter
from longplay.schemas.shelves import ShelfColumns
from longplay.validation.candidates import unknown_keys

_KEYS_NAMED = 10
_LONGEST_KEY = 60

# Each of these is at least what the thing takes in a pack, beside its texts.
_ROW_BYTES = 160
_CARD_BYTES = _ROW_BYTES + 50
_FILTERED_BYTES = 9
_CODE_BYTES = 4
_SCORE_BYTES = 14
_VALUE_BYTES = 20
_LETTER_BYTES = 4
"""The most bytes that UTF-8 needs for one letter."""


class UnknownKeys(NamedTuple):
    """An impression whose candidates have keys that are ignored."""

    offset: int
    candidates: bytes


class Rows(Struct):
    """Each table and list is in the order of the records' offsets."""

    impressions: Impressions
    impression_arrivals: Arrivals
    ends: StreamEnds
    end_arrivals: Arrivals
    dead_letters: list[DeadLetter] = []
    filtered: list[int] = []
    with_unknown_keys: list[UnknownKeys] = []
    catalogue: CatalogueChanges = field(default_factory=CatalogueChanges.none)
    catalogue_arrivals: Arrivals = field(default_factory=Arrivals.none)

    def sizes(self, offsets: Ints) -> Ints:
        """Returns at least the packed bytes of what each record held."""
        sizes = np.zeros(len(offsets), np.int64)

        def add(own_offsets: Ints | list[int], own_sizes: Ints | int) -> None:
            np.add.at(sizes, np.searchsorted(offsets, own_offsets), own_sizes)

        add(self.impression_arrivals.offset, _impression_bytes(self.impressions))
        late = np.flatnonzero(self.impression_arrivals.value)
        add(self.impression_arrivals.offset[late], lengths(self.impression_arrivals.value[late]))
        add(self.end_arrivals.offset, _end_bytes(self.ends, self.end_arrivals.value))
        if len(self.catalogue):
            add(self.catalogue_arrivals.offset, self.catalogue.packed_bytes())
        letter_bytes = lengths([msgspec.msgpack.encode(letter) for letter in self.dead_letters])
        add([letter.offset or 0 for letter in self.dead_letters], letter_bytes)
        add(self.filtered, _FILTERED_BYTES)
        return sizes

    def without_late_pages_text(self, offsets: Ints) -> "Rows":
        """Drops the text of the late pages at these offsets. It only serves a dead letter, if one is too late."""
        arrivals = self.impression_arrivals
        values = arrivals.value.copy()
        values[self._is_card_at(offsets)] = None
        return structs.replace(self, impression_arrivals=structs.replace(arrivals, value=values))

    def without_pages_names(self, offsets: Ints) -> "Rows":
        """Drops the named features of the pages at these offsets. Policies with hashed features lose nothing."""
        sets = self.impressions.candidate_sets
        if sets.shelves is None:
            return self
        named = sets.shelves.named.copy()
        named[sets.number[self._is_card_at(offsets)]] = b""
        sets = structs.replace(sets, shelves=structs.replace(sets.shelves, named=named))
        return structs.replace(self, impressions=structs.replace(self.impressions, candidate_sets=sets))

    def _is_card_at(self, offsets: Ints) -> Array:
        return np.asarray(self.impressions.candidate_sets.is_card & np.isin(self.impression_arrivals.offset, offsets))

    def replaced_by(self, letter: DeadLetter) -> "Rows":
        """Returns the rows with this dead letter in place of all that its record held."""
        offset = letter.offset
        shown = self.impression_arrivals.offset != offset
        ended = self.end_arrivals.offset != offset
        changed = self.catalogue_arrivals.offset != offset
        letters = [letter, *(each for each in self.dead_letters if each.offset != offset)]
        return Rows(
            impressions=self.impressions[shown],
            impression_arrivals=self.impression_arrivals[shown],
            ends=self.ends[ended],
            end_arrivals=self.end_arrivals[ended],
            dead_letters=sorted(letters, key=attrgetter("offset")),
            filtered=self.filtered,
            with_unknown_keys=[each for each in self.with_unknown_keys if each.offset != offset],
            catalogue=self.catalogue[changed],
            catalogue_arrivals=self.catalogue_arrivals[changed],
        )

    def packed(
        self,
        source: Source,
        start: int,
        end: int,
        watermark_ms: int,
        partitions: tuple[int, ...],
        topic_ids: tuple[str, ...],
    ) -> Events:
        """Returns what the records from offset `start` up to `end` held."""

        def own(rows: Any, offset_of: Callable[[Any], Any] | None = None) -> slice:
            return slice(bisect_left(rows, start, key=offset_of), bisect_left(rows, end, key=offset_of))

        shown = own(self.impression_arrivals.offset)
        ended = own(self.end_arrivals.offset)
        ignored = self.with_unknown_keys[own(self.with_unknown_keys, attrgetter("offset"))]
        keys = unknown_keys(ignored[0].candidates) if ignored else []
        changed = own(self.catalogue_arrivals.offset)
        has_changes = changed.start < changed.stop
        return Events(
            source=source,
            start=start,
            end=end,
            watermark_ms=watermark_ms,
            partitions=partitions,
            impressions=self.impressions[shown],
            impression_arrivals=self.impression_arrivals[shown],
            ends=self.ends[ended],
            end_arrivals=self.end_arrivals[ended],
            dead_letters=self.dead_letters[own(self.dead_letters, attrgetter("offset"))],
            filtered=self.filtered[own(self.filtered)],
            topic_ids=topic_ids,
            with_unknown_keys=[each.offset for each in ignored],
            unknown_keys=[name[:_LONGEST_KEY] for name in keys[:_KEYS_NAMED]],
            catalogue=self.catalogue[changed] if has_changes else None,
            catalogue_arrivals=self.catalogue_arrivals[changed] if has_changes else None,
        )


def _impression_bytes(impressions: Impressions) -> Ints:
    sets = impressions.candidate_sets
    set_bytes = WORD_BYTES * sets.features.sizes + _score_bytes(sets.scores)
    texts = impressions.id, impressions.user, impressions.item, impressions.policy
    sizes: Ints = _ROW_BYTES + _LETTER_BYTES * sum(map(lengths, texts)) + set_bytes[sets.number]
    if sets.shelves is not None:
        sizes = np.where(sets.is_card, _card_bytes(impressions, set_bytes, sets.shelves), sizes)
    if any(impressions.named):
        sizes += lengths(impressions.named)
    sizes += impressions.assignment.mapped(lambda assignment: len(msgspec.msgpack.encode(assignment)), 0, np.int64)
    if impressions.mixtures is not None:
        mixture_bytes = impressions.mixtures.mapped(lambda mixture: len(msgspec.msgpack.encode(mixture)), 0, np.int64)
        is_later_card = impressions.cards is not None and impressions.cards.number > 1
        sizes += _CODE_BYTES + np.where(is_later_card, 0, mixture_bytes)
    if impressions.sent_names is not None:
        sizes += impressions.sent_names.mapped(packed_bytes, 0, np.int64)
    for column in impressions.feature_values.values():
        sizes += _VALUE_BYTES + column.mapped(lambda value: _LETTER_BYTES * len(value.label), 0, np.int64)
    return sizes


def _card_bytes(cards: Impressions, set_bytes: Ints, shelves: ShelfColumns) -> Ints:
    """A shelf counts with its first card. Texts count exactly, since a page repeats its own hundreds of times."""
    shelf_bytes = set_bytes + WORD_BYTES * shelves.rules.sizes + lengths(shelves.named)
    sizes: Ints = _CARD_BYTES + np.where(cards.position == 1, shelf_bytes[cards.candidate_sets.number], 0)
    for texts in cards.id, cards.user, cards.item, cards.policy:
        sizes += _text_bytes(texts)
    return sizes


def _end_bytes(ends: StreamEnds, records: Objects) -> Ints:
    """A stream end is held twice: as its record, and in columns, where a number may take more bytes than its text."""
    record_bytes = lengths(records)
    column_bytes = np.minimum(3 * record_bytes, 300_000)
    if ends.is_unseen is not None:
        column_bytes[ends.is_unseen] = _text_bytes(ends.impression[ends.is_unseen])
    return _ROW_BYTES + record_bytes + column_bytes


def _text_bytes(texts: Objects) -> Ints:
    return lengths(texts) if "".join(texts).isascii() else lengths([text.encode() for text in texts])


def _score_bytes(scores: ScoreLists) -> Ints:
    """Each set pays once for each name that it has, so its size does not depend on the other sets of the batch."""
    names = len(scores.name.values)
    if not names:
        return scores.sizes
    set_of_entry = np.repeat(np.arange(len(scores.sizes)), scores.sizes)
    pairs = set_of_entry * names + scores.name.codes
    sets, codes = np.divmod(np.unique(pairs[np.diff(pairs, prepend=-1) != 0]), names)
    name_bytes = np.array([len(msgspec.msgpack.encode(name)) for name in scores.name.values])
    return _SCORE_BYTES * scores.sizes + np.bincount(sets, name_bytes[codes], len(scores.sizes)).astype(np.int64)
