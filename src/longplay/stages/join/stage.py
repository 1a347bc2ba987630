"""The join: hold each impression for the window, add up its stream ends, and drop duplicates.

All is decided when an impression closes, from the times that the rows carry. By then every row
that could matter has come, so neither the order of arrival nor the batches can change an outcome.
docs/architecture.md has the rules.
"""

from collections.abc import Container, Iterable, Iterator

import numpy as np
from msgspec import Struct, field, structs

from longplay.features.hashing import shown_only
from longplay.monitor.alert_times import dated_at_closing
from longplay.monitor.input_alerts import data_lost, input_made_again
from longplay.schemas.alerts import Alert
from longplay.schemas.columns import Array, Floats, Ints, Objects, id_hashes, objects
from longplay.schemas.packed import Arrivals, Events, Impressions, JoinCounters, Outcomes, Source, StreamEnds
from longplay.schemas.results import Cause, DeadLetter
from longplay.schemas.times import Duration, rfc3339
from longplay.stages.join.counters import count_dead_letters, count_missed, count_records, cut_to_window
from longplay.stages.join.event_buffer import ROW_BITS, EventBuffer, gather
from longplay.stages.join.misreads import Misreads
from longplay.stages.join.signals import fit_signals
from longplay.stages.join.watermarks import Watermarks
from longplay.stages.processor import Output
from longplay.stages.sorted_index import SortedIndex

_TIME = 0
_ID = slice(1, 3)
_SEEN = 3
_REFERENCE = 4
"""The columns of a queue. The id is the hash of the impression's id, which takes two."""
_BY_ID = [1, 2, 0, 3, 4]
_INDEX_TIME = 2
"""An index has the same columns, with the id before the time."""
_KEY = slice(0, 3)
"""The time and the id, in either."""
_OFFSET = 1
"""The column of `JoinState.buffered` that comes after the time until which a record is needed."""
_BATCH_ROWS = 8192


class JoinState(Struct):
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
    """(reference, time) of the stream ends that an impression has taken."""
    buffered: SortedIndex = field(default_factory=lambda: SortedIndex(2), name="shelved")
    """The records in the event buffer."""
    misreads: Misreads = field(default_factory=Misreads)

    def buffered_offsets(self) -> list[int]:
        return sorted(self.buffered.all()[:, _OFFSET].tolist())

    def forget(self, offsets: Iterable[int]) -> None:
        """Drop the rows of records that are lost for good."""
        lost = np.fromiter(offsets, np.int64)

        def safe(rows: Ints) -> Array:
            return ~np.isin(rows[:, _REFERENCE] >> ROW_BITS, lost)

        for index in self.open, self.waiting, self.ends:
            index.keep(safe)
        self.overdue = self.overdue[safe(self.overdue)]
        self.buffered.keep(lambda rows: ~np.isin(rows[:, _OFFSET], lost))


