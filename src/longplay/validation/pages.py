"""Checks the record of a page. It needs no compiled code."""

from collections import Counter
from collections.abc import Callable
from typing import TypeVar

import msgspec
from msgspec import Raw, Struct

from longplay.schemas.mixture import Mixture
from longplay.schemas.pages import PageFields, ShelfFields, card_ids
from longplay.validation.candidate_sets import NULL, CandidateSetReader
from longplay.validation.mixtures import mixture_of
from longplay.validation.rejected import Rejected, checked_id, parse_json, quoted, without_prefix
from longplay.validation.shelves import (
    CheckedShelf,
    SentShelf,
    ShelfTexts,
    checked_page_id,
    checked_shelves,
    decoded_shelf,
    on_shelf,
)

T = TypeVar("T")


class RawPage(PageFields, kw_only=True, gc=False):
    """A page whose large parts are still text."""

    context: Raw = NULL
    shelves: ShelfTexts
    rollout: Raw = Raw()
    mixture: Raw = Raw()


class _RawShelf(ShelfFields, kw_only=True, gc=False):
    candidates: Raw = NULL

    @property
    def lists_candidates(self) -> bool:
        return bytes(self.candidates) not in _NOTHING


class _ItemAndShelves(Struct, gc=False):
    item: Raw = NULL
    shelves: Raw = NULL


class ShownShelf(Struct, gc=False):
    """A shelf with its cards. Each list has an entry for each of those."""

    shelf: CheckedShelf
    ids: list[str]
    items: list[str]
    places: list[int]
    propensities: list[float]
    """They are 0 if the shelf cannot evaluate a policy."""


class CheckedPage(Struct, gc=False):
    event: RawPage
    id: str
    user: str
    policy: str
    shelves: list[ShownShelf]
    """Those that have a card."""
    asked: int
    """The slots of all shelves."""
    mixture: Mixture | None
    time_ms: int = 0


_decode_page = msgspec.json.Decoder(RawPage).decode
_decode_shelf = msgspec.json.Decoder(_RawShelf).decode
_decode_item_and_shelves = msgspec.json.Decoder(_ItemAndShelves).decode
_encode = msgspec.json.Encoder().encode
_NOTHING = b"null", b"[]", b'""'
"""What Avro and Protobuf make of a field that was not set."""


def decoded_despite_nan(decode: Callable[[bytes], T], value: bytes) -> T | None:
    """Decodes the fields that tell a record's kind, or returns None if it is no JSON object. It may hold a NaN."""
    value = without_prefix(value)
    try:
        try:
            return decode(value)
        except msgspec.DecodeError:
            return decode(_encode(parse_json(value)))
    except (ValueError, RecursionError):
        return None


def is_page(value: bytes) -> bool:
    """Returns whether a record of the topic of impressions is a page: it has `shelves`, and no `item`."""
    if b'"shelves"' not in value:
        return False
    kind = decoded_despite_nan(_decode_item_and_shelves, value)
    if kind is None:
        return b'"item"' not in value
    return bytes(kind.item) in _NOTHING and (bytes(kind.shelves) not in _NOTHING or b'"item"' not in value)


def read_page(value: bytes, candidate_sets: CandidateSetReader) -> CheckedPage:
    """Checks all but the page's time."""
    if not value.isascii():
        value.decode()  # msgspec does not look at the encoding of what it skips
    event = _decode_page(value)
    id = checked_page_id(event.id, "id")
    fields = _RawShelf.__struct_fields__
    logged = [decoded_shelf(_decode_shelf, text, number, fields) for number, text in enumerate(event.shelves)]
    checked = checked_shelves(list(map(_as_sent, logged)), bytes(event.context), candidate_sets)
    shelves = []
    cards = 0
    for own, shelf in zip(logged, checked, strict=True):
        if own.items:
            shelves.append(_shown(own, shelf, card_ids(id, cards + 1, len(own.items))))
            cards += len(own.items)
    asked = sum(shelf.slots for shelf in checked)
    if not shelves:
        raise Rejected("invalid_field", "shelves", "No shelf has items. List what each showed, from its first slot on.")
    if any(own.impressions for own in logged):
        _check_ids(shelves, cards)
    _exclude_earlier_cards(shelves)
    policy = "" if event.policy is None else checked_page_id(event.policy, "policy")
    return CheckedPage(
        event=event,
        id=id,
        user=checked_page_id(event.user, "user"),
        policy=policy,
        shelves=shelves,
        asked=asked,
        mixture=mixture_of(event.mixture),
    )


