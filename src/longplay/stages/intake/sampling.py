"""Only a sample of impressions keep their candidates, for off-policy evaluation. Learning needs the shown one alone."""

import math

import numpy as np
from msgspec import structs
from xxhash import xxh3_64_intdigest

from longplay.features.hashing import shown_only
from longplay.schemas.impressions import CandidateSets, Impressions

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
    outside = np.flatnonzero(is_outside)
    sets = impressions.candidate_sets
    shown = shown_only(sets.features[sets.number[outside]], impressions.chosen[outside])
    scores = sets.scores[sets.number[outside]].only(impressions.chosen[outside])
    cut_sets = CandidateSets(number=np.arange(len(outside)), features=shown.features, scores=scores)
    inside = np.flatnonzero(~is_outside)
    rows = np.argsort(np.concatenate([inside, outside]))
    dropped_candidates = np.zeros(len(impressions), np.int64)
    dropped_candidates[outside] = shown.candidates
    return structs.replace(
        impressions,
        candidate_sets=CandidateSets.concat([sets[inside], cut_sets])[rows],
        chosen=np.where(is_outside, 0, impressions.chosen),
        dropped_candidates=dropped_candidates,
    )
