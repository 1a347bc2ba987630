"""Checks a shelf's candidates and rules, in the same way for a requested page and for a logged one."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from longplay.schemas.events import MAX_CANDIDATES, MAX_CARDS, MAX_EVENT_FEATURES, MAX_SHELVES, MAX_SLOTS, RULES, Id
from longplay.schemas.pages import MAX_LIMITS, MAX_PAGE_CANDIDATES, MAX_PAGE_ID_BYTES, SHELF_FEATURE
from longplay.validation.candidate_sets import CandidateSet, CandidateSetReader
from longplay.validation.candidates import read_context
from longplay.validation.rejected import Rejected, check_nesting, is_near, parse_json, quoted

T = TypeVar("T")

ShelfTexts = Annotated[list[Raw], Meta(min_length=1, max_length=MAX_SHELVES)]

_SHELF_KEY = SHELF_FEATURE.encode()
_SHELF_RULES = RULES | {
    "name": "It must be a string of 1 to 1,024 characters.",
    "pin": f'It must be an object that gives items their slots, from 1 to {MAX_SLOTS}, such as {{"p3": 1}}.',
    "max_per": f'It must be an object of at most {MAX_LIMITS} features, with a count for each, as in {{"artist": 2}}.',
    "items": f"It must be a list of at most {MAX_SLOTS} ids.",
    "impressions": "It must be a list with an id for each item.",
    "propensities": "It must be a list with a number for each item, above 0 and at most 1.",
}
_CURES = {
    "exclude": "Leave those items out of the candidates.",
    "pin": "Put it in a shelf.",
    "max_per": "Put it in a shelf.",
    "candidates": 'Put it in a shelf, as in "shelves": [{"name": "for-you", "slots": 8, "candidates": [...]}].',
    "context": "Put it beside the shelves.",
}
_CURES["slots"] = _CURES["candidates"]


class _WithId(Struct, gc=False):
    id: Id


_decode_bare_ids = msgspec.json.Decoder(Annotated[list[str], Meta(max_length=MAX_CANDIDATES)]).decode
_decode_ids = msgspec.json.Decoder(Annotated[list[_WithId | Id], Meta(max_length=MAX_CANDIDATES)]).decode
_encode = msgspec.json.Encoder().encode


class CheckedShelf(Struct, gc=False):
    """A shelf whose rules can all hold, as far as its text tells. A place is the index of one of its candidates."""

    name: str
    slots: int
    candidate_set: CandidateSet
    ids: list[str]
    places: dict[str, int]
    pins: dict[int, int]
    """The slot of each pinned place."""
    max_per: Mapping[str, int]
    excluded: list[int] = []
    """The places of the candidates that other shelves have."""

    @property
    def drawn_slots(self) -> int:
        """How many slots share the exploration."""
        return max(self.slots - len(self.pins), 1)


class SentShelf(NamedTuple):
    """The fields that a requested shelf and a logged one have in common."""

    name: str
    slots: int
    candidates: bytes
    pin: Mapping[str, int] | None
    max_per: Mapping[str, int] | None
    has_all_candidates: bool = True
    """If it is false, `candidates` are only those that were shown."""


def checked_shelves(sent: list[SentShelf], context: bytes, reader: CandidateSetReader) -> list[CheckedShelf]:
    """Checks the shelves of one page, and keeps each pinned item off the others. `context` is the page's own."""
    _check_total(sum(shelf.slots for shelf in sent), MAX_CARDS, "slots")
    context_end = _context_end(context)
    contexts = [b'{"%b":%b%b' % (_SHELF_KEY, _encode(shelf.name), context_end) for shelf in sent]
    plain = reader.read_many(contexts, [shelf.candidates for shelf in sent])
    shelves = []
    pinned_on: dict[str, str] = {}
    for own, own_context, candidate_set in zip(sent, contexts, plain, strict=True):
        candidate_set = candidate_set or _read_in_full(own, own_context, context, reader)
        ids = _ids(own)
        places = dict(zip(ids, range(len(ids)), strict=True))
        shelf = CheckedShelf(
            name=own.name,
            slots=own.slots,
            candidate_set=candidate_set,
            ids=ids,
            places=places,
            pins={},
            max_per=own.max_per or {},
        )
        for item, slot in (own.pin or {}).items():
            _pin(shelf, item, slot, pinned_on, own.has_all_candidates)
        shelves.append(shelf)
    _check_total(sum(len(shelf.ids) for shelf in shelves), MAX_PAGE_CANDIDATES, "candidates")
    features = sum(shelf.candidate_set.size for shelf in shelves)
    _check_total(features, MAX_EVENT_FEATURES, "features, with the context's once for each shelf")
    if pinned_on:
        for shelf in shelves:
            pinned = (shelf.places[item] for item in shelf.places.keys() & pinned_on.keys())
            shelf.excluded = sorted(place for place in pinned if place not in shelf.pins)
    return shelves


