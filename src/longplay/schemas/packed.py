"""The records between agents: `Events` go to the join, `ShardOutcomes` come from it, and `Examples` go to learners.

An idle namespace writes one of each every few seconds, so they leave out the fields that are empty.
"""

from typing import Any, ClassVar

import numpy as np
from msgspec import Struct, field, structs

from longplay.schemas.alerts import AlertKind
from longplay.schemas.catalogue import CatalogueChanges, NumberedChanges
from longplay.schemas.columns import Array, Categories, Columns, Floats, Ints, Objects, Selection, objects, taken
from longplay.schemas.impressions import CandidateSets, Impressions, SentNames
from longplay.schemas.mixture import Mixture
from longplay.schemas.results import Counts, DeadLetter, Exclusion, ListenTime
from longplay.schemas.rollout import Assignment
from longplay.schemas.shelves import Cards
from longplay.schemas.times import NEVER_MS, rfc3339


class StreamEnds(Columns):
    id: Objects
    impression: Objects
    time_ms: Ints
    ms_played: Floats
    signals: Objects
    is_unseen: Array | None = None
    """Whether the row is no play, but says that its impression was never scrolled to."""


class Arrivals(Columns):
    """Where and when each row came in."""

    offset: Ints
    seen_ms: Ints
    value: Objects
    """The record itself, where the join may need it for a dead letter."""

    @classmethod
    def none(cls) -> "Arrivals":
        return cls(offset=np.empty(0, np.int64), seen_ms=np.empty(0, np.int64), value=objects([]))


class Source(Struct, frozen=True):
    """One partition of an input. A topic that is made again has a new id, and offsets of its own."""

    input: int
    topic: str
    topic_id: str
    partition: int


class PartitionWatermark(Struct, array_like=True):
    input: int
    partition: int
    watermark_ms: int


class Events(Struct, omit_defaults=True):
    """All that intake found from offset `start` up to `end` of one source partition, or one shard's part of that."""

    stored_as: ClassVar[str] = "events"

    source: Source
    start: int
    end: int
    watermark_ms: int = field(name="clock_ms")
    partitions: tuple[int, ...]
    """How many partitions each input has. A topic of the catalogue that has never had a record counts none."""
    impressions: Impressions
    impression_arrivals: Arrivals
    ends: StreamEnds
    end_arrivals: Arrivals
    dead_letters: list[DeadLetter] = []
    filtered: list[int] = []
    topic_ids: tuple[str, ...] = ()
    """The topic ids of the inputs that `partitions` counts. Format 1 has none."""
    with_unknown_keys: list[int] = []
    """The offsets of the impressions whose candidates have keys that are ignored."""
    unknown_keys: list[str] = []
    """Some of those keys."""
    other_watermarks: list[PartitionWatermark] = []
    """The watermarks of other source partitions, which have had no new record."""
    catalogue: CatalogueChanges | None = None
    """The records of the catalogue, if there were any. Only shard 0 gets them."""
    catalogue_arrivals: Arrivals | None = None
    """Their `seen_ms` is the partition's watermark alone, which tells the join which are older than the namespace."""
    present_ms: int | None = None
    """On the wall clock, this is the broker's time less the grace, or `NEVER_MS` until intake has learned that."""


class Outcomes(Columns):
    """Closed impressions, by (time, id), each with its listening time and signals."""

    impressions: Impressions
    listen_s: Floats
    signals: Objects
    is_unseen: Array | None = None
    """Whether it was never scrolled to. The column is None if all were seen."""

    @classmethod
    def none(cls) -> "Outcomes":
        return cls(impressions=Impressions.none(), listen_s=np.empty(0), signals=objects([]))


class PlayingTime(Struct, frozen=True):
    """Milliseconds of listening, by whether they counted."""

    played_ms: float = 0.0
    missed_ms: float = 0.0
    """What lay past the window, beside `played_ms` that lay within it."""
    cut_ms: float = 0.0
    """The part of `missed_ms` that came in time, in streams that were longer than the window."""


