"""The comparison of one promotion's two arms. Each step is measured on its own, since it moves users between them."""

from collections.abc import Iterator
from typing import Self

import numpy as np
from msgspec import Struct

from longplay.schemas.columns import Array, Floats, Ints
from longplay.schemas.rollout import BUCKETS, ArmComparison, Assignment, Look, RampStep
from longplay.schemas.times import NEVER_MS, rfc3339
from longplay.shadow.rollouts.arms import compare_arms, treated_buckets

EARLY_LOOKS = 4
"""The arms are compared at 1/16, 1/8, 1/4 and 1/2 of the hold, at the hold, and then whenever that time has doubled."""


class StepSums(Struct):
    metrics: list[str]
    sums: Floats
    """By bucket: a row of impressions, one of seconds of listening, and one for each metric."""
    arm_last_ms: Ints
    """When the last impression of the control, and that of the treatment, was shown."""
    arm_held_ms: Ints
    """The time that each one's impressions cover. Of a gap between two, at most the time to the first look counts."""
    looks: int = 0
    wrong_arms: int = 0
    """Impressions that are left out, because their arm is not the one that the user's hash gives."""
    alerted: bool = False
    """Whether those have raised their alert."""
    in_doubt: bool = False
    """Whether some of these impressions came while the input was in doubt."""
    earlier_looks: int = 0
    """Those of the same step, before it started again."""

    @classmethod
    def empty(cls, metrics: list[str], time_ms: int) -> Self:
        return cls(
            metrics=metrics,
            sums=np.zeros((2 + len(metrics), BUCKETS)),
            arm_last_ms=np.full(2, time_ms),
            arm_held_ms=np.zeros(2, np.int64),
        )

    def earned(self) -> dict[str, Floats]:
        """The sums of the metrics that every example has had."""
        return {name: sums for name, sums in zip(self.metrics, self.sums[2:], strict=True) if not np.isnan(sums).any()}

    @property
    def last_ms(self) -> int:
        return int(self.arm_last_ms.max())

    @property
    def held_ms(self) -> int:
        return int(self.arm_held_ms.min())


class Experiment(Struct):
    logged: Assignment
    """That of an impression of the highest step."""
    started_ms: int
    step: StepSums
    decided: RampStep | None = None
    """The last step up, or the rollback."""
    look: Look | None = None
    metrics: dict[str, ArmComparison] = {}
    per_bucket: dict[str, ArmComparison] = {}
    harmed: list[str] = []
    stalled_ms: int = NEVER_MS
    """When impressions were last skipped because stream ends had stalled."""

    def add(self, time_ms: Ints, buckets: Ints, treated: Array, values: Floats, hold_ms: int) -> Iterator[None]:
        """Adds impressions of the present step, and pauses whenever a look is due. `values` is as `sums` is."""
        step = self.step
        first_look_ms = max(hold_ms >> EARLY_LOOKS, 1)
        start = 0
        own_ms = np.column_stack([step.arm_last_ms, np.where([~treated, treated], time_ms, NEVER_MS)])
        arm_last_ms = np.maximum.accumulate(own_ms, axis=1)
        arm_held_ms = step.arm_held_ms[:, None] + np.minimum(np.diff(arm_last_ms), first_look_ms).cumsum(axis=1)
        held_ms = arm_held_ms.min(axis=0)
        right = treated == (buckets < treated_buckets(self.logged.share))
        while start < len(time_ms):
            due_ms = self.next_look_ms(hold_ms)
            stop = min(max(int(np.searchsorted(held_ms, due_ms)), start) + 1, len(time_ms))
            rows = start + np.flatnonzero(right[start:stop])
            for sums, terms in zip(step.sums, values, strict=True):
                np.add.at(sums, buckets[rows], terms[rows])
            step.wrong_arms += stop - start - len(rows)
            step.arm_last_ms, step.arm_held_ms = arm_last_ms[:, stop].copy(), arm_held_ms[:, stop - 1].copy()
            start = stop
            if step.held_ms >= due_ms:
                yield

    def start_step_again(self, time_ms: int) -> None:
        """Forgets what the present step has shown. A rollout that is over keeps its last look."""
        if 0 < (self.decided or self.logged).share < 1:
            looks = self.step.earlier_looks + self.step.looks
            self.step = StepSums.empty(self.step.metrics, time_ms)
            self.step.earlier_looks = looks
            self.look = None
            self.metrics = {}
            self.per_bucket = {}
            self.harmed = []

    def next_look_ms(self, hold_ms: int) -> int:
        """In `held_ms`."""
        return hold_ms << self.step.looks >> EARLY_LOOKS

    def compare(self, alpha: float) -> None:
        """Takes a look. `alpha` is for all the looks of one step at one metric: look k spends 1 / (k (k + 1)) of it."""
        step = self.step
        share = self.logged.share
        step.looks += 1
        look = step.earlier_looks + step.looks
        alpha /= look * (look + 1)
        counts, listen_s, *_ = step.sums
        self.metrics = {name: compare_arms(sums, counts, share, alpha) for name, sums in step.earned().items()}
        totals = {"impressions": counts, "listen_s": listen_s}
        self.per_bucket = {name: compare_arms(sums, np.ones(BUCKETS), share, alpha) for name, sums in totals.items()}
        treated = int(counts[: treated_buckets(share)].sum())
        self.look = Look(rfc3339(step.last_ms), share, {"treatment": treated, "control": int(counts.sum()) - treated})
