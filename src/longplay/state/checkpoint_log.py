"""A processor's checkpoints are kept in one partition of a compacted topic and its local table.

A checkpoint is chunks, named by their content, and then one manifest that makes them count. A chunk
that the last checkpoint had is not written again.

Kafka cannot stop a worker that froze, lost its partition and woke from writing here. So each owner
first writes a claim, whose offset is its epoch, and all its keys carry that epoch. It deletes only
keys of its own epoch or below, and only once a manifest of its own is durable. Hence the manifest of
the highest epoch always has its chunks. That may be an older state than some other worker reached,
which costs a replay and nothing else.

The local table only saves reading. The topic says whether there is a checkpoint, and the table is used only if it
holds the topic's last manifest and all of that one's chunks.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

from msgspec import Struct, field, structs

from longplay.schemas.errors import FormatError
from longplay.schemas.packing import format_of, pack, unpack
from longplay.schemas.times import NEVER_MS
from longplay.state.chunks import CHUNKS_PER_WRITE, Chunks, assemble, split
from longplay.state.storage import LocalTable, Pair, Stored, TableInMemory, TopicLog

log = logging.getLogger(__name__)

State = TypeVar("State")
Results = TypeVar("Results")

MANIFEST = "manifest"


class Superseded(Exception):
    """Another worker has written to the checkpoint log. Claim it again, and go on from what is there."""


class Position(Struct):
    """How much of one of its inputs a state has taken in."""

    topic_id: str
    next_offset: int


class Manifest(Struct):
    stored_as: ClassVar[str] = "manifest"

    positions: list[Position]
    state: list[str]
    job_results: list[str] = field(name="decisions")
    complete_until_ms: int = NEVER_MS
    """In a log that servers follow, the state holds all that takes effect before this time."""


class Checkpoint(Struct, Generic[State, Results]):
    positions: list[Position]
    state: State
    job_results: Results


class KeysInMemory(TableInMemory):
    """A table that keeps only the keys of chunks. Their writer has the content, and needs to know what to delete."""

    def apply(self, records: Sequence[Stored], next_offset: int) -> None:
        kept = [
            each._replace(value=b"") if each.value and not is_manifest(each.key or b"") else each for each in records
        ]
        super().apply(kept, next_offset)


class CheckpointLog:
    def __init__(self, log: TopicLog, topic: str, table: LocalTable, partition: int = 0) -> None:
        self._log = log
        self._topic = topic
        self._table = table
        self._partition = partition
        self._epoch = 0
        self._end = 0
        self._written: set[str] = set()
        self._manifest: Manifest | None = None

    async def claim(self, state: type[State], job_results: type[Results]) -> Checkpoint[State, Results] | None:
        """Becomes the owner, and reads the last checkpoint. Call `write` next."""
        await self.claim_unread()
        last = await last_manifest(self._log, self._topic, self._epoch, self._partition)
        if last is None:
            return None
        if self._table.get(last.key or b"") == last.value:
            with suppress(FormatError):
                if checkpoint := read_checkpoint(self._table, self._topic, state, job_results):
                    return checkpoint
        log.warning("The state folder's copy of %s is incomplete, so all of that topic is read.", self._topic)
        records = await read_latest(self._log, self._topic, self._end, self._partition)
        self._table.apply([Stored(self._end - 1, key, records.get(key)) for key in {*self._table, *records}], self._end)
        return read_checkpoint(records, self._topic, state, job_results)

    async def claim_unread(self) -> None:
        """Becomes the owner, for a writer that has its state from elsewhere. Call `write` next."""
        sent = await self._log.append(self._topic, [(b"claim", pack(None))], self._partition)
        self._epoch = sent.first
        self._end = sent.end
        self._written = set()
        self._manifest = None
        await catch_up(self._log, self._topic, self._partition, self._table, self._end)

    async def is_mine(self) -> bool:
        """Returns whether nobody else has written to the log since this owner last did."""
        _, end = await self._log.bounds(self._topic, self._partition)
        return end == self._end

    async def write(
        self, positions: list[Position], state: object, job_results: object, complete_until_ms: int = NEVER_MS
    ) -> None:
        chunks: Chunks = {}
        manifest = await self._log.compute(
            lambda: Manifest(
                positions=positions,
                state=split(state, chunks),
                job_results=split(job_results, chunks),
                complete_until_ms=complete_until_ms,
            )
        )
        first = self._manifest is None
        await self._commit(manifest, chunks)
        unneeded = [_key(self._epoch, name) for name in sorted(self._written - chunks.keys())]
        if first:
            unneeded += [key for key in self._table if key != b"claim" and epoch_of(key) < self._epoch]
        self._written = set(chunks)
        await self._append([(key, None) for key in unneeded])

    async def amend(self, job_results: object) -> None:
        """Adds job results to the last checkpoint, for a replay from there to find."""
        assert self._manifest, "write comes first"
        chunks: Chunks = {}
        names = await self._log.compute(lambda: split(job_results, chunks))
        await self._commit(structs.replace(self._manifest, job_results=names), chunks)

    async def advance(self, positions: list[Position], complete_until_ms: int) -> None:
        """Says that the state is still the same at a later place. It writes only a manifest."""
        assert self._manifest, "write comes first"
        manifest = structs.replace(self._manifest, positions=positions, complete_until_ms=complete_until_ms)
        await self._commit(manifest, {})

    async def _commit(self, manifest: Manifest, chunks: Chunks) -> None:
        new = [name for name in chunks if name not in self._written]
        while new:
            names = new[:CHUNKS_PER_WRITE]
            new = new[CHUNKS_PER_WRITE:]
            await self._append(await self._log.compute(partial(self._packed, names, chunks)))
            self._written.update(names)
        await self._append([(_key(self._epoch, MANIFEST), pack(manifest))])
        self._manifest = manifest

    def _packed(self, names: list[str], chunks: Chunks) -> list[Pair]:
        return [(_key(self._epoch, name), pack(chunks[name])) for name in names]

    async def _append(self, records: list[Pair]) -> None:
        """Writes to Kafka first and to the local table second, since the table must never hold what the topic lacks."""
        if not records:
            return
        sent = await self._log.append(self._topic, records, self._partition)
        if (sent.first, sent.end) != (self._end, self._end + len(records)):
            raise Superseded
        self._end = sent.end
        if self._table.next_offset() == sent.first:
            stored = [Stored(offset, key, value) for offset, (key, value) in enumerate(records, sent.first)]
            self._table.apply(stored, sent.end)


async def last_manifest(log: TopicLog, topic: str, end: int, partition: int = 0) -> Stored | None:
    """Finds the last manifest that was written and not deleted. It lies near the end, so that is read first."""
    deleted: set[bytes | None] = set()
    stop = end
    size = CHUNKS_PER_WRITE
    while stop > 0:
        start = max(stop - size, 0)
        manifests = []
        async for records in log.read(topic, start, stop, partition):
            manifests += [record for record in records if is_manifest(record.key or b"")]
        for record in reversed(manifests):
            if record.value is None:
                deleted.add(record.key)
            elif record.key not in deleted:
                return record
        stop = start
        size = 4 * size
    return None


async def catch_up(log: TopicLog, topic: str, partition: int, table: LocalTable, end: int) -> None:
    """Brings a table up to an offset. Faust may be filling it too, in which case it goes on from where that is."""
    while (expected := table.next_offset()) < end:
        async for records in log.read(topic, expected, end, partition):
            if table.next_offset() != expected:
                break
            expected = records[-1].offset + 1
            table.apply([record for record in records if record.key], expected)
        else:
            if table.next_offset() == expected < end:  # compaction has taken the last records
                table.apply([], end)


async def read_latest(log: TopicLog, topic: str, end: int, partition: int = 0, start: int = 0) -> dict[bytes, bytes]:
    """Returns the latest record of each key below the offset `end`."""
    values: dict[bytes, bytes | None] = {}
    async for records in log.read(topic, start, end, partition):
        values.update((key, value) for _, key, value in records if key)
    return {key: value for key, value in values.items() if value is not None}


def checkpoint_format(records: LocalTable | dict[bytes, bytes]) -> int | None:
    """Returns the format of the committed checkpoint, or None if there is none."""
    manifests = [key for key in records if is_manifest(key)]
    return format_of(records.get(max(manifests, key=epoch_of)) or b"") if manifests else None


def read_checkpoint(
    records: LocalTable | dict[bytes, bytes],
    topic: str,
    state: type[State],
    job_results: type[Results],
) -> Checkpoint[State, Results] | None:
    """Returns the committed checkpoint, from the latest records of each key."""
    epochs = [epoch_of(key) for key in records if is_manifest(key)]
    if not epochs:
        return None

    def read(name: str, kind: Any = bytes) -> Any:
        key = _key(max(epochs), name)
        place = f"The record {key.decode()} of {topic}"
        value = records.get(key)
        if value is None:
            raise FormatError(f"{place} is missing. Restore it, or start again in a new namespace.")
        return unpack(value, kind, place)

    manifest: Manifest = read(MANIFEST, Manifest)
    version = checkpoint_format(records) or 0
    try:
        saved = assemble(manifest.state, state, version, read)
        results = assemble(manifest.job_results, job_results, version, read)
        return Checkpoint(positions=manifest.positions, state=saved, job_results=results)
    except (ValueError, TypeError) as error:
        raise FormatError(f"{topic} holds no state of this agent ({error}). Use a new namespace.") from None


def _key(epoch: int, name: str) -> bytes:
    return f"{epoch}/{name}".encode()


def is_manifest(key: bytes) -> bool:
    return key.endswith(MANIFEST.encode())


def epoch_of(key: bytes) -> int:
    head = key.partition(b"/")[0]
    return int(head) if head.isdigit() else -1
