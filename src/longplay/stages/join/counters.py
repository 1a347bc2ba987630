"""Keeps the counters of one shard of the join."""

import numpy as np
from msgspec import structs

from longplay.schemas.columns import Floats
from longplay.schemas.packed import Events, JoinCounters, PlayingTime
from longplay.schemas.results import DeadLetter


def count_records(counters: JoinCounters, events: Events, first: int) -> None:
    """Records below the offset `first` are repeats."""
    offsets = events.impression_arrivals.offset, events.end_arrivals.offset
    counters.records += sum(int(np.count_nonzero(each >= first)) for each in offsets)
    counters.records += sum((letter.offset or 0) >= first for letter in events.dead_letters)
    counters.counts.filtered += sum(filtered >= first for filtered in events.filtered)
    counters.counts.with_unknown_keys += sum(offset >= first for offset in events.with_unknown_keys)


def count_dead_letters(counters: JoinCounters, letters: list[DeadLetter]) -> None:
    by_cause = counters.counts.dead_letters_by_cause
    for letter in letters:
        by_cause[letter.cause] = by_cause.get(letter.cause, 0) + 1
    counters.counts.dead_letters += len(letters)


def count_missed(counters: JoinCounters, missed_ms: float) -> None:
    counters.playing = structs.replace(counters.playing, missed_ms=counters.playing.missed_ms + missed_ms)


def cut_to_window(counters: JoinCounters, played_ms: Floats, window_ms: int, longest: tuple[int, str]) -> Floats:
    """A stream loses at most one window in this account, so that one wild value cannot outweigh all others.

    `longest` is the time and the id of the impression that was played longest.
    """
    within_ms = np.minimum(played_ms, window_ms)
    old = counters.playing
    cut_ms = float(np.minimum(played_ms - within_ms, window_ms).sum())
    counters.playing = PlayingTime(old.played_ms + float(within_ms.sum()), old.missed_ms + cut_ms, old.cut_ms + cut_ms)
    if cut_ms:
        counters.last_cut = *longest, float(played_ms.max())
    return within_ms
