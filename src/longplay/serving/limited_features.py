"""Refuses a `max_per` that could never apply, and would be ignored in silence."""

from difflib import get_close_matches

from longplay.features.batch import FeatureBatch
from longplay.features.names import name_keys
from longplay.features.scan import name_key
from longplay.features.store.store import FeatureStore
from longplay.schemas.events import Features, is_vector
from longplay.schemas.lists import WordLists, indexes_in
from longplay.validation.candidates import read_candidates
from longplay.validation.rejected import quoted
from longplay.validation.shelves import CheckedShelf, on_shelf


def check_limited_features(
    shelves: list[CheckedShelf], features: WordLists, batch: FeatureBatch, store: FeatureStore
) -> None:
    """Raises `Rejected`. `features` and `batch` are those of the shelves, with the catalogue's."""
    unknown = {name: shelf for shelf in shelves for name in shelf.max_per if name not in store.categories}
    if not unknown:
        return
    keys = name_keys(features.words)
    of_candidates = keys[indexes_in(batch.start[batch.first[:-1]], features.offsets[1:])]
    for name, shelf in unknown.items():
        key = name_key(name)
        if key not in of_candidates and (fault := _fault(name, _sent(shelves), key in keys, store)):
            raise on_shelf(shelf.name, f"max_per names {quoted(name)}, {fault}")


def _sent(shelves: list[CheckedShelf]) -> Features:
    """Returns an example of each feature that came with some candidate."""
    candidates = (each for shelf in shelves for each in read_candidates(shelf.candidate_set.candidates))
    return {name: value for each in candidates for name, value in (each.features or {}).items()}


def _fault(name: str, sent: Features, is_in_context: bool, store: FeatureStore) -> str | None:
    """Says what is wrong with a name that no candidate has. Those that bring their features may lack one by chance."""
    if name in store.vectors or is_vector(sent.get(name)):
        return "which is a list of numbers, and so a vector. Send a list of ids as strings."
    if is_in_context:
        return "which only the context has. Name a feature of the items."
    lacking = "which no candidate has, nor any item of the catalogue."
    if near := get_close_matches(name, {*sent, *store.categories} - {name}, n=1, cutoff=0.8):
        return f"{lacking} Write {quoted(near[0])}."
    return None if sent else f"{lacking} Send that feature, or wait for a new catalogue to take effect."
