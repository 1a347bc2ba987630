"""The bytes of every private record: "LP", the format version, then MessagePack in a checksummed zstd frame."""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
import numpy as np
import zstandard

from longplay.schemas.columns import Array, objects
from longplay.schemas.errors import FormatError
from longplay.schemas.migrations import FORMAT, migrated

_MAGIC = b"LP"
_MAX_UNPACKED_BYTES = 64 * 2**20

T = TypeVar("T")


def pack(value: object) -> bytes:
    return _MAGIC + bytes([FORMAT]) + zstandard.ZstdCompressor(level=1, write_checksum=True).compress(encode(value))


def format_of(packed: bytes) -> int:
    return packed[len(_MAGIC)]


def unpack(data: bytes | None, kind: type[T], place: str) -> T:
    if data is None or len(data) < 3 or data[:2] != _MAGIC:
        raise FormatError(f"{place} was not written by longplay. Nothing else may write there: use a new namespace.")
    if not 1 <= (version := format_of(data)) <= FORMAT:
        raise FormatError(f"{place} has format {version}, and this longplay reads 1 to {FORMAT}. Upgrade longplay.")
    try:
        frame = zstandard.get_frame_parameters(data[3:])
        if not (frame.has_checksum and frame.content_size <= _MAX_UNPACKED_BYTES):
            raise ValueError("its header is impossible")
        return decode(zstandard.decompress(data[3:]), kind, version)
    except (zstandard.ZstdError, ValueError, TypeError, RecursionError) as error:
        raise FormatError(f"{place} is damaged ({error}). Restore it, or start again in a new namespace.") from None


def encode(value: object, store: Callable[[memoryview], object] = lambda data: data) -> bytes:
    """MessagePack, with arrays. `store` may put an array's bytes elsewhere, and return a reference to them."""

    def plain(array: Array) -> object:
        if array.dtype == object:
            return "O", array.shape, array.tolist()
        return array.dtype.str, array.shape, store(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    return msgspec.msgpack.encode(value, enc_hook=plain)


def decode(
    data: bytes | bytearray, kind: type[T], version: int = FORMAT, fetch: Callable[[Any], bytearray] = bytearray
) -> T:
    def array(_: type, plain: Any) -> Array:
        dtype, shape, content = plain
        return objects(content) if dtype == "O" else np.frombuffer(fetch(content), dtype).reshape(shape)

    return msgspec.msgpack.decode(migrated(data, kind, version), type=kind, dec_hook=array)
