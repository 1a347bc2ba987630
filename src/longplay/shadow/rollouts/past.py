"""This module keeps what users did before a rollout, which takes the noise of their habits out of its lifts.

Every bucket's sums are kept at all times, and a rollout's salt shuffles those same buckets into arms. The sums are
frozen before the rollout's first impression, and stay so if a command changes its share. A rollout that release 0.2
began has no past, since its buckets are others.
"""

from collections.abc import Iterator
from typing import Self

import numpy as np
from msgspec import Struct, field

from longplay.schemas.columns import Floats
from longplay.schemas.named_arrays import NamedArray
from longplay.schemas.packed import Examples
from longplay.schemas.rollout import BUCKETS, has_fixed_buckets
from longplay.schemas.times import DAY_MS, NEVER_MS
from longplay.shadow.rollouts.asked_slots import AskedSlots
from longplay.shadow.rollouts.buckets import fixed_buckets_of, shuffle_of
from longplay.shadow.rollouts.distinct_users import DistinctUsers

SLOTS, LISTEN_S, DAYS = range(3)
"""What is summed beside the metrics: the slots that were asked for, seconds of listening, and days with a play."""
TOTALS = 3
REMEMBERED = 3
"""How many rollouts are remembered. A server that is cut off from Kafka goes on with an earlier one."""

_HALF_LIFE_DAYS = 14
_FADED = 0.01
"""A bucket is emptied once its slots and its days have faded below this."""
_FROZEN_MS = 28 * DAY_MS
"""A frozen past is dropped so long after its rollout's last impression."""


class PastSums(Struct):
    """Sums that fade, with a column for each bucket."""

    totals: Floats
    """The rows `SLOTS`, `LISTEN_S` and `DAYS`."""
    earned: NamedArray
    """A row for each metric."""
    last_ms: int
    covered_ms: int = 0
    """The time from the first impression to the last, without the days that had none."""

    @classmethod
    def empty(cls, metrics: list[str], time_ms: int) -> Self:
        return cls(
            totals=np.zeros((TOTALS, BUCKETS)), earned=NamedArray.zeros((BUCKETS,), metric=metrics), last_ms=time_ms
        )

    def fade(self, days: int) -> None:
        kept = 0.5 ** (days / _HALF_LIFE_DAYS)
        is_faded = kept * np.maximum(self.totals[SLOTS], self.totals[DAYS]) < _FADED
        factors = np.where(is_faded, 0, kept)
        self.totals *= factors
        self.earned.array *= factors

    def covariates(self, metric: str | None) -> Floats:
        """Returns the rows that predict a metric's sums or, with None, the totals."""
        return self.totals if metric is None else np.vstack([self.totals, self.earned.at(metric=metric)])

    def shuffled(self, salt: str) -> "PastSums":
        """Returns a copy whose buckets are numbered as in one rollout."""
        fixed = np.argsort(shuffle_of(salt))
        return PastSums(
            totals=self.totals[:, fixed],
            earned=self.earned.with_array(self.earned.array[:, fixed]),
            last_ms=self.last_ms,
            covered_ms=self.covered_ms,
        )


class FrozenPast(Struct):
    """The past as it was before the first impression of one salt, which no treatment under that salt has touched."""

    sums: PastSums | None
    last_ms: int
    """When the last impression with that salt was shown."""


