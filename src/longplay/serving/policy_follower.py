"""The snapshots of one policy, as a deciding process loads them and lets each take effect."""

import logging
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from longplay.bandit.snapshot import Snapshot, in_order_of_effect
from longplay.config.plan import Plan
from longplay.schemas.times import NEVER_MS, period_end
from longplay.state.model_registry import Entry, ModelRegistry
from longplay.state.promotions import Served

log = logging.getLogger(__name__)


class _Timeline(NamedTuple):
    """Snapshots in the order in which they take effect, and the time at which each does."""

    times_ms: list[int]
    snapshots: list[Snapshot]


class PolicyFollower:
    def __init__(self, plan: Plan, served: Served) -> None:
        self._plan = plan
        self.served = served
        self._timeline = _Timeline([NEVER_MS], [Snapshot.unlearned(served.policy, served.rule)])
        self._loaded: dict[str, Snapshot | str] = {}
        """By digest, oldest first: each snapshot, or why it cannot be loaded."""
        self._periods: deque[tuple[int, int]] = deque(maxlen=1000)
        """Those that still owe a snapshot: when each had its first impression, and when it ends."""
        self._was_late = False

    def at(self, time_ms: int) -> Snapshot:
        times_ms, snapshots = self._timeline
        return snapshots[bisect_right(times_ms, time_ms) - 1]

    @property
    def has_snapshots(self) -> bool:
        return bool(self._loaded) or bool(self._timeline.snapshots[-1].number)

    @property
    def load_error(self) -> str | None:
        """Why the newest snapshot cannot be loaded."""
        newest = next(reversed(self._loaded.values()), None)
        return newest if isinstance(newest, str) else None

    def can_serve(self, time_ms: int) -> bool:
        return not self.served.rule.needs_snapshots or bool(self.at(time_ms).number)

    def expect_snapshot(self, logged_ms: int) -> None:
        """An impression was logged, so the period that holds it will end in a snapshot."""
        policy = self._plan.policies.get(self.served.policy)
        if policy and policy.blend and policy.learn_from == "impressions":
            cut_ms = period_end(logged_ms, policy.snapshot_every or self._plan.schedule.every_ms)
            if not self._periods or self._periods[-1][1] < cut_ms:
                self._periods.append((logged_ms, cut_ms))

    def is_stale(self, now_ms: int, skipped_until_ms: int) -> bool:
        """A period whose impressions were skipped in a stall has taught nothing, and owes no snapshot."""
        newest_ms = self._timeline.snapshots[-1].cut_ms
        periods = self._periods
        while periods and (periods[0][1] <= newest_ms or periods[0][0] <= skipped_until_ms):
            periods.popleft()
        overdue = bool(periods) and periods[0][1] + self._plan.schedule.lag_ms < now_ms
        return (overdue or self._was_late) and not self.served.snapshot and self._plan.settings.join.clock == "wall"

    def arrange(self, registry: ModelRegistry, load: Callable[[Entry], Snapshot], now_ms: int) -> None:
        is_pinned = self.served.snapshot is not None
        if is_pinned:
            entries = list(filter(None, [registry.pinned(self.served)]))
        else:
            entries = registry.snapshots(self.served.policy)
        loaded = self._loaded
        if entries and loaded and entries[-1].label.digest not in loaded:
            # That of a backfill is in effect from its cut, and that of a rebuild replaces one. Neither is late.
            newest = entries[-1].label
            self._was_late = self._timeline.snapshots[-1].cut_ms < newest.cut_ms < newest.effective_ms < now_ms
        self._loaded = {each.label.digest: loaded.get(each.label.digest) or _attempt(load, each) for each in entries}
        usable = in_order_of_effect([each for each in self._loaded.values() if isinstance(each, Snapshot)])
        times_ms = [NEVER_MS if is_pinned else snapshot.effective_ms for snapshot in usable]
        self._timeline = _Timeline([NEVER_MS, *times_ms], [self.at(now_ms), *usable])


def _attempt(load: Callable[[Entry], Snapshot], entry: Entry) -> Snapshot | str:
    try:
        return load(entry)
    except Exception as error:  # a stock river model may raise anything
        log.error("Snapshot %s of %s is not served. %s", entry.id, entry.label.policy, error)
        return f"Its snapshot {entry.id} cannot be loaded. {error}"
