"""A large value as records that fit in Kafka. Each is named by its content, so one that has not changed is known."""

from collections.abc import Callable
from typing import Any, TypeVar

from xxhash import xxh3_128_hexdigest

from longplay.schemas.packing import decode, encode

T = TypeVar("T")

CHUNK_BYTES = 512 * 1024
CHUNKS_PER_WRITE = 16
_INLINE_BYTES = 4096

Chunks = dict[str, memoryview]
Joined = dict[tuple[str, ...], bytearray]
"""Arrays that have been put together, by the names of their chunks."""


def split(value: object, chunks: Chunks) -> list[str]:
    """Adds the chunks of `value` to `chunks`.

    Returns the names of those that hold its MessagePack, in which each large array names chunks of its own.
    """

    def store(data: memoryview) -> list[str]:
        # Cut from the end, so that a queue which has lost its head keeps its other chunks.
        pieces = [data[max(stop - CHUNK_BYTES, 0) : stop] for stop in range(len(data), 0, -CHUNK_BYTES)][::-1]
        names = [xxh3_128_hexdigest(piece) for piece in pieces]
        chunks.update(zip(names, pieces, strict=True))
        return names

    return store(memoryview(encode(value, lambda data: store(data) if len(data) > _INLINE_BYTES else data)))


def joined(
    names: list[str], kind: type[T], version: int, read: Callable[[str], bytes], last: Joined | None = None
) -> T:
    """The value that `split` gave these names. One that is only read can share its arrays with the `last`."""
    used: Joined = {}

    def join(content: Any) -> bytearray:
        if isinstance(content, bytes):
            return bytearray(content)
        key = tuple(content)
        used[key] = (last or {}).get(key) or bytearray().join(map(read, content))
        return used[key]

    value = decode(join(names), kind, version, join)
    if last is not None:
        last.clear()
        last.update(used)
    return value
