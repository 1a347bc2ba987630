"""Holds back the snapshots of a learner that is catching up, as Kafka Streams' record cache does with a key's updates.

A backlog of a week has hundreds of snapshots, and most would be overwritten in their ring before anyone could serve
them. The compacted topic ends the same without those.
"""

from longplay.bandit.snapshot import Snapshot
from longplay.schemas.packing import array_bytes

_MAX_BYTES = 64 * 2**20
_MAX_HELD_S = 10


class SnapshotCache:
    """Empty it before each checkpoint: a replay from there would not cut them again."""

    def __init__(self) -> None:
        self._held: dict[tuple[str, int], tuple[Snapshot, int]] = {}
        """By policy and slot, each with its size."""
        self._since_s = 0.0

    def add(self, snapshots: list[tuple[Snapshot, int]], now_s: float) -> None:
        if not self._held:
            self._since_s = now_s
        for snapshot, slot in snapshots:
            self._held.pop((snapshot.policy, slot), None)  # they go out in the order of their cuts
            self._held[snapshot.policy, slot] = snapshot, array_bytes(snapshot)

    def is_due(self, now_s: float, now_ms: int) -> bool:
        """A snapshot that can still reach the servers in time never waits."""
        in_time = any(snapshot.effective_ms >= now_ms for snapshot, _ in self._held.values())
        full = sum(size for _, size in self._held.values()) >= _MAX_BYTES
        return in_time or full or now_s - self._since_s >= _MAX_HELD_S

    def pop(self) -> list[tuple[Snapshot, int]]:
        held = self._held
        self._held = {}
        return [(snapshot, slot) for (_, slot), (snapshot, _) in held.items()]