class JoinCounters(Struct, omit_defaults=True):
    """One shard's totals, up to the `Events` record at `offset`."""

    offset: int = -1
    records: int = 0
    """Events and dead letters, without the repeats of intake."""
    counts: Counts = field(default_factory=Counts)
    """The counts other than `impressions`, `streams`, `skipped` and `unseen`, which the reward stage keeps."""
    playing: PlayingTime = PlayingTime()
    last_cut: tuple[int, str, float] = (0, "", 0.0)
    """A recent stream that was cut to the window: its impression's time and id, and the milliseconds it reported."""
    shown_ms: tuple[int, int] | None = None
    """When the earliest and the latest of its impressions were shown, whether or not they have closed."""

    def copy(self) -> "JoinCounters":
        counts = structs.replace(self.counts, dead_letters_by_cause=dict(self.counts.dead_letters_by_cause))
        return structs.replace(self, counts=counts)


class Forget(Struct):
    """Asks that some users be forgotten, with all that they were shown up to `time_ms`."""

    user_hashes: Ints
    """The hashes of the users, sorted."""
    time_ms: int


class ForgetRequest(Struct):
    """A request as it is kept beside an input, for any namespace that comes to read that."""

    user_hashes: Ints
    time_ms: int
    is_time_of_arrival: bool
    """On the wall clock it covers all that has arrived by `time_ms`. Otherwise, all that was shown by then."""

    def under(self, window_ms: int) -> Forget:
        """An impression may be dated up to a window after its arrival, by a sender whose clock is fast."""
        return Forget(self.user_hashes, self.time_ms + window_ms if self.is_time_of_arrival else self.time_ms)


class ShardOutcomes(Struct, omit_defaults=True):
    """The next outcomes of one shard, which may be none."""

    stored_as: ClassVar[str] = "outcomes"

    outcomes: Outcomes
    until_ms: int
    """The shard has now emitted every impression that was shown before this."""
    counters: JoinCounters
    forget: Forget | None = None
    """A request that `longplay forget` has put among the records of shard 0. Such a record has nothing else."""
    catalogue: NumberedChanges | None = None
    """Shard 0 sends these before any record whose watermark has passed them. Such a record has nothing else."""

    @classmethod
    def asking(cls, forget: Forget) -> "ShardOutcomes":
        return cls(outcomes=Outcomes.none(), until_ms=NEVER_MS, counters=JoinCounters(), forget=forget)

    @classmethod
    def changing(cls, catalogue: NumberedChanges) -> "ShardOutcomes":
        return cls(outcomes=Outcomes.none(), until_ms=NEVER_MS, counters=JoinCounters(), catalogue=catalogue)

    def __len__(self) -> int:
        return len(self.outcomes)

    @property
    def has_whole_counters(self) -> bool:
        """Whether `counters` cover a whole step of the join. One that closes many impressions takes several records."""
        return not len(self) or self.until_ms > int(self.outcomes.impressions.time_ms[-1])

    def rows(self, start: int, stop: int) -> "ShardOutcomes":
        until_ms = self.until_ms if stop >= len(self) else int(self.outcomes.impressions.time_ms[stop - 1])
        return ShardOutcomes(self.outcomes[start:stop], until_ms, self.counters)


class Excluded(Struct):
    """A range of impressions that `longplay exclude` has taken back."""

    from_ms: int
    to_ms: int
    made_ms: int
    """The real time of the command, which tells it from any other."""
    impressions: int = 0
    """How many impressions are in this range, and in no earlier one."""

    def holds(self, time_ms: Ints) -> Array:
        return (self.from_ms <= time_ms) & (time_ms < self.to_ms)

    def public(self) -> Exclusion:
        return Exclusion(
            start=rfc3339(self.from_ms),
            to=rfc3339(self.to_ms),
            impressions=self.impressions,
            made=rfc3339(self.made_ms),
        )


