"""The join holds each impression for the window, adds up its stream ends, and drops duplicates.

Everything is decided when an impression closes, from the times that the rows carry. By then every
row that could matter has come, so neither the order of arrival nor the batches can change an outcome.
docs/architecture.md has the rules.
"""

from collections.abc import Container, Iterable, Iterator

import numpy as np
from msgspec import Struct, field, structs

from longplay.monitor.alert_times import dated_at_closing
from longplay.monitor.kafka_alerts import data_lost, input_made_again
from longplay.schemas.alerts import Alert
from longplay.schemas.catalogue import NumberedChanges
from longplay.schemas.columns import Array, Floats, Ints, Objects, id_hashes, objects
from longplay.schemas.impressions import Impressions
from longplay.schemas.packed import Arrivals, Events, JoinCounters, Outcomes, Source, StreamEnds
from longplay.schemas.results import Cause, DeadLetter
from longplay.schemas.times import Duration, rfc3339
from longplay.stages.join.copies import comparable_columns
from longplay.stages.join.counters import (
    count_dead_letters,
    count_missed,
    count_records,
    cut_to_window,
    forget_id_of_last_cut,
    is_first_end,
    is_first_impression,
    note_shown,
)
from longplay.stages.join.event_buffer import ROW_BITS, EventBuffer, gather
from longplay.stages.join.held_changes import HeldChanges
from longplay.stages.join.misreads import Misreads
from longplay.stages.join.signals import fit_signals
from longplay.stages.join.watermarks import Watermarks
from longplay.stages.processor import Output
from longplay.stages.sorted_index import SortedIndex

# The join holds a row of five whole numbers for each event. A queue is sorted by time, and has these columns:
_TIME = 0
_ID = slice(1, 3)  # the hash of the impression's id, which takes two columns
_SEEN = 3  # the later of the event's time and its partition's watermark
_REFERENCE = 4  # the event's place in the event buffer

# An index is sorted by id. It has the same columns, with the id before the time.
_BY_ID = [1, 2, 0, 3, 4]
_INDEX_TIME = 2
_KEY = slice(0, 3)  # the time and the id, in a queue or an index
_KEY_BY_ID = _BY_ID[_KEY]  # the columns of a queue that make an index's key: the id, and then the time

_OFFSET = 1
"""The column of `JoinState.buffered` that holds a record's offset."""
_BATCH_ROWS = 8192


class JoinState(Struct):
    """The stored state of one shard of the join."""

    watermarks: Watermarks = field(default_factory=Watermarks, name="sources")
    counters: JoinCounters = field(default_factory=JoinCounters, name="tally")
    open: SortedIndex = field(default_factory=lambda: SortedIndex(5))
    """The queue of impressions that wait to close."""
    shown: SortedIndex = field(default_factory=lambda: SortedIndex(3, keys=3, time_column=_INDEX_TIME))
    """The index of impressions, open or not, with their keys alone. Duplicates are found in it."""
    waiting: SortedIndex = field(default_factory=lambda: SortedIndex(5))
    """The queue of stream ends that wait for the end of their own window."""
    overdue: Ints = field(default_factory=lambda: np.empty((0, 5), np.int64))
    """Stream ends that have left that queue, but that an open impression may yet claim."""
    ends: SortedIndex = field(default_factory=lambda: SortedIndex(5, keys=3, time_column=_INDEX_TIME))
    """The index of stream ends."""
    claimed: SortedIndex = field(default_factory=lambda: SortedIndex(2, time_column=1))
    """The reference and the time of each stream end that an impression has claimed."""
    buffered: SortedIndex = field(default_factory=lambda: SortedIndex(2), name="shelved")
    """The records in the event buffer: the time until which each is needed, and its offset."""
    misreads: Misreads = field(default_factory=Misreads)
    changes: HeldChanges = field(default_factory=HeldChanges)

    def buffered_offsets(self) -> list[int]:
        return sorted(self.buffered.all()[:, _OFFSET].tolist())

    def drop_lost_records(self, offsets: Iterable[int]) -> None:
        """Drops the rows of records that are lost for good."""
        lost = np.fromiter(offsets, np.int64)

        def is_kept(rows: Ints) -> Array:
            return ~np.isin(rows[:, _REFERENCE] >> ROW_BITS, lost)

        for index in self.open, self.waiting, self.ends:
            index.keep(is_kept)
        self.changes.drop_lost_records(lost)
        self.overdue = self.overdue[is_kept(self.overdue)]
        self.buffered.keep(lambda rows: ~np.isin(rows[:, _OFFSET], lost))


