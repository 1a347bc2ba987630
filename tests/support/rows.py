"""A batch of impressions as plain rows, for tests that look at one impression at a time."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from msgspec import structs

from longplay.features.hashing import with_positions
from longplay.schemas.impressions import WantedColumns
from longplay.schemas.packed import Examples
from longplay.validation.events import Validator
from longplay.validation.impression_batches import validate_impressions

NOTHING_MORE = WantedColumns()


class Row(NamedTuple):
    id: str
    user: str
    item: str
    time_ms: int
    propensity: float
    chosen: int
    features: bytes
    policy: str
    scores: dict
    decision: int
    position: int
    assignment: object
    mixture: object
    feature_values: dict
    named: bytes


def rows_of(impressions):
    scores = impressions.candidate_sets.scores_by_impression()
    keys = list(zip(scores.candidate.tolist(), values_of(scores.name), strict=True))
    numbers = [None if np.isnan(value) else value for value in scores.value.tolist()]
    values = {name: values_of(column) for name, column in impressions.feature_values.items()}
    columns = {
        "features": with_positions(impressions.candidate_sets, impressions.position).as_bytes(),
        "scores": [dict(zip(keys[a:b], numbers[a:b], strict=True)) for a, b in pairwise(scores.offsets)],
        "assignment": values_of(impressions.assignment),
        "mixture": values_of(impressions.mixtures) if impressions.mixtures else [None] * len(impressions),
        "feature_values": [{name: own[n] for name, own in values.items() if own[n]} for n in range(len(impressions))],
    }
    columns |= {name: getattr(impressions, name).tolist() for name in Row._fields if name not in columns}
    return [Row(**{name: column[n] for name, column in columns.items()}) for n in range(len(impressions))]


def values_of(categories):
    return categories.mapped(lambda value: value, None).tolist()


def batch_of(values, stamp_ms, wanted=NOTHING_MORE, window_ms=1000):
    """Raises what is wrong with the first invalid one."""
    built, rejected = validate_impressions(Validator(window_ms), wanted, values, np.full(len(values), stamp_ms))
    for fault in rejected.values():
        raise fault
    return built.impressions


def as_examples(impressions):
    """Returns them with the columns that a policy's probabilities rest on."""
    columns = "time_ms", "propensity", "candidate_sets", "chosen", "position", "cards", "slots", "named"
    columns += "policy", "decision", "dropped_candidates", "mixtures"
    return structs.replace(Examples.none(0, None), **{name: getattr(impressions, name) for name in columns})


def row_of(value, stamp_ms, wanted=NOTHING_MORE, window_ms=1000):
    [row] = rows_of(batch_of([value], stamp_ms, wanted, window_ms))
    return row


def without_features(checked):
    """All else that `Validator.impression` has found."""
    found = checked.candidate_set
    ids = [found.item(place) for place in range(len(found.ids))]
    return (
        checked.event,
        checked.time_ms,
        checked.lists_candidates,
        found.place,
        ids,
        found.scores,
        found.has_unknown_keys,
    )
