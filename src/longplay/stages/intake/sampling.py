"""Which impressions keep their candidates, for off-policy evaluation. Learning needs only the one that was shown."""

import math

import numpy as np
from msgspec import structs
from xxhash import xxh3_64_intdigest

from longplay.features.hashing import shown_only
from longplay.schemas.packed import Impressions

_SEED = 0x5A3B1E
"""Not 0: that hash of an id is the draw by which a server chose the item, and a sample by it would be biased."""


def sampled(impressions: Impressions, share: float) -> Impressions:
    """The slots of one decision are in the sample together. A larger share holds all of a smaller one."""
    if share == 1:
        return impressions
    draws = np.array([xxh3_64_intdigest(id.encode(), _SEED) >> 1 for id in impressions.id], np.int64)
    outside = np.flatnonzero(np.where(impressions.decision, impressions.decision, draws) >= math.ceil(share * 2**63))
    rows = Impressions(*map(np.copy, structs.astuple(impressions)))
    for n, chosen in zip(outside.tolist(), rows.chosen[outside].tolist(), strict=True):
        rows.features[n], rows.dropped_candidates[n] = shown_only(rows.features[n], chosen)
    rows.chosen[outside] = 0
    rows.scores[outside] = b""
    return rows