class JoinStage:
    """One shard of the join. All events of an impression come to the same shard.

    `signals` are the names of the signals that rewards use.
    """

    def __init__(self, window: Duration, signals: Container[str], buffer: EventBuffer, state: JoinState) -> None:
        self._signals = signals
        self._window_ms = window
        self._buffer = buffer
        self.state = state

    def step(self, pack_offset: int, events: Events) -> Iterator[NumberedChanges | Outcomes | Output]:
        """Admits the pack at `pack_offset`, and then closes every impression whose window the watermark has passed.

        The changes to the catalogue that the watermark has passed come first, since those outcomes may need them.
        """
        state = self.state
        window_ms = self._window_ms
        forget_id_of_last_cut(state.counters, before_ms=state.watermarks.least_ms - 2 * window_ms)
        yield self._admit(pack_offset, events)
        watermark_ms = state.watermarks.least_ms
        yield from state.changes.release(watermark_ms, self._buffer)
        for rows in _batches(state.open.pop(watermark_ms - window_ms)):
            outcomes, alerts = self._close(rows)
            yield Output(alerts=dated_at_closing(alerts + fit_signals(outcomes, self._signals), window_ms))
            for start in range(0, len(outcomes), _BATCH_ROWS):
                yield outcomes[start : start + _BATCH_ROWS]
        for rows in _batches(self._unclaimed(watermark_ms)):
            yield Output(dead_letters=self._dead_letter_unmatched(rows))
        self._expire(watermark_ms)
        state.counters.counts.open_impressions = len(state.open)

    def _expire(self, watermark_ms: int) -> None:
        """Frees the rows and the buffered records that no impression can need any more."""
        state = self.state
        window_ms = self._window_ms
        # An impression that is still open looks back two windows for its id, and one for its stream ends.
        state.shown.expire(watermark_ms - 3 * window_ms)
        state.ends.expire(watermark_ms - 2 * window_ms)
        state.claimed.expire(watermark_ms - 2 * window_ms)
        for unneeded in state.buffered.pop(watermark_ms)[:, _OFFSET].tolist():
            del self._buffer[unneeded]

    def _admit(self, pack_offset: int, events: Events) -> Output:
        """Advances the watermark, and adds the pack's new events to the queues. Returns alerts and dead letters.

        `pack_offset` is the pack's offset in `internal.events`. The offsets inside it are those of its source, which is
        a partition of an input topic.
        """
        state = self.state
        window_ms = self._window_ms
        source = events.source
        state.watermarks.follow_topics(events)
        next_source_offset = state.watermarks.next_offset(events)
        earliest_ms = state.watermarks.earliest_seen_ms(events)
        output = Output(alerts=state.misreads.check_keys(events))
        if state.watermarks.is_of_remade_topic(source):
            output.alerts.append(input_made_again(source, earliest_ms))
        changes_until_ms = state.changes.admit(pack_offset, events, next_source_offset, earliest_ms, state.watermarks)
        state.watermarks.advance(events)
        if next_source_offset < events.start:  # shards that see the same gap raise the same alert
            output.alerts.append(
                data_lost(source.topic, source.partition, next_source_offset, events.start, earliest_ms)
            )
        for letter in events.dead_letters:
            if (letter.offset or 0) >= next_source_offset:
                output.dead_letters.append(structs.replace(letter, topic=source.topic, partition=source.partition))
        state.counters.offset = pack_offset
        count_records(state.counters, events, next_source_offset, earliest_ms)

        impressions = events.impressions
        ends = events.ends
        shown = _rows(
            pack_offset,
            impressions.id,
            impressions.time_ms,
            events.impression_arrivals,
            next_source_offset,
            earliest_ms,
        )
        ended = _rows(pack_offset, ends.impression, ends.time_ms, events.end_arrivals, next_source_offset, earliest_ms)
        too_late = shown[:, _SEEN] > shown[:, _TIME] + window_ms
        refused = shown[too_late, _REFERENCE] - (pack_offset << ROW_BITS)
        for row in refused[is_first_impression(impressions)[refused]].tolist():
            message = (
                f"The impression of {rfc3339(impressions.time_ms[row])} arrived over the window of {window_ms} after"
                ' that. Send events sooner or, for an old log, set [join] clock = "replay".'
            )
            output.dead_letters.append(_letter("too_late", "time", message, source, events.impression_arrivals, row))
        count_dead_letters(state.counters, output.dead_letters)

        shown = shown[~too_late]
        needed_until_ms = [] if changes_until_ms is None else [changes_until_ms]
        if len(shown) or len(ended):
            needed_until_ms.append(self._hold(shown, ended))
        if needed_until_ms:
            state.buffered.add(np.array([[max(needed_until_ms), pack_offset]]))
            self._buffer[pack_offset] = events
        return output

    def _hold(self, shown: Ints, ended: Ints) -> int:
        """Adds the rows of impressions and stream ends to the queues and indexes. Returns when the last can go."""
        state = self.state
        window_ms = self._window_ms
        state.open.add(shown)
        note_shown(state.counters, shown[:, _TIME])
        state.shown.add(shown[:, _KEY_BY_ID])
        state.waiting.add(ended)
        state.ends.add(ended[:, _BY_ID])
        return int(np.concatenate([shown[:, _TIME] + window_ms, ended[:, _TIME] + 2 * window_ms]).max())

    def _close(self, rows: Ints) -> tuple[Outcomes, list[Alert]]:
        """Returns the outcomes of these impressions in the order of time and id, without their duplicates."""
        impressions = gather(self._buffer, rows[:, _REFERENCE], lambda events: events.impressions)
        order = _by_time_and_id(rows, impressions)
        rows = rows[order]
        time_ms = rows[:, _TIME]
        # Duplicates are dropped here: of impressions with one id within two windows, only the first counts.
        duplicate = self.state.shown.has(*_between(rows, time_ms - 2 * self._window_ms, time_ms - 1))
        duplicate[1:] |= np.all(rows[1:, _KEY] == rows[:-1, _KEY], axis=1)
        listen_s, signals, is_unseen = self._claim(rows[~duplicate])
        self.state.counters.counts.duplicates += int(duplicate.sum())
        alerts = self.state.misreads.check_ids(impressions[order], duplicate) if duplicate.any() else []
        outcomes = Outcomes(impressions[order[~duplicate]], listen_s=listen_s, signals=signals, is_unseen=is_unseen)
        return outcomes, alerts

    def _claim(self, rows: Ints) -> tuple[Floats, Objects, Array | None]:
        """Gives each impression its stream ends, and returns the columns of `Outcomes` that they add up to."""
        state = self.state
        window_ms = self._window_ms
        played_ms = np.zeros(len(rows))
        signals = objects([None] * len(rows))
        found, owners = state.ends.between(*_between(rows, rows[:, _SEEN] - window_ms, rows[:, _TIME] + window_ms))
        in_time = found[:, _SEEN] <= rows[owners, _TIME] + window_ms
        found = found[in_time]
        owners = owners[in_time]
        if not len(found):
            return played_ms, signals, None
        state.claimed.add(found[:, [_REFERENCE, _INDEX_TIME]])
        ends = gather(self._buffer, found[:, _REFERENCE], lambda events: events.ends)
        is_unseen = None
        if ends.is_unseen is not None:
            is_unseen = np.zeros(len(rows), bool)
            is_unseen[owners[ends.is_unseen]] = True
            is_play = ~ends.is_unseen
            owners = owners[is_play]
            ends = ends[is_play]
            is_unseen[owners[(ends.ms_played > 0) | ends.signals.astype(bool)]] = False
            if not len(owners):
                return played_ms, signals, is_unseen
        counted = _least_of_each(owners.tolist(), ends)
        np.add.at(played_ms, owners[counted], ends.ms_played[counted])
        for owner, new in zip(owners[counted].tolist(), ends.signals[counted], strict=True):
            if new:
                merged = signals[owner] or {}
                for name, value in new.items():
                    merged[name] = max(value, merged.get(name, value))
                signals[owner] = merged
        state.counters.counts.stream_ends += len(counted)
        state.counters.counts.duplicates += len(owners) - len(counted)
        longest = np.argmax(played_ms[owners])
        shown_ms = int(rows[owners[longest], _TIME])
        played_ms = cut_to_window(state.counters, played_ms, window_ms, shown_ms, ends.impression[longest])
        # Less than a microsecond is no stream, and its square would vanish in the moments.
        return np.where(played_ms >= 1e-3, played_ms / 1000, 0.0), signals, is_unseen

    def _unclaimed(self, watermark_ms: int) -> Ints:
        """Removes and returns the stream ends whose window is over, and that no impression has claimed or still can."""
        state = self.state
        window_ms = self._window_ms
        rows = np.concatenate([state.overdue, state.waiting.pop(watermark_ms - window_ms)])
        if not len(rows):
            return rows
        references = rows[:, _REFERENCE:].copy()
        rows = rows[~state.claimed.has(references, references)]
        earliest_ms = np.maximum(rows[:, _SEEN], watermark_ms) - window_ms
        may_be_claimed = state.shown.has(*_between(rows, earliest_ms, rows[:, _TIME] + window_ms))
        state.overdue = rows[may_be_claimed]
        rows = rows[~may_be_claimed]
        return rows[np.argsort(rows[:, _TIME], kind="stable")]

    def _dead_letter_unmatched(self, rows: Ints) -> list[DeadLetter]:
        """Makes a dead letter of each unclaimed stream end or list of unseen impressions, and drops its duplicates."""
        window_ms = self._window_ms
        counters = self.state.counters
        ends = gather(self._buffer, rows[:, _REFERENCE], lambda events: events.ends)
        if ends.is_unseen is not None:
            is_first = is_first_end(ends, gather(self._buffer, rows[:, _REFERENCE], lambda events: events.end_arrivals))
            rows = rows[is_first]
            ends = ends[is_first]
        missed = self.state.shown.has(*_between(rows, rows[:, _TIME] - 2 * window_ms, rows[:, _SEEN] - window_ms - 1))
        letters = []
        distinct = _least_of_each(list(zip(ends.impression, ends.time_ms.tolist(), strict=True)), ends)
        for n in sorted(distinct, key=rows[:, _REFERENCE].item):
            pack_offset, row = divmod(int(rows[n, _REFERENCE]), 1 << ROW_BITS)
            events = self._buffer[pack_offset]
            if missed[n]:
                count_missed(counters, float(min(ends.ms_played[n], window_ms)))
            is_unseen = ends.is_unseen is not None and ends.is_unseen[n]
            cause, field, message = (_why_list_is_unclaimed if is_unseen else _why_unclaimed)(missed[n], window_ms)
            letters.append(_letter(cause, field, message, events.source, events.end_arrivals, row))
        counters.counts.duplicates += len(rows) - len(letters)
        count_dead_letters(counters, letters)
        return letters