class JoinStage:
    """One shard of the join. All events of an impression come to the same shard."""

    def __init__(self, window: Duration, signals: Container[str], buffer: EventBuffer, state: JoinState) -> None:
        """`signals` are those that rewards name."""
        self._signals = signals
        self._window_ms = window
        self._buffer = buffer
        self.state = state

    def step(self, offset: int, events: Events) -> Iterator[Outcomes | Output]:
        state = self.state
        window_ms = self._window_ms
        cut_ms, _, reported_ms = state.counters.last_cut
        if cut_ms < state.watermarks.least_ms - 2 * window_ms:  # an impression's id may hold its user's
            state.counters.last_cut = cut_ms, "", reported_ms
        yield self._admit(offset, events)
        watermark_ms = state.watermarks.least_ms
        for rows in _batches(state.open.pop(watermark_ms - window_ms)):
            outcomes, alerts = self._close(rows)
            yield Output(alerts=dated_at_closing(alerts + fit_signals(outcomes, self._signals), window_ms))
            for start in range(0, len(outcomes), _BATCH_ROWS):
                yield outcomes[start : start + _BATCH_ROWS]
        for rows in _batches(self._unclaimed(watermark_ms)):
            yield Output(dead_letters=self._dead_letter_unmatched(rows))

        # An impression that is still open looks back two windows for its id, and one for its stream ends.
        state.shown.expire(watermark_ms - 3 * window_ms)
        state.ends.expire(watermark_ms - 2 * window_ms)
        state.claimed.expire(watermark_ms - 2 * window_ms)
        for unneeded in state.buffered.pop(watermark_ms)[:, _OFFSET].tolist():
            del self._buffer[unneeded]
        state.counters.counts.open_impressions = len(state.open)

    def _admit(self, offset: int, events: Events) -> Output:
        state = self.state
        window_ms = self._window_ms
        source = events.source
        state.watermarks.follow_topics(events)
        first = state.watermarks.next_offset(events)
        earliest_ms = state.watermarks.earliest_seen_ms(events)
        output = Output(alerts=state.misreads.of_keys(events))
        if state.watermarks.is_of_remade_topic(source):
            output.alerts.append(input_made_again(source, earliest_ms))
        state.watermarks.advance(events)
        if first < events.start:  # shards that see the same gap raise the same alert
            output.alerts.append(data_lost(source.topic, source.partition, first, events.start, earliest_ms))
        for letter in events.dead_letters:
            if (letter.offset or 0) >= first:
                output.dead_letters.append(structs.replace(letter, topic=source.topic, partition=source.partition))
        state.counters.offset = offset
        count_records(state.counters, events, first)

        impressions = events.impressions
        ends = events.ends
        shown = _rows(offset, impressions.id, impressions.time_ms, events.impression_arrivals, first, earliest_ms)
        ended = _rows(offset, ends.impression, ends.time_ms, events.end_arrivals, first, earliest_ms)
        state.counters.counts.late += sum(int(np.sum(rows[:, _SEEN] > rows[:, _TIME])) for rows in (shown, ended))
        too_late = shown[:, _SEEN] > shown[:, _TIME] + window_ms
        for row in (shown[too_late, _REFERENCE] - (offset << ROW_BITS)).tolist():
            message = (
                f"The impression of {rfc3339(impressions.time_ms[row])} arrived over the window of {window_ms} after"
                ' that. Send events sooner or, for an old log, set [join] clock = "replay".'
            )
            output.dead_letters.append(_letter("too_late", "time", message, source, events.impression_arrivals, row))
        count_dead_letters(state.counters, output.dead_letters)

        shown = shown[~too_late]
        if len(shown) or len(ended):
            state.open.add(shown)
            state.shown.add(shown[:, _BY_ID[_KEY]])
            state.waiting.add(ended)
            state.ends.add(ended[:, _BY_ID])
            until_ms = np.concatenate([shown[:, _TIME] + window_ms, ended[:, _TIME] + 2 * window_ms]).max()
            state.buffered.add(np.array([[until_ms, offset]]))
            self._buffer[offset] = events
        return output

    def _close(self, rows: Ints) -> tuple[Outcomes, list[Alert]]:
        impressions = gather(self._buffer, rows[:, _REFERENCE], lambda events: events.impressions)
        order = _by_time_and_id(rows, impressions)
        rows = rows[order]
        time_ms = rows[:, _TIME]
        # Duplicates are dropped here: of impressions with one id within two windows, only the first counts.
        duplicate = self.state.shown.has(*_between(rows, time_ms - 2 * self._window_ms, time_ms - 1))
        duplicate[1:] |= np.all(rows[1:, _KEY] == rows[:-1, _KEY], axis=1)
        listen_s, signals = self._claim(rows[~duplicate])
        self.state.counters.counts.duplicates += int(duplicate.sum())
        alerts = self.state.misreads.of_ids(impressions[order], duplicate) if duplicate.any() else []
        return Outcomes(impressions[order[~duplicate]], listen_s, signals), alerts

    def _claim(self, rows: Ints) -> tuple[Floats, Objects]:
        """The listening time and the signals of each impression."""
        state = self.state
        window_ms = self._window_ms
        played_ms = np.zeros(len(rows))
        signals = objects([None] * len(rows))
        found, owners = state.ends.between(*_between(rows, rows[:, _SEEN] - window_ms, rows[:, _TIME] + window_ms))
        in_time = found[:, _SEEN] <= rows[owners, _TIME] + window_ms
        found = found[in_time]
        owners = owners[in_time]
        if not len(found):
            return played_ms, signals
        state.claimed.add(found[:, [_REFERENCE, _INDEX_TIME]])
        ends = gather(self._buffer, found[:, _REFERENCE], lambda events: events.ends)
        counted = _least_of_each(owners.tolist(), ends)
        np.add.at(played_ms, owners[counted], ends.ms_played[counted])
        for owner, new in zip(owners[counted].tolist(), ends.signals[counted], strict=True):
            if new:
                merged = signals[owner] = signals[owner] or {}
                merged.update({name: max(value, merged.get(name, value)) for name, value in new.items()})
        state.counters.counts.stream_ends += len(counted)
        state.counters.counts.duplicates += len(found) - len(counted)
        longest = np.argmax(played_ms[owners])
        shown_ms = int(rows[owners[longest], _TIME])
        played_ms = cut_to_window(state.counters, played_ms, window_ms, (shown_ms, ends.impression[longest]))
        # Less than a microsecond is no stream, and its square would vanish in the moments.
        return np.where(played_ms >= 1e-3, played_ms / 1000, 0.0), signals

    def _unclaimed(self, watermark_ms: int) -> Ints:
        """The stream ends whose window is over, which no impression has claimed or still can."""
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
        window_ms = self._window_ms
        counters = self.state.counters
        ends = gather(self._buffer, rows[:, _REFERENCE], lambda events: events.ends)
        missed = self.state.shown.has(*_between(rows, rows[:, _TIME] - 2 * window_ms, rows[:, _SEEN] - window_ms - 1))
        letters = []
        distinct = _least_of_each(list(zip(ends.impression, ends.time_ms.tolist(), strict=True)), ends)
        for n in sorted(distinct, key=rows[:, _REFERENCE].item):
            offset, row = divmod(int(rows[n, _REFERENCE]), 1 << ROW_BITS)
            events = self._buffer[offset]
            place = events.source, events.end_arrivals, row
            if missed[n]:
                count_missed(counters, float(min(ends.ms_played[n], window_ms)))
                message = f"The stream end came over {window_ms} after its impression. Raise [join] window to count it."
                letters.append(_letter("past_window", "time", message, *place))
            else:
                message = (
                    f"No impression with this id came within {window_ms}. Check the id, and that it was sent. If plays"
                    " can last much longer than that, raise [join] window."
                )
                letters.append(_letter("unmatched", "impression", message, *place))
        counters.counts.duplicates += len(rows) - len(letters)
        count_dead_letters(counters, letters)
        return letters


