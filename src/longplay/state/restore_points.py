"""Restore points are copies of the state of `reward` and the learners, from which `longplay exclude` rebuilds.

A restore point has a part for each of those agents, all as of one place in `examples`. A part is chunks in one topic,
and then an entry in another, which is small enough to read whole. Kafka's retention ends both.

`reward` stores its part after a checkpoint, and puts a record with no rows into `examples`. Each learner stores its own
part when it reaches that record, however far behind it is, as at a checkpoint barrier in Flink.

The result of a rebuild is stored in the same way. One last entry commits it, and each agent then takes its part as its
next checkpoint.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct

from longplay.schemas.errors import FormatError
from longplay.schemas.packed import Excluded
from longplay.schemas.packing import format_of, pack, unpack
from longplay.schemas.times import Duration
from longplay.state.checkpoint_log import Checkpoint, Position, read_latest
from longplay.state.chunks import CHUNKS_PER_WRITE, Chunks, assemble, split
from longplay.state.storage import Pair, TopicLog

T = TypeVar("T")

Writes = list[tuple[str, list[Pair]]]
"""Records for topics of one partition, in the order in which to append them."""


class Part(Struct, tag="part"):
    """One agent's state in a restore point."""

    id: int
    """The real time at which `reward` began the restore point."""
    agent: str
    positions: list[Position]
    time_ms: int
    """The agent has learned from no impression of this time or later."""
    excluded: list[Excluded]
    """The ranges that it has not learned from."""
    first: int = 0
    end: int = 0
    """The offsets of its chunks run from `first` up to `end`."""
    state: list[str] = []
    writes: list[str] = []
    """The chunks of what must be sent when a rebuild takes effect. Only a rebuild's result has any."""


class Commit(Struct, tag="commit"):
    """This entry makes the restore point of this id the present state."""

    id: int


class RestoreIndex(NamedTuple):
    parts: dict[int, dict[str, Part]]
    """The parts by id and agent, oldest first."""
    commits: list[int]

    @property
    def committed(self) -> dict[str, Part]:
        """The parts of the last rebuild, by agent."""
        return self.parts.get(self.commits[-1], {}) if self.commits else {}

    def pending(self, agent: str, rebuilt_ms: int) -> Part | None:
        """Returns the agent's part of the last rebuild, if that is later than the one that its checkpoint has."""
        part = self.committed.get(agent)
        return part if part and part.id > rebuilt_ms else None


def interval_ms(retention_ms: int) -> int:
    return min(Duration("1d"), retention_ms // 7)


class RestorePoints:
    def __init__(self, log: TopicLog, index_topic: str, chunk_topic: str) -> None:
        self._log = log
        self._index_topic = index_topic
        self._chunk_topic = chunk_topic

    async def index(self) -> RestoreIndex:
        """Returns the parts whose chunks are all still there, without those of a rebuild that was cut off."""
        index = RestoreIndex(parts={}, commits=[])
        earliest, end = await self._log.bounds(self._index_topic, 0)
        if earliest == end:
            return index
        first_chunk, _ = await self._log.bounds(self._chunk_topic, 0)
        kind: Any = Part | Commit
        async for records in self._log.read(self._index_topic, earliest, end):
            for offset, _, value in records:
                entry = unpack(value, kind, f"Offset {offset} of {self._index_topic}")
                if isinstance(entry, Commit):
                    index.commits.append(entry.id)
                elif entry.first >= first_chunk:
                    index.parts.setdefault(entry.id, {})[entry.agent] = entry
        for id, parts in list(index.parts.items()):
            if id not in index.commits and any(part.writes for part in parts.values()):
                del index.parts[id]
        return index

    async def store(self, part: Part, state: object, writes: Writes | None = None) -> None:
        """Writes a state's chunks, and notes in `part` where they are. The part counts once `add` has had it."""
        chunks: Chunks = {}
        part.state = await self._log.compute(partial(split, state, chunks))
        part.writes = [] if writes is None else split(writes, chunks)
        names = list(chunks)
        for start in range(0, len(names), CHUNKS_PER_WRITE):
            records = await self._log.compute(partial(_packed, names[start : start + CHUNKS_PER_WRITE], chunks))
            sent = await self._log.append(self._chunk_topic, records)
            if start == 0:
                part.first = sent.first
            part.end = sent.end

    async def add(self, entry: Part | Commit) -> None:
        await self._log.append(self._index_topic, [(None, pack(entry))])

    async def adopt(self, part: Part, kind: type[T]) -> Checkpoint[T, Any]:
        """Sends what goes with an agent's part of a rebuild, and returns the checkpoint that it must write next."""
        state, writes = await self.load(part, kind)
        for topic, records in writes:
            await self._log.append(topic, records)
        return Checkpoint(positions=part.positions, state=state, job_results={})

    async def load(self, part: Part, kind: type[T]) -> tuple[T, Writes]:
        records = await read_latest(self._log, self._chunk_topic, part.end, start=part.first)

        def stored(name: str) -> bytes:
            if name.encode() not in records:
                raise FormatError(f"A restore point in {self._chunk_topic} has just expired. Try again.")
            return records[name.encode()]

        def read(name: str) -> bytes:
            return unpack(stored(name), bytes, f"The record {name} of {self._chunk_topic}")

        version = format_of(stored(part.state[0]))
        state = await self._log.compute(partial(assemble, part.state, kind, version, read))
        writes = assemble(part.writes, Writes, version, read) if part.writes else []
        return state, writes


def _packed(names: Sequence[str], chunks: Chunks) -> list[Pair]:
    return [(name.encode(), pack(chunks[name])) for name in names]
