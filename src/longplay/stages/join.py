"""The join: hold each impression for the window, add up its stream ends, and drop duplicates.

All is decided when an impression closes, from the times that the rows carry. By then every row
that could matter has come, so neither the order of arrival nor the batches can change an outcome.
docs/architecture.md has the rules.
"""

from collections.abc import Iterable, Iterator
from typing import Self

import numpy as np
from msgspec import Struct, structs

from longplay.schemas.columns import Array, Floats, Ints, Objects, id_hashes, objects
from longplay.schemas.packed import Arrivals, Events, Impressions, Source, StreamEnds
from longplay.schemas.results import Cause, DeadLetter
from longplay.schemas.times import Duration, rfc3339
from longplay.stages.fold import Outcomes, Output
from longplay.stages.runs import Runs
from longplay.stages.shelf import ROW_BITS, Shelf, gather
from longplay.stages.sources import Sources
from longplay.stages.tally import Tally, data_lost

# A row of a queue is (time, id, id, seen, reference), and one of an index (id, id, time, seen, reference),
# where the two ids are the halves of the hash of the impression's id.
_ID, _BY_ID = slice(1, 3), [1, 2, 0, 3, 4]
_TIME, _SEEN, _REFERENCE = 0, 3, 4
_BATCH_ROWS = 8192


class JoinState(Struct):
    sources: Sources
    tally: Tally
    open: Runs
    """The queue of impressions that wait to close."""
    shown: Runs
    """The index of impressions, open or not, without `seen` and `reference`."""
    waiting: Runs
    """The queue of stream ends that wait for the end of their own window."""
    overdue: Ints
    """Stream ends that have left that queue, but that an open impression may yet claim."""
    ends: Runs
    """The index of stream ends."""
    claimed: Runs
    """(reference, time) of the stream ends that an impression has taken."""
    shelved: Runs
    """(time until which it is needed, offset) of the records on the shelf."""

    @classmethod
    def empty(cls) -> Self:
        overdue = np.empty((0, 5), np.int64)
        return cls(Sources(), Tally(), Runs(5), Runs(3, 3, 2), Runs(5), overdue, Runs(5, 3, 2), Runs(2, 1, 1), Runs(2))

    def shelf_offsets(self) -> list[int]:
        return sorted(self.shelved.all()[:, 1].tolist())

    def forget(self, offsets: Iterable[int]) -> None:
        """Give up the rows of records that are lost for good."""
        lost = np.fromiter(offsets, np.int64)

        def safe(rows: Ints) -> Array:
            return ~np.isin(rows[:, _REFERENCE] >> ROW_BITS, lost)

        for runs in self.open, self.waiting, self.ends:
            runs.keep(safe)
        self.overdue = self.overdue[safe(self.overdue)]
        self.shelved.keep(lambda rows: ~np.isin(rows[:, 1], lost))


