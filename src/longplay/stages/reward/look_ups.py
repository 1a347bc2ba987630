"""Gives closed impressions what the feature store knew when each was shown."""

from typing import NamedTuple

import numpy as np
from msgspec import structs

from longplay.features.hashing import shown_only
from longplay.features.named import NamedImpression, read_named
from longplay.features.names import ID, name_keys, names_by_key
from longplay.features.store.store import FeatureStore, LookedUp, read_features, texts_in_effect
from longplay.features.unshown import without_unshown
from longplay.schemas.columns import Array, Categories, Ints, Objects
from longplay.schemas.events import MAX_EVENT_BYTES, Features, is_vector
from longplay.schemas.history import History
from longplay.schemas.impressions import CandidateSets, FeatureName, FeatureValues, Impressions
from longplay.schemas.labels import ABSENT, FeatureValue


class WithFeatures(NamedTuple):
    impressions: Impressions
    history: History | None
    unknown: Ints
    """How many of each one's candidates are ids that the catalogue lacks."""
    is_too_large: Array
    """Whether each has lost its other candidates, since with their features it would not fit in a record."""


def catalogue_values(store: FeatureStore, shown: Impressions, items: Ints) -> FeatureValues:
    """Returns the values that groupings and segments read. Where an event has none, it is the catalogue's."""
    columns = dict(shown.feature_values)
    for side, table, keys in ("context", store.users, shown.user_hash), ("item", store.items, items):
        own_columns = [column for column in columns if column.startswith(f"{side}.")]
        if table.is_empty or not own_columns:
            continue
        texts = texts_in_effect(table, keys, shown.time_ms)
        records = [read_features(text) for text in texts.values]
        for column in own_columns:
            values = [_value(record, column.removeprefix(f"{side}.")) for record in records]
            found = Categories(codes=texts.codes, values=values).mapped(lambda value: value, None)
            own = columns[column].mapped(lambda value: value, None)
            is_absent = columns[column].mapped(lambda value: value.key == ABSENT, False, bool) & (texts.codes >= 0)
            columns[column] = Categories.of(np.where(is_absent, found, own).tolist())
    return columns


def with_features(store: FeatureStore, shown: Impressions, items: Ints, with_names: bool) -> WithFeatures:
    """`items` are the keys of the shown items. `with_names` asks for the names of the catalogue's features too."""
    found = _looked_up(store, shown)
    if not store.has_catalogue:
        return WithFeatures(shown, found.history, found.unknown, found.is_too_large)
    named, has_long_names = _named(store, shown, found.is_too_large)
    is_too_large = found.is_too_large | has_long_names
    if is_too_large.any():
        shown = without_unshown(shown, is_too_large)
        found = _looked_up(store, shown)
    old = shown.candidate_sets
    sets = CandidateSets(
        number=np.arange(len(shown)), features=found.features, scores=old.scores_by_impression(), names=old.names
    )
    shown = structs.replace(shown, candidate_sets=sets, named=named)
    if with_names:
        sets.names = _names(store, shown, items) | old.names
    return WithFeatures(shown, found.history, found.unknown, is_too_large)


def _looked_up(store: FeatureStore, shown: Impressions) -> LookedUp:
    return store.look_up(shown.candidate_sets.features_by_impression(), shown.user_hash, shown.time_ms)


def _value(features: Features, name: str) -> FeatureValue:
    value = features.get(name)
    return FeatureValue.of(None if is_vector(value) else value)


def _named(store: FeatureStore, shown: Impressions, is_too_large: Array) -> tuple[Objects, Array]:
    """Returns the column `named` with the catalogue's features, and which cells would have been too long."""
    cells = shown.named.copy()
    is_too_long = np.zeros(len(cells), bool)
    is_cut = is_too_large | (shown.dropped_candidates > 0)
    for row in np.flatnonzero(cells).tolist():
        named = read_named(cells[row])
        user = int(shown.user_hash[row])
        time_ms = int(shown.time_ms[row])
        if not is_cut[row]:
            cells[row] = store.named(named, user, time_ms).packed()
            is_too_long[row] = len(cells[row]) > max(MAX_EVENT_BYTES, len(shown.named[row]))
        if is_cut[row] or is_too_long[row]:
            cells[row] = _with_shown_filled(store, named, user, time_ms).packed()
    return cells, is_too_long


def _with_shown_filled(store: FeatureStore, named: NamedImpression, user: int, time_ms: int) -> NamedImpression:
    alone = store.named(structs.replace(named, candidates=[named.candidates[named.chosen]]), user, time_ms)
    candidates = [*named.candidates[: named.chosen], *alone.candidates, *named.candidates[named.chosen + 1 :]]
    return structs.replace(alone, candidates=candidates)


def _names(store: FeatureStore, shown: Impressions, items: Ints) -> dict[int, FeatureName]:
    """Reads the user's and the shown item's record of the first impression that has each name."""
    features = shown_only(shown.candidate_sets.features, shown.chosen).features
    keys, firsts = np.unique(name_keys(features.words), return_index=True)
    rows = np.unique(np.searchsorted(features.offsets, firsts[keys != ID], "right") - 1)
    names: dict[int, FeatureName] = {}
    for table, own_keys in (store.users, shown.user_hash), (store.items, items):
        for text in texts_in_effect(table, own_keys[rows], shown.time_ms[rows]).values:
            names |= names_by_key(read_features(text))
    return names
