"""The value of a whole slate, by reward interaction IPS (McInerney et al. 2020).

What a slot earns may depend on the slots above it. So its weight is the product of the importance weights down to it,
each slot is self-normalised, and the slots are added up.
"""

from typing import Self

import numpy as np
from msgspec import Struct

from longplay.kernel import kernel
from longplay.schemas.columns import Columns, Floats, Ints
from longplay.schemas.events import MAX_SLOTS, MIN_PROPENSITY
from longplay.schemas.goal import SlateEstimate, Slates
from longplay.shadow.estimators import rounded, unreliable_reason
from longplay.shadow.sums import WEIGHTED, Renaming, Sums, add_weighted, copy_by_name

WINDOW_MS = 10_000
"""The slots of a decision are those shown within this time of its first."""
MAX_ESTIMATES = 200
"""The limit on policies × metrics, in one learning agent. Later policies get no estimate."""


class Slots(Columns):
    """Impressions that name their decision, in order of time."""

    decision: Ints
    position: Ints
    time_ms: Ints
    weights: Floats
    """By impression and policy."""
    metrics: Floats


class SlateSums(Struct):
    policies: list[str]
    metrics: list[str]
    sums: Floats
    """By slot, policy and metric. A last policy has weights of 1, and so is what really happened."""
    waiting: list[Slots] = []
    """Slots whose decisions may get more."""
    slates: int = 0
    slots: int = 0
    incomplete: int = 0

    @classmethod
    def empty(cls, policies: list[str], metrics: list[str]) -> Self:
        policies = policies[: MAX_ESTIMATES // max(len(metrics), 1)]
        return cls(policies, metrics, np.zeros((MAX_SLOTS, len(policies) + 1, len(metrics), WEIGHTED)))

    def renamed(self, policies: list[str], metrics: list[str]) -> "SlateSums":
        new = SlateSums.empty(policies, metrics)
        new.slates, new.slots, new.incomplete = self.slates, self.slots, self.incomplete
        by_policy: Renaming = [*self.policies, None], [*new.policies, None]
        copy_by_name(np.moveaxis(self.sums, 0, 2), np.moveaxis(new.sums, 0, 2), by_policy, (self.metrics, metrics))
        for old in self.waiting:
            weights, values = (np.full((len(old), len(names)), np.nan) for names in (new.policies, metrics))
            copy_by_name(old.weights.T, weights.T, (self.policies, new.policies))
            copy_by_name(old.metrics.T, values.T, (self.metrics, metrics))
            new.waiting.append(Slots(old.decision, old.position, old.time_ms, weights, values))
        return new

    def add(self, decision: Ints, position: Ints, time_ms: Ints, weights: Floats, metrics: Floats) -> None:
        """`weights` are by policy and impression. A `decision` of 0 is none."""
        if not decision.any():
            return
        slots = Slots(decision, position, time_ms, weights[: len(self.policies)].T, metrics.T)
        self.waiting.append(slots[decision != 0])
        # Slates are added in the order of their first slots whenever that is done, so it can wait until it pays.
        if sum(map(len, self.waiting)) >= 2 * len(self.waiting[0]):
            self._close(int(time_ms[-1]) - WINDOW_MS)

    def results(self) -> Slates | None:
        """None unless some decision has had several slots. Decisions that may get more count as they are now."""
        done = SlateSums(*(getattr(self, name) for name in self.__struct_fields__))
        done.sums = self.sums.copy()
        if done.waiting:
            done._close(int(done.waiting[-1].time_ms[-1]) + 1)
        if done.slots == done.slates and not done.incomplete:
            return None
        *estimates, logged = (
            {metric: _estimate(done.sums[:, p, m]) for m, metric in enumerate(self.metrics)}
            for p in range(len(self.policies) + 1)
        )
        means = {metric: each.snips for metric, each in logged.items()}
        policies = dict(zip(self.policies, estimates, strict=True))
        return Slates(done.slates, done.incomplete, done.slots / max(done.slates, 1), means, policies)

    def _close(self, before_ms: int) -> None:
        """Add the slates whose first slot was shown before that time."""
        slots = Slots.concat(self.waiting)
        heads = np.empty(len(slots.decision), np.int64)
        _find_heads(np.argsort(slots.decision, kind="stable"), slots.decision, slots.time_ms, heads)
        closed = slots.time_ms[heads] < before_ms
        self.waiting = [] if closed.all() else [slots[~closed]]
        order = np.flatnonzero(closed)[np.lexsort((slots.position[closed], heads[closed]))]
        slots = slots[order]
        _, starts, owners, sizes = np.unique(heads[order], return_index=True, return_inverse=True, return_counts=True)
        depth, top = np.arange(len(slots)) - starts[owners], slots.position[starts]
        # Positions count from 0 or from 1. A decision of one slot needs none.
        has_gap = np.bincount(owners, slots.position != top[owners] + depth, len(sizes)) > 0
        whole = ~has_gap & (top <= 1) & ((top >= 0) | (sizes == 1)) & (sizes <= MAX_SLOTS)
        self.slates, self.slots = self.slates + int(whole.sum()), self.slots + int(sizes[whole].sum())
        self.incomplete += int(np.sum(~whole))
        weights = np.vstack([slots.weights.T, np.ones(len(slots))])
        for level in range(1, sizes[whole].max(initial=0)):
            rows = np.flatnonzero(depth == level)
            weights[:, rows] = np.minimum(weights[:, rows] * weights[:, rows - 1], 1 / MIN_PROPENSITY)
        targets = np.where(whole[owners], depth, -1)
        add_weighted(self.sums, targets, np.ascontiguousarray(weights), np.ascontiguousarray(slots.metrics.T))


@kernel
def _find_heads(by_decision: Ints, decision: Ints, time_ms: Ints, heads: Ints) -> None:
    """For each slot, the row of its slate's first. An id that comes again after the window starts another slate."""
    head = -1
    for row in by_decision:
        if head < 0 or decision[row] != decision[head] or time_ms[row] > time_ms[head] + WINDOW_MS:
            head = row
        heads[row] = head


def _estimate(by_slot: Floats) -> SlateEstimate:
    """A slot counts as often as slates have it."""
    slots = [each for row in by_slot.tolist() if (each := Sums(*row)).n]
    if not slots:
        return SlateEstimate(0, None, 0.0, "No whole slate has been evaluated.")
    n, known = slots[0].n, all(each.ww for each in slots)
    value = sum(each.n / n * each.wr / each.w for each in slots) if known else None
    reasons = (f"Slot {slot}: {reason}" for slot, each in enumerate(slots, 1) if (reason := unreliable_reason(each)))
    return SlateEstimate(int(n), rounded(value), round(min(each.ess for each in slots), 1), next(reasons, None))
