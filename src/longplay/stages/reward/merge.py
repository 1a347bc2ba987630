"""Merges the outcomes of the join's shards into one order, by (time, id), and skips what a shard wrote again."""

from bisect import bisect_right

import numpy as np
from msgspec import Struct, field, structs

from longplay.schemas.columns import Ints, Objects
from longplay.schemas.packed import JoinCounters, Outcomes, ShardOutcomes
from longplay.schemas.times import NEVER_MS
from longplay.stages.reward.decisions import with_shelves_once


class Shard(Struct):
    until_ms: int = NEVER_MS
    """All its impressions that were shown before this have come."""
    last: tuple[int, str] = (NEVER_MS, "")
    """The time and the id of its last row. A shard's rows only ever rise, so any that is not above is a repeat."""
    counters: JoinCounters = field(default_factory=JoinCounters)
    held: list[Outcomes] = []
    has_whole_counters: bool = field(default=True, name="ends_step")
    """Whether the shard's last record was the last of a step of the join, so that `counters` cover all of that step."""

    def add(self, record: ShardOutcomes) -> None:
        times = record.outcomes.impressions.time_ms
        ids = record.outcomes.impressions.id
        after_last = bisect_right(range(len(ids)), self.last, key=lambda row: (int(times[row]), ids[row]))
        start = max(after_last, int(np.searchsorted(times, self.until_ms)))
        if start < len(ids):
            self.held.append(record.outcomes[start:] if start else record.outcomes)
            self.last = int(times[-1]), ids[-1]
        if (record.counters.offset, record.until_ms) > (self.counters.offset, self.until_ms):
            self.counters = record.counters
            self.has_whole_counters = record.has_whole_counters
        self.until_ms = max(self.until_ms, record.until_ms)
        if self.last[0] < self.until_ms:  # its id, which may hold its user's, is no longer needed
            self.last = self.last[0], ""

    def pop(self, before_ms: int) -> list[Outcomes]:
        popped = []
        while self.held and self.held[0].impressions.time_ms[0] < before_ms:
            rows = self.held.pop(0)
            stop = int(np.searchsorted(rows.impressions.time_ms, before_ms))
            if stop < len(rows):
                self.held.insert(0, rows[stop:])
                rows = rows[:stop]
            popped.append(rows)
        return popped


class Merge(Struct):
    shards: list[Shard]

    @property
    def slowest(self) -> list[int]:
        """The shards that hold the others back."""
        until_ms = self.until_ms
        return [number for number, shard in enumerate(self.shards) if shard.until_ms == until_ms]

    @property
    def until_ms(self) -> int:
        return min(shard.until_ms for shard in self.shards)

    @property
    def held(self) -> int:
        return sum(len(rows) for shard in self.shards for rows in shard.held)

    def pop(self) -> Outcomes | None:
        """Returns the rows strictly before every shard's time, since one millisecond can span several records."""
        until_ms = self.until_ms
        parts = [rows for shard in self.shards for rows in shard.pop(until_ms)]
        if not parts:
            return None
        outcomes = Outcomes.concat(parts)
        if len(self.shards) == 1:
            return outcomes
        outcomes = outcomes[_order(outcomes.impressions.time_ms, outcomes.impressions.id)]
        return structs.replace(outcomes, impressions=with_shelves_once(outcomes.impressions))


def _order(time_ms: Ints, ids: Objects) -> Ints:
    """Returns the order of the rows by time, and then by id. Only rows that share a time have their ids compared.

    >>> _order(np.array([7, 3, 7, 5, 3]), np.array(["b", "z", "a", "m", "y"], object)).tolist()
    [4, 1, 3, 2, 0]
    """
    order = np.argsort(time_ms, kind="stable")
    is_repeat = np.diff(time_ms[order]) == 0
    is_tied = np.append(is_repeat, False) | np.append(False, is_repeat)
    tied = order[is_tied]
    keys = list(zip(time_ms[tied].tolist(), ids[tied].tolist(), strict=True))
    order[is_tied] = tied[sorted(range(len(keys)), key=keys.__getitem__)]
    return order
