"""Validating one event or request. After this, code trusts its types."""

import math
import re
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from itertools import islice, product
from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct
from xxhash import xxh3_64_intdigest

from longplay.schemas import events
from longplay.schemas.columns import Ints
from longplay.schemas.events import RULES, ImpressionFields, RequestFields, StreamEnd, Time, plain_json
from longplay.schemas.packed import ALL_NAMED
from longplay.schemas.rollout import Assignment
from longplay.schemas.times import LAST_MS, epoch_ms, rfc3339
from longplay.stages.intake.candidates import (
    plain_candidates,
    plainly_escaped,
    read_candidate,
    read_context,
    read_scores,
    split_candidates,
    unknown_keys,
)
from longplay.stages.intake.rejected import SHALLOW_BYTES, Rejected, check_nesting, checked, checked_id, is_near, quoted

NULL = Raw(b"null")
_NO_CANDIDATES = re.compile(rb"null|\[\s*\]").match
_ASSIGNMENT_BYTES = 4096


class ImpressionRow(NamedTuple):
    """A row of `Impressions`, which says what each field is."""

    id: str
    user: str
    item: str
    time_ms: int
    propensity: float
    chosen: int
    features: bytes
    policy: str
    scores: bytes
    raw_features: bytes
    decision: int
    position: int
    dropped_candidates: int = 0
    with_unknown_keys: bytes | None = None
    """Its candidates, if some have keys that are ignored. This is no column."""


class EndRow(NamedTuple):
    id: str
    impression: str
    time_ms: int
    ms_played: float
    signals: dict[str, float] | None


class RawImpression(ImpressionFields, kw_only=True, gc=False):
    context: Raw = NULL
    candidates: Raw = NULL
    rollout: Raw = Raw()


class _RawRequest(RequestFields, kw_only=True, gc=False):
    context: Raw = NULL
    candidates: Raw


class _ExactRequest(_RawRequest, kw_only=True, gc=False, forbid_unknown_fields=True):
    pass


class CandidateSet(Struct, gc=False):
    """A context and its candidates: as they were sent, and hashed."""

    context: bytes
    candidates: bytes
    features: bytes
    scores: bytes
    place: int
    """The index of the item that was looked for. It is past the end if it is not there."""
    ids: list[str] | Ints
    """Each candidate's id, or where it starts and stops in `scanned`."""
    has_unknown_keys: bool
    scanned: bytes = b""
    pairs_some: bool = False
    """See `PlainCandidates`."""

    def item(self, place: int) -> str:
        if isinstance(self.ids, list):
            return self.ids[place]
        return str(msgspec.json.decode(self.scanned[self.ids.item(place, 0) : self.ids.item(place, 1)]))


class Request(Struct, gc=False):
    """A checked request for a decision. `id` is "" if it has none."""

    id: str
    user: str
    slots: int
    log: bool
    candidate_set: CandidateSet


_encode = msgspec.json.Encoder().encode
_decode_exact_request = msgspec.json.Decoder(_ExactRequest).decode
_decode_request = msgspec.json.Decoder(_RawRequest).decode
_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode
decode_impression = msgspec.json.Decoder(RawImpression).decode
_decode_end = msgspec.json.Decoder(StreamEnd).decode


@lru_cache(64)
def _assignment(text: bytes) -> Assignment | None:
    """A producer may have a field "rollout" of its own, which is ignored as any unknown field is."""
    try:
        return msgspec.json.decode(text, type=Assignment)
    except (ValueError, RecursionError):
        return None


def _raw_request(value: bytes) -> _RawRequest:
    """An unknown field is ignored, unless it is a misspelt one, whose default would be taken in silence."""
    try:
        return _decode_exact_request(value)
    except msgspec.ValidationError:
        asked, given = _decode_request(value), _decode_fields(value)
    for name, field in product(islice(given, 100), ("context", "slots", "log")):
        if field not in given and is_near(name[:50], field):
            raise Rejected("invalid_field", field, f"{quoted(name)} is not a field. Write {field}.")
    return asked


def decision_hash(user: str, decision: str | int) -> int:
    return xxh3_64_intdigest(f"{user}\0{decision}".encode()) >> 1 | 1


