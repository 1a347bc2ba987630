"""What the join knows of each source partition: how far it has been read, and its clock."""

from msgspec import Struct

from longplay.schemas.packed import Events
from longplay.schemas.times import NEVER_MS


class Sources(Struct):
    next_offsets: dict[tuple[str, int], int] = {}
    """By topic id and partition."""
    clocks_ms: dict[tuple[int, int], int] = {}
    """By input and partition."""
    partitions: tuple[int, ...] = ()
    clock_ms: int = NEVER_MS
    """The least of all partitions' clocks. One not yet heard from holds it still."""

    def next_offset(self, events: Events) -> int:
        """Rows below this offset are repeats."""
        return self.next_offsets.get((events.source.topic_id, events.source.partition), events.start)

    def earliest_seen_ms(self, events: Events) -> int:
        """An intake that has restarted has forgotten its clock, and the join may have acted on that clock."""
        return max(self.clock_ms, self.clocks_ms.get((events.source.input, events.source.partition), NEVER_MS))

    def advance(self, events: Events) -> None:
        source = events.source
        self.next_offsets[source.topic_id, source.partition] = max(self.next_offset(events), events.end)
        self.clocks_ms[source.input, source.partition] = max(self.earliest_seen_ms(events), events.clock_ms)
        self.partitions = tuple(map(max, self.partitions or events.partitions, events.partitions))
        least_ms = min(
            self.clocks_ms.get((number, partition), NEVER_MS)
            for number, count in enumerate(self.partitions)
            for partition in range(count)
        )
        self.clock_ms = max(self.clock_ms, least_ms)
