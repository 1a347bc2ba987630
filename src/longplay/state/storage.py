"""Durable state needs these of a broker and of a disk. Kafka and RocksDB provide them, as does a simulation."""

from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

T = TypeVar("T")
Pair = tuple[bytes | None, bytes | None]


class Stored(NamedTuple):
    offset: int
    key: bytes | None
    value: bytes | None


class Sent(NamedTuple):
    first: int
    end: int
    """The offset after the last record. Another writer's records may lie between."""
    stamp_ms: int


class TopicLog(Protocol):
    async def append(self, topic: str, records: Sequence[Pair], partition: int = 0) -> Sent:
        """Writes to one partition, in order. Returns when all is durable."""

    def read(self, topic: str, start: int, end: int, partition: int = 0) -> AsyncGenerator[list[Stored]]:
        """Yields what is left of those offsets of one partition."""

    async def bounds(self, topic: str, partition: int) -> tuple[int, int]:
        """Returns the earliest offset that is kept, and the next to be written."""

    async def compute(self, work: Callable[[], T]) -> T:
        """Does long work without starving the connections."""


class LocalTable(Protocol):
    """A local copy of one partition of a compacted topic."""

    def next_offset(self) -> int: ...

    def apply(self, records: Sequence[Stored], next_offset: int) -> None: ...

    def get(self, key: bytes) -> bytes | None: ...

    def __iter__(self) -> Iterator[bytes]:
        """Yields the table's keys."""


class TableInMemory(dict[bytes, bytes]):
    """A `LocalTable` for a command, which has no state folder."""

    applied = 0

    def next_offset(self) -> int:
        return self.applied

    def apply(self, records: Sequence[Stored], next_offset: int) -> None:
        for _, key, value in records:
            if value is None:
                self.pop(key or b"", None)
            else:
                self[key or b""] = value
        self.applied = next_offset

    def __iter__(self) -> Iterator[bytes]:
        return iter(list(self.keys()))
