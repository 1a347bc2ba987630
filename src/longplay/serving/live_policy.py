"""What a deciding process serves just now, as it follows the `models` topic."""

import logging
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from longplay.bandit.snapshot import Snapshot, in_order_of_effect
from longplay.config.plan import Plan
from longplay.schemas.errors import FormatError
from longplay.schemas.rollout import Assignment, share_text
from longplay.schemas.times import NEVER_MS, period_end, rfc3339
from longplay.serving.choosing import try_out
from longplay.serving.rollouts import Arms
from longplay.state.model_registry import Entry, ModelRegistry
from longplay.state.promotions import RolloutInForce, Served

log = logging.getLogger(__name__)


class _Timeline(NamedTuple):
    """Snapshots in the order in which they take effect, and the time at which each does."""

    times_ms: list[int]
    snapshots: list[Snapshot]


class LivePolicy:
    """One thread calls `take`, and any may read: what they share is replaced whole."""

    def __init__(self, plan: Plan, topic: str, key: Callable[[], bytes]) -> None:
        self._plan, self._registry, self._read_key = plan, ModelRegistry(topic), key
        self._default = Served.unpromoted(plan, plan.live)
        self._arms: tuple[list[_Follower], Assignment | None] = [_Follower(plan, self._default)], None
        """The control and, during a rollout, the treatment."""
        self.rollout: RolloutInForce | None = None
        self.key = b""

    def arms(self, time_ms: int) -> Arms:
        (control, *others), assignment = self._arms
        return Arms(control.at(time_ms), others[0].at(time_ms) if others else None, assignment)

    def at(self, time_ms: int) -> Snapshot:
        """What the users outside any rollout get."""
        return self._arms[0][0].at(time_ms)

    @property
    def pinned(self) -> str | None:
        """The id of the snapshot that those users get, if a promotion has pinned one."""
        return self._arms[0][0].served.name[1]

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
        for follower in self._arms[0]:
            follower.expect_snapshot(logged_ms)

    def stale(self, now_ms: int) -> list[str]:
        """The policies whose newest snapshot came after it should have taken effect, or is overdue."""
        skipped_until_ms = self._registry.skipped_until_ms
        return [follower.served.policy for follower in self._arms[0] if follower.is_stale(now_ms, skipped_until_ms)]

    def _arrange(self, now_ms: int) -> None:
        registry, rollout = self._registry, self._registry.rollout
        wanted, assignment = [registry.served or self._default], rollout.assignment if rollout else None
        wanted += [rollout.treatment] if rollout and assignment else []
        followers = [
            next((each for each in self._arms[0] if each.served == served), None) or _Follower(self._plan, served)
            for served in wanted
        ]
        for follower in followers:
            follower.arrange(registry, self._load, now_ms)
        if (followers, assignment) != self._arms:
            names = [f"{policy}, snapshot {pin}" if pin else policy for policy, pin in (each.name for each in wanted)]
            trial = f", and {names[1]} to {share_text(assignment.share)} of users" if assignment else ""
            log.info("Serving %s%s.", names[0], trial)
        self._arms, self.rollout = (followers, assignment), rollout

    def _load(self, entry: Entry) -> Snapshot | None:
        try:
            snapshot, self.key = entry.load(), self._read_key()
            try_out(snapshot, self.key)
        except Exception as error:
            log.error("Snapshot %s of %s is not served. %s", rfc3339(entry.label.cut_ms), entry.label.policy, error)
            return None
        return snapshot


class _Follower:
    """The snapshots of one policy that is served."""

    def __init__(self, plan: Plan, served: Served) -> None:
        self._plan, self.served = plan, served
        self._timeline = _Timeline([NEVER_MS], [Snapshot.unlearned(served.policy, served.rule)])
        self._loaded: dict[str, Snapshot | None] = {}
        self._periods: deque[tuple[int, int]] = deque(maxlen=1000)
        """Those that still owe a snapshot: when each had its first impression, and when it ends."""
        self._was_late = False

    def at(self, time_ms: int) -> Snapshot:
        times_ms, snapshots = self._timeline
        return snapshots[bisect_right(times_ms, time_ms) - 1]

    def expect_snapshot(self, logged_ms: int) -> None:
        """An impression was logged, so the period that holds it will end in a snapshot."""
        policy = self._plan.policies.get(self.served.policy)
        if policy and policy.blend and policy.learn_from == "impressions":
            cut_ms = period_end(logged_ms, policy.snapshot_every or self._plan.schedule.every_ms)
            if not self._periods or self._periods[-1][1] < cut_ms:
                self._periods.append((logged_ms, cut_ms))

    def is_stale(self, now_ms: int, skipped_until_ms: int) -> bool:
        """A period whose impressions were skipped in a stall has taught nothing, and owes no snapshot."""
        newest_ms, periods = self._timeline.snapshots[-1].cut_ms, self._periods
        while periods and (periods[0][1] <= newest_ms or periods[0][0] <= skipped_until_ms):
            periods.popleft()
        overdue = bool(periods) and periods[0][1] + self._plan.schedule.lag_ms < now_ms
        return (overdue or self._was_late) and not self.served.snapshot and self._plan.settings.join.clock == "wall"

    def arrange(self, registry: ModelRegistry, load: Callable[[Entry], Snapshot | None], now_ms: int) -> None:
        pinned = registry.pinned(self.served) if self.served.snapshot else None
        entries, loaded = [pinned] if pinned else registry.snapshots(self.served.policy), self._loaded
        if entries and loaded and entries[-1].label.digest not in loaded:
            # That of a backfill is in effect from its cut, and that of a rebuild replaces one. Neither is late.
            newest = entries[-1].label
            self._was_late = self._timeline.snapshots[-1].cut_ms < newest.cut_ms < newest.effective_ms < now_ms
        digests = {entry.label.digest: entry for entry in entries}
        self._loaded = {digest: loaded[digest] if digest in loaded else load(each) for digest, each in digests.items()}
        usable = in_order_of_effect([snapshot for snapshot in self._loaded.values() if snapshot])
        times_ms = [NEVER_MS if pinned else snapshot.effective_ms for snapshot in usable]
        self._timeline = _Timeline([NEVER_MS, *times_ms], [self.at(now_ms), *usable])
