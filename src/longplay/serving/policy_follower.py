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


class _LoggedPeriod(NamedTuple):
    """A period in which impressions were logged, and which must therefore end in a snapshot."""

    first_impression_ms: int
    end_ms: int


class PolicyFollower:
    """Loads the snapshots of one policy, says which is in effect, and notices when one is late."""

    def __init__(self, plan: Plan, served: Served) -> None:
        self._plan = plan
        self.served = served
        self._timeline = _Timeline(times_ms=[NEVER_MS], snapshots=[Snapshot.unlearned(served.policy, served.rule)])
        self._loaded: dict[str, Snapshot | str] = {}
        """Each snapshot, or why it cannot be loaded, by digest and oldest first."""
        self._periods: deque[_LoggedPeriod] = deque(maxlen=1000)
        """The periods whose snapshots have not come yet."""
        self._was_late = False

    def at(self, time_ms: int) -> Snapshot:
        times_ms, snapshots = self._timeline
        return snapshots[bisect_right(times_ms, time_ms) - 1]

    @property
    def has_snapshots(self) -> bool:
        return bool(self._loaded) or bool(self._timeline.snapshots[-1].number)

    @property
    def load_error(self) -> str | None:
        """The reason why the newest snapshot cannot be loaded, or None if it can."""
        newest = next(reversed(self._loaded.values()), None)
        return newest if isinstance(newest, str) else None

    def can_serve(self, time_ms: int) -> bool:
        return not self.served.rule.needs_snapshots or bool(self.at(time_ms).number)

    def expect_snapshot(self, logged_ms: int) -> None:
        """Notes that an impression was logged, so the period that holds it will end in a snapshot."""
        policy = self._plan.policies.get(self.served.policy)
        if policy and policy.blend and policy.learn_from == "impressions":
            cut_ms = period_end(logged_ms, policy.snapshot_every or self._plan.schedule.every_ms)
            if not self._periods or self._periods[-1].end_ms < cut_ms:
                self._periods.append(_LoggedPeriod(first_impression_ms=logged_ms, end_ms=cut_ms))

    def is_stale(self, now_ms: int, skipped_until_ms: int) -> bool:
        """Returns whether the newest snapshot came late, or the next is overdue.

        No snapshot is due for a period whose impressions were skipped in a stall, since nothing was learned from it.
        """
        newest_ms = self._timeline.snapshots[-1].cut_ms
        periods = self._periods
        while periods and (periods[0].end_ms <= newest_ms or periods[0].first_impression_ms <= skipped_until_ms):
            periods.popleft()
        overdue = bool(periods) and periods[0].end_ms + self._plan.schedule.lag_ms < now_ms
        return (overdue or self._was_late) and not self.served.snapshot and self._plan.settings.join.clock == "wall"

    def arrange(self, registry: ModelRegistry, load: Callable[[Entry], Snapshot], now_ms: int) -> None:
        """Loads the policy's new snapshots from the registry, and orders all by when they take effect."""
        is_pinned = self.served.snapshot is not None
        if is_pinned:
            pinned = registry.pinned(self.served)
            entries = [pinned] if pinned else []
        else:
            entries = registry.snapshots(self.served.policy)
        loaded = self._loaded
        if entries and loaded and entries[-1].label.digest not in loaded:
            # A backfill's snapshot is in effect from its cut, and a rebuild's replaces another. Neither is late.
            newest = entries[-1].label
            self._was_late = self._timeline.snapshots[-1].cut_ms < newest.cut_ms < newest.effective_ms < now_ms
        self._loaded = {each.label.digest: loaded.get(each.label.digest) or _attempt(load, each) for each in entries}
        usable = in_order_of_effect([each for each in self._loaded.values() if isinstance(each, Snapshot)])
        times_ms = [NEVER_MS if is_pinned else snapshot.effective_ms for snapshot in usable]
        self._timeline = _Timeline(times_ms=[NEVER_MS, *times_ms], snapshots=[self.at(now_ms), *usable])


def _attempt(load: Callable[[Entry], Snapshot], entry: Entry) -> Snapshot | str:
    """Returns the loaded snapshot, or why it cannot be loaded."""
    try:
        return load(entry)
    except Exception as error:  # a stock river model may raise anything
        log.error("Snapshot %s of %s is not served. %s", entry.id, entry.label.policy, error)
        return f"Its snapshot {entry.id} cannot be loaded. {error}"