class Join:
    def __init__(self, window: Duration, shelf: Shelf, state: JoinState) -> None:
        self._window_ms, self._shelf, self.state = window, shelf, state

    def step(self, offset: int, events: Events) -> Iterator[Outcomes | Output]:
        state, window_ms = self.state, self._window_ms
        yield self._admit(offset, events)
        clock_ms = state.sources.clock_ms
        for rows in _batches(state.open.pop(clock_ms - window_ms)):
            outcomes = self._close(rows)
            for start in range(0, len(outcomes.listen_s), _BATCH_ROWS):
                yield outcomes[start : start + _BATCH_ROWS]
        for rows in _batches(self._unclaimed(clock_ms)):
            yield Output(dead_letters=self._give_up(rows))

        # An impression that is still open looks back two windows for its id, and one for its stream ends.
        state.shown.expire(clock_ms - 3 * window_ms)
        state.ends.expire(clock_ms - 2 * window_ms)
        state.claimed.expire(clock_ms - 2 * window_ms)
        for unneeded in state.shelved.pop(clock_ms)[:, 1].tolist():
            del self._shelf[unneeded]
        state.tally.counts.open_impressions = len(state.open)
        yield Output(alerts=state.tally.check_window(clock_ms, window_ms))

    def _admit(self, offset: int, events: Events) -> Output:
        state, window_ms, source = self.state, self._window_ms, events.source
        state.sources.follow_topics(events)
        first, earliest_ms = state.sources.next_offset(events), state.sources.earliest_seen_ms(events)
        state.sources.advance(events)
        output = Output()
        if first < events.start:
            output.alerts.append(data_lost(source.topic, source.partition, first, events.start, earliest_ms))
        for letter in events.dead_letters:
            if (letter.offset or 0) >= first:
                output.dead_letters.append(structs.replace(letter, topic=source.topic, partition=source.partition))
        state.tally.counts.filtered += sum(filtered >= first for filtered in events.filtered)

        impressions, ends = events.impressions, events.ends
        shown = _rows(offset, impressions.id, impressions.time_ms, events.impression_arrivals, first, earliest_ms)
        ended = _rows(offset, ends.impression, ends.time_ms, events.end_arrivals, first, earliest_ms)
        state.tally.counts.late += sum(int(np.sum(rows[:, _SEEN] > rows[:, _TIME])) for rows in (shown, ended))
        too_late = shown[:, _SEEN] > shown[:, _TIME] + window_ms
        for row in (shown[too_late, _REFERENCE] - (offset << ROW_BITS)).tolist():
            message = (
                f"The impression of {rfc3339(impressions.time_ms[row])} arrived over the window of {window_ms} after"
                ' that. Send events sooner or, for an old log, set [join] clock = "replay".'
            )
            output.dead_letters.append(_letter("too_late", "time", message, source, events.impression_arrivals, row))
        state.tally.count_dead_letters(output.dead_letters)

        shown = shown[~too_late]
        if len(shown) or len(ended):
            state.open.add(shown)
            state.shown.add(shown[:, _BY_ID[:3]])
            state.waiting.add(ended)
            state.ends.add(ended[:, _BY_ID])
            until_ms = np.concatenate([shown[:, _TIME] + window_ms, ended[:, _TIME] + 2 * window_ms]).max()
            state.shelved.add(np.array([[until_ms, offset]]))
            self._shelf[offset] = events
        return output

    def _close(self, rows: Ints) -> Outcomes:
        impressions = gather(self._shelf, rows[:, _REFERENCE], lambda events: events.impressions)
        order = _by_time_and_id(rows, impressions)
        rows = rows[order]
        time_ms = rows[:, _TIME]
        duplicate = self.state.shown.has(*_between(rows, time_ms - 2 * self._window_ms, time_ms - 1))
        duplicate[1:] |= np.all(rows[1:, :3] == rows[:-1, :3], axis=1)
        listen_s, signals = self._claim(rows[~duplicate])
        self.state.tally.counts.duplicates += int(duplicate.sum())
        self.state.tally.count_outcomes(listen_s)
        return Outcomes(impressions[order[~duplicate]], listen_s, signals)

    def _claim(self, rows: Ints) -> tuple[Floats, Objects]:
        """The listening time and the signals of each impression."""
        state, window_ms = self.state, self._window_ms
        played_ms, signals = np.zeros(len(rows)), objects([None] * len(rows))
        found, owners = state.ends.between(*_between(rows, rows[:, _SEEN] - window_ms, rows[:, _TIME] + window_ms))
        in_time = found[:, _SEEN] <= rows[owners, _TIME] + window_ms
        found, owners = found[in_time], owners[in_time]
        if not len(found):
            return played_ms, signals
        state.claimed.add(found[:, [_REFERENCE, 2]])
        ends = gather(self._shelf, found[:, _REFERENCE], lambda events: events.ends)
        counted = _least_of_each(owners.tolist(), ends)
        np.add.at(played_ms, owners[counted], ends.ms_played[counted])
        for owner, new in zip(owners[counted].tolist(), ends.signals[counted], strict=True):
            if new:
                merged = signals[owner] = signals[owner] or {}
                merged.update({name: max(value, merged.get(name, value)) for name, value in new.items()})
        state.tally.counts.stream_ends += len(counted)
        state.tally.counts.duplicates += len(found) - len(counted)
        longest = ends.impression[np.argmax(played_ms[owners])]
        played_ms = state.tally.cut_to_window(played_ms, window_ms, longest)
        # Less than a microsecond is no stream, and its square would vanish in the moments.
        return np.where(played_ms >= 1e-3, played_ms / 1000, 0.0), signals

    def _unclaimed(self, clock_ms: int) -> Ints:
        """The stream ends whose window is over, which no impression has claimed or still can."""
        state, window_ms = self.state, self._window_ms
        rows = np.concatenate([state.overdue, state.waiting.pop(clock_ms - window_ms)])
        if not len(rows):
            return rows
        references = rows[:, _REFERENCE:].copy()
        rows = rows[~state.claimed.has(references, references)]
        earliest_ms = np.maximum(rows[:, _SEEN], clock_ms) - window_ms
        may_be_claimed = state.shown.has(*_between(rows, earliest_ms, rows[:, _TIME] + window_ms))
        state.overdue, rows = rows[may_be_claimed], rows[~may_be_claimed]
        return rows[np.argsort(rows[:, _TIME], kind="stable")]

    def _give_up(self, rows: Ints) -> list[DeadLetter]:
        window_ms, tally = self._window_ms, self.state.tally
        ends = gather(self._shelf, rows[:, _REFERENCE], lambda events: events.ends)
        missed = self.state.shown.has(*_between(rows, rows[:, _TIME] - 2 * window_ms, rows[:, _SEEN] - window_ms - 1))
        letters = []
        distinct = _least_of_each(list(zip(ends.impression, ends.time_ms.tolist(), strict=True)), ends)
        for n in sorted(distinct, key=rows[:, _REFERENCE].item):
            offset, row = divmod(int(rows[n, _REFERENCE]), 1 << ROW_BITS)
            events = self._shelf[offset]
            place = events.source, events.end_arrivals, row
            if missed[n]:
                tally.missed_ms += float(min(ends.ms_played[n], window_ms))
                message = f"The stream end came over {window_ms} after its impression. Raise [join] window to count it."
                letters.append(_letter("past_window", "time", message, *place))
            else:
                message = f"No impression with this id came within {window_ms}. Check the id, and that it was sent."
                letters.append(_letter("unmatched", "impression", message, *place))
        tally.counts.duplicates += len(rows) - len(letters)
        tally.count_dead_letters(letters)
        return letters


