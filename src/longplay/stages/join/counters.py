"""Updates the counters of one shard of the join."""

import numpy as np
from msgspec import structs

from longplay.schemas.columns import Array, Floats, Ints
from longplay.schemas.impressions import Impressions
from longplay.schemas.packed import Arrivals, Events, JoinCounters, PlayingTime, StreamEnds
from longplay.schemas.results import DeadLetter


def is_first_impression(impressions: Impressions) -> Array:
    """Returns which rows stand for their event: all but the later cards of a page."""
    cards = impressions.cards
    return np.ones(len(impressions), bool) if cards is None else cards.number <= 1


def is_first_end(ends: StreamEnds, arrivals: Arrivals) -> Array:
    """Returns which rows stand for their event: all but the later ones of a list of unseen impressions."""
    if ends.is_unseen is None:
        return np.ones(len(ends), bool)
    return np.asarray(~ends.is_unseen | arrivals.value.astype(bool))


def count_records(counters: JoinCounters, events: Events, next_source_offset: int, earliest_ms: int) -> None:
    """Counts the input records of a pack, and the late ones. Those below `next_source_offset` are repeats.

    A page counts once, as its dead letter would, and so does a list of unseen impressions. No event was seen before
    `earliest_ms`.
    """
    for time_ms, arrivals, is_first in (
        (events.impressions.time_ms, events.impression_arrivals, is_first_impression(events.impressions)),
        (events.ends.time_ms, events.end_arrivals, is_first_end(events.ends, events.end_arrivals)),
    ):
        is_counted = is_first & (arrivals.offset >= next_source_offset)
        is_late = np.maximum(arrivals.seen_ms, earliest_ms) > time_ms
        counters.records += int(np.count_nonzero(is_counted))
        counters.counts.late += int(np.count_nonzero(is_counted & is_late))
    if events.catalogue_arrivals is not None:
        counters.records += int(np.count_nonzero(events.catalogue_arrivals.offset >= next_source_offset))
    counters.records += sum((letter.offset or 0) >= next_source_offset for letter in events.dead_letters)
    counters.counts.filtered += sum(filtered >= next_source_offset for filtered in events.filtered)
    counters.counts.with_unknown_keys += sum(offset >= next_source_offset for offset in events.with_unknown_keys)


def count_dead_letters(counters: JoinCounters, letters: list[DeadLetter]) -> None:
    by_cause = counters.counts.dead_letters_by_cause
    for letter in letters:
        by_cause[letter.cause] = by_cause.get(letter.cause, 0) + 1
    counters.counts.dead_letters += len(letters)


def count_missed(counters: JoinCounters, missed_ms: float) -> None:
    counters.playing = structs.replace(counters.playing, missed_ms=counters.playing.missed_ms + missed_ms)


def cut_to_window(
    counters: JoinCounters, played_ms: Floats, window_ms: int, longest_shown_ms: int, longest_id: str
) -> Floats:
    """Returns each stream's playing time, cut to the window, and counts what was kept and what was cut.

    At most one window counts as cut from a stream, so that one wild value cannot outweigh all others.
    `longest_shown_ms` and `longest_id` are the time and the id of the impression that was played longest.
    """
    within_ms = np.minimum(played_ms, window_ms)
    cut_ms = float(np.minimum(played_ms - within_ms, window_ms).sum())
    old = counters.playing
    counters.playing = PlayingTime(
        played_ms=old.played_ms + float(within_ms.sum()), missed_ms=old.missed_ms + cut_ms, cut_ms=old.cut_ms + cut_ms
    )
    if cut_ms:
        counters.last_cut = longest_shown_ms, longest_id, float(played_ms.max())
    return within_ms


def forget_id_of_last_cut(counters: JoinCounters, before_ms: int) -> None:
    """Erases the id of the last stream that was cut, once that is old. An impression's id may hold its user's."""
    shown_ms, _, reported_ms = counters.last_cut
    if shown_ms < before_ms:
        counters.last_cut = shown_ms, "", reported_ms


def note_shown(counters: JoinCounters, time_ms: Ints) -> None:
    """Widens the span of time in which the shard's impressions were shown."""
    if len(time_ms):
        ends_ms = [int(time_ms.min()), int(time_ms.max()), *(counters.shown_ms or ())]
        counters.shown_ms = min(ends_ms), max(ends_ms)
