"""Validates many impression events at once, a column at a time.

That takes those in the plain form, which are nearly all. Any other goes to `Validator.impression`, which knows every
allowed form and says what is wrong.
"""

from collections.abc import Sequence
from datetime import datetime

import numpy as np
from msgspec import structs

from longplay.schemas.columns import Array, Ints, lengths
from longplay.schemas.events import LOOKS_LIKE_SECONDS, MAX_EVENT_BYTES, MAX_ID_LENGTH, Time
from longplay.schemas.impressions import Impressions, WantedColumns
from longplay.schemas.times import LAST_MS, epoch_ms
from longplay.validation.building import BatchBuilder, BuiltImpressions, SentImpressions
from longplay.validation.candidate_sets import NULL
from longplay.validation.cards import cards_of
from longplay.validation.events import (
    CheckedImpression,
    RawImpression,
    Validator,
    assignment_of,
    decode_impression,
    only_candidate,
)
from longplay.validation.mixtures import mixture_of
from longplay.validation.pages import CheckedPage, is_page
from longplay.validation.rejected import SHALLOW_BYTES, Rejected, check_nesting, unexpected

_UNREAD = RawImpression(id="", time=-1, user="", item="")
"""What stands for an event that could not be decoded."""


def validate_impressions(
    validator: Validator, wanted: WantedColumns, values: Sequence[bytes], stamps_ms: Ints
) -> tuple[BuiltImpressions, dict[int, Rejected]]:
    """Returns the valid impressions, and what is wrong with each of the others by its number among the values.

    A value may be a page, and then gives a row for each card.
    """
    events = list(map(_decoded, values))
    pages = [row for row, event in enumerate(events) if event is _UNREAD and is_page(values[row])]
    if not pages:
        return _validate_events(validator, wanted, values, events, stamps_ms)
    others = np.delete(np.arange(len(values)), pages)
    own_values = [values[row] for row in others.tolist()]
    own_events = [events[row] for row in others.tolist()]
    built, own_rejected = _validate_events(validator, wanted, own_values, own_events, stamps_ms[others])
    rejected = {int(others[row]): fault for row, fault in own_rejected.items()}
    checked: dict[int, CheckedPage] = {}
    for row in pages:
        try:
            checked[row] = validator.page(values[row], int(stamps_ms[row]))
        except Rejected as fault:
            rejected[row] = fault
    with_unknown_keys = {int(others[row]): text for row, text in built.with_unknown_keys.items()}
    built = BuiltImpressions(built.impressions, others[built.rows], with_unknown_keys)
    return _with_cards(built, checked, values, wanted) if checked else built, rejected


def _with_cards(
    built: BuiltImpressions, pages: dict[int, CheckedPage], values: Sequence[bytes], wanted: WantedColumns
) -> BuiltImpressions:
    """Adds the cards of pages, which are by their number among the values, and keeps all in that order."""
    cards = cards_of(list(pages.values()), [values[row] for row in pages], wanted)
    rows = np.repeat(list(pages), [sum(len(shown.ids) for shown in page.shelves) for page in pages.values()])
    with_unknown_keys = dict(built.with_unknown_keys)
    for row, page in pages.items():
        for shown in page.shelves:
            if shown.shelf.candidate_set.has_unknown_keys:
                with_unknown_keys.setdefault(row, shown.shelf.candidate_set.candidates)
    if len(built.rows):
        rows = np.concatenate([built.rows, rows])
        order = np.argsort(rows, kind="stable")
        cards = Impressions.concat([built.impressions, cards])[order]
        rows = rows[order]
    return BuiltImpressions(cards, rows, dict(sorted(with_unknown_keys.items())))


