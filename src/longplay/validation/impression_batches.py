"""Validating many impressions at once, a column at a time.

That takes those in the plain form, which are nearly all. Any other goes to `Validator.impression`, which knows every
allowed form and says what is wrong. Both give an impression the same row.
"""

from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from msgspec import Raw, structs

from longplay.features.hashing import hash_position
from longplay.features.scan import PADDING, SCORES, UNKNOWN_KEYS, scan
from longplay.schemas.columns import Array, Ints, lengths, objects
from longplay.schemas.events import LOOKS_LIKE_SECONDS, MAX_EVENT_BYTES, MAX_EVENT_FEATURES, MAX_ID_LENGTH, plain_json
from longplay.schemas.packed import Impressions
from longplay.schemas.times import LAST_MS, epoch_ms
from longplay.validation.candidate_sets import NULL
from longplay.validation.candidates import plainly_escaped, read_scores
from longplay.validation.events import RawImpression, Validator, decision_hash, decode_impression
from longplay.validation.rejected import SHALLOW_BYTES, Rejected, check_nesting

_CHUNK_BYTES = 2**18
"""How much text is scanned at once. It is still in the processor's cache from being decoded."""
_UNREAD = RawImpression(id="", time=-1, user="", item="")


class ValidImpressions(NamedTuple):
    impressions: Impressions
    numbers: Ints
    """Of each among the values."""
    rejected: dict[int, Rejected]
    with_unknown_keys: dict[int, bytes]
    """By number, the candidates of those that have keys which are ignored."""


def validate_impressions(validator: Validator, values: Sequence[bytes], stamps_ms: Ints) -> ValidImpressions:
    sizes = lengths(values)
    events, features, (feature_counts, places, candidates, others) = _scanned(values, sizes)
    rows = _rows(events, features, places, candidates)

    plain = (places >= 0) & (places < candidates) & (feature_counts <= MAX_EVENT_FEATURES) & (sizes <= MAX_EVENT_BYTES)
    plain &= (rows.time_ms >= 0) & (rows.time_ms <= stamps_ms + validator.window_ms)
    plain &= (rows.time_ms < LOOKS_LIKE_SECONDS.start) | (rows.time_ms >= LOOKS_LIKE_SECONDS.stop)
    for n in _where(plain & (rows.position >= 0)):
        rows.features[n] = hash_position(events[n].position) + features[n]
    for n in _where(plain & (others & SCORES > 0)):
        rows.scores[n] = read_scores(bytes(events[n].candidates))
        plain[n] = rows.scores[n] is not None
    unscanned = sizes - np.array([len(event.context) + len(event.candidates) for event in events], np.int64)
    for n in _where(plain & (unscanned > SHALLOW_BYTES)):
        plain[n] = _is_within_limits(values[n], rows.id[n], rows.user[n], rows.item[n], rows.policy[n])
    for n in _where(plain & (np.array([bool(event.rollout) for event in events], bool) | bool(validator.raw_features))):
        try:
            rows.raw_features[n] = validator.raw_features_of(events[n], int(places[n]))
        except Exception:  # it is raised again below, and explained there
            plain[n] = False
    unknown = {n: bytes(events[n].candidates) for n in _where(plain & (others & UNKNOWN_KEYS > 0))}

    valid = np.ones(len(values), bool)
    rejected = {}
    columns = structs.astuple(rows)
    for n in _where(~plain):
        try:
            row = validator.impression(values[n], int(stamps_ms[n]))
        except Rejected as fault:
            valid[n] = False
            rejected[n] = fault
            continue
        for column, value in zip(columns, row, strict=False):
            column[n] = value
        if row.with_unknown_keys:
            unknown[n] = row.with_unknown_keys
    return ValidImpressions(
        impressions=rows[valid] if rejected else rows,
        numbers=np.flatnonzero(valid),
        rejected=rejected,
        with_unknown_keys=unknown,
    )


def _scanned(values: Sequence[bytes], sizes: Ints) -> tuple[list[RawImpression], list[bytes], Ints]:
    """Each impression's fields, its features, and the columns of `Scanned.rows`, with sizes in place of the stops."""
    events = list[RawImpression]()
    features = list[bytes]()
    found = np.empty((len(values), 4), np.int64)
    edges = (np.flatnonzero(np.diff(np.cumsum(sizes) // _CHUNK_BYTES)) + 1).tolist()
    for start, stop in pairwise([0, *edges, len(values)]):
        events += (chunk := list(map(_decoded, values[start:stop])))
        texts = [text for event in chunk for text in _texts(event)]
        if b"\\" in (text := b"".join([*texts, PADDING])):
            texts = list(map(_escaped, texts))
            text = b"".join([*texts, PADDING])
        own = lengths(texts)
        scanned = scan(text, (np.cumsum(own) - own).reshape(-1, 3), False)
        features += scanned.features_by_row()
        found[start:stop] = scanned.rows
        found[start + 1 : stop, 0] -= scanned.rows[:-1, 0]
    return events, features, found.T


def _decoded(value: bytes) -> RawImpression:
    try:
        if not value.isascii():
            value.decode()  # msgspec does not look at the encoding of what it skips
        return decode_impression(value)
    except (ValueError, RecursionError):
        return _UNREAD


def _texts(event: RawImpression) -> tuple[Raw, Raw | bytes, bytes]:
    item = plain_json(str(event.item))
    return event.context, b'[{"id":%b}]' % item if event.candidates == NULL else event.candidates, item


def _escaped(text: Raw | bytes) -> bytes:
    try:
        return plainly_escaped(bytes(text))
    except ValueError:
        return b"0"  # which is not plain


def _rows(events: list[RawImpression], features: list[bytes], places: Ints, candidates: Ints) -> Impressions:
    times = [epoch_ms(event.time) if isinstance(event.time, datetime) else event.time for event in events]
    propensity = np.array([0.0 if event.candidates == NULL else event.propensity or 0.0 for event in events])
    decisions = [0 if event.decision is None else decision_hash(str(event.user), event.decision) for event in events]
    return Impressions(
        id=objects([str(event.id) for event in events]),
        user=objects([str(event.user) for event in events]),
        item=objects([str(event.item) for event in events]),
        time_ms=np.array([time if 0 <= time <= LAST_MS else -1 for time in times], np.int64),
        # One candidate with a probability below 1 means that the others were not logged.
        propensity=propensity * ((candidates > 1) | (propensity == 1)),
        chosen=places.copy(),
        features=objects(features),
        policy=objects(["" if event.policy is None else str(event.policy) for event in events]),
        scores=objects([b""] * len(events)),
        raw_features=objects([b""] * len(events)),
        decision=np.array(decisions, np.int64),
        position=np.array([-1 if event.position is None else event.position for event in events], np.int64),
        dropped_candidates=np.zeros(len(events), np.int64),
    )


def _is_within_limits(value: bytes, *ids: str) -> bool:
    try:
        check_nesting(value)
    except Rejected:
        return False
    return max(map(len, ids)) <= MAX_ID_LENGTH


def _where(mask: Array) -> list[int]:
    numbers: list[int] = np.flatnonzero(mask).tolist()
    return numbers
