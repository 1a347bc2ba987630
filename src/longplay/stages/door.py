"""Checking one event. Past this door, code trusts its types."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Raw, Struct

from longplay.bandit.features import FEATURE_BYTES, hash_candidate, hash_features, hash_position
from longplay.schemas import events
from longplay.schemas.events import RULES, Asked, Candidate, Features, Shown, StreamEnd, Time
from longplay.schemas.results import Cause, DeadLetter
from longplay.schemas.times import LAST_MS, epoch_ms, rfc3339

T = TypeVar("T")

ImpressionRow = tuple[str, str, str, int, float, int, bytes, str, bytes, bytes]
"""The fields of `Impressions`."""
EndRow = tuple[str, str, int, float, dict[str, float] | None]
"""The fields of `StreamEnds`."""

_CACHE_BYTES = 32 * 2**20


class Rejected(Exception):
    def __init__(self, cause: Cause, field: str | None, message: str) -> None:
        super().__init__(message)
        self.cause, self.field = cause, field

    def letter(self, value: bytes | None) -> DeadLetter:
        return DeadLetter(self.cause, self.field, str(self), value_base64=value and value[: events.MAX_EVENT_BYTES])


class _Impression(Shown, kw_only=True, gc=False):
    context: Raw = Raw(b"null")
    candidates: Annotated[list[Raw], Meta(max_length=events.MAX_CANDIDATES)] | None = None


class _Request(Asked, kw_only=True, gc=False):
    context: Raw = Raw(b"null")
    candidates: Annotated[list[Raw], Meta(max_length=events.MAX_CANDIDATES)]


class Offer(NamedTuple):
    """A context and its candidates: as they were sent, and hashed."""

    raw_context: Raw
    context: bytes
    raw_candidates: Sequence[Raw]
    ids: Sequence[str]
    features: Sequence[bytes]
    scores: Sequence[bytes]

    def without(self, n: int) -> "Offer":
        columns: Any = ([*column[:n], *column[n + 1 :]] for column in self[2:])
        return Offer(self.raw_context, self.context, *columns)

    def joined_scores(self) -> bytes:
        return b"[%b]" % b",".join([each or b"{}" for each in self.scores]) if any(self.scores) else b""


class Request(Struct, gc=False):
    """A checked request for a decision. `id` is "" if it has none."""

    id: str
    user: str
    slots: int
    log: bool
    offer: Offer


_decode_request = msgspec.json.Decoder(_Request).decode
_decode_impression = msgspec.json.Decoder(_Impression).decode
_decode_end = msgspec.json.Decoder(StreamEnd).decode
_decode_candidate = msgspec.json.Decoder(Candidate).decode
_decode_context = msgspec.json.Decoder(Features | None).decode


class _Cache(dict[bytes, T]):
    """Results by the bytes that they came from: a catalogue repeats. It starts again when full."""

    def __init__(self, compute: Callable[[bytes], T]) -> None:
        self._compute, self._bytes = compute, 0

    def __missing__(self, text: bytes) -> T:
        result = self._compute(text)
        if self._bytes > _CACHE_BYTES:
            self.clear()
            self._bytes = 0
        self._bytes += 3 * len(text) + 300
        self[text] = result
        return result


class Door:
    """Each method gives a row, or raises `Rejected`. `stamp_ms` is when the event reached longplay."""

    def __init__(self, window_ms: int, traits: Sequence[str] = ()) -> None:
        self._window_ms, self._traits = window_ms, traits
        self._contexts, self._candidates = _Cache(_context), _Cache(_candidate)

    def impression(self, value: bytes, stamp_ms: int) -> ImpressionRow:
        return _checked(self._impression, value, stamp_ms)

    def stream_end(self, value: bytes, stamp_ms: int) -> EndRow:
        return _checked(self._stream_end, value, stamp_ms)

    def request(self, value: bytes) -> Request:
        if len(value) > events.MAX_REQUEST_BYTES:
            message = f"The request has over {events.MAX_REQUEST_BYTES} bytes. Send fewer candidates or features."
            raise Rejected("too_large", None, message)
        return _checked(self._request, value, 0)

    def _request(self, value: bytes, _: int) -> Request:
        asked = _decode_request(value)
        if not asked.candidates:
            raise Rejected("invalid_field", "candidates", "candidates is empty. List at least one, with its id.")
        if asked.slots > len(asked.candidates):
            message = f"slots is {asked.slots}, and there are {len(asked.candidates)} candidates. Ask for fewer slots."
            raise Rejected("invalid_field", "slots", message)
        id = "" if asked.id is None else str(asked.id)
        if len(id) > events.MAX_DECISION_ID_LENGTH:
            raise Rejected(
                "invalid_field", "id", f"id has over {events.MAX_DECISION_ID_LENGTH} characters. Shorten it."
            )
        return Request(
            id, _id(asked.user, "user"), asked.slots, asked.log, self._offer(asked.context, asked.candidates)
        )

    def _offer(self, raw_context: Raw, raw_candidates: list[Raw]) -> Offer:
        context = self._contexts[bytes(raw_context)]
        ids, features, scores = zip(*map(self._candidates.__getitem__, map(bytes, raw_candidates)), strict=True)
        if len(set(ids)) < len(ids):
            [(twice, _)] = Counter(ids).most_common(1)
            raise Rejected("invalid_field", "candidates", f"candidates has {_shown(twice)} twice. List each item once.")
        if len(context) + sum(map(len, features)) > events.MAX_EVENT_FEATURES * FEATURE_BYTES:
            message = f"There are over {events.MAX_EVENT_FEATURES} features in all. Send fewer candidates or features."
            raise Rejected("too_large", "candidates", message)
        return Offer(raw_context, context, raw_candidates, ids, features, scores)

    def _impression(self, value: bytes, stamp_ms: int) -> ImpressionRow:
        event = _decode_impression(value)
        item, place = _id(event.item, "item"), b"" if event.position is None else hash_position(event.position)
        if event.candidates:
            offer = self._offer(event.context, event.candidates)
            if item not in offer.ids:
                message = f"item {_shown(item)} is not among the candidates. List it there too."
                raise Rejected("invalid_field", "item", message)
            features, scores = b"".join((offer.context, place, *offer.features)), offer.joined_scores()
            # One candidate with a chance below 1 means that the others were not logged.
            propensity = (event.propensity or 0.0) if len(offer.ids) > 1 or event.propensity == 1 else 0.0
            chosen = offer.ids.index(item)
        else:
            features = self._contexts[bytes(event.context)] + place + hash_candidate(item, {})
            scores, propensity, chosen = b"", 0.0, 0
        time_ms, user = self.time_ms(event.time, stamp_ms), _id(event.user, "user")
        policy = "" if event.policy is None else _id(event.policy, "policy")
        traits = self._traits_of(event, chosen) if self._traits else b""
        return _id(event.id, "id"), user, item, time_ms, propensity, chosen, features, policy, scores, traits

    def _traits_of(self, event: _Impression, chosen: int) -> bytes:
        shown = _part(_decode_candidate, bytes(event.candidates[chosen]), "candidates") if event.candidates else None
        sides = {"context": _part(_decode_context, bytes(event.context), "context"), "item": shown and shown.features}
        values = {
            trait: (sides[side] or {}).get(name) for trait in self._traits for side, name in [trait.split(".", 1)]
        }
        return msgspec.json.encode(values)

    def _stream_end(self, value: bytes, stamp_ms: int) -> EndRow:
        event = _decode_end(value)
        signals = {name: float(signal) for name, signal in sorted((event.signals or {}).items()) if signal is not None}
        time_ms = self.time_ms(event.time, stamp_ms)
        return _id(event.id, "id"), _id(event.impression, "impression"), time_ms, event.ms_played, signals or None

    def time_ms(self, time: Time, stamp_ms: int) -> int:
        time_ms = epoch_ms(time) if isinstance(time, datetime) else math.floor(time)
        if not 0 <= time_ms <= LAST_MS:
            raise Rejected("invalid_field", "time", f"time is {_shown(time)}. {RULES['time']}")
        if time_ms in events.LOOKS_LIKE_SECONDS and not isinstance(time, datetime):
            raise Rejected("invalid_field", "time", f"time is {time}, which looks like seconds. {RULES['time']}")
        if time_ms > stamp_ms + self._window_ms:
            raise Rejected(
                "future_time",
                "time",
                f"time is {rfc3339(time_ms)}, over a window after its arrival. Check the sender's clock and zone.",
            )
        return time_ms


def check_size(value: bytes) -> None:
    if len(value) > events.MAX_EVENT_BYTES:
        message = f"The event has {len(value)} bytes, and the limit is {events.MAX_EVENT_BYTES}. Send less in it."
        raise Rejected("too_large", None, message)


def _checked(read: Callable[[bytes, int], T], value: bytes, stamp_ms: int) -> T:
    check_size(value)
    if value[:1] == b"\0":
        value = value[5:]  # a schema registry's magic byte and schema id
    if value.count(b"{") + value.count(b"[") > events.MAX_NESTING and _nesting(value) > events.MAX_NESTING:
        raise Rejected("too_large", None, f"The event is nested over {events.MAX_NESTING} deep. Flatten it.")
    try:
        return read(value, stamp_ms)
    except (msgspec.DecodeError, UnicodeError):
        value = _finite(value)
    try:
        return read(value, stamp_ms)
    except msgspec.ValidationError as error:
        raise _explained(error, value) from None


def _nesting(value: bytes) -> int:
    outside_strings = b"".join(value.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])
    text = np.frombuffer(outside_strings, np.uint8) | 0x20  # makes each square bracket a curly one
    return int(np.cumsum((text == ord("{")).astype(int) - (text == ord("}"))).max(initial=0))


def _finite(value: bytes) -> bytes:
    """The event as strict JSON. Python's producers write NaN and Infinity, which in a feature mean "absent"."""
    try:
        event = json.loads(value.decode())
        strict = msgspec.json.encode(event)
    except ValueError as error:
        raise Rejected("invalid_json", None, f"This is not JSON in UTF-8: {error}. Send one JSON object.") from None
    if not isinstance(event, dict):
        raise Rejected("invalid_json", None, f"This is {_shown(event)}, not a JSON object. Send one object an event.")
    for field in ("time", "propensity", "position", "ms_played"):
        if isinstance(event.get(field), float) and not math.isfinite(event[field]):
            raise Rejected("invalid_field", field, f"{field} is {_shown(event[field])}. {RULES[field]}")
    return strict


