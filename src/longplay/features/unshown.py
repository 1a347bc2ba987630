"""An impression that will evaluate no policy need not keep the candidates that were not shown."""

import numpy as np
from msgspec import structs

from longplay.features.hashing import shown_only
from longplay.features.scan import CANDIDATE
from longplay.schemas.columns import Array, Ints, offsets_of
from longplay.schemas.impressions import CandidateSets, Impressions
from longplay.schemas.lists import WordLists
from longplay.schemas.shelves import CARD, KIND_BITS, SUBJECT_SHIFT, ShelfColumns

_Cut = tuple[CandidateSets, Ints, Ints]
"""Some impressions' sets once they are cut, the new place of each one's item, and how many candidates each had."""


def without_unshown(impressions: Impressions, is_cut: Array) -> Impressions:
    """Leaves the impressions that `is_cut` marks with their shown candidate alone, and a shelf with its cards."""
    sets = impressions.candidate_sets
    is_card = sets.is_card
    rows = [np.flatnonzero(~is_cut)]
    parts = [sets[rows[0]]]
    chosen = impressions.chosen.copy()
    dropped_candidates = impressions.dropped_candidates.copy()
    for cut_down, own in (_to_shown, np.flatnonzero(is_cut & ~is_card)), (_to_cards, np.flatnonzero(is_cut & is_card)):
        if len(own):
            part, chosen[own], candidates = cut_down(sets, own, impressions.chosen[own])
            dropped_candidates[own] = np.maximum(dropped_candidates[own], candidates)
            parts.append(part)
            rows.append(own)
    return structs.replace(
        impressions,
        candidate_sets=CandidateSets.concat(parts)[np.argsort(np.concatenate(rows))],
        chosen=chosen,
        dropped_candidates=dropped_candidates,
    )


def _to_shown(sets: CandidateSets, rows: Ints, chosen: Ints) -> _Cut:
    shown = shown_only(sets.features[sets.number[rows]], chosen)
    scores = sets.scores[sets.number[rows]].only(chosen)
    cut = CandidateSets(number=np.arange(len(rows)), features=shown.features, scores=scores)
    return cut, np.zeros_like(chosen), shown.candidates


def _to_cards(all_sets: CandidateSets, rows: Ints, chosen: Ints) -> _Cut:
    """A shelf keeps all its cards, whichever of them are among the rows, and no other rule."""
    sets = all_sets[rows]
    assert sets.shelves is not None
    features = sets.features
    rules = sets.shelves.rules
    candidates_before = offsets_of(features.words & np.uint64(CANDIDATE) != 0)
    first = candidates_before[features.offsets]

    is_card = rules.words & np.uint64((1 << KIND_BITS) - 1) == CARD
    card_words = rules.words[is_card]
    cards = first[:-1].repeat(rules.sizes)[is_card] + (card_words >> np.uint64(SUBJECT_SHIFT)).astype(np.int64)
    is_kept = np.zeros(first[-1], bool)
    is_kept[cards] = True
    kept_before = offsets_of(is_kept)
    new_place = np.where(is_kept, kept_before[:-1] - kept_before[first[:-1]].repeat(np.diff(first)), -1)

    owner = candidates_before[1:] - 1  # a word of a context comes before its own set's first candidate
    keeps_word = is_kept[owner] | (owner < first[:-1].repeat(features.sizes))
    new_words = new_place[cards].astype(np.uint64) << np.uint64(SUBJECT_SHIFT) | card_words.astype(np.uint32)
    cut = CandidateSets(
        number=sets.number,
        features=WordLists(words=features.words[keeps_word], offsets=offsets_of(keeps_word)[features.offsets]),
        scores=sets.scores.among(new_place, first),
        shelves=ShelfColumns(
            rules=WordLists(words=new_words, offsets=offsets_of(is_card)[rules.offsets]), named=sets.shelves.named
        ),
    )
    return cut, new_place[first[sets.number] + chosen], np.diff(first)[sets.number]
