"""Only a sample of impressions keep their candidates, for off-policy evaluation. Learning needs the shown one alone."""

import math

import numpy as np
from xxhash import xxh3_64_intdigest

from longplay.features.unshown import without_unshown
from longplay.schemas.impressions import Impressions

_SEED = 0x5A3B1E
"""The seed is not 0: that hash of an id is the draw by which a server chose the item, and would bias the sample."""


def sampled(impressions: Impressions, share: float) -> Impressions:
    """Drops the candidates that were not shown from the impressions outside the sample.

    The slots of one decision are in the sample together. A larger share holds all of a smaller one.
    """
    if share == 1:
        return impressions
    draws = np.array([xxh3_64_intdigest(id.encode(), _SEED) >> 1 for id in impressions.id], np.int64)
    is_outside = np.where(impressions.decision, impressions.decision, draws) >= math.ceil(share * 2**63)
    return without_unshown(impressions, is_outside)
