"""A processor's checkpoints, in one partition of a compacted topic and its local table.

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
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

from msgspec import Struct, field, structs
from xxhash import xxh3_128_hexdigest

from longplay.schemas.errors import FormatError
from longplay.schemas.packing import decode, encode, format_of, pack, unpack
from longplay.state.storage import LocalTable, Pair, Stored, TopicLog

log = logging.getLogger(__name__)

State = TypeVar("State")
Results = TypeVar("Results")

CHUNK_BYTES = 512 * 1024
_INLINE_BYTES = 4096
_CHUNKS_PER_WRITE = 16
_MANIFEST = "manifest"

Chunks = dict[str, memoryview]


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
    """The chunks of the state's MessagePack, in which each large array names chunks of its own."""
    job_results: list[str] = field(name="decisions")


class Checkpoint(Struct, Generic[State, Results]):
    positions: list[Position]
    state: State
    job_results: Results


class CheckpointLog:
    def __init__(self, log: TopicLog, topic: str, table: LocalTable, partition: int = 0) -> None:
        self._log, self._topic, self._table, self._partition = log, topic, table, partition
        self._epoch = self._end = 0
        self._written: set[str] = set()
        self._manifest: Manifest | None = None

    async def claim(self, state: type[State], job_results: type[Results]) -> Checkpoint[State, Results] | None:
        """Become the owner, and read the last checkpoint. Call `write` next."""
        sent = await self._log.append(self._topic, [(b"claim", pack(None))], self._partition)
        self._epoch, self._end, self._written, self._manifest = sent.first, sent.end, set(), None
        await self._catch_up()
        last = await self._last_manifest()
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

    async def is_mine(self) -> bool:
        return (await self._log.bounds(self._topic, self._partition))[1] == self._end

    async def write(self, positions: list[Position], state: object, job_results: object) -> None:
        chunks: Chunks = {}
        manifest = await self._log.compute(
            lambda: Manifest(positions, _split(state, chunks), _split(job_results, chunks))
        )
        first = self._manifest is None
        await self._commit(manifest, chunks)
        unneeded = [_key(self._epoch, name) for name in sorted(self._written - chunks.keys())]
        if first:
            unneeded += [key for key in self._table if key != b"claim" and _epoch(key) < self._epoch]
        self._written = set(chunks)
        await self._append([(key, None) for key in unneeded])

    async def amend(self, job_results: object) -> None:
        """Add job results to the last checkpoint, for a replay from there to find."""
        assert self._manifest, "write comes first"
        chunks: Chunks = {}
        names = await self._log.compute(lambda: _split(job_results, chunks))
        await self._commit(structs.replace(self._manifest, job_results=names), chunks)

    async def _commit(self, manifest: Manifest, chunks: Chunks) -> None:
        new = [name for name in chunks if name not in self._written]
        while new:
            names, new = new[:_CHUNKS_PER_WRITE], new[_CHUNKS_PER_WRITE:]
            await self._append(await self._log.compute(partial(self._packed, names, chunks)))
            self._written.update(names)
        await self._append([(_key(self._epoch, _MANIFEST), pack(manifest))])
        self._manifest = manifest

    async def _last_manifest(self) -> Stored | None:
        """Finds the last manifest that was written and not deleted. It lies near the end, so that is read first."""
        deleted: set[bytes | None] = set()
        stop, size = self._epoch, _CHUNKS_PER_WRITE
        while stop > 0:
            start = max(stop - size, 0)
            batches = self._log.read(self._topic, start, stop, self._partition)
            manifests = [each async for records in batches for each in records if _is_manifest(each.key or b"")]
            for record in reversed(manifests):
                if record.value is None:
                    deleted.add(record.key)
                elif record.key not in deleted:
                    return record
            stop, size = start, 4 * size
        return None

    def _packed(self, names: list[str], chunks: Chunks) -> list[Pair]:
        return [(_key(self._epoch, name), pack(chunks[name])) for name in names]

    async def _append(self, records: list[Pair]) -> None:
        """Kafka first, and the local table second: the table must never hold what the topic lacks."""
        if not records:
            return
        sent = await self._log.append(self._topic, records, self._partition)
        if (sent.first, sent.end) != (self._end, self._end + len(records)):
            raise Superseded
        self._end = sent.end
        if self._table.next_offset() == sent.first:
            self._table.apply([Stored(offset, *pair) for offset, pair in enumerate(records, sent.first)], sent.end)

    async def _catch_up(self) -> None:
        """Bring the table up to the claim. Faust may be filling it too, in which case go on from where that is."""
        while (expected := self._table.next_offset()) < self._end:
            async for records in self._log.read(self._topic, expected, self._end, self._partition):
                if self._table.next_offset() != expected:
                    break
                expected = records[-1].offset + 1
                self._table.apply([record for record in records if record.key], expected)


