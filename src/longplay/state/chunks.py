"""A large value is stored as chunks that fit in Kafka. Each is named by its content, so an unchanged one is known."""

from collections.abc import Callable
from typing import Any, TypeVar

from xxhash import xxh3_128_hexdigest

from longplay.schemas.packing import decode, encode

T = TypeVar("T")

CHUNK_BYTES = 512 * 1024
CHUNKS_PER_WRITE = 16
_INLINE_BYTES = 4096

Chunks = dict[str, memoryview]


def split(value: object, chunks: Chunks) -> list[str]:
    """Adds the chunks of `value` to `chunks`.

    Returns the names of those that hold its MessagePack, in which each large array names chunks of its own.
    """

    def store(data: memoryview) -> list[str]:
        # Cut from the end, so that a queue which has lost its head keeps its other chunks.
        stops = reversed(range(len(data), 0, -CHUNK_BYTES))
        pieces = [data[max(stop - CHUNK_BYTES, 0) : stop] for stop in stops]
        names = [xxh3_128_hexdigest(piece) for piece in pieces]
        chunks.update(zip(names, pieces, strict=True))
        return names

    return store(memoryview(encode(value, lambda data: store(data) if len(data) > _INLINE_BYTES else data)))


def assemble(names: list[str], kind: type[T], version: int, read: Callable[[str], bytes]) -> T:
    """Returns the value that `split` gave these names."""

    def concatenate(content: Any) -> bytearray:
        return bytearray(content) if isinstance(content, bytes) else bytearray().join(map(read, content))

    return decode(concatenate(names), kind, version, concatenate)
