"""This package is the one place where a record of an earlier format becomes a present one.

A migration gets the record as plain MessagePack values, under their stored names, and a way to read its arrays. A type
that needs one has a `stored_as`. Any other is read as it is, so a field that is added with a default needs none.

Migrations write out the layouts that they read and give, and import none. Each must go on giving the same format when
the code that reads that format has changed.
"""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from longplay.schemas.columns import Floats
from longplay.schemas.migrations import from_format_1, from_format_2
from longplay.schemas.migrations.plain_values import Fields, ReadArray

FORMAT = 3
"""The present format. It covers packed records, checkpoints, snapshots, and the hashes of features and ids in them."""

_MIGRATIONS: dict[tuple[int, str], Callable[[Fields, ReadArray], Fields]] = {
    (1, "manifest"): lambda fields, _: from_format_1.manifest(fields),
    (1, "match checkpoint"): lambda fields, _: from_format_1.match_checkpoint(fields),
    (1, "reward checkpoint"): lambda fields, _: from_format_1.reward_checkpoint(fields),
    (1, "learn checkpoint"): from_format_1.learn_checkpoint,
    (1, "snapshot"): lambda fields, _: from_format_1.snapshot(fields),
    (1, "events"): lambda fields, _: from_format_1.events(fields),
    (1, "examples"): lambda fields, _: from_format_1.with_new_columns(fields),
    (2, "learn checkpoint"): from_format_2.learn_checkpoint,
}
"""The migrations, by the format that each starts from and the type's `stored_as`. Each gives the next format."""


def migrated(
    data: bytes | bytearray, kind: type[Any], version: int, fetch: Callable[[Any], bytearray]
) -> bytes | bytearray:
    """Returns a record's MessagePack in the present format. `fetch` gives an array's bytes, which may lie elsewhere."""

    def read(stored: Any) -> Floats:
        dtype, shape, content = stored
        return np.frombuffer(fetch(content), dtype).reshape(shape)

    for step in range(version, FORMAT):
        if migrate := _MIGRATIONS.get((step, getattr(kind, "stored_as", ""))):
            data = msgspec.msgpack.encode(migrate(msgspec.msgpack.decode(data), read))
    return data
