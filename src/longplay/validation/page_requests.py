"""Validates one request for a page. After this, code trusts its types."""

import msgspec
from msgspec import Raw, Struct

from longplay.schemas.events import MAX_EVENT_BYTES
from longplay.schemas.pages import PageRequestFields, ShelfRequestFields
from longplay.validation.candidate_sets import NULL, CandidateSetReader
from longplay.validation.rejected import Rejected, checked
from longplay.validation.requests import check_request_size
from longplay.validation.shelves import (
    CheckedShelf,
    SentShelf,
    ShelfTexts,
    checked_page_id,
    checked_shelves,
    decoded_shelf,
    unknown_field,
)

_CARD_BYTES = 30
"""What a card adds to the page's record, beside its item's id."""
_STAMP_BYTES = 8192
"""This is more than all else that a server adds."""


class _RawPageRequest(PageRequestFields, kw_only=True, gc=False):
    context: Raw = NULL
    shelves: ShelfTexts


class _RawShelfRequest(ShelfRequestFields, kw_only=True, gc=False):
    candidates: Raw


class CheckedPageRequest(Struct, gc=False):
    """`id` is "" if the request has none."""

    id: str
    user: str
    log: bool
    explain: bool
    context: bytes
    """The page's own, as it was sent."""
    shelves: list[CheckedShelf]


_decode_request = msgspec.json.Decoder(_RawPageRequest).decode
_decode_shelf = msgspec.json.Decoder(_RawShelfRequest).decode
_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_candidate_sets = CandidateSetReader()


def validate_page_request(value: bytes) -> CheckedPageRequest:
    """Returns the request, or raises `Rejected`."""
    check_request_size(value)
    _candidate_sets.load()
    return checked(_request, value, 0)


def _request(value: bytes, _: int) -> CheckedPageRequest:
    check_request_size(value, is_rewritten=True)
    if not value.isascii():
        value.decode()  # msgspec does not look at the encoding of what it skips
    asked = _raw_request(value)
    context = bytes(asked.context)
    sent = []
    for number, text in enumerate(asked.shelves):
        shelf = decoded_shelf(_decode_shelf, text, number, _RawShelfRequest.__struct_fields__)
        candidates = bytes(shelf.candidates)
        sent.append(
            SentShelf(name=shelf.name, slots=shelf.slots, candidates=candidates, pin=shelf.pin, max_per=shelf.max_per)
        )
    shelves = checked_shelves(sent, context, _candidate_sets)
    if not any(shelf.ids for shelf in shelves):
        raise Rejected("invalid_field", "shelves", "No shelf has candidates. List at least one, with its id.")
    if 2 * len(value) > MAX_EVENT_BYTES - 4 * _STAMP_BYTES:
        _check_record_size(len(value), shelves)
    return CheckedPageRequest(
        id="" if asked.id is None else checked_page_id(asked.id, "id"),
        user=checked_page_id(asked.user, "user"),
        log=asked.log,
        explain=asked.explain,
        context=context,
        shelves=shelves,
    )


def _raw_request(value: bytes) -> _RawPageRequest:
    try:
        return _decode_request(value)
    except msgspec.ValidationError as error:
        if not str(error).startswith("Object contains unknown field"):
            raise
    given = _decode_fields(value)
    fields = _RawPageRequest.__struct_fields__
    name = next(name for name in given if name not in fields)
    raise Rejected("invalid_field", name[:100], unknown_field("The request", given, fields))


def _check_record_size(request_bytes: int, shelves: list[CheckedShelf]) -> None:
    """The record repeats the id of each card's item. Whether it fits must not depend on the draw."""
    size = request_bytes + _STAMP_BYTES
    for shelf in shelves:
        longest = sorted((len(msgspec.json.encode(id)) for id in shelf.ids), reverse=True)[: shelf.slots]
        size += sum(longest) + _CARD_BYTES * len(longest)
    if size > MAX_EVENT_BYTES:
        message = f"With its cards the page's record could have over {MAX_EVENT_BYTES} bytes. Send fewer candidates."
        raise Rejected("too_large", "shelves", message)
