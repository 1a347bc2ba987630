"""Validates one event, in any allowed form, and says what is wrong with any other. It needs no compiled code."""

import math
import re
from datetime import datetime
from functools import lru_cache

import msgspec
from msgspec import Raw, Struct

from longplay.schemas import events
from longplay.schemas.events import MAX_RECORD_BYTES, RULES, Id, ImpressionFields, StreamEnd, Time
from longplay.schemas.pages import Unseen
from longplay.schemas.records import Form
from longplay.schemas.rollout import Assignment
from longplay.schemas.times import LAST_MS, epoch_ms, rfc3339
from longplay.validation.candidate_sets import NULL, CandidateSet, CandidateSetReader
from longplay.validation.candidates import PlainFeatures, plain_features
from longplay.validation.mixtures import mixture_of
from longplay.validation.pages import CheckedPage, RawPage, decoded_despite_nan, is_page, read_page
from longplay.validation.rejected import (
    Rejected,
    check_nesting,
    checked,
    checked_id,
    parse_record,
    quoted,
    without_prefix,
)

_NO_CANDIDATES = re.compile(rb"null|\[\s*\]").match
_ASSIGNMENT_BYTES = 4096


class RawImpression(ImpressionFields, kw_only=True, gc=False):
    """An impression whose large parts are still text."""

    context: Raw = NULL
    candidates: Raw = NULL
    rollout: Raw = Raw()
    mixture: Raw = Raw()


class CheckedImpression(Struct, gc=False):
    event: RawImpression
    time_ms: int
    candidate_set: CandidateSet
    lists_candidates: bool
    """If the event lists none, its set has the shown item alone."""


class CheckedEnd(Struct, gc=False):
    id: str
    impression: str
    time_ms: int
    ms_played: float
    signals: dict[str, float] | None
    is_unseen: bool = False


class _MayBeUnseen(Struct, gc=False):
    impression: Raw = NULL
    ms_played: Raw = NULL
    unseen: Raw = NULL


class RawChange(Struct, kw_only=True, gc=False):
    """A record of the catalogue, whose features are still text. They have no default, since null removes."""

    id: Id
    time: Time
    features: Raw


class _RawItem(RawChange, kw_only=True, gc=False):
    id: Id = msgspec.field(name="item")


class _RawUser(RawChange, kw_only=True, gc=False):
    id: Id = msgspec.field(name="user")


class CheckedChange(Struct, gc=False):
    id: str
    time_ms: int
    features: PlainFeatures | None
    """This is None if the record removes the item or the user."""


decode_item = msgspec.json.Decoder(_RawItem).decode
decode_user = msgspec.json.Decoder(_RawUser).decode
decode_impression = msgspec.json.Decoder(RawImpression).decode
_decode_end = msgspec.json.Decoder(StreamEnd).decode
_decode_unseen = msgspec.json.Decoder(Unseen).decode
_decode_may_be_unseen = msgspec.json.Decoder(_MayBeUnseen).decode


def kinds_of_end(value: bytes) -> tuple[bool, bool]:
    """Returns whether a record of the topic of stream ends is a stream end, and whether it lists `unseen` impressions.

    It may be both. Beside a stream end, an `unseen` that is no list is the producer's own, and is ignored.
    """
    if b'"unseen"' not in value:
        return True, False
    fields = decoded_despite_nan(_decode_may_be_unseen, value)
    if fields is None:
        return True, False
    is_played = bytes(fields.ms_played) not in (b"null", b"0", b"0.0")  # Protobuf makes 0 of an unset field
    if fields.unseen == NULL or is_played or bytes(fields.impression) not in (b"null", b'""'):
        return True, bytes(fields.unseen).startswith(b"[")
    return False, True


def only_candidate(item: str) -> bytes:
    """Returns the list of candidates of an impression that lists none."""
    return b'[{"id":%b}]' % msgspec.json.encode(item)


def assignment_of(event: RawImpression | RawPage) -> Assignment | None:
    return _assignment(bytes(event.rollout)) if 0 < len(event.rollout) <= _ASSIGNMENT_BYTES else None


@lru_cache(64)
def _assignment(text: bytes) -> Assignment | None:
    """A producer may have a field "rollout" of its own, which is ignored as any unknown field is."""
    try:
        return msgspec.json.decode(text, type=Assignment)
    except (ValueError, RecursionError):
        return None


def _if_meant(change: CheckedChange, value: bytes) -> CheckedChange:
    """NaN and Infinity are read as null, and in place of the features they would then remove the item or the user."""
    if change.features is None:
        given = parse_record(without_prefix(value))["features"]
        if given is not None:
            raise Rejected("invalid_field", "features", f"features is {quoted(given)}. {RULES['features']}")
    return change


