"""Shard 0 holds the records of the catalogue until its watermark passes them, and then sends them in one order."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct, field

from longplay.schemas.catalogue import FROM_THE_START_MS, CatalogueChanges, NumberedChanges
from longplay.schemas.columns import Ints
from longplay.schemas.packed import Events
from longplay.schemas.packing import pack_stops
from longplay.schemas.records import CATALOGUE_INPUTS
from longplay.stages.join.event_buffer import ROW_BITS, BufferedEvents, EventBuffer, gather
from longplay.stages.join.watermarks import Watermarks
from longplay.stages.sorted_index import SortedIndex

# The columns of the queue. All but the last decide the order in which the changes are sent.
_SEEN, _SOURCE, _OFFSET, _REFERENCE, _BYTES = range(5)
_AHEAD_SEEN = 2
"""The column of `HeldChanges.ahead` that holds the time."""


class HeldChanges(Struct):
    """The changes that wait for the watermark. Their content is in the event buffer."""

    queue: SortedIndex = field(default_factory=lambda: SortedIndex(5))
    ahead: SortedIndex = field(default_factory=lambda: SortedIndex(3, keys=2, time_column=_AHEAD_SEEN))
    """The key, the source and the time of each change that is ahead of its own partition's watermark."""
    sent: int = 0
    """How many have been sent, which is the number of the next."""

    def admit(
        self, pack_offset: int, events: Events, next_source_offset: int, earliest_ms: int, watermarks: Watermarks
    ) -> int | None:
        """Adds a pack's changes, without intake's repeats. Returns until when the pack is needed, if at all."""
        changes = events.catalogue
        arrivals = events.catalogue_arrivals
        if changes is None or arrivals is None:
            return None
        new = np.flatnonzero(arrivals.offset >= next_source_offset)
        if not len(new):
            return None
        reached_ms = np.maximum(arrivals.seen_ms[new], earliest_ms)
        seen_ms = np.maximum(changes.time_ms[new], reached_ms)
        # Items go before users, so that a log gives the same order whether they share a source or not.
        source = changes.is_user[new].astype(np.int64) << 40 | events.source.input << 32 | events.source.partition
        if events.source.input in CATALOGUE_INPUTS:
            seen_ms[watermarks.is_older_than_namespace(events, reached_ms)] = FROM_THE_START_MS
            keys = np.column_stack([changes.key[new], source])
            seen_ms = self._in_order_of_writing(keys, seen_ms)
            self.ahead.add(np.column_stack([keys, seen_ms])[seen_ms > max(events.watermark_ms, FROM_THE_START_MS)])
        references = (pack_offset << ROW_BITS) + new
        self.queue.add(
            np.column_stack([seen_ms, source, arrivals.offset[new], references, changes.packed_bytes()[new]])
        )
        return int(seen_ms.max())

    def release(self, watermark_ms: int, buffer: EventBuffer) -> Iterator[NumberedChanges]:
        """Removes and yields the changes that were seen before the watermark, in parts that each fit Kafka."""
        if self.ahead.segments:
            self.ahead.expire(watermark_ms)
        if not self.queue.segments:
            return
        rows = self.queue.pop(watermark_ms)
        if not len(rows):
            return
        rows = rows[np.lexsort(rows[:, :_BYTES].T[::-1])]
        start = 0
        for stop in pack_stops(rows[:, _BYTES]):
            changes = gather(buffer, rows[start:stop, _REFERENCE], _changes_of)
            changes.time_ms = rows[start:stop, _SEEN].copy()
            first = self.sent
            self.sent += len(changes)
            yield NumberedChanges(first=first, changes=changes)
            start = stop

    def drop_lost_records(self, lost: Ints) -> None:
        self.queue.keep(lambda rows: ~np.isin(rows[:, _REFERENCE] >> ROW_BITS, lost))

    def _in_order_of_writing(self, keys: Ints, seen_ms: Ints) -> Ints:
        """Returns the times, raised so that no change is seen before an earlier one of its id in its partition.

        Compaction keeps the record that was written last, whatever its time, and a tombstone has none.
        """
        order = np.lexsort(keys.T)
        is_repeated = np.all(keys[order[1:]] == keys[order[:-1]], axis=1)
        # Only the first change of each id is looked up, or many of one id would take the square of their number.
        firsts = order[np.append(True, ~is_repeated)]
        earlier, owners = self.ahead.between(keys[firsts], keys[firsts])
        seen_ms = seen_ms.copy()
        np.maximum.at(seen_ms, firsts[owners], earlier[:, _AHEAD_SEEN])
        for before, after in zip(order[:-1][is_repeated].tolist(), order[1:][is_repeated].tolist(), strict=True):
            seen_ms[after] = max(seen_ms[after], seen_ms[before])
        return seen_ms


def _changes_of(events: BufferedEvents) -> CatalogueChanges:
    return events.catalogue or CatalogueChanges.none()