def _as_sent(logged: _RawShelf) -> SentShelf:
    """Checks the lists of a shelf against each other. If it names no candidates, its items are all that it had."""
    name = logged.name
    count = len(logged.items)
    if len(set(map(str, logged.items))) < count:
        [(twice, _)] = Counter(map(str, logged.items)).most_common(1)
        raise on_shelf(name, f"items has {quoted(twice)} twice. List each card once.")
    if logged.slots and logged.slots < count:
        raise on_shelf(name, f"items has {count} cards, and slots is {logged.slots}. Give all the slots that it had.")
    for field, given in ("propensities", logged.propensities), ("impressions", logged.impressions):
        if given and len(given) != count:
            raise on_shelf(name, f"items has {count} cards, and {field} has {len(given)}. Give one for each card.")
    return SentShelf(
        name=name,
        slots=logged.slots or count,
        candidates=bytes(logged.candidates) if logged.lists_candidates else _encode(logged.items),
        pin=logged.pin if count else None,
        max_per=logged.max_per,
        has_all_candidates=logged.lists_candidates,
    )


def _shown(logged: _RawShelf, shelf: CheckedShelf, ids: list[str]) -> ShownShelf:
    name = logged.name
    items = list(map(str, logged.items))
    try:
        places = [shelf.places[item] for item in items]
    except KeyError as error:
        raise on_shelf(name, f"item {quoted(error.args[0])} is not among the candidates. List it there too.") from None
    if shelf.pins:
        _check_pins(shelf, places, logged.propensities)
    # With one candidate and a probability below 1, the others were evidently not logged.
    propensities = logged.propensities
    if not (propensities and logged.lists_candidates and (len(shelf.ids) > 1 or propensities == [1])):
        propensities = [0.0] * len(items)
    if logged.impressions:
        ids = [checked_id(each, "shelves") for each in logged.impressions]
    return ShownShelf(shelf=shelf, ids=ids, items=items, places=places, propensities=propensities)


def _check_pins(shelf: CheckedShelf, places: list[int], propensities: list[float] | None) -> None:
    """A pinned card has its slot. Only where the shelf has run out of other cards does it move up."""
    for place, slot in shelf.pins.items():
        pinned = f"pin gives {quoted(shelf.ids[place])} slot {slot}"
        card = places.index(place) if place in places else slot
        has_moved_up = card + 1 < slot and all(later in shelf.pins for later in places[card:])
        if card + 1 != slot and not has_moved_up:
            raise on_shelf(shelf.name, f"{pinned}, and items does not have it there. Log the rules that really held.")
        if propensities and propensities[card] != 1:
            raise on_shelf(shelf.name, f"{pinned}, so its propensity must be 1. It is {propensities[card]}.")


def _check_ids(shelves: list[ShownShelf], cards: int) -> None:
    if len({id for shown in shelves for id in shown.ids}) < cards:
        message = "Two cards have the same id in impressions. Give each its own, or leave impressions out."
        raise Rejected("invalid_field", "shelves", message)


def _exclude_earlier_cards(shelves: list[ShownShelf]) -> None:
    earlier: set[str] = set()
    for shown in shelves:
        shelf = shown.shelf
        if repeated := earlier.intersection(shelf.places):
            shelf.excluded = sorted({*shelf.excluded, *map(shelf.places.__getitem__, repeated)})
        earlier.update(shown.items)