def _context(text: bytes) -> bytes:
    features: Features | None = _part(_decode_context, text, "context")
    return _within_limit(hash_features(features or {}), "context")


def _candidate(text: bytes) -> tuple[str, bytes, bytes]:
    candidate = _part(_decode_candidate, text, "candidates")
    item = _id(candidate.id, "candidates")
    features = _within_limit(hash_candidate(item, candidate.features or {}), "candidates", beside=1)
    return item, features, msgspec.json.encode(candidate.scores, order="sorted") if candidate.scores else b""


def _part(decode: Callable[[bytes], T], text: bytes, field: str) -> T:
    try:
        return decode(text)
    except msgspec.ValidationError as error:
        if "out of range" in str(error) and (strict := msgspec.json.encode(json.loads(text))) != text:
            return _part(decode, strict, field)
        inner = re.search(r"at `\$\.(\w+)", str(error))
        rule = f"Its {inner[1]}: {RULES[inner[1]]}" if inner else RULES[field]
        raise Rejected("invalid_field", field, f"{field} holds {_shown(json.loads(text))}. {rule}") from None


def _within_limit(features: bytes, field: str, beside: int = 0) -> bytes:
    if len(features) > (events.MAX_FEATURES + beside) * FEATURE_BYTES:
        raise Rejected("too_large", field, f"{field} has over {events.MAX_FEATURES} features in one set. Send fewer.")
    return features


def _id(value: str | int, field: str) -> str:
    text = str(value)
    if len(text) > events.MAX_ID_LENGTH:
        raise Rejected("invalid_field", field, f"{field} is {_shown(value)}. {RULES['id']}")
    return text


def _explained(error: msgspec.ValidationError, value: bytes) -> Rejected:
    if missing := re.match(r"Object missing required field `(\w+)`", str(error)):
        return Rejected("missing_field", missing[1], f"{missing[1]} is missing. {RULES[missing[1]]}")
    found = re.search(r"`\$\.(\w+)", str(error))
    if found is None:
        return Rejected("invalid_json", None, f"This JSON cannot be read: {error}.")
    field = found[1]
    return Rejected("invalid_field", field, f"{field} is {_shown(json.loads(value).get(field))}. {RULES[field]}")


def _shown(value: Any) -> str:
    text = json.dumps(value, default=str)
    return text if len(text) <= 100 else text[:97] + "..."