def _read_in_full(shelf: SentShelf, context: bytes, page_context: bytes, reader: CandidateSetReader) -> CandidateSet:
    try:
        return reader.read(context + shelf.candidates, context, shelf.candidates)
    except Rejected as rejected:
        if rejected.field == "context":
            read_context(page_context)  # which quotes it as it was sent
            raise
        raise on_shelf(shelf.name, str(rejected), rejected) from None


def _pin(shelf: CheckedShelf, item: str, slot: int, pinned_on: dict[str, str], has_all_candidates: bool) -> None:
    """`pinned_on` has the shelf of each item that is pinned so far."""
    pinned = f"pin gives {quoted(item)} slot {slot}"
    if item not in shelf.places:
        raise on_shelf(shelf.name, f"{pinned}, and it is not among the candidates. List it there too.")
    if slot > shelf.slots:
        raise on_shelf(shelf.name, f"{pinned}, and slots is {shelf.slots}. Pin it higher, or ask for more slots.")
    if has_all_candidates and slot > len(shelf.ids):
        raise on_shelf(shelf.name, f"{pinned}, and there are {len(shelf.ids)} candidates. Pin it higher.")
    for place, other_slot in shelf.pins.items():
        if other_slot == slot:
            raise on_shelf(shelf.name, f"{pinned}, and gives {quoted(shelf.ids[place])} the same. Move one.")
    if item in pinned_on:
        other = quoted(pinned_on[item])
        raise on_shelf(shelf.name, f"{pinned}, and shelf {other} pins it too. No item may be on a page twice.")
    pinned_on[item] = shelf.name
    shelf.pins[shelf.places[item]] = slot


def on_shelf(name: str, message: str, cause: Rejected | None = None) -> Rejected:
    return Rejected(cause.cause if cause else "invalid_field", "shelves", f"In shelf {quoted(name)}, {message}")


def decoded_shelf(decode: Callable[[Raw], T], text: Raw, number: int, fields: Sequence[str]) -> T:
    """Decodes the shelf of that number, from 0, or says what is wrong with it. `fields` are those that it may have."""
    try:
        return decode(text)
    except msgspec.ValidationError as error:
        check_nesting(bytes(text))
        given = parse_json(bytes(text))
        place = f"shelves[{number}]"
        if not isinstance(given, dict):
            raise Rejected("invalid_field", "shelves", f"{place} is {quoted(given)}. It must be an object.") from None
        if missing := re.match(r"Object missing required field `(\w+)`", str(error)):
            message = f"{place}.{missing[1]} is missing. {_SHELF_RULES[missing[1]]}"
            raise Rejected("missing_field", "shelves", message) from None
        if wrong := re.search(r"at (?:`key` in )?`\$\.(\w+)[^`]*`$", str(error)):
            message = f"{place}.{wrong[1]} is {quoted(given.get(wrong[1]))}. {_SHELF_RULES[wrong[1]]}"
            raise Rejected("invalid_field", "shelves", message) from None
        raise Rejected("invalid_field", "shelves", unknown_field(place, given, fields)) from None


def unknown_field(place: str, given: Mapping[str, object], fields: Sequence[str]) -> str:
    """Returns the message on the first of the `given` names that is none of the `fields`."""
    name = next(name for name in given if name not in fields)
    near = next((field for field in fields if is_near(name[:50], field)), None)
    cure = f"Write {near}." if near else _CURES.get(name, f"The fields are {', '.join(fields)}.")
    return f"{place} has {quoted(name)}, which is not a field there. {cure}"


def checked_page_id(value: str | int, field: str) -> str:
    text = str(value)
    if len(text.encode()) > MAX_PAGE_ID_BYTES:
        message = f"{field} is {quoted(text)}. On a page it may have at most {MAX_PAGE_ID_BYTES} bytes. Shorten it."
        raise Rejected("invalid_field", field, message)
    return text


def _context_end(context: bytes) -> bytes:
    """Returns what follows the shelf's name in the context of each shelf."""
    if context == b"null":
        return b"}"
    if not context.startswith(b"{") or _SHELF_KEY in context or b"\\u" in context:
        check_nesting(context)
        if SHELF_FEATURE in read_context(context):
            message = f'context has "{SHELF_FEATURE}", which on a page is the name of each shelf. Rename it.'
            raise Rejected("invalid_field", "context", message)
    if not context.startswith(b"{"):  # a number that is out of range has been read as null
        return b"}"
    rest = context[1:].lstrip()
    return rest if rest == b"}" else b"," + rest


def _ids(shelf: SentShelf) -> list[str]:
    """Returns the ids of candidates that have passed validation, which takes null for none."""
    candidates = shelf.candidates
    if candidates == b"null":
        raise on_shelf(shelf.name, f"candidates is null. {RULES['candidates']}")
    try:
        return _decode_bare_ids(candidates)
    except msgspec.ValidationError:
        return [str(each.id if type(each) is _WithId else each) for each in _decode_ids(candidates)]


def _check_total(total: int, limit: int, what: str) -> None:
    if total > limit:
        message = f"The shelves have {total:,} {what}, and a page may have {limit:,}. Make it two pages."
        raise Rejected("too_large", "shelves", message)
