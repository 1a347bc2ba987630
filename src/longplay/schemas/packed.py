"""The private records between stages: `Events` from intake to the join, `Examples` from there to the learners."""

from collections.abc import Iterator

from msgspec import Struct

from longplay.schemas.columns import Columns, Floats, Ints, Objects
from longplay.schemas.results import Counts, DeadLetter, ListenTime

PACK_BYTES = 960_000
"""The most that a packed record holds, which keeps it under Kafka's default limit of 1 MB."""


class Impressions(Columns):
    id: Objects
    user: Objects
    item: Objects
    time_ms: Ints
    propensity: Floats
    """0 where the impression cannot judge a policy."""
    chosen: Ints
    """The place of the shown item among the candidates."""
    features: Objects
    """The hashed context and candidates: see `bandit.features`."""


class StreamEnds(Columns):
    id: Objects
    impression: Objects
    time_ms: Ints
    ms_played: Floats
    signals: Objects


class Arrivals(Columns):
    """Where and when each row came in."""

    offset: Ints
    seen_ms: Ints
    value: Objects
    """The record itself, where the join may need it for a dead letter."""


class Source(Struct, frozen=True):
    """One partition of an input. A topic that is made again has a new id, and offsets of its own."""

    input: int
    topic: str
    topic_id: str
    partition: int


class Events(Struct):
    """All that intake found from offset `start` up to `end` of one source partition."""

    source: Source
    start: int
    end: int
    clock_ms: int
    partitions: tuple[int, ...]
    """How many partitions each input has."""
    impressions: Impressions
    impression_arrivals: Arrivals
    ends: StreamEnds
    end_arrivals: Arrivals
    dead_letters: list[DeadLetter]
    filtered: list[int]


class Progress(Struct):
    """How far the join had come after the `Events` record at `offset`."""

    offset: int
    until_ms: int
    """Every impression shown before this has closed."""
    counts: Counts
    listen_s: ListenTime


class Examples(Struct):
    """Closed impressions with their rewards, by (time, id). They are numbered from `first`."""

    first: int
    time_ms: Ints
    propensity: Floats
    chosen: Ints
    features: Objects
    rewards: dict[str, Floats]
    progress: Progress | None = None

    def __len__(self) -> int:
        return len(self.time_ms)

    def rows(self, start: int, stop: int) -> "Examples":
        part = slice(start, stop)
        rewards = {name: values[part] for name, values in self.rewards.items()}
        columns = self.time_ms[part], self.propensity[part], self.chosen[part], self.features[part]
        return Examples(self.first + start, *columns, rewards, self.progress if stop >= len(self) else None)

    def split(self) -> Iterator["Examples"]:
        """Parts of at most `PACK_BYTES` each."""
        start = size = 0
        for row, features in enumerate(self.features):
            row_size = len(features) + 32 + 8 * len(self.rewards)
            if size + row_size > PACK_BYTES:
                yield self.rows(start, row)
                start, size = row, 0
            size += row_size
        yield self.rows(start, len(self))
