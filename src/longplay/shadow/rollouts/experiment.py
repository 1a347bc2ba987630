"""The comparison of one promotion's two arms. Each step is measured on its own, since it moves users between them."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from msgspec import Struct

from longplay.schemas.columns import Array, Floats, Ints
from longplay.schemas.rollout import BUCKETS, PER_USER, ArmComparison, Assignment, Look, RampStep
from longplay.schemas.times import DAY_MS, NEVER_MS, rfc3339
from longplay.shadow.rollouts import sample_ratio
from longplay.shadow.rollouts.adjustment import expected_from
from longplay.shadow.rollouts.arms import compare_arms
from longplay.shadow.rollouts.buckets import buckets_of, treated_buckets
from longplay.shadow.rollouts.distinct_users import DistinctUsers
from longplay.shadow.rollouts.past import DAYS, LISTEN_S, SLOTS, TOTALS, PastSums

EARLY_LOOKS = 4
"""The arms are compared at 1/16, 1/8, 1/4 and 1/2 of the hold, at the hold, and then whenever that time has doubled."""
_MOST_WRONG_ARMS = 0.01


class LookAlphas(NamedTuple):
    """The probabilities of error that all the looks of one step share, for one metric."""

    interval: float
    """The probability that an interval misses. A lift's upper end, which rolls a ramp back, has half of it."""
    proof: float
    """The probability that a lift's lower end is too high, from the end of the hold on. That end proves a guardrail."""


class ArmImpressions(NamedTuple):
    """Some impressions of one step of a rollout, in the order in which they were shown."""

    time_ms: Ints
    user_hashes: Ints
    is_treated: Array
    is_counted: Array
    """Whether each one's account is within its limit."""
    values: Floats
    """What each impression adds to its bucket. The rows are those of `StepSums.sums`."""