class UserPast(Struct, omit_defaults=True):
    """The rolling sums of fixed buckets of users, and a copy of them for each recent rollout."""

    sums: PastSums | None = None
    listeners: DistinctUsers | None = None
    """The users who have played on the last impression's day, in UTC. The key is that day's number."""
    asked_slots: AskedSlots = field(default_factory=AskedSlots)
    frozen: dict[str, FrozenPast] = {}
    """By salt, which a rollout keeps when a command changes its share."""

    def follow(self, metrics: list[str]) -> None:
        """Keeps the past of the metrics that are still named. A new one starts from 0."""
        for sums in self.sums, *(each.sums for each in self.frozen.values()):
            if sums:
                sums.earned.follow({"metric": metrics})

    def before(self, salt: str) -> PastSums | None:
        """Returns the past of a rollout's buckets, if there is any."""
        return self.frozen[salt].sums if salt in self.frozen else None

    def parts(self, examples: Examples) -> Iterator[slice]:
        """Cuts examples where a day starts, and around the first example of a salt.

        Each part must be added before the next is asked for.
        """
        start = 0
        while start < len(examples):
            next_day_ms = (examples.time_ms[start] // DAY_MS + 1) * DAY_MS
            stop = int(np.searchsorted(examples.time_ms, next_day_ms))
            if (assignments := examples.assignments) is not None:
                first = int(assignments.codes[start])
                if first >= 0 and assignments.values[first].salt not in self.frozen:
                    stop = start + 1
                elif new := [code for code, each in enumerate(assignments.values) if each.salt not in self.frozen]:
                    stop = start + int(np.append(np.isin(assignments.codes[start:stop], new), True).argmax())
            yield slice(start, stop)
            start = stop

    def add(self, examples: Examples, names: list[str], metrics: Floats) -> Floats:
        """Adds one of the `parts`. Returns what each example adds to its bucket: the totals, and then the metrics.

        One busy account would make its arm's interval too wide to decide by, so a limited example adds only its day.
        """
        assert examples.user_hashes is not None
        first_ms = int(examples.time_ms[0])
        if self.sums is None:
            self.sums = PastSums.empty(names, first_ms)
        sums = self.sums
        listeners = self._advance(sums, first_ms)
        self._freeze(sums, examples)

        buckets = fixed_buckets_of(examples.user_hashes)
        values = np.vstack([self.asked_slots.add(examples), examples.listen_s, np.zeros(len(examples)), metrics])
        if examples.limited is not None:
            values[:, examples.limited] = 0
        played = np.flatnonzero(examples.listen_s > 0)
        values[DAYS, played] = listeners.add(buckets[played], examples.user_hashes[played])
        for row, terms in zip([*sums.totals, *sums.earned.array], np.where(np.isnan(values), 0, values), strict=True):
            np.add.at(row, buckets, terms)
        last_ms = max(int(examples.time_ms[-1]), sums.last_ms)
        sums.covered_ms += last_ms - sums.last_ms
        sums.last_ms = last_ms
        return values

    def _advance(self, sums: PastSums, time_ms: int) -> DistinctUsers:
        """Does what is due if a new day has begun, and returns that day's listeners."""
        day = time_ms // DAY_MS
        days = day - sums.last_ms // DAY_MS
        if days > 0:
            sums.fade(days)
            sums.covered_ms -= (days - 1) * DAY_MS
            for each in self.frozen.values():
                if time_ms - each.last_ms > _FROZEN_MS:
                    each.sums = None
        if self.listeners is None or days > 0:
            self.listeners = DistinctUsers.empty(key=day)
        return self.listeners

    def _freeze(self, sums: PastSums, examples: Examples) -> None:
        """Copies the sums for a salt that is new. It replaces the stalest, if there is no room."""
        if examples.assignments is None:
            return
        frozen = self.frozen
        for code, assignment in enumerate(examples.assignments.values):
            salt = assignment.salt
            last_ms = int(examples.time_ms[examples.assignments.codes == code].max(initial=NEVER_MS))
            if salt in frozen:
                frozen[salt].last_ms = max(frozen[salt].last_ms, last_ms)
            elif last_ms > NEVER_MS:
                if len(frozen) >= REMEMBERED:
                    del frozen[min(frozen, key=lambda salt: frozen[salt].last_ms)]
                has_past = has_fixed_buckets(salt) and sums.totals.any()
                frozen[salt] = FrozenPast(sums=sums.shuffled(salt) if has_past else None, last_ms=last_ms)