class Progress(Struct, omit_defaults=True):
    """How far the join and the rewards have come."""

    offset: int
    """The sum of the shards' offsets in `events`. It orders the reports that have the same time."""
    until_ms: int
    """Every impression shown before this has closed."""
    counts: Counts
    listen_s: ListenTime
    excluded: list[Excluded] = []
    rebuilt_ms: int = 0
    """The real time of the last rebuild, or 0."""
    losses: list[AlertKind] = []
    """The active alerts which say that whole events are being lost."""
    shown_ms: tuple[int, int] | None = None
    """When the earliest and the latest impression of any shard were shown."""


_NO_COLUMNS = "first", "progress", "fingerprints", "restore_point"
"""The fields of `Examples` that belong to the whole record."""


class Examples(Struct, omit_defaults=True):
    """Closed impressions with their rewards, by (time, id). They are numbered from `first`.

    The columns are those of `Impressions` that a learner reads, so no text of an id is among them.
    """

    stored_as: ClassVar[str] = "examples"

    first: int
    time_ms: Ints
    propensity: Floats
    candidate_sets: CandidateSets
    chosen: Ints
    policy: Objects
    listen_s: Floats
    decision: Ints
    position: Ints
    dropped_candidates: Ints
    rewards: dict[str, Floats] = {}
    cells: dict[str, Ints] = {}
    """Each example's user cluster and item cluster, by grouping. An unknown cluster is -1."""
    progress: Progress | None = None
    fingerprints: dict[str, int] = {}
    """Hashes of the definitions behind `rewards` and `cells`, by section, since names are reused. Format 1 has none."""
    segments: dict[str, Objects] = {}
    """The name of each example's segment, by feature."""
    assignments: Categories[Assignment] | None = None
    """The rollout of each example. The column is None if no example here is part of one."""
    user_hashes: Ints | None = None
    """The hash of each example's user. Format 2 has this column only beside `assignments`."""
    limited: Array | None = None
    """Whether each example's account has had its share of the evidence. The column is None if no account has."""
    restore_point: int | None = None
    """A record with no rows may ask each learner to write its part of this restore point."""
    named: Objects | None = None
    """The packed `NamedImpression` of each example, or b"". The column is None if no example here has one."""
    cards: Cards | None = None
    slots: Ints | None = None
    is_unseen: Array | None = None
    sent_names: Categories[SentNames] | None = None
    mixtures: Categories[Mixture] | None = None

    @classmethod
    def none(cls, first: int, progress: Progress | None) -> "Examples":
        whole = np.empty(0, np.int64)
        real = np.empty(0)
        return cls(
            first=first,
            time_ms=whole,
            propensity=real,
            candidate_sets=CandidateSets.of([]),
            chosen=whole,
            policy=objects([]),
            listen_s=real,
            decision=whole,
            position=whole,
            dropped_candidates=whole,
            rewards={},
            cells={},
            progress=progress,
        )

    def __len__(self) -> int:
        return len(self.time_ms)

    @property
    def evaluable(self) -> Array:
        """Whether each has a propensity and all its candidates."""
        return np.asarray((self.propensity > 0) & (self.dropped_candidates == 0))

    @property
    def counted(self) -> Array:
        return np.ones(len(self), bool) if self.limited is None else ~self.limited

    @property
    def is_later_slot(self) -> Array:
        """Whether each follows the first slot of its page or slate, whose user and context it repeats."""
        if self.slots is None:
            return np.zeros(len(self), bool)
        number = self.position if self.cards is None else np.maximum(self.position, self.cards.number)
        return np.asarray((self.slots > 0) & (number > 1))

    def candidates(self, kept: Ints) -> Ints:
        """Returns how many candidates each had, given how many its features hold."""
        return np.maximum(kept, self.dropped_candidates)

    def where(self, rows: Selection) -> "Examples":
        """Returns some of the rows, which then have no numbers."""
        changed: dict[str, Any] = {"progress": None}
        for name, value in structs.asdict(self).items():
            if value is not None and name not in _NO_COLUMNS:
                changed[name] = taken(value, rows)
        return structs.replace(self, **changed)

    def rows(self, start: int, stop: int) -> "Examples":
        progress = self.progress if stop >= len(self) else None
        return structs.replace(self.where(slice(start, stop)), first=self.first + start, progress=progress)
