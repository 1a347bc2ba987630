"""Follows a checkpoint log that another process writes, and holds its state only once."""

import mmap
from contextlib import suppress
from typing import Any, Generic, NamedTuple

from longplay.schemas.errors import FormatError
from longplay.schemas.packing import decode, format_of, unpack
from longplay.schemas.times import NEVER_MS
from longplay.state.checkpoint_log import MANIFEST, Manifest, State, epoch_of

_MAPPED_BYTES = 64 * 1024
_HUGE_PAGES_BYTES = 4 * 2**20
"""From this size on numpy, too, asks for huge pages, which make scattered reads quicker."""


class _ManifestRecord(NamedTuple):
    number: int
    """The record's place among those that the follower has taken."""
    packed: bytes


class CheckpointFollower(Generic[State]):
    """The last committed state of a checkpoint log. Successive states share arrays, and must not be changed.

    A chunk is held by itself only until a manifest names it. From then on it is a view of the array that it is part of.
    """

    def __init__(self, topic: str, state: type[State]) -> None:
        self._topic = topic
        self._state = state
        self.complete_until_ms = NEVER_MS
        """What the writer has last said of the state that `changed` returned."""
        self._records = 0
        self._is_new = False
        self._manifests: dict[int, _ManifestRecord] = {}
        """The last manifest of each epoch."""
        self._chunks: dict[str, memoryview] = {}
        self._arrivals: dict[str, dict[int, int]] = {}
        """By a chunk's name and each epoch that has it in the topic, the number of its record."""
        self._damage: dict[str, str] = {}
        """Why a chunk could not be unpacked, by its name."""
        self._names: list[str] = []
        """The `Manifest.state` of the last state."""
        self._buffers: dict[tuple[str, ...], memoryview] = {}
        """The bytes of the last state, by the names of their chunks."""

    def add(self, key: bytes | None, value: bytes | None) -> None:
        """Takes the topic's next record."""
        if not key or (epoch := epoch_of(key)) < 0:
            return
        self._records += 1
        name = key.partition(b"/")[2].decode(errors="replace")
        if name == MANIFEST:
            self._is_new = True
            if value:
                self._manifests[epoch] = _ManifestRecord(self._records, value)
            else:
                self._manifests.pop(epoch, None)
        elif value:
            self._arrivals.setdefault(name, {})[epoch] = self._records
            if name not in self._chunks:
                self._unpack(name, value, self._place(epoch, name))
        else:
            self._drop(name, epoch)

    def start_afresh(self) -> None:
        """Forgets a topic that was made again. The new one's epochs begin at 0, and the old would outrank them."""
        self._manifests = {}
        self._arrivals = {}

    def changed(self) -> State | None:
        """Returns the committed state, if it is another than at the last call."""
        if not (self._is_new and self._manifests):
            return None
        self._is_new = False
        epoch = max(self._manifests)
        arrival = self._manifests[epoch]
        manifest = unpack(arrival.packed, Manifest, self._place(epoch, MANIFEST))
        state = None
        if manifest.state != self._names:
            state = self._assemble(manifest.state, epoch, format_of(arrival.packed))
            self._drop_replaced(epoch, arrival.number)
        self.complete_until_ms = manifest.complete_until_ms
        return state

    def _unpack(self, name: str, value: bytes, place: str) -> None:
        try:
            data = unpack(value, bytes, place)
        except FormatError as error:
            self._damage[name] = str(error)
            return
        self._chunks[name] = _buffer(len(data))
        self._chunks[name][:] = data

    def _drop(self, name: str, epoch: int) -> None:
        epochs = self._arrivals.get(name, {})
        epochs.pop(epoch, None)
        if not epochs:
            self._arrivals.pop(name, None)
            self._chunks.pop(name, None)
            self._damage.pop(name, None)

    def _drop_replaced(self, epoch: int, number: int) -> None:
        """Drops what came before a manifest and is not part of its state. A reader that was away misses tombstones."""
        used = {name for names in self._buffers for name in names}
        for name in self._chunks.keys() - used:
            arrivals = self._arrivals.get(name, {}).items()
            if not any(own > epoch or (own == epoch and arrived > number) for own, arrived in arrivals):
                self._arrivals.pop(name, None)
                del self._chunks[name]

    def _assemble(self, names: list[str], epoch: int, version: int) -> State:
        buffers: dict[tuple[str, ...], memoryview] = {}

        def load(content: Any) -> Any:
            if isinstance(content, bytes):
                return bytearray(content)
            key = tuple(content)
            buffers[key] = self._joined(key, buffers.get(key) or self._buffers.get(key), epoch)
            return buffers[key]

        try:
            state = decode(load(names), self._state, version, load)
        except (ValueError, TypeError) as error:
            raise FormatError(f"{self._topic} holds no state of this agent ({error}). Use a new namespace.") from None
        self._names = names
        self._buffers = buffers
        return state

    def _joined(self, names: tuple[str, ...], known: memoryview | None, epoch: int) -> memoryview:
        """Returns these chunks end to end. Each gives up its own memory as soon as it is copied."""
        for name in names:
            if name not in self._chunks:
                place = self._place(epoch, name)
                missing = f"{place} is missing. Restore it, or start again in a new namespace."
                raise FormatError(self._damage.get(name, missing))
        sizes = [len(self._chunks[name]) for name in names]
        joined = known or _buffer(sum(sizes))
        start = 0
        for name, size in zip(names, sizes, strict=True):
            part = joined[start : start + size]
            if known is None:
                part[:] = self._chunks[name]
            self._chunks[name] = part
            start += size
        return joined

    def _place(self, epoch: int, name: str) -> str:
        return f"The record {epoch}/{name} of {self._topic}"


def _buffer(size: int) -> memoryview:
    """Returns new memory. A large piece goes back to the system once it is dropped, which `malloc` does not promise."""
    if size < _MAPPED_BYTES:
        return memoryview(bytearray(size))
    mapped = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    if size >= _HUGE_PAGES_BYTES:
        with suppress(AttributeError, OSError):  # only Linux has them
            mapped.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(mapped)
