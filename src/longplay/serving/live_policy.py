"""What a deciding process serves just now, as it follows the `models` topic."""

import logging
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from longplay.bandit.reward_model import Predictions
from longplay.bandit.snapshot import Snapshot, in_order_of_effect
from longplay.config.plan import Plan
from longplay.features.hashing import FeatureBatch, hash_candidate
from longplay.schemas.errors import FormatError
from longplay.schemas.times import NEVER_MS, period_end, rfc3339
from longplay.state.model_registry import Entry, ModelRegistry, Promotion

log = logging.getLogger(__name__)


class _Timeline(NamedTuple):
    """Snapshots in the order in which they take effect, and the time at which each does."""

    times_ms: list[int]
    snapshots: list[Snapshot]


class LivePolicy:
    """One thread calls `take`, and any may call `at`: what they share is replaced whole."""

    def __init__(self, plan: Plan, topic: str, key: Callable[[], bytes]) -> None:
        self._plan, self._registry, self._read_key = plan, ModelRegistry(topic), key
        self._default = Promotion(0, plan.live, plan.policies[plan.live].rule, None)
        self._promotion, self.key = self._default, b""
        self._timeline = _Timeline([NEVER_MS], [Snapshot.unlearned(plan.live, self._default.rule)])
        self._loaded: dict[str, Snapshot | None] = {}
        self._periods: deque[int] = deque(maxlen=1000)
        self._was_late = False

    def at(self, time_ms: int) -> Snapshot:
        times_ms, snapshots = self._timeline
        return snapshots[bisect_right(times_ms, time_ms) - 1]

    def take(self, records: Sequence[Any], caught_up: bool, now_ms: int) -> None:
        for record in records:
            try:
                self._registry.add(record.offset, record.key, record.value)
            except FormatError as error:
                log.error("%s", error)
        self._registry.forget(now_ms)
        if caught_up:
            self._arrange(now_ms)

    def expect_snapshot(self, logged_ms: int) -> None:
        """An impression was logged, so the period that holds it will end in a snapshot."""
        policy = self._plan.policies.get(self._promotion.policy)
        if policy and policy.blend and policy.learn_from == "impressions":
            cut_ms = period_end(logged_ms, policy.snapshot_every or self._plan.schedule.every_ms)
            if not self._periods or self._periods[-1] < cut_ms:
                self._periods.append(cut_ms)

    def is_stale(self, now_ms: int) -> bool:
        """Whether the newest snapshot came after it should have taken effect, or one that should have is missing."""
        while self._periods and self._periods[0] <= self._timeline.snapshots[-1].cut_ms:
            self._periods.popleft()
        overdue = bool(self._periods) and self._periods[0] + self._plan.schedule.lag_ms < now_ms
        return (overdue or self._was_late) and not self._promotion.snapshot and self._plan.settings.join.clock == "wall"

    def _arrange(self, now_ms: int) -> None:
        promotion = self._registry.promotions[-1] if self._registry.promotions else self._default
        pinned = self._registry.pinned(promotion) if promotion.snapshot else None
        entries = [pinned] if pinned else self._registry.snapshots(promotion.policy)
        going_on = promotion == self._promotion and self.at(now_ms).policy == promotion.policy
        if not going_on:
            self._periods.clear()
            self._was_late = False
            log.info("Serving %s%s.", promotion.policy, f", snapshot {promotion.snapshot}" if pinned else "")
        elif entries and self._loaded and entries[-1].label.digest not in self._loaded:
            self._was_late = entries[-1].label.effective_ms < now_ms
        self._loaded = {entry.label.digest: self._load(entry) for entry in entries}
        usable = in_order_of_effect([snapshot for snapshot in self._loaded.values() if snapshot])
        first = self.at(now_ms) if going_on else Snapshot.unlearned(promotion.policy, promotion.rule)
        times_ms = [NEVER_MS if pinned else snapshot.effective_ms for snapshot in usable]
        self._promotion, self._timeline = promotion, _Timeline([NEVER_MS, *times_ms], [first, *usable])

    def _load(self, entry: Entry) -> Snapshot | None:
        """It scores once here, so that no decision waits while it is unpickled or compiled."""
        if entry.label.digest in self._loaded:
            return self._loaded[entry.label.digest]
        try:
            snapshot, self.key = entry.load(), self._read_key()
            snapshot.probabilities(Predictions(FeatureBatch.of([hash_candidate("", {})]), self.key))
        except Exception as error:
            log.error("Snapshot %s of %s is not served. %s", rfc3339(entry.label.cut_ms), entry.label.policy, error)
            return None
        return snapshot