def _rows(offset: int, ids: Objects, time_ms: Ints, arrivals: Arrivals, first: int, earliest_ms: int) -> Ints:
    """Queue rows for those that are not repeats."""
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
    same = np.flatnonzero(np.diff(rows[:, _TIME]) == 0)
    tied, order = np.union1d(same, same + 1), np.arange(len(rows))
    part = impressions[tied]
    content = part.user, part.item, part.propensity, part.features, part.policy, part.scores, part.traits
    columns = part.time_ms, part.id, *content, rows[tied, _SEEN], tied
    order[tied] = [row[-1] for row in sorted(zip(*(column.tolist() for column in columns), strict=True))]
    return order


def _least_of_each(owners: list[object], ends: StreamEnds) -> list[int]:
    """Of the stream ends with one owner and id, the one of least (time, content). They come by (owner, id)."""
    signals = [tuple(signals.items()) if signals else () for signals in ends.signals]
    rows = zip(owners, ends.id, ends.time_ms.tolist(), ends.ms_played.tolist(), signals, range(len(ends)), strict=True)
    least: dict[tuple[object, str], int] = {}
    for row in sorted(rows):
        least.setdefault(row[:2], row[-1])
    return list(least.values())


def _letter(cause: Cause, field: str, message: str, source: Source, arrivals: Arrivals, row: int) -> DeadLetter:
    offset = int(arrivals.offset[row])
    return DeadLetter(cause, field, message, source.topic, source.partition, offset, arrivals.value[row])
