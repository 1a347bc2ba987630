"""The private records between stages: `Events` from intake to the join, `Examples` from there to the learners."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from msgspec import Struct, field, structs

from longplay.schemas.columns import Array, Columns, Floats, Ints, Objects, objects
from longplay.schemas.results import Counts, DeadLetter, ListenTime

PACK_BYTES = 960_000
"""The most that a packed record holds, which keeps it under Kafka's default limit of 1 MB."""


class Impressions(Columns):
    id: Objects
    user: Objects
    item: Objects
    time_ms: Ints
    propensity: Floats
    """0 where the impression cannot evaluate a policy."""
    chosen: Ints
    """The place of the shown item among the candidates."""
    features: Objects
    """The hashed context and candidates: see `features.hashing`."""
    policy: Objects
    """The name of the policy that chose it, or ""."""
    scores: Objects
    """A JSON list of each candidate's `scores`. Empty if none has any."""
    raw_features: Objects = field(name="traits")
    """A JSON object of what groupings and segments ask for, as "context.NAME" and "item.NAME". Empty if none does."""
    decision: Ints
    """A hash of its user and its `decision`, or 0 if it has none."""
    position: Ints
    """-1 if it has none."""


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

    stored_as: ClassVar[str] = "events"

    source: Source
    start: int
    end: int
    watermark_ms: int = field(name="clock_ms")
    partitions: tuple[int, ...]
    """How many partitions each input has."""
    impressions: Impressions
    impression_arrivals: Arrivals
    ends: StreamEnds
    end_arrivals: Arrivals
    dead_letters: list[DeadLetter]
    filtered: list[int]
    topic_ids: tuple[str, ...] = ()
    """The topic ids of the inputs that `partitions` counts. Release 0.1 wrote none."""


class Progress(Struct):
    """How far the join had come after the `Events` record at `offset`."""

    offset: int
    until_ms: int
    """Every impression shown before this has closed."""
    counts: Counts
    listen_s: ListenTime


class Examples(Struct):
    """Closed impressions with their rewards, by (time, id). They are numbered from `first`."""

    stored_as: ClassVar[str] = "examples"

    first: int
    time_ms: Ints
    propensity: Floats
    chosen: Ints
    features: Objects
    policy: Objects
    scores: Objects
    listen_s: Floats
    decision: Ints
    position: Ints
    rewards: dict[str, Floats]
    cells: dict[str, Ints]
    """By grouping, a column of user clusters and one of item clusters. -1 is unknown."""
    progress: Progress | None = None
    fingerprints: dict[str, int] = {}
    """Hashes of the definitions behind `rewards` and `cells`, by section, since names are reused. 0.1 wrote none."""
    segments: dict[str, Objects] = {}
    """By feature, the name of each example's segment."""

    @classmethod
    def none(cls, first: int, progress: Progress) -> "Examples":
        whole, real, other = np.empty(0, np.int64), np.empty(0), objects([])
        return cls(first, whole, real, whole, other, other, other, real, whole, whole, {}, {}, progress)

    def __len__(self) -> int:
        return len(self.time_ms)

    def where(self, rows: slice | Array) -> "Examples":
        """Some of the rows, which then have no numbers."""
        changed: dict[str, Any] = {"progress": None}
        for name, value in structs.asdict(self).items():
            if isinstance(value, np.ndarray):
                changed[name] = value[rows]
            elif name in ("rewards", "cells", "segments"):
                changed[name] = {key: column[rows] for key, column in value.items()}
        return structs.replace(self, **changed)

    def rows(self, start: int, stop: int) -> "Examples":
        progress = self.progress if stop >= len(self) else None
        return structs.replace(self.where(slice(start, stop)), first=self.first + start, progress=progress)

    def split(self) -> Iterator["Examples"]:
        """Parts of at most `PACK_BYTES` each."""
        start = size = 0
        fixed = 64 + 8 * len(self.rewards) + 16 * len(self.cells) + 260 * len(self.segments)
        for row, (features, policy, scores) in enumerate(zip(self.features, self.policy, self.scores, strict=True)):
            row_size = fixed + len(features) + 4 * len(policy) + len(scores)
            if size + row_size > PACK_BYTES:
                yield self.rows(start, row)
                start, size = row, 0
            size += row_size
        yield self.rows(start, len(self))
