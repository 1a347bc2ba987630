"""The comparison of one promotion's two arms. Each step is measured on its own, since it moves users between them."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from msgspec import Struct

from longplay.schemas.columns import Array, Floats, Ints
from longplay.schemas.rollout import BUCKETS, ArmComparison, Assignment, Look, RampStep
from longplay.schemas.times import NEVER_MS, rfc3339
from longplay.shadow.rollouts.arms import buckets_of, compare_arms, treated_buckets

EARLY_LOOKS = 4
"""The arms are compared at 1/16, 1/8, 1/4 and 1/2 of the hold, at the hold, and then whenever that time has doubled."""


class ArmImpressions(NamedTuple):
    """Some impressions of one step of a rollout, in the order in which they were shown."""

    time_ms: Ints
    user_hashes: Ints
    is_treated: Array
    values: Floats
    """What each impression adds to its bucket. The rows are those of `StepSums.sums`."""


class StepSums(Struct):
    """The sums of one step of a rollout, by bucket of users."""

    metrics: list[str]
    sums: Floats
    """A column for each bucket. There is a row of impressions, one of seconds of listening, and one for each metric."""
    arm_last_ms: Ints
    """When the last impression of the control, and that of the treatment, was shown."""
    arm_held_ms: Ints
    """The time that each arm's impressions cover. Of a gap between two, at most the time to the first look counts."""
    looks: int = 0
    wrong_arms: int = 0
    """The number of impressions that are left out, because their arm is not the one that the user's hash gives."""
    alerted: bool = False
    """Whether the wrong arms have raised their alert."""
    in_doubt: bool = False
    """Whether some of these impressions came while the input was in doubt."""
    earlier_looks: int = 0
    """The number of looks at the same step, before it started again."""

    @classmethod
    def empty(cls, metrics: list[str], time_ms: int) -> Self:
        return cls(
            metrics=metrics,
            sums=np.zeros((2 + len(metrics), BUCKETS)),
            arm_last_ms=np.full(2, time_ms),
            arm_held_ms=np.zeros(2, np.int64),
        )

    def earned(self) -> dict[str, Floats]:
        """Returns the sums of the metrics that every example has had."""
        return {name: sums for name, sums in zip(self.metrics, self.sums[2:], strict=True) if not np.isnan(sums).any()}

    @property
    def impressions(self) -> Floats:
        """The number of impressions in each bucket."""
        counts: Floats = self.sums[0]
        return counts

    @property
    def listen_s(self) -> Floats:
        """The listening time in each bucket."""
        seconds: Floats = self.sums[1]
        return seconds

    @property
    def last_ms(self) -> int:
        return int(self.arm_last_ms.max())

    @property
    def held_ms(self) -> int:
        return int(self.arm_held_ms.min())


class Experiment(Struct):
    """What the impressions of one rollout have shown, and what has been decided from that."""

    logged: Assignment
    """The assignment of an impression of the highest step."""
    started_ms: int
    step: StepSums
    decided: RampStep | None = None
    """The last step up, or the rollback."""
    look: Look | None = None
    metrics: dict[str, ArmComparison] = {}
    per_bucket: dict[str, ArmComparison] = {}
    harmed: list[str] = []
    """The goal's metrics that the last look found surely below their limits."""
    stalled_ms: int = NEVER_MS
    """When impressions were last skipped because stream ends had stalled."""

    @property
    def share(self) -> float:
        """The share of users that the last decision, or else the impressions, give the treatment."""
        return self.decided.share if self.decided else self.logged.share

    def add(self, impressions: ArmImpressions, hold_ms: int) -> Iterator[None]:
        """Adds impressions of the present step, and yields whenever a look is due."""
        step = self.step
        time_ms = impressions.time_ms
        is_treated = impressions.is_treated
        buckets = buckets_of(impressions.user_hashes, self.logged.salt)
        is_right_arm = is_treated == (buckets < treated_buckets(self.logged.share))

        # For each arm, what `arm_last_ms` and `arm_held_ms` will be after each impression.
        first_look_ms = max(hold_ms >> EARLY_LOOKS, 1)
        own_ms = np.column_stack([step.arm_last_ms, np.where([~is_treated, is_treated], time_ms, NEVER_MS)])
        arm_last_ms = np.maximum.accumulate(own_ms, axis=1)
        arm_held_ms = step.arm_held_ms[:, None] + np.minimum(np.diff(arm_last_ms), first_look_ms).cumsum(axis=1)
        held_ms = arm_held_ms.min(axis=0)

        start = 0
        while start < len(time_ms):
            due_ms = self.next_look_ms(hold_ms)
            stop = min(max(int(np.searchsorted(held_ms, due_ms)), start) + 1, len(time_ms))
            rows = start + np.flatnonzero(is_right_arm[start:stop])
            for sums, terms in zip(step.sums, impressions.values, strict=True):
                np.add.at(sums, buckets[rows], terms[rows])
            step.wrong_arms += stop - start - len(rows)
            step.arm_last_ms = arm_last_ms[:, stop].copy()
            step.arm_held_ms = arm_held_ms[:, stop - 1].copy()
            start = stop
            if step.held_ms >= due_ms:
                yield

    def start_step_again(self, time_ms: int) -> None:
        """Forgets what the present step has shown. A rollout that is over keeps its last look."""
        if 0 < self.share < 1:
            looks = self.step.earlier_looks + self.step.looks
            self.step = StepSums.empty(self.step.metrics, time_ms)
            self.step.earlier_looks = looks
            self.look = None
            self.metrics = {}
            self.per_bucket = {}
            self.harmed = []

    def next_look_ms(self, hold_ms: int) -> int:
        """Returns the `held_ms` at which the next look is due."""
        return hold_ms << self.step.looks >> EARLY_LOOKS

    def compare(self, alpha: float) -> None:
        """Takes a look. `alpha` is for all the looks of one step at one metric: look k spends 1 / (k (k + 1)) of it."""
        step = self.step
        share = self.logged.share
        step.looks += 1
        look = step.earlier_looks + step.looks
        alpha /= look * (look + 1)
        counts = step.impressions
        self.metrics = {name: compare_arms(sums, counts, share, alpha) for name, sums in step.earned().items()}
        totals = {"impressions": counts, "listen_s": step.listen_s}
        self.per_bucket = {name: compare_arms(sums, np.ones(BUCKETS), share, alpha) for name, sums in totals.items()}
        treated = int(counts[: treated_buckets(share)].sum())
        self.look = Look(
            time=rfc3339(step.last_ms),
            share=share,
            impressions={"treatment": treated, "control": int(counts.sum()) - treated},
        )
