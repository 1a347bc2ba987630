"""Validates one request for a decision. After this, code trusts its types."""

from itertools import islice, product

import msgspec
from msgspec import Raw, Struct

from longplay.schemas import events
from longplay.schemas.events import RequestFields
from longplay.validation.candidate_sets import NULL, CandidateSet, CandidateSetReader
from longplay.validation.rejected import Rejected, checked, checked_id, is_near, quoted


class _RawRequest(RequestFields, kw_only=True, gc=False):
    context: Raw = NULL
    candidates: Raw


class _ExactRequest(_RawRequest, kw_only=True, gc=False, forbid_unknown_fields=True):
    pass


class Request(Struct, gc=False):
    """A checked request for a decision. `id` is "" if it has none."""

    id: str
    user: str
    slots: int
    log: bool
    candidate_set: CandidateSet


_ASK_FOR_A_PAGE = "Ask POST /v1/page, or Decider.page, for a page of one shelf or more."
_OF_PAGES = dict.fromkeys(("shelves", "pin", "max_per", "explain"), _ASK_FOR_A_PAGE) | {
    "exclude": "Leave those items out of the candidates. For other rules, ask POST /v1/page."
}

_decode_exact_request = msgspec.json.Decoder(_ExactRequest).decode
_decode_request = msgspec.json.Decoder(_RawRequest).decode
_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_candidate_sets = CandidateSetReader()


def validate_request(value: bytes) -> Request:
    """Returns the request, or raises `Rejected`."""
    check_request_size(value)
    _candidate_sets.load()
    return checked(_request, value, 0)


def _request(value: bytes, _: int) -> Request:
    if not value.isascii():
        value.decode()  # fields that are never read are still copied into the answer
    check_request_size(value, is_rewritten=True)
    asked = _raw_request(value)
    candidate_set = _candidate_sets.read(value, bytes(asked.context), bytes(asked.candidates))
    if not len(candidate_set.ids):
        raise Rejected("invalid_field", "candidates", "candidates is empty. List at least one, with its id.")
    if asked.slots > len(candidate_set.ids):
        message = f"slots is {asked.slots}, and there are {len(candidate_set.ids)} candidates. Ask for fewer slots."
        raise Rejected("invalid_field", "slots", message)
    id = "" if asked.id is None else str(asked.id)
    if len(id) > events.MAX_DECISION_ID_LENGTH:
        message = f"id has over {events.MAX_DECISION_ID_LENGTH} characters. Shorten it."
        raise Rejected("invalid_field", "id", message)
    return Request(
        id=id, user=checked_id(asked.user, "user"), slots=asked.slots, log=asked.log, candidate_set=candidate_set
    )


def _raw_request(value: bytes) -> _RawRequest:
    """An unknown field is ignored, unless it is a misspelt one or a page's, which would be dropped in silence."""
    try:
        return _decode_exact_request(value)
    except msgspec.ValidationError:
        given = _decode_fields(value) if value.lstrip().startswith(b"{") else {}
    for name, cure in _OF_PAGES.items():
        if name in given:
            raise Rejected("invalid_field", name, f"A single decision has no {name}. {cure}")
    asked = _decode_request(value)
    for name, field in product(islice(given, 100), ("context", "slots", "log")):
        if field not in given and is_near(name[:50], field):
            raise Rejected("invalid_field", field, f"{quoted(name)} is not a field. Write {field}.")
    return asked


def check_request_size(value: bytes, is_rewritten: bool = False) -> None:
    """A request that had to be rewritten as strict JSON may have become longer."""
    if len(value) > events.MAX_REQUEST_BYTES:
        when = " once its NaN and Infinity are null and its numbers are written in full" if is_rewritten else ""
        message = f"The request has over {events.MAX_REQUEST_BYTES} bytes{when}. Send fewer candidates or features."
        raise Rejected("too_large", None, message)