async def read_latest(log: TopicLog, topic: str, end: int, partition: int = 0) -> dict[bytes, bytes]:
    """The latest record of each key below the offset `end`."""
    values: dict[bytes, bytes | None] = {}
    async for records in log.read(topic, 0, end, partition):
        values.update((key, value) for _, key, value in records if key)
    return {key: value for key, value in values.items() if value is not None}


def checkpoint_format(records: LocalTable | dict[bytes, bytes]) -> int | None:
    """The format of the checkpoint that counts. None if there is none."""
    manifests = [key for key in records if _is_manifest(key)]
    return format_of(records.get(max(manifests, key=_epoch)) or b"") if manifests else None


def read_checkpoint(
    records: LocalTable | dict[bytes, bytes], topic: str, state: type[State], job_results: type[Results]
) -> Checkpoint[State, Results] | None:
    """The checkpoint that counts, among the latest records of each key."""
    epochs = [_epoch(key) for key in records if _is_manifest(key)]
    if not epochs:
        return None

    def read(name: str, kind: Any) -> Any:
        key = _key(max(epochs), name)
        place, value = f"The record {key.decode()} of {topic}", records.get(key)
        if value is None:
            raise FormatError(f"{place} is missing. Restore it, or start again in a new namespace.")
        return unpack(value, kind, place)

    def join(content: bytes | list[str]) -> bytearray:
        return bytearray(content) if isinstance(content, bytes) else bytearray().join(read(n, bytes) for n in content)

    manifest: Manifest = read(_MANIFEST, Manifest)
    version = checkpoint_format(records) or 0
    try:
        saved = decode(join(manifest.state), state, version, join)
        return Checkpoint(manifest.positions, saved, decode(join(manifest.job_results), job_results, version, join))
    except (ValueError, TypeError) as error:
        raise FormatError(f"{topic} holds no state of this agent ({error}). Use a new namespace.") from None


def _key(epoch: int, name: str) -> bytes:
    return f"{epoch}/{name}".encode()


def _is_manifest(key: bytes) -> bool:
    return key.endswith(_MANIFEST.encode())


def _epoch(key: bytes) -> int:
    head = key.partition(b"/")[0]
    return int(head) if head.isdigit() else -1


def _split(value: object, chunks: Chunks) -> list[str]:
    """Add the chunks of `value` to `chunks`, and return the names of those that hold its MessagePack."""

    def store(data: memoryview) -> list[str]:
        # Cut from the end, so that a queue which has lost its head keeps its other chunks.
        pieces = [data[max(stop - CHUNK_BYTES, 0) : stop] for stop in range(len(data), 0, -CHUNK_BYTES)][::-1]
        names = [xxh3_128_hexdigest(piece) for piece in pieces]
        chunks.update(zip(names, pieces, strict=True))
        return names

    return store(memoryview(encode(value, lambda data: store(data) if len(data) > _INLINE_BYTES else data)))
