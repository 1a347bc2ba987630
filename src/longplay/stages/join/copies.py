"""Of copies of an impression that differ, the least by content counts, so that their order of arrival cannot matter."""

from itertools import pairwise

import msgspec
import numpy as np

from longplay.features.hashing import shown_only, with_positions
from longplay.schemas.columns import Array, Categories, Objects, objects
from longplay.schemas.impressions import Impressions, ScoreLists


def comparable_columns(copies: Impressions) -> list[Array]:
    """Returns all their content, as columns that Python can sort by.

    What the sample leaves out comes last, so that the same copy is learned from at any sample.
    """
    features = with_positions(copies.candidate_sets, copies.position)
    shown = shown_only(features, copies.chosen)
    return [
        copies.time_ms,
        copies.id,
        np.zeros(len(copies)) if copies.cards is None else copies.cards.page,  # so all its cards are of one copy
        copies.user,
        copies.item,
        copies.propensity,
        objects(shown.features.as_bytes()),
        np.maximum(shown.candidates, copies.dropped_candidates),
        copies.policy,
        *(column.mapped(msgspec.json.encode, b"") for _, column in sorted(copies.feature_values.items())),
        copies.named,
        copies.assignment.mapped(msgspec.json.encode, b""),
        (copies.mixtures or Categories.absent(len(copies))).mapped(msgspec.json.encode, b""),
        copies.decision,
        copies.position,
        objects(features.as_bytes()),
        _comparable_scores(copies.candidate_sets.scores_by_impression()),
    ]


def _comparable_scores(scores: ScoreLists) -> Objects:
    """The values are compared as text, since NaN has no order."""
    values = [repr(value) for value in scores.value.tolist()]
    entries = list(zip(scores.candidate.tolist(), scores.name.mapped(str, "").tolist(), values, strict=True))
    return objects([sorted(entries[start:stop]) for start, stop in pairwise(scores.offsets.tolist())])
