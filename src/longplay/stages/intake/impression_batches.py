"""Validating many impressions at once, a column at a time.

That takes those in the plain form, which are nearly all. Any other goes to `Validator.impression`, which knows every
allowed form and says what is wrong. Both give an impression the same row.
"""

from collections.abc import Sequence
from datetime import datetime
from itertools import chain, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from msgspec import Raw, structs

from longplay.features.hashing import FEATURE_BYTES, hash_position
from longplay.features.scan import PADDING, SCORES, UNKNOWN_KEYS, scan
from longplay.schemas.columns import Array, Ints, lengths, objects
from longplay.schemas.events import LOOKS_LIKE_SECONDS, MAX_EVENT_BYTES, MAX_EVENT_FEATURES, MAX_ID_LENGTH, plain_json
from longplay.schemas.packed import Impressions
from longplay.schemas.times import LAST_MS, epoch_ms
from longplay.stages.intake.candidates import plainly_escaped, read_scores
from longplay.stages.intake.rejected import SHALLOW_BYTES, Rejected, check_nesting
from longplay.stages.intake.validation import NULL, RawImpression, Validator, decision_hash, decode_impression

_CHUNK_BYTES = 2**19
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
    sizes, (events, features, found) = lengths(values), _read(values)
    (_, places, counts, others), no_text = found.T, objects([b""] * len(values))
    ids, users, items = (objects(list(map(str, _column(events, name)))) for name in ("id", "user", "item"))
    time_ms = np.array([_time_ms(event.time) for event in events], np.int64)
    propensity = np.array([event.propensity or 0.0 for event in events])
    # One candidate with a probability below 1 means that the others were not logged.
    listed = lengths(_column(events, "candidates")) > len(NULL)
    policies = objects(["" if event.policy is None else str(event.policy) for event in events])
    decisions = [0 if event.decision is None else decision_hash(str(event.user), event.decision) for event in events]
    positions = np.array([-1 if event.position is None else event.position for event in events], np.int64)
    rows = Impressions(
        id=ids,
        user=users,
        item=items,
        time_ms=time_ms,
        propensity=propensity * (listed & ((counts > 1) | (propensity == 1))),
        chosen=places.copy(),
        features=objects(features),
        policy=policies,
        scores=no_text,
        raw_features=no_text.copy(),
        decision=np.array(decisions, np.int64),
        position=positions,
        dropped_candidates=np.zeros(len(values), np.int64),
    )
    plain = (places >= 0) & (places < counts) & (lengths(features) <= MAX_EVENT_FEATURES * FEATURE_BYTES)
    plain &= (sizes <= MAX_EVENT_BYTES) & (time_ms >= 0) & (time_ms <= stamps_ms + validator.window_ms)
    plain &= (time_ms < LOOKS_LIKE_SECONDS.start) | (time_ms >= LOOKS_LIKE_SECONDS.stop)
    for column in ids, users, items, policies:
        plain &= lengths(column) <= MAX_ID_LENGTH

    unscanned = sizes - lengths(_column(events, "context")) - lengths(_column(events, "candidates"))
    has_raw_features = (lengths(_column(events, "rollout")) > 0) | bool(validator.raw_features)
    for n in _where(plain & (positions >= 0)):
        rows.features[n] = hash_position(events[n].position) + features[n]
    for n in _where(plain & (others & SCORES > 0)):
        rows.scores[n] = read_scores(bytes(events[n].candidates))
        plain[n] = rows.scores[n] is not None
    for n in _where(plain & ((unscanned > SHALLOW_BYTES) | has_raw_features)):
        try:
            if unscanned[n] > SHALLOW_BYTES:
                check_nesting(values[n])
            rows.raw_features[n] = validator.raw_features_of(events[n], int(places[n]))
        except Exception:  # it is raised again below, and explained there
            plain[n] = False
    unknown = {n: bytes(events[n].candidates) for n in _where(plain & (others & UNKNOWN_KEYS > 0))}

    valid, rejected, columns = np.ones(len(values), bool), {}, structs.astuple(rows)
    for n in _where(~plain):
        try:
            row = validator.impression(values[n], int(stamps_ms[n]))
        except Rejected as fault:
            valid[n], rejected[n] = False, fault
            continue
        for column, value in zip(columns, row, strict=False):
            column[n] = value
        if row.with_unknown_keys:
            unknown[n] = row.with_unknown_keys
    return ValidImpressions(rows[valid] if rejected else rows, np.flatnonzero(valid), rejected, unknown)


def _read(values: Sequence[bytes]) -> tuple[list[RawImpression], list[bytes], Ints]:
    """Each impression's fields, its features, and its row of `Scanned.rows`."""
    events, features, found = list[RawImpression](), list[bytes](), [np.empty((0, 4), np.int64)]
    edges = (np.flatnonzero(np.diff(np.cumsum(lengths(values)) // _CHUNK_BYTES)) + 1).tolist()
    for start, stop in pairwise([0, *edges, len(values)]):
        events += (chunk := list(map(_decoded, values[start:stop])))
        texts = list(chain.from_iterable(map(_texts, chunk)))
        if b"\\" in (text := b"".join([*texts, PADDING])):
            texts = list(map(_escaped, texts))
            text = b"".join([*texts, PADDING])
        sizes = lengths(texts)
        words, rows, _ = scan(text, (np.cumsum(sizes) - sizes).reshape(-1, 3), False)
        stops = [0, *(rows[:, 0] * FEATURE_BYTES).tolist()]
        data = words[: stops[-1] // FEATURE_BYTES].tobytes()
        features += [data[first:last] for first, last in pairwise(stops)]
        found.append(rows)
    return events, features, np.concatenate(found)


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


def _time_ms(time: datetime | float) -> float:
    """-1 for one that is out of range."""
    time_ms = epoch_ms(time) if isinstance(time, datetime) else time
    return time_ms if 0 <= time_ms <= LAST_MS else -1


def _column(events: list[RawImpression], name: str) -> list[Any]:
    return list(map(attrgetter(name), events))


def _where(mask: Array) -> list[int]:
    numbers: list[int] = np.flatnonzero(mask).tolist()
    return numbers
