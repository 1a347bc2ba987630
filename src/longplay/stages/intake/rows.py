"""What intake found in some records, and how that is cut into packs that fit Kafka."""

from bisect import bisect_left
from collections.abc import Callable
from operator import attrgetter, itemgetter
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from longplay.schemas.columns import Ints, lengths
from longplay.schemas.packed import Arrivals, Events, Impressions, Source, StreamEnds
from longplay.schemas.results import DeadLetter
from longplay.validation.candidates import unknown_keys

_KEYS_NAMED = 10
_LONGEST_KEY = 60
_ROW_BYTES = 133
_OFFSET_BYTES = 9
"""More than a packed row needs beside its texts, and than a filtered record does."""


class Rows(Struct):
    """Each table and list is in the order of the records' offsets."""

    impressions: Impressions
    impression_arrivals: Arrivals
    ends: StreamEnds
    end_arrivals: Arrivals
    dead_letters: list[DeadLetter]
    filtered: list[int]
    with_unknown_keys: list[tuple[int, bytes]]
    """The offset and the candidates of each impression whose candidates have keys that are ignored."""

    def sizes(self, offsets: Ints) -> Ints:
        """At least the packed bytes of what each record held."""
        shown = self.impressions
        late = [value or b"" for value in self.impression_arrivals.value.tolist()]
        texts = sum(lengths(each) for each in (shown.id, shown.user, shown.item, shown.policy))
        data = sum(lengths(each) for each in (shown.features, shown.scores, shown.raw_features)) + lengths(late)
        ends = lengths(self.end_arrivals.value)
        sizes = np.zeros(len(offsets), np.int64)
        for own_offsets, own_sizes in (
            (self.impression_arrivals.offset, 4 * texts + data + _ROW_BYTES),
            (self.end_arrivals.offset, ends + np.minimum(3 * ends, 300_000) + _ROW_BYTES),
            (
                [letter.offset or 0 for letter in self.dead_letters],
                lengths(list(map(msgspec.msgpack.encode, self.dead_letters))),
            ),
            (self.filtered, _OFFSET_BYTES),
        ):
            np.add.at(sizes, np.searchsorted(offsets, own_offsets), own_sizes)
        return sizes

    def replaced_by(self, letter: DeadLetter) -> "Rows":
        """With this in place of all that its record held."""
        offset = letter.offset
        shown = self.impression_arrivals.offset != offset
        ended = self.end_arrivals.offset != offset
        letters = [letter, *(each for each in self.dead_letters if each.offset != offset)]
        return Rows(
            impressions=self.impressions[shown],
            impression_arrivals=self.impression_arrivals[shown],
            ends=self.ends[ended],
            end_arrivals=self.end_arrivals[ended],
            dead_letters=sorted(letters, key=attrgetter("offset")),
            filtered=self.filtered,
            with_unknown_keys=[each for each in self.with_unknown_keys if each[0] != offset],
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
        """What the records from offset `start` up to `end` held."""

        def own(rows: Any, offset_of: Callable[[Any], Any] | None = None) -> slice:
            return slice(bisect_left(rows, start, key=offset_of), bisect_left(rows, end, key=offset_of))

        shown, ended = own(self.impression_arrivals.offset), own(self.end_arrivals.offset)
        ignored = self.with_unknown_keys[own(self.with_unknown_keys, itemgetter(0))]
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
            with_unknown_keys=[offset for offset, _ in ignored],
            unknown_keys=[name[:_LONGEST_KEY] for name in unknown_keys(ignored[0][1])[:_KEYS_NAMED]] if ignored else [],
        )
