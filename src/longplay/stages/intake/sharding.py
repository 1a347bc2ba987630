"""Splits a pack of events among the shards of the join, by the hash of each impression's id."""

import numpy as np
from msgspec import structs

from longplay.schemas.columns import Ints, Objects, id_hashes
from longplay.schemas.packed import Events


def by_shard(events: Events, shards: int) -> list[Events]:
    """Returns a pack for every shard, since even an empty one carries the watermark. Shard 0 gets what has no id."""
    if shards == 1:
        return [events]
    shown = _rows_by_shard(events.impressions.id, shards)
    ended = _rows_by_shard(events.ends.impression, shards)
    return [
        structs.replace(
            events,
            impressions=events.impressions[shown[shard]],
            impression_arrivals=events.impression_arrivals[shown[shard]],
            ends=events.ends[ended[shard]],
            end_arrivals=events.end_arrivals[ended[shard]],
            dead_letters=[] if shard else events.dead_letters,
            filtered=[] if shard else events.filtered,
            with_unknown_keys=[] if shard else events.with_unknown_keys,
            unknown_keys=[] if shard else events.unknown_keys,
            catalogue=None if shard else events.catalogue,
            catalogue_arrivals=None if shard else events.catalogue_arrivals,
        )
        for shard in range(shards)
    ]


def _rows_by_shard(impression_ids: Objects, shards: int) -> list[Ints]:
    """Stored state depends on this choice, so it is part of the format."""
    owners = id_hashes(impression_ids)[:, 1] % shards
    return [np.flatnonzero(owners == shard) for shard in range(shards)]
