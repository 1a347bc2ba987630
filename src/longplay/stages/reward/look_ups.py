"""Gives closed impressions what the feature store knew when each was shown."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from msgspec import structs

from longplay.features.hashing import shown_only
from longplay.features.name_sample import with_more_names
from longplay.features.named import NamedImpression, read_named
from longplay.features.names import ID, name_keys, names_by_key
from longplay.features.store.store import FeatureStore, LookedUp, read_features, records_in_effect, texts_in_effect
from longplay.features.unshown import without_unshown
from longplay.schemas.columns import Array, Categories, Ints, Objects
from longplay.schemas.events import MAX_EVENT_BYTES, Features, is_vector
from longplay.schemas.impressions import CandidateSets, FeatureName, FeatureValues, Impressions, SentNames
from longplay.schemas.labels import ABSENT, FeatureValue


class WithFeatures(NamedTuple):
    impressions: Impressions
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
    sets, rows, found = _looked_up(store, shown)
    is_too_large = found.is_too_large[sets.number]
    if store.has_catalogue:
        named, has_long_names = _named(store, shown, shown.named, np.arange(len(shown)), is_too_large)
        shelf_names = None
        if sets.shelves is not None:
            first_rows = np.arange(len(shown))[rows]
            shelf_names, are_long = _named(store, shown, sets.shelves.named, first_rows, is_too_large)
            has_long_names |= are_long[sets.number]
        is_too_large |= has_long_names
        if is_too_large.any():
            shown = without_unshown(shown, is_too_large)
            sets, rows, found = _looked_up(store, shown)
        if sets.shelves is not None and shelf_names is not None:
            sets.shelves = structs.replace(sets.shelves, named=shelf_names)
        shown = structs.replace(shown, named=named, sent_names=_sent_names(store, shown, items))
    sets = structs.replace(sets, features=found.features, history=found.history)
    shown = structs.replace(shown, candidate_sets=sets)
    if with_names and store.has_catalogue:
        sets.names = _names(store, shown, items) | sets.names
    return WithFeatures(impressions=shown, unknown=found.unknown[sets.number], is_too_large=is_too_large)


def _looked_up(store: FeatureStore, shown: Impressions) -> tuple[CandidateSets, Ints | slice, LookedUp]:
    """Looks up each set once. Returns the sets in that order, and the row of each one's first impression."""
    sets, rows = shown.candidate_sets.in_order()
    return sets, rows, store.look_up(sets.features, shown.user_hash[rows], shown.time_ms[rows])


def _sent_names(store: FeatureStore, shown: Impressions, items: Ints) -> Categories[SentNames] | None:
    """Returns the column `sent_names` with those of the catalogue's features."""

    def records(rows: Ints) -> Iterable[Iterable[Features]]:
        of_users = records_in_effect(store.users, shown.user_hash[rows], shown.time_ms[rows])
        of_items = records_in_effect(store.items, items[rows], shown.time_ms[rows])
        return zip(of_users, of_items, strict=True)

    return with_more_names(shown, records)


def _value(features: Features, name: str) -> FeatureValue:
    value = features.get(name)
    return FeatureValue.of(None if is_vector(value) else value)


def _named(
    store: FeatureStore, shown: Impressions, sent: Objects, rows: Ints, is_too_large: Array
) -> tuple[Objects, Array]:
    """Returns cells of `named` with the catalogue's features, and which would have been too long.

    `rows` has the impression of each cell, and `is_too_large` an entry for each impression.
    """
    cells = sent.copy()
    is_too_long = np.zeros(len(cells), bool)
    is_cut = (is_too_large | (shown.dropped_candidates > 0))[rows]
    for cell in np.flatnonzero(cells).tolist():
        named = read_named(cells[cell])
        user = int(shown.user_hash[rows[cell]])
        time_ms = int(shown.time_ms[rows[cell]])
        most_bytes = max(MAX_EVENT_BYTES, len(sent[cell]))
        if not is_cut[cell]:
            cells[cell] = store.named(named, user, time_ms).packed()
            is_too_long[cell] = len(cells[cell]) > most_bytes
        if is_cut[cell] or is_too_long[cell]:
            cells[cell] = _with_shown_filled(store, named, user, time_ms).packed()
            if len(named.cards) > 1 and len(cells[cell]) > most_bytes:  # the cards alone are too wide for a record
                cells[cell] = sent[cell]
                is_too_long[cell] = True
    return cells, is_too_long


def _with_shown_filled(store: FeatureStore, named: NamedImpression, user: int, time_ms: int) -> NamedImpression:
    places = named.cards or [named.chosen]
    shown = store.named(structs.replace(named, candidates=[named.candidates[each] for each in places]), user, time_ms)
    candidates = list(named.candidates)
    for place, candidate in zip(places, shown.candidates, strict=True):
        candidates[place] = candidate
    return structs.replace(shown, candidates=candidates)


def _names(store: FeatureStore, shown: Impressions, items: Ints) -> dict[int, FeatureName]:
    """Reads the user's and the shown item's record of the first impression that has each name."""
    features = shown_only(shown.candidate_sets.features, shown.chosen, shown.candidate_sets.number).features
    keys, firsts = np.unique(name_keys(features.words), return_index=True)
    rows = np.unique(np.searchsorted(features.offsets, firsts[keys != ID], "right") - 1)
    names: dict[int, FeatureName] = {}
    for table, own_keys in (store.users, shown.user_hash), (store.items, items):
        for text in texts_in_effect(table, own_keys[rows], shown.time_ms[rows]).values:
            names |= names_by_key(read_features(text))
    return names