class StepSums(Struct):
    """The sums of one step of a rollout, by bucket of users."""

    metrics: list[str]
    sums: Floats
    """A column for each bucket. The rows are `SLOTS`, `LISTEN_S` and `DAYS`, and then one for each metric."""
    impressions: Floats
    """The number of impressions in each bucket."""
    users: Floats
    """The number of different users in each bucket."""
    seen: DistinctUsers
    exposed: int
    """How many of the lowest buckets had the treatment before these sums began."""
    arm_last_ms: Ints
    """When the last impression of the control, and that of the treatment, was shown."""
    arm_held_ms: Ints
    """The time that each arm's impressions cover. Of a gap between two, at most the time to the first look counts."""
    looks: int = 0
    wrong_arms: int = 0
    """The number of impressions that are left out, because their arm is not the one that the user's hash gives."""
    alerted: bool = False
    """Whether the wrong arms have raised their alert."""
    mismatch_alerted: bool = False
    """Whether a sample ratio mismatch has raised its alert."""
    in_doubt: bool = False
    """Whether some of these impressions came while the input was in doubt."""
    earlier_looks: int = 0
    """The number of looks at the same step, before it started again."""

    @classmethod
    def empty(cls, metrics: list[str], time_ms: int, exposed: int = 0) -> Self:
        return cls(
            metrics=metrics,
            sums=np.zeros((TOTALS + len(metrics), BUCKETS)),
            impressions=np.zeros(BUCKETS),
            users=np.zeros(BUCKETS),
            seen=DistinctUsers.empty(key=time_ms),
            exposed=exposed,
            arm_last_ms=np.full(2, time_ms),
            arm_held_ms=np.zeros(2, np.int64),
        )

    def earned(self) -> dict[str, Floats]:
        """Returns the sums of the metrics that every example has had."""
        by_metric = zip(self.metrics, self.sums[TOTALS:], strict=True)
        return {name: sums for name, sums in by_metric if not np.isnan(sums).any()}

    @property
    def has_wrong_arms(self) -> bool:
        """Whether so many impressions are left out for their arm that the rest cannot be trusted."""
        return bool(self.wrong_arms > _MOST_WRONG_ARMS * self.impressions.sum())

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
    per_user: dict[str, ArmComparison] = {}
    per_bucket: dict[str, ArmComparison] = {}
    harmed: list[str] = []
    """The metrics that the last look found surely below their limits."""
    stalled_ms: int = NEVER_MS
    """When impressions were last skipped because stream ends had stalled."""

    @property
    def share(self) -> float:
        """The share of users that the last decision, or else the impressions, give the treatment."""
        return self.decided.share if self.decided else self.logged.share

    @property
    def exposed(self) -> int:
        """How many of the lowest buckets have had the treatment so far."""
        return max(self.step.exposed, treated_buckets(self.logged.share))

    @property
    def has_mismatch(self) -> bool:
        """Whether the last look found that the arms surely lack the shares of users that they should have."""
        return bool(self.look and self.look.users and self.look.users.mismatch is not None)

    @property
    def comparisons(self) -> dict[str, ArmComparison]:
        """All that a limit can name, as of the last look."""
        return self.per_user | self.metrics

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
            np.add.at(step.impressions, buckets[rows], impressions.is_counted[rows].astype(float))
            np.add.at(step.users, buckets[rows], step.seen.add(buckets[rows], impressions.user_hashes[rows]))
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
            self.step = StepSums.empty(self.step.metrics, time_ms, self.exposed)
            self.step.earlier_looks = looks
            self.look = None
            self.metrics = {}
            self.per_user = {}
            self.per_bucket = {}
            self.harmed = []

    def next_look_ms(self, hold_ms: int) -> int:
        """Returns the `held_ms` at which the next look is due."""
        return hold_ms << self.step.looks >> EARLY_LOOKS

    def last_look_ms(self, hold_ms: int) -> int:
        """Returns the `held_ms` at which the last look was due."""
        return self.next_look_ms(hold_ms) // 2

    def compare(self, alphas: LookAlphas, past: PastSums | None) -> None:
        """Takes a look. `past` is that of this rollout's buckets."""
        step = self.step
        share = self.logged.share
        edge = treated_buckets(share)
        step.looks += 1
        look = step.earlier_looks + step.looks
        alpha = alphas.interval * _spent_by(look)
        # No look before the end of the hold can take a ramp up, so those need none of the proof's alpha.
        lower_alpha = alphas.proof * _spent_by(look - EARLY_LOOKS) if step.looks > EARLY_LOOKS else None

        def adjusted(earned: Floats, counts: Floats, metric: str | None = None) -> ArmComparison:
            expected = expected_from(past.covariates(metric), earned, counts) if past else None
            return compare_arms(earned, counts, share, alpha, expected, lower_alpha)

        self.metrics = {name: adjusted(sums, step.sums[SLOTS], name) for name, sums in step.earned().items()}
        # Every bucket is taken to have as many users as the control's have, so those who stop coming still count.
        assigned = np.full(BUCKETS, step.users[edge:].mean())
        per_user = zip(PER_USER, step.sums[[LISTEN_S, DAYS]], strict=True)
        self.per_user = {name: adjusted(sums, assigned) for name, sums in per_user}
        totals = {"impressions": step.impressions, "listen_s": step.sums[LISTEN_S]}
        self.per_bucket = {name: compare_arms(sums, np.ones(BUCKETS), share, alpha) for name, sums in totals.items()}
        self.look = Look(
            time=rfc3339(step.last_ms),
            share=share,
            impressions={
                "treatment": int(step.impressions[:edge].sum()),
                "control": int(step.impressions[edge:].sum()),
            },
            users=sample_ratio.count_users(step.users, share, step.exposed, sample_ratio.ALPHA * _spent_by(look)),
            past_days=past.covered_ms / DAY_MS if past else 0.0,
        )


def _spent_by(look: int) -> float:
    """Returns the share of an alpha that a look spends. The shares of the looks 1, 2, 3 and so on add up to 1."""
    return 1 / (look * (look + 1))