class Validator:
    """Each method returns the checked event, or raises `Rejected`. `stamp_ms` is when the event reached longplay.

    Without `hashing` it makes the same checks, leaves the features empty, and loads no compiled code.
    """

    def __init__(self, window_ms: int, *, hashing: bool = True) -> None:
        self.window_ms = window_ms
        self._candidate_sets = CandidateSetReader(hashing)

    def event(self, form: Form, value: bytes, stamp_ms: int) -> object:
        """Checks any record of the topic of impressions, or of that of stream ends."""
        if form is Form.STREAM_END:
            is_stream_end, _ = kinds_of_end(value)
            return self.stream_end(value, stamp_ms) if is_stream_end else self.unseen(value, stamp_ms)
        return self.page(value, stamp_ms) if is_page(value) else self.impression(value, stamp_ms)

    def impression(self, value: bytes, stamp_ms: int) -> CheckedImpression:
        self._candidate_sets.load()
        return checked(self._impression, value, stamp_ms)

    def stream_end(self, value: bytes, stamp_ms: int) -> CheckedEnd:
        return checked(self._stream_end, value, stamp_ms)

    def page(self, value: bytes, stamp_ms: int) -> CheckedPage:
        self._candidate_sets.load()
        return checked(self._page, value, stamp_ms)

    def unseen(self, value: bytes, stamp_ms: int) -> list[CheckedEnd]:
        """Returns a row for each impression that the record lists. No stream end has their id, which is ""."""
        return checked(self._unseen, value, stamp_ms)

    def item(self, value: bytes, stamp_ms: int) -> CheckedChange:
        return _if_meant(checked(self._item, value, stamp_ms), value)

    def user(self, value: bytes, stamp_ms: int) -> CheckedChange:
        return _if_meant(checked(self._user, value, stamp_ms), value)

    def _item(self, value: bytes, stamp_ms: int) -> CheckedChange:
        check_nesting(value)
        return self._change(decode_item(value), "item", stamp_ms)

    def _user(self, value: bytes, stamp_ms: int) -> CheckedChange:
        check_nesting(value)
        return self._change(decode_user(value), "user", stamp_ms)

    def _change(self, record: RawChange, field: str, stamp_ms: int) -> CheckedChange:
        id = checked_id(record.id, field)
        time_ms = self.time_ms(record.time, stamp_ms)
        if len(record.features) > MAX_RECORD_BYTES:
            message = f"features has {len(record.features):,} bytes, and the limit is {MAX_RECORD_BYTES:,}. Send fewer."
            raise Rejected("too_large", "features", message)
        features = None if record.features == NULL else plain_features(bytes(record.features))
        return CheckedChange(id=id, time_ms=time_ms, features=features)

    def _impression(self, value: bytes, stamp_ms: int) -> CheckedImpression:
        event = decode_impression(value)
        item = checked_id(event.item, "item")
        lists_candidates = not _NO_CANDIDATES(event.candidates)
        candidates = bytes(event.candidates) if lists_candidates else only_candidate(item)
        candidate_set = self._candidate_sets.read(value, bytes(event.context), candidates, item)
        if candidate_set.place == len(candidate_set.ids):
            message = f"item {quoted(item)} is not among the candidates. List it there too."
            raise Rejected("invalid_field", "item", message)
        checked_id(event.id, "id")
        checked_id(event.user, "user")
        time_ms = self.time_ms(event.time, stamp_ms)
        if event.policy is not None:
            checked_id(event.policy, "policy")
        mixture_of(event.mixture)
        return CheckedImpression(
            event=event, time_ms=time_ms, candidate_set=candidate_set, lists_candidates=lists_candidates
        )

    def _page(self, value: bytes, stamp_ms: int) -> CheckedPage:
        page = read_page(value, self._candidate_sets)
        page.time_ms = self.time_ms(page.event.time, stamp_ms)
        return page

    def _unseen(self, value: bytes, stamp_ms: int) -> list[CheckedEnd]:
        check_nesting(value)
        event = _decode_unseen(value)
        time_ms = self.time_ms(event.time, stamp_ms)
        return [
            CheckedEnd(
                id="", impression=checked_id(id, "unseen"), time_ms=time_ms, ms_played=0, signals=None, is_unseen=True
            )
            for id in event.unseen
        ]

    def _stream_end(self, value: bytes, stamp_ms: int) -> CheckedEnd:
        check_nesting(value)
        event = _decode_end(value)
        signals = {name: float(signal) for name, signal in sorted((event.signals or {}).items()) if signal is not None}
        time_ms = self.time_ms(event.time, stamp_ms)
        return CheckedEnd(
            id=checked_id(event.id, "id"),
            impression=checked_id(event.impression, "impression"),
            time_ms=time_ms,
            ms_played=event.ms_played,
            signals=signals or None,
        )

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