def _candidates_of(event: RawImpression) -> bytes:
    """The shown item alone, if none are listed."""
    return _encode([{"id": str(event.item)}]) if _NO_CANDIDATES(event.candidates) else bytes(event.candidates)


def _too_large(when: str = "") -> Rejected:
    message = f"The request has over {events.MAX_REQUEST_BYTES} bytes{when}. Send fewer candidates or features."
    return Rejected("too_large", None, message)


class Validator:
    """Each method gives a row, or raises `Rejected`. `stamp_ms` is when the event reached longplay.

    Without `hashing` it makes the same checks, leaves the features empty, and loads no compiled code.
    """

    def __init__(self, window_ms: int, raw_features: Sequence[str] = (), *, hashing: bool = True) -> None:
        self.window_ms, self.raw_features, self._hashing, self._must_load = window_ms, raw_features, hashing, hashing
        self._wanted = [key for key in raw_features if key != ALL_NAMED]
        if hashing:
            from longplay.features.hashing import hash_plain, hash_position
            from longplay.features.named import NamedImpression
            from longplay.features.scan import SCORES, UNKNOWN_KEYS, scan_one

            self._scan, self._hash_position = scan_one, hash_position
            self._hash_plain, self._named = hash_plain, NamedImpression.of
            self._has_scores, self._has_unknown_keys = SCORES, UNKNOWN_KEYS

    def impression(self, value: bytes, stamp_ms: int) -> ImpressionRow:
        if self._must_load:
            self._load_scanner()
        return checked(self._impression, value, stamp_ms)

    def stream_end(self, value: bytes, stamp_ms: int) -> EndRow:
        return checked(self._stream_end, value, stamp_ms)

    def request(self, value: bytes) -> Request:
        if len(value) > events.MAX_REQUEST_BYTES:
            raise _too_large()
        if self._must_load:
            self._load_scanner()
        return checked(self._request, value, 0)

    def _load_scanner(self) -> None:
        """Outside `checked`, which would blame every event for a scanner that cannot be compiled or loaded."""
        self._scan(b"null", b"[]", b'""', True)
        self._must_load = False

    def _request(self, value: bytes, _: int) -> Request:
        if not value.isascii():
            value.decode()  # fields that are never read are still copied into the answer
        if len(value) > events.MAX_REQUEST_BYTES:  # it has been rewritten, which may make numbers longer
            raise _too_large(" once its NaN and Infinity are null and its numbers are written in full")
        asked = _raw_request(value)
        candidate_set = self._candidate_set(value, bytes(asked.context), bytes(asked.candidates))
        if not len(candidate_set.ids):
            raise Rejected("invalid_field", "candidates", "candidates is empty. List at least one, with its id.")
        if asked.slots > len(candidate_set.ids):
            message = f"slots is {asked.slots}, and there are {len(candidate_set.ids)} candidates. Ask for fewer slots."
            raise Rejected("invalid_field", "slots", message)
        id = "" if asked.id is None else str(asked.id)
        if len(id) > events.MAX_DECISION_ID_LENGTH:
            message = f"id has over {events.MAX_DECISION_ID_LENGTH} characters. Shorten it."
            raise Rejected("invalid_field", "id", message)
        return Request(id, checked_id(asked.user, "user"), asked.slots, asked.log, candidate_set)

    def _candidate_set(self, event: bytes, context: bytes, candidates: bytes, item: str = "") -> CandidateSet:
        """The plain form is hashed as it is. Any other is checked in full, and made plain first."""
        if not (context.isascii() and candidates.isascii()):
            (context + candidates).decode()  # msgspec does not look at the encoding of what it skips
        if self._hashing:
            scanned, (words, rows, ids) = self._scan(
                plainly_escaped(context), plainly_escaped(candidates), plain_json(item), False
            )
            [(size, place, count, others)] = rows.tolist()
            scores = read_scores(candidates) if others & self._has_scores else b""
            if place >= 0 and size <= events.MAX_EVENT_FEATURES and scores is not None:
                if len(event) - len(context) - len(candidates) > SHALLOW_BYTES:
                    check_nesting(event)
                features, unknown = words[:size].tobytes(), bool(others & self._has_unknown_keys)
                return CandidateSet(context, candidates, features, scores, place, ids[:count], unknown, scanned)
        check_nesting(event)
        plain = plain_candidates(context, candidates)
        hashed = self._hash_plain(plain.context, plain.candidates, plain.vectors) if self._hashing else b""
        place, unknown = [*plain.ids, item].index(item), bool(unknown_keys(candidates))
        return CandidateSet(context, candidates, hashed, plain.scores, place, plain.ids, unknown, b"", plain.pairs_some)

    def _impression(self, value: bytes, stamp_ms: int) -> ImpressionRow:
        event = decode_impression(value)
        item, listed = checked_id(event.item, "item"), not _NO_CANDIDATES(event.candidates)
        candidate_set = self._candidate_set(value, bytes(event.context), _candidates_of(event), item)
        if candidate_set.place == len(candidate_set.ids):
            message = f"item {quoted(item)} is not among the candidates. List it there too."
            raise Rejected("invalid_field", "item", message)
        # One candidate with a probability below 1 means that the others were not logged.
        evaluable = listed and (len(candidate_set.ids) > 1 or event.propensity == 1)
        placed = event.position is not None and self._hashing
        id, user = checked_id(event.id, "id"), checked_id(event.user, "user")
        return ImpressionRow(
            id,
            user,
            item,
            self.time_ms(event.time, stamp_ms),
            (evaluable and event.propensity) or 0.0,
            candidate_set.place,
            self._hash_position(event.position) + candidate_set.features if placed else candidate_set.features,
            "" if event.policy is None else checked_id(event.policy, "policy"),
            candidate_set.scores,
            self.raw_features_of(event, candidate_set.place),
            0 if event.decision is None else decision_hash(user, event.decision),
            -1 if event.position is None else event.position,
            0,
            candidate_set.candidates if candidate_set.has_unknown_keys else None,
        )

    def raw_features_of(self, event: RawImpression, place: int) -> bytes:
        found: dict[str, object] = {}
        if self.raw_features:
            context, listed = read_context(bytes(event.context)), split_candidates(_candidates_of(event))
            sides = {"context": context, "item": read_candidate(bytes(listed[place])).features or {}}
            asked = {key: sides[side].get(name) for key in self._wanted for side, name in [key.split(".", 1)]}
            found = {key: None if events.is_vector(value) else value for key, value in asked.items()}
            if ALL_NAMED in self.raw_features:
                candidates = [read_candidate(bytes(text)) for text in listed]
                named = found[ALL_NAMED] = self._named(str(event.id), event.position, context, candidates)
                named.chosen, named.propensity = place, event.propensity or 0.0
        if 0 < len(event.rollout) <= _ASSIGNMENT_BYTES and (assignment := _assignment(bytes(event.rollout))):
            found["rollout"] = assignment
        return _encode(found) if found else b""

    def _stream_end(self, value: bytes, stamp_ms: int) -> EndRow:
        check_nesting(value)
        event = _decode_end(value)
        signals = {name: float(signal) for name, signal in sorted((event.signals or {}).items()) if signal is not None}
        time_ms = self.time_ms(event.time, stamp_ms)
        id, impression = checked_id(event.id, "id"), checked_id(event.impression, "impression")
        return EndRow(id, impression, time_ms, event.ms_played, signals or None)

    def time_ms(self, time: Time, stamp_ms: int) -> int:
        time_ms = epoch_ms(time) if isinstance(time, datetime) else math.floor(time)
        if not 0 <= time_ms <= LAST_MS:
            raise Rejected("invalid_field", "time", f"time is {quoted(time)}. {RULES['time']}")
        if time_ms in events.LOOKS_LIKE_SECONDS and not isinstance(time, datetime):
            raise Rejected("invalid_field", "time", f"time is {time}, which looks like seconds. {RULES['time']}")
        if time_ms > stamp_ms + self.window_ms:
            message = f"time is {rfc3339(time_ms)}, over a window after its arrival. Check the sender's clock and zone."
            raise Rejected("future_time", "time", message)
        return time_ms
