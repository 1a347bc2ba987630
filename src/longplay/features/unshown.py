"""An impression that will evaluate no policy need not keep the candidates that were not shown."""

import numpy as np
from msgspec import structs

from longplay.features.hashing import shown_only
from longplay.schemas.columns import Array
from longplay.schemas.impressions import CandidateSets, Impressions


def without_unshown(impressions: Impressions, is_cut: Array) -> Impressions:
    """Leaves the impressions that `is_cut` marks with their shown candidate alone."""
    cut = np.flatnonzero(is_cut)
    sets = impressions.candidate_sets
    shown = shown_only(sets.features[sets.number[cut]], impressions.chosen[cut])
    scores = sets.scores[sets.number[cut]].only(impressions.chosen[cut])
    cut_sets = CandidateSets(number=np.arange(len(cut)), features=shown.features, scores=scores)
    whole = np.flatnonzero(~is_cut)
    rows = np.argsort(np.concatenate([whole, cut]))
    dropped_candidates = impressions.dropped_candidates.copy()
    dropped_candidates[cut] = np.maximum(dropped_candidates[cut], shown.candidates)
    return structs.replace(
        impressions,
        candidate_sets=CandidateSets.concat([sets[whole], cut_sets])[rows],
        chosen=np.where(is_cut, 0, impressions.chosen),
        dropped_candidates=dropped_candidates,
    )
