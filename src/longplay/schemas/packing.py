"""Every private record is "LP", the format version, and then MessagePack in a checksummed zstd frame."""

from collections.abc import Iterator
from typing import Protocol, Self, TypeVar

import msgspec
import numpy as np
import zstandard

from longplay.schemas.columns import Ints
from longplay.schemas.errors import FormatError
from longplay.schemas.migrations import FORMAT, migrated
from longplay.schemas.stored_arrays import LoadBytes, StoreBytes, read_array, stored_array

PACK_BYTES = 960_000
"""The most that a record of several rows holds, which keeps it under Kafka's default limit of 1 MB."""

_MAGIC = b"LP"
_MAX_UNPACKED_BYTES = 64 * 2**20
_LEVEL = -1
"""The level of zstd. Level 1 would make hashed features a sixth smaller, and take nearly twice as long."""
_QUICK_LEVEL = -20
_SMALL_BYTES = 4096
_SMALL_LEVEL = 3
"""A record of so few bytes is mostly the names of its fields, which only a level above 0 shortens."""
_MANY_ROWS = 256
_MOST_SWELLING = 8

T = TypeVar("T")


class Divisible(Protocol):
    """A record that can be cut between its rows."""

    def __len__(self) -> int: ...

    def rows(self, start: int, stop: int) -> Self: ...


def pack(value: object, quick: bool = False) -> bytes:
    """`quick` is for floating-point numbers. It compresses their runs of zeros, and the rest would gain only 8%."""
    return _framed(encode(value), _QUICK_LEVEL if quick else _LEVEL)


def pack_in_parts(batch: Divisible) -> Iterator[bytes]:
    """Yields records that each fit in Kafka, and that together hold the batch's rows in their order."""
    size = len(batch)
    if size < _MANY_ROWS:
        return _parts(batch, max(size, 1))
    head = batch.rows(0, size // 16)  # so that a batch which is too large is not encoded whole, only to learn that
    data = encode(head)
    return _parts(batch, _rows_that_fit(len(head), _room_taken(data, _framed(data, _LEVEL))))


def pack_stops(sizes: Ints) -> Iterator[int]:
    """Yields, for each pack, the number of the first record after it. With no record there is still one pack.

    >>> list(pack_stops(np.full(5, PACK_BYTES // 2))), list(pack_stops(np.empty(0, int)))
    ([2, 4, 5], [0])
    """
    bytes_before = np.append(0, np.cumsum(sizes))
    stop = 0
    while True:
        fitting = int(np.searchsorted(bytes_before, bytes_before[stop] + PACK_BYTES, "right")) - 1
        stop = min(max(fitting, stop + 1), len(sizes))
        yield stop
        if stop == len(sizes):
            return


def _parts(batch: Divisible, step: int) -> Iterator[bytes]:
    for start in range(0, max(len(batch), 1), step):
        part = batch if step >= len(batch) else batch.rows(start, start + step)
        data = encode(part)
        record = _framed(data, _LEVEL)
        if _room_taken(data, record) <= PACK_BYTES or len(part) <= 1:
            yield record
        else:
            yield from _parts(part, _rows_that_fit(len(part), _room_taken(data, record)))


def _room_taken(data: bytes, record: bytes) -> int:
    """A record counts as it is compressed, since a reader has costs for each. But it must not swell without limit."""
    return max(len(record), len(data) // _MOST_SWELLING)


def _rows_that_fit(rows: int, size_bytes: int) -> int:
    return max(int(0.9 * rows * PACK_BYTES / size_bytes), 1)


def _framed(data: bytes, level: int) -> bytes:
    level = _SMALL_LEVEL if len(data) < _SMALL_BYTES else level
    return _MAGIC + bytes([FORMAT]) + zstandard.ZstdCompressor(level=level, write_checksum=True).compress(data)


def format_of(packed: bytes) -> int:
    return packed[len(_MAGIC)]


def unpack(data: bytes | None, kind: type[T], place: str) -> T:
    if data is None or len(data) < 3 or data[:2] != _MAGIC:
        raise FormatError(f"{place} was not written by longplay. Nothing else may write there: use a new namespace.")
    version = format_of(data)
    if not 1 <= version <= FORMAT:
        raise FormatError(f"{place} has format {version}, and this longplay reads 1 to {FORMAT}. Upgrade longplay.")
    try:
        frame = zstandard.get_frame_parameters(data[3:])
        if not (frame.has_checksum and frame.content_size <= _MAX_UNPACKED_BYTES):
            raise ValueError("its header is impossible")
        return decode(zstandard.decompress(data[3:]), kind, version)
    except (zstandard.ZstdError, ValueError, TypeError, RecursionError) as error:
        raise FormatError(f"{place} is damaged ({error}). Restore it, or start again in a new namespace.") from None


def encode(value: object, store: StoreBytes = lambda data: data) -> bytes:
    """Returns the value as MessagePack, with its arrays."""
    return msgspec.msgpack.encode(value, enc_hook=lambda array: stored_array(array, store))


def array_bytes(value: object) -> int:
    """Returns the size of the value's arrays of numbers, without copying them."""
    sizes: list[int] = []
    encode(value, lambda data: sizes.append(len(data)))
    return sum(sizes)


def decode(data: bytes | bytearray, kind: type[T], version: int = FORMAT, load: LoadBytes = bytearray) -> T:
    present = migrated(data, kind, version, load)
    return msgspec.msgpack.decode(present, type=kind, dec_hook=lambda _, stored: read_array(stored, load))
