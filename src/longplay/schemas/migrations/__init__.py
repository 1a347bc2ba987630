"""This package is the one place where a record of an earlier format becomes a present one.

A migration gets the record as plain MessagePack values, under their stored names, and a way to read its arrays. A type
that needs one has a `stored_as`. Any other is read as it is, so a field that is added with a default needs none.

Each migration must go on giving the same format when the code that reads that format has changed. So most write out the
layouts that they give. Those of the batch build today's types, and must stop that when the batch next changes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from longplay.schemas.migrations import from_format_1, from_format_2, impressions_from_format_2
from longplay.schemas.migrations.plain_values import Fields, ReadArray
from longplay.schemas.stored_arrays import LoadBytes, read_array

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
    (2, "events"): impressions_from_format_2.events,
    (2, "outcomes"): impressions_from_format_2.shard_outcomes,
    (2, "reward checkpoint"): impressions_from_format_2.reward_checkpoint,
    (2, "examples"): impressions_from_format_2.examples,
}
"""The migrations, by the format that each starts from and the type's `stored_as`. Each gives the next format."""


def migrated(data: bytes | bytearray, kind: type[Any], version: int, load: LoadBytes) -> bytes | bytearray:
    """Returns a record's MessagePack in the present format. `load` gives an array's bytes, which may lie elsewhere."""

    for step in range(version, FORMAT):
        if migrate := _MIGRATIONS.get((step, getattr(kind, "stored_as", ""))):
            data = msgspec.msgpack.encode(migrate(msgspec.msgpack.decode(data), partial(read_array, load=load)))
    return data