def _rows(offset: int, ids: Objects, time_ms: Ints, arrivals: Arrivals, first: int, earliest_ms: int) -> Ints:
    """Returns the queue's rows. Those below the offset `first` are dropped: intake wrote them again after a crash."""
    new = np.flatnonzero(arrivals.offset >= first)
    seen_ms = np.maximum(arrivals.seen_ms[new], earliest_ms)
    return np.column_stack([time_ms[new], id_hashes(ids[new]), seen_ms, (offset << ROW_BITS) + new])


def _between(rows: Ints, from_ms: Ints, to_ms: Ints) -> tuple[Ints, Ints]:
    """Keys of an index: each row's id, between two times."""
    return np.column_stack([rows[:, _ID], from_ms]), np.column_stack([rows[:, _ID], to_ms])


def _batches(rows: Ints) -> Iterator[Ints]:
    """Rows of one time stay together, since only their content orders them."""
    while len(rows):
        stop = np.searchsorted(rows[:, _TIME], rows[min(_BATCH_ROWS, len(rows)) - 1, _TIME], side="right")
        yield rows[:stop]
        rows = rows[stop:]


def _by_time_and_id(rows: Ints, impressions: Impressions) -> Ints:
    """The order of rows that are sorted by time already. Of those with one id too, the least content is first."""
    order = np.arange(len(rows))
    tied = _equal_neighbours(rows[:, :1])
    order[tied] = _sorted_by(tied, impressions.time_ms[tied], impressions.id[tied])
    copies = _equal_neighbours(rows[order, _KEY])
    if len(copies):
        part = impressions[order[copies]]
        seen_ms = rows[order[copies], _SEEN]
        # What the sample leaves out is compared last, so that the same copy is learned from at any sample.
        shown, kept = zip(*map(shown_only, part.features, part.chosen.tolist()), strict=True)
        learned = part.user, part.item, part.propensity, objects(shown), np.maximum(kept, part.dropped_candidates)
        others = part.policy, part.raw_features, part.decision, part.position, part.features, part.scores, seen_ms
        order[copies] = _sorted_by(order[copies], part.time_ms, part.id, *learned, *others)
    return order


def _equal_neighbours(keys: Ints) -> Ints:
    """The places of the rows that equal the one before or the one after."""
    same = np.flatnonzero(np.all(keys[1:] == keys[:-1], axis=1))
    return np.union1d(same, same + 1)


def _sorted_by(numbers: Ints, *columns: Array) -> list[int]:
    return [row[-1] for row in sorted(zip(*(column.tolist() for column in (*columns, numbers)), strict=True))]


def _least_of_each(owners: list[object], ends: StreamEnds) -> list[int]:
    """Drops duplicates: of the stream ends with one owner and id, keeps that of least (time, content)."""
    signals = [tuple(signals.items()) if signals else () for signals in ends.signals]
    rows = zip(owners, ends.id, ends.time_ms.tolist(), ends.ms_played.tolist(), signals, range(len(ends)), strict=True)
    least: dict[tuple[object, str], int] = {}
    for owner, id, *_, row in sorted(rows):
        least.setdefault((owner, id), row)
    return list(least.values())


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
