"""Tracks how far each source partition has been read, and its watermark."""

from itertools import zip_longest

import numpy as np
from msgspec import Struct, field

from longplay.schemas.columns import Array, Ints
from longplay.schemas.packed import Events, Source
from longplay.schemas.records import CATALOGUE_INPUTS
from longplay.schemas.times import NEVER_MS


class Watermarks(Struct):
    """The position and the watermark of each source partition, as one shard of the join knows them."""

    next_offsets: dict[tuple[str, int], int] = {}
    """The next new offset, by topic id and partition."""
    each_ms: dict[tuple[int, int], int] = field(default_factory=dict, name="clocks_ms")
    """Each partition's watermark, by input and partition."""
    partitions: tuple[int, ...] = ()
    """The number of partitions of each input."""
    least_ms: int = field(default=NEVER_MS, name="clock_ms")
    """The join's watermark: the least of all partitions'. A partition not yet heard from holds it back."""
    topic_ids: tuple[str, ...] = ()
    """The topic ids of the inputs. Release 0.1 stored none."""
    topic_names: dict[int, str] = {}
    """The name of each input's topic."""
    started_ms: int = NEVER_MS
    """On the wall clock, this is the first `Events.present_ms`: when the namespace first ran, less the grace."""

    def is_older_than_namespace(self, events: Events, reached_ms: Ints) -> Array:
        """Returns which rows were written before the namespace first ran, given their partition's watermark at each.

        None is, once the join has a watermark. A namespace from before the catalogue has had one all along.
        """
        if events.present_ms is None or self.least_ms > NEVER_MS:
            return np.zeros(len(reached_ms), bool)
        started_ms = events.present_ms if self.started_ms == NEVER_MS else self.started_ms
        return np.asarray((reached_ms < started_ms) | (started_ms == NEVER_MS))

    def is_of_remade_topic(self, source: Source) -> bool:
        """Returns whether this is the first record from a topic that has the last one's name, and another id."""
        is_known = any(topic_id == source.topic_id for topic_id, _ in self.next_offsets)
        return self.topic_names.get(source.input) == source.topic and not is_known

    def follow_topics(self, events: Events) -> None:
        """Drops the partition count and the watermarks of any input that has become another topic."""
        before = self.topic_ids
        now = events.topic_ids
        if now in ((), before):
            return
        same = {number for number, (old, new) in enumerate(zip(before, now, strict=False)) if old == new}

        def is_of_present_topic(number: int, partition: int) -> bool:
            if before:
                return number in same
            return number < len(now) and (now[number], partition) in self.next_offsets  # release 0.1 stored no ids

        self.partitions = tuple(
            self.partitions[number] if number in same else count for number, count in enumerate(events.partitions)
        )
        self.each_ms = {
            (number, partition): watermark_ms
            for (number, partition), watermark_ms in self.each_ms.items()
            if is_of_present_topic(number, partition)
        }
        self.topic_ids = now

    def next_offset(self, events: Events) -> int:
        """Returns the next new offset of this source partition. Rows below it are repeats."""
        return self.next_offsets.get((events.source.topic_id, events.source.partition), events.start)

    def earliest_seen_ms(self, events: Events) -> int:
        """Returns the earliest time at which these events can count as seen.

        An intake that has restarted has forgotten its watermark, and the join may have acted on that one.
        """
        return max(self.least_ms, self.each_ms.get((events.source.input, events.source.partition), NEVER_MS))

    def advance(self, events: Events) -> None:
        """Takes the offsets and the watermarks of a record. No watermark goes back."""
        source = events.source
        self.topic_names[source.input] = source.topic
        self.next_offsets[source.topic_id, source.partition] = max(self.next_offset(events), events.end)
        self.each_ms[source.input, source.partition] = max(self.earliest_seen_ms(events), events.watermark_ms)
        for other in events.other_watermarks:
            key = other.input, other.partition
            self.each_ms[key] = max(self.least_ms, self.each_ms.get(key, NEVER_MS), other.watermark_ms)
        self.partitions = tuple(map(max, zip_longest(self.partitions, events.partitions, fillvalue=0)))
        if self.started_ms == NEVER_MS and events.present_ms is not None:
            self.started_ms = events.present_ms
        least_ms = min(
            self._heard_ms(number, partition)
            for number, count in enumerate(self.partitions)
            for partition in range(count)
        )
        self.least_ms = max(self.least_ms, least_ms)

    def _heard_ms(self, input: int, partition: int) -> int:
        """A partition of the catalogue is not heard from until all that is older than the namespace has come."""
        watermark_ms = self.each_ms.get((input, partition), NEVER_MS)
        return NEVER_MS if input in CATALOGUE_INPUTS and watermark_ms < self.started_ms else watermark_ms