def _validate_events(
    validator: Validator, wanted: WantedColumns, values: Sequence[bytes], events: list[RawImpression], stamps_ms: Ints
) -> tuple[BuiltImpressions, dict[int, Rejected]]:
    if not values:
        return BuiltImpressions(Impressions.none(), np.empty(0, np.int64), {}), {}
    sent = _columns(events)
    is_valid = has_plain_time(sent.time_ms, stamps_ms + validator.window_ms) & _is_within_limits(values, events)
    builder = BatchBuilder(sent, wanted, is_valid)

    checked: dict[int, CheckedImpression] = {}
    rejected: dict[int, Rejected] = {}
    for row in np.flatnonzero(~builder.is_included).tolist():
        try:
            checked[row] = validator.impression(values[row], int(stamps_ms[row]))
        except Rejected as fault:
            rejected[row] = fault
    _correct(sent, checked)
    for row, impression in checked.items():
        try:
            builder.include(row, impression.candidate_set)
        except Exception as error:  # no one event may stop its reader
            rejected[row] = unexpected(error)
    return builder.build(), rejected


def _decoded(value: bytes) -> RawImpression:
    try:
        if not value.isascii():
            value.decode()  # msgspec does not look at the encoding of what it skips
        event = decode_impression(value)
        if event.mixture:
            mixture_of(event.mixture)
        return event
    except (ValueError, RecursionError, Rejected):
        return _UNREAD


def _columns(events: list[RawImpression]) -> SentImpressions:
    lists_candidates = [event.candidates != NULL for event in events]
    return SentImpressions(
        id=[f"{event.id}" for event in events],
        user=[f"{event.user}" for event in events],
        item=[f"{event.item}" for event in events],
        time_ms=times_ms([event.time for event in events]),
        propensity=np.array([event.propensity or 0.0 for event in events]),
        lists_candidates=np.array(lists_candidates, bool),
        position=np.array([-1 if event.position is None else event.position for event in events], np.int64),
        policy=["" if event.policy is None else str(event.policy) for event in events],
        decision=[event.decision for event in events],
        assignment=[assignment_of(event) if event.rollout else None for event in events],
        mixture=[mixture_of(event.mixture) if event.mixture else None for event in events],
        context=[event.context for event in events],
        candidates=[
            event.candidates if is_listed else only_candidate(str(event.item))
            for event, is_listed in zip(events, lists_candidates, strict=True)
        ],
    )


def _correct(sent: SentImpressions, checked: dict[int, CheckedImpression]) -> None:
    """Puts in the fields of events that were validated in full, some of which could not be decoded at first."""
    if not checked:
        return
    corrected = _columns([impression.event for impression in checked.values()])
    corrected.lists_candidates = np.array([impression.lists_candidates for impression in checked.values()])
    for name, values in structs.asdict(corrected).items():
        if values is not None:
            for row, value in zip(checked, values, strict=True):
                getattr(sent, name)[row] = value


def times_ms(times: Sequence[Time]) -> Ints:
    """Returns each time in milliseconds, or -1 if it is out of range."""
    numbers = [epoch_ms(time) if isinstance(time, datetime) else time for time in times]
    return np.array([time if 0 <= time <= LAST_MS else -1 for time in numbers], np.int64)


def has_plain_time(time_ms: Ints, latest_ms: Ints | int) -> Array:
    looks_like_seconds = (time_ms >= LOOKS_LIKE_SECONDS.start) & (time_ms < LOOKS_LIKE_SECONDS.stop)
    return (time_ms >= 0) & (time_ms <= latest_ms) & ~looks_like_seconds


def _is_within_limits(values: Sequence[bytes], events: list[RawImpression]) -> Array:
    """Returns which events are within the limits on size, ids and nesting.

    The scanner sees to the context and the candidates. The rest of most events is too short to pass any limit.
    """
    sizes = lengths(values)
    scanned = np.array([len(event.context) + len(event.candidates) for event in events], np.int64)
    is_within = sizes <= MAX_EVENT_BYTES
    for row in np.flatnonzero(is_within & (sizes - scanned > SHALLOW_BYTES)).tolist():
        is_within[row] = _has_short_ids(events[row]) and _is_shallow(values[row])
    return is_within


def _has_short_ids(event: RawImpression) -> bool:
    return all(len(str(id)) <= MAX_ID_LENGTH for id in (event.id, event.user, event.item, event.policy))


def _is_shallow(value: bytes) -> bool:
    try:
        check_nesting(value)
    except Rejected:
        return False
    return True
