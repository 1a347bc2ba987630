"""The one place where a record of an earlier format becomes a present one.

A migration gets the record as plain MessagePack values, under their stored names. A type that needs one has a
`stored_as`. Any other is read as it is, so a field that is added with a default needs no migration.
"""

from collections.abc import Callable
from typing import Any

import msgspec

FORMAT = 2
"""Covers packed records, checkpoints, snapshots, and the hashes of features and ids inside them."""

Fields = dict[str, Any]


def _moved_into(stage: str, *names: str) -> Callable[[Fields], Fields]:
    return lambda fields: fields | {stage: {name: fields[name] for name in names if name in fields}}


_MIGRATIONS: dict[tuple[int, str], Callable[[Fields], Fields]] = {
    # In format 1, the reward stage and the learn stage had no state of their own.
    (1, "join checkpoint"): _moved_into("reward", "overall", "groupings", "examples", "stall"),
    (1, "learn checkpoint"): _moved_into("learn", "policies", "rings"),
}
"""By the format that each starts from, and the type's `stored_as`. Each gives the next format."""


def migrated(data: bytes | bytearray, kind: type[Any], version: int) -> bytes | bytearray:
    for step in range(version, FORMAT):
        if migrate := _MIGRATIONS.get((step, getattr(kind, "stored_as", ""))):
            data = msgspec.msgpack.encode(migrate(msgspec.msgpack.decode(data)))
    return data
