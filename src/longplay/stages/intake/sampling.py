"""Which impressions keep their candidates, for off-policy evaluation. Learning needs only the one that was shown."""

from xxhash import xxh3_64_intdigest

from longplay.features.hashing import shown_only
from longplay.stages.intake.validation import ImpressionRow

_SEED = 0x5A3B1E
"""Not 0: that hash of an id is the draw by which a server chose the item, and a sample by it would be biased."""


def sampled(row: ImpressionRow, share: float) -> ImpressionRow:
    """The slots of one decision are in the sample together. A larger share holds all of a smaller one."""
    if share == 1 or (row.decision or xxh3_64_intdigest(row.id.encode(), _SEED) >> 1) < share * 2**63:
        return row
    features, candidates = shown_only(row.features, row.chosen)
    return row._replace(features=features, chosen=0, scores=b"", dropped_candidates=candidates)