def _rows(
    pack_offset: int, ids: Objects, time_ms: Ints, arrivals: Arrivals, next_source_offset: int, earliest_ms: int
) -> Ints:
    """Returns the queue's rows, without those below `next_source_offset`: intake wrote them again after a crash."""
    new = np.flatnonzero(arrivals.offset >= next_source_offset)
    seen_ms = np.maximum(arrivals.seen_ms[new], earliest_ms)
    return np.column_stack([time_ms[new], id_hashes(ids[new]), seen_ms, (pack_offset << ROW_BITS) + new])


def _between(rows: Ints, from_ms: Ints, to_ms: Ints) -> tuple[Ints, Ints]:
    """Returns the lowest and the highest keys with which to look up each row's id in an index, between two times."""
    return np.column_stack([rows[:, _ID], from_ms]), np.column_stack([rows[:, _ID], to_ms])


def _batches(rows: Ints) -> Iterator[Ints]:
    """Splits rows into batches. Rows of one time stay together, since only their content orders them."""
    while len(rows):
        stop = np.searchsorted(rows[:, _TIME], rows[min(_BATCH_ROWS, len(rows)) - 1, _TIME], side="right")
        yield rows[:stop]
        rows = rows[stop:]


def _by_time_and_id(rows: Ints, impressions: Impressions) -> Ints:
    """Returns the order by time and id of rows that are sorted by time. Copies are ordered by their content."""
    order = np.arange(len(rows))
    tied = _equal_neighbours(rows[:, :1])
    order[tied] = _sorted_by(tied, impressions.time_ms[tied], impressions.id[tied])
    copies = _equal_neighbours(rows[order, _KEY])
    if len(copies):
        content = comparable_columns(impressions[order[copies]])
        order[copies] = _sorted_by(order[copies], *content, rows[order[copies], _SEEN])
    return order


