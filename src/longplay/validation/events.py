"""Validating one event. After this, code trusts its types."""

import math
import re
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

import msgspec
from msgspec import Raw
from xxhash import xxh3_64_intdigest

from longplay.schemas import events
from longplay.schemas.events import RULES, ImpressionFields, StreamEnd, Time
from longplay.schemas.packed import ALL_NAMED
from longplay.schemas.rollout import Assignment
from longplay.schemas.times import LAST_MS, epoch_ms, rfc3339
from longplay.validation.candidate_sets import NULL, CandidateSetReader
from longplay.validation.candidates import (
    read_candidate,
    read_context,
    split_candidates,
)
from longplay.validation.rejected import Rejected, check_nesting, checked, checked_id, quoted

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


_encode = msgspec.json.Encoder().encode
decode_impression = msgspec.json.Decoder(RawImpression).decode
_decode_end = msgspec.json.Decoder(StreamEnd).decode


@lru_cache(64)
def _assignment(text: bytes) -> Assignment | None:
    """A producer may have a field "rollout" of its own, which is ignored as any unknown field is."""
    try:
        return msgspec.json.decode(text, type=Assignment)
    except (ValueError, RecursionError):
        return None


def decision_hash(user: str, decision: str | int) -> int:
    return xxh3_64_intdigest(f"{user}\0{decision}".encode()) >> 1 | 1


def _candidates_of(event: RawImpression) -> bytes:
    """The shown item alone, if none are listed."""
    return _encode([{"id": str(event.item)}]) if _NO_CANDIDATES(event.candidates) else bytes(event.candidates)


class Validator:
    """Each method gives a row, or raises `Rejected`. `stamp_ms` is when the event reached longplay.

    Without `hashing` it makes the same checks, leaves the features empty, and loads no compiled code.
    """

    def __init__(self, window_ms: int, raw_features: Sequence[str] = (), *, hashing: bool = True) -> None:
        self.window_ms = window_ms
        self.raw_features = raw_features
        self._hashing = hashing
        self._wanted = [key for key in raw_features if key != ALL_NAMED]
        self._candidate_sets = CandidateSetReader(hashing)
        if hashing:
            from longplay.features.hashing import hash_position
            from longplay.features.named import NamedImpression

            self._hash_position = hash_position
            self._named = NamedImpression.of

    def impression(self, value: bytes, stamp_ms: int) -> ImpressionRow:
        self._candidate_sets.load()
        return checked(self._impression, value, stamp_ms)

    def stream_end(self, value: bytes, stamp_ms: int) -> EndRow:
        return checked(self._stream_end, value, stamp_ms)

    def _impression(self, value: bytes, stamp_ms: int) -> ImpressionRow:
        event = decode_impression(value)
        item = checked_id(event.item, "item")
        listed = not _NO_CANDIDATES(event.candidates)
        candidate_set = self._candidate_sets.read(value, bytes(event.context), _candidates_of(event), item)
        if candidate_set.place == len(candidate_set.ids):
            message = f"item {quoted(item)} is not among the candidates. List it there too."
            raise Rejected("invalid_field", "item", message)
        # One candidate with a probability below 1 means that the others were not logged.
        evaluable = listed and (len(candidate_set.ids) > 1 or event.propensity == 1)
        placed = event.position is not None and self._hashing
        id = checked_id(event.id, "id")
        user = checked_id(event.user, "user")
        return ImpressionRow(
            id=id,
            user=user,
            item=item,
            time_ms=self.time_ms(event.time, stamp_ms),
            propensity=(evaluable and event.propensity) or 0.0,
            chosen=candidate_set.place,
            features=self._hash_position(event.position) + candidate_set.features if placed else candidate_set.features,
            policy="" if event.policy is None else checked_id(event.policy, "policy"),
            scores=candidate_set.scores,
            raw_features=self.raw_features_of(event, candidate_set.place),
            decision=0 if event.decision is None else decision_hash(user, event.decision),
            position=-1 if event.position is None else event.position,
            dropped_candidates=0,
            with_unknown_keys=candidate_set.candidates if candidate_set.has_unknown_keys else None,
        )

    def raw_features_of(self, event: RawImpression, place: int) -> bytes:
        found: dict[str, object] = {}
        if self.raw_features:
            context = read_context(bytes(event.context))
            listed = split_candidates(_candidates_of(event))
            sides = {"context": context, "item": read_candidate(bytes(listed[place])).features or {}}
            asked = {key: sides[side].get(name) for key in self._wanted for side, name in [key.split(".", 1)]}
            found = {key: None if events.is_vector(value) else value for key, value in asked.items()}
            if ALL_NAMED in self.raw_features:
                candidates = [read_candidate(bytes(text)) for text in listed]
                named = found[ALL_NAMED] = self._named(str(event.id), event.position, context, candidates)
                named.chosen = place
                named.propensity = event.propensity or 0.0
        if 0 < len(event.rollout) <= _ASSIGNMENT_BYTES and (assignment := _assignment(bytes(event.rollout))):
            found["rollout"] = assignment
        return _encode(found) if found else b""

    def _stream_end(self, value: bytes, stamp_ms: int) -> EndRow:
        check_nesting(value)
        event = _decode_end(value)
        signals = {name: float(signal) for name, signal in sorted((event.signals or {}).items()) if signal is not None}
        time_ms = self.time_ms(event.time, stamp_ms)
        id = checked_id(event.id, "id")
        impression = checked_id(event.impression, "impression")
        return EndRow(id=id, impression=impression, time_ms=time_ms, ms_played=event.ms_played, signals=signals or None)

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
