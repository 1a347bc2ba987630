"""Makes the cards of checked pages into rows of the batch. The cards of a shelf share one candidate set."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain

import numpy as np
from xxhash import xxh3_64_intdigest

from longplay.features.name_sample import sampled_names
from longplay.features.named import NamedImpression
from longplay.features.names import names_by_key
from longplay.features.scan import name_key
from longplay.schemas.columns import Array, Categories, id_hashes, lengths, objects, offsets_of
from longplay.schemas.events import Features
from longplay.schemas.impressions import CandidateSets, FeatureName, FeatureValues, Impressions, WantedColumns
from longplay.schemas.lists import WordLists, indexes_in
from longplay.schemas.shelves import CARD, EXCLUDED, MAX_PER, PIN, Cards, ShelfColumns, rule_word
from longplay.validation.building import decision_hash
from longplay.validation.candidates import read_candidate, read_candidates, read_context, split_candidates
from longplay.validation.events import assignment_of
from longplay.validation.pages import CheckedPage, ShownShelf
from longplay.validation.shelves import CheckedShelf
from longplay.validation.wanted_columns import FeatureValueCache, features_of_shown

_name_key = lru_cache(256)(name_key)


def rule_words(shelf: CheckedShelf) -> list[int]:
    """Returns the words of a shelf's rules, without those of its cards."""
    words = [rule_word(MAX_PER, _name_key(name), most) for name, most in shelf.max_per.items()]
    words += [rule_word(PIN, place, slot) for place, slot in shelf.pins.items()]
    words += [rule_word(EXCLUDED, place, 0) for place in shelf.excluded]
    return words


def word_lists(rows: Sequence[list[int]]) -> WordLists:
    return WordLists(words=np.array(list(chain.from_iterable(rows)), np.uint64), offsets=offsets_of(lengths(rows)))


def named_shelf(shelf: CheckedShelf, page: str) -> NamedImpression:
    """Returns a shelf's features by name. `page` is its page's id."""
    candidate_set = shelf.candidate_set
    context = read_context(candidate_set.context)
    named = NamedImpression.of(f"{page} {shelf.name}", 1, context, read_candidates(candidate_set.candidates))
    named.slots = shelf.slots
    return named


def cards_of(pages: Sequence[CheckedPage], records: Sequence[bytes], wanted: WantedColumns) -> Impressions:
    """Returns a row for each card, in the order of the pages. `records` has the text of each page."""
    shelves = [shown for page in pages for shown in page.shelves]
    shelf_sizes = np.array([len(shown.ids) for shown in shelves], np.int64)
    page_sizes = np.array([sum(len(shown.ids) for shown in page.shelves) for page in pages], np.int64)

    def by_page(values: Array | list[int]) -> Array:
        return np.repeat(values, page_sizes)

    items = [item for shown in shelves for item in shown.items]
    users = [page.user for page in pages]
    chosen = np.array([place for shown in shelves for place in shown.places], np.int64)
    position = indexes_in(np.ones_like(shelf_sizes), shelf_sizes + 1)
    cards = Impressions(
        id=objects([id for shown in shelves for id in shown.ids]),
        user=by_page(objects(users)),
        item=objects(items),
        user_hash=by_page(id_hashes(users)[:, 0]),
        item_hash=id_hashes(items)[:, 0].copy(),
        time_ms=by_page([page.time_ms for page in pages]),
        propensity=np.array([each for shown in shelves for each in shown.propensities], float),
        policy=by_page(objects([page.policy for page in pages])),
        decision=by_page([decision_hash(page.user, page.id) for page in pages]),
        position=position,
        candidate_sets=_candidate_sets(pages, shelf_sizes, chosen, position, wanted),
        chosen=chosen,
        dropped_candidates=np.zeros(len(items), np.int64),
        assignment=Categories.of([assignment_of(page.event) for page in pages])[by_page(np.arange(len(pages)))],
        feature_values=_feature_values(shelves, wanted),
        named=objects([b""] * len(items)),
        cards=Cards(
            page=by_page([xxh3_64_intdigest(record) >> 1 | 1 for record in records]),
            number=indexes_in(np.ones_like(page_sizes), page_sizes + 1),
            count=by_page(page_sizes),
            asked=by_page([page.asked for page in pages]),
        ),
        slots=np.repeat([shown.shelf.drawn_slots for shown in shelves], shelf_sizes),
    )
    if any(page.mixture for page in pages):
        cards.mixtures = Categories.of([page.mixture for page in pages])[by_page(np.arange(len(pages)))]

    def shown_features(row: int) -> Iterable[Features]:
        sent = shelves[cards.candidate_sets.number[row]].shelf.candidate_set
        return features_of_shown(sent.context, sent.candidates, cards.chosen.item(row))

    cards.sent_names = sampled_names(cards, shown_features)
    return cards


def _candidate_sets(
    pages: Sequence[CheckedPage], sizes: Array, chosen: Array, position: Array, wanted: WantedColumns
) -> CandidateSets:
    """`sizes` has the cards of each shelf, and `chosen` and `position` a row for each card."""
    shelves = [shown for page in pages for shown in page.shelves]
    read = [shown.shelf.candidate_set for shown in shelves]
    scores = [each.scores for each in read]
    sets = CandidateSets.of([each.features for each in read], scores if any(scores) else None)
    sets.number = sets.number.repeat(sizes)
    asked = word_lists([rule_words(shown.shelf) for shown in shelves])
    words = np.insert(asked.words, asked.offsets[1:].repeat(sizes), rule_word(CARD, chosen, position))
    rules = WordLists(words=words, offsets=asked.offsets + offsets_of(sizes))
    named = [_packed(shown, page.id) if wanted.named else b"" for page in pages for shown in page.shelves]
    sets.shelves = ShelfColumns(rules=rules, named=objects(named))
    if wanted.feature_names:
        sets.names = _names(shelves)
    return sets


def _packed(shown: ShownShelf, page: str) -> bytes:
    named = named_shelf(shown.shelf, page)
    named.cards = shown.places
    return named.packed()


def _own_features(shown: ShownShelf) -> list[Features]:
    """Returns the features that came with each card."""
    text = shown.shelf.candidate_set.candidates
    if b'"features"' not in text:
        return [{}] * len(shown.places)
    listed = split_candidates(text)
    return [read_candidate(bytes(listed[place])).features or {} for place in shown.places]


def _feature_values(shelves: list[ShownShelf], wanted: WantedColumns) -> FeatureValues:
    if not wanted.feature_values:
        return {}
    value_of = FeatureValueCache()
    sides = {column.partition(".")[0] for column in wanted.feature_values}
    contexts = [read_context(shown.shelf.candidate_set.context) for shown in shelves] if "context" in sides else []
    items = [own for shown in shelves for own in _own_features(shown)] if "item" in sides else []
    shelf_of_card = np.repeat(np.arange(len(shelves)), [len(shown.ids) for shown in shelves])
    columns = {}
    for column in wanted.feature_values:
        side, _, name = column.partition(".")
        if side == "context":
            columns[column] = Categories.of([value_of(context.get(name)) for context in contexts])[shelf_of_card]
        else:
            columns[column] = Categories.of([value_of(own.get(name)) for own in items])
    return columns


def _names(shelves: list[ShownShelf]) -> dict[int, FeatureName]:
    """Returns the names of the features of the contexts and the cards. Each is hashed once."""
    examples: Features = {}
    for shown in shelves:
        for features in [read_context(shown.shelf.candidate_set.context), *_own_features(shown)]:
            examples |= {name: value for name, value in features.items() if value is not None}
    return names_by_key(examples)