def _equal_neighbours(keys: Ints) -> Ints:
    """Returns the places of the rows that equal the one before or the one after."""
    same = np.flatnonzero(np.all(keys[1:] == keys[:-1], axis=1))
    return np.union1d(same, same + 1)


def _sorted_by(numbers: Ints, *columns: Array) -> list[int]:
    """Sorts `numbers` by the first column, then by the second, and so on. The columns may hold Python objects."""
    lists = [column.tolist() for column in (*columns, numbers)]
    return [row[-1] for row in sorted(zip(*lists, strict=True))]


def _least_of_each(owners: list[object], ends: StreamEnds) -> list[int]:
    """Returns the rows that count: of the stream ends with one owner and id, the least by time and then content."""
    signals = [tuple(signals.items()) if signals else () for signals in ends.signals]
    rows = zip(owners, ends.id, ends.time_ms.tolist(), ends.ms_played.tolist(), signals, range(len(ends)), strict=True)
    least: dict[tuple[object, str], int] = {}
    for owner, id, *_, row in sorted(rows):
        least.setdefault((owner, id), row)
    return list(least.values())


def _why_unclaimed(is_past_window: bool, window: Duration) -> tuple[Cause, str, str]:
    """Returns the cause, the field and the message of a stream end's dead letter."""
    if is_past_window:
        message = f"The stream end came over {window} after its impression. Raise [join] window to count it."
        return "past_window", "time", message
    message = (
        f"No impression with this id came within {window}. Check the id, and that it was sent. If plays can last much"
        " longer than that, raise [join] window."
    )
    return "unmatched", "impression", message


def _why_list_is_unclaimed(is_past_window: bool, window: Duration) -> tuple[Cause, str, str]:
    """Returns the same for a list of unseen impressions."""
    if is_past_window:
        message = (
            f"The list of unseen impressions came over {window} after the first of them. Send it sooner, or raise"
            " [join] window."
        )
        return "past_window", "time", message
    message = f"No impression with the first id in unseen came within {window}. Check the ids, and that they were sent."
    return "unmatched", "unseen", message


def _letter(cause: Cause, field: str, message: str, source: Source, arrivals: Arrivals, row: int) -> DeadLetter:
    offset = int(arrivals.offset[row])
    return DeadLetter(
        cause=cause,
        field=field,
        message=message,
        topic=source.topic,
        partition=source.partition,
        offset=offset,
        value_base64=arrivals.value[row],
    )
