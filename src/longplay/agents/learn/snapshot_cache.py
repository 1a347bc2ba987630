"""Holds back the snapshots of a learner that is catching up, as Kafka Streams' record cache does with a key's updates.

A backlog of a week has hundreds of snapshots, and most would be overwritten in their ring before anyone could serve
them. The compacted topic ends the same without those.
"""

from typing import NamedTuple

from longplay.bandit.snapshot import Snapshot
from longplay.schemas.packing import array_bytes

_MAX_BYTES = 64 * 2**20
_MAX_HELD_S = 10


class _Held(NamedTuple):
    snapshot: Snapshot
    ring_index: int
    size_bytes: int


class SnapshotCache:
    """The latest unsent snapshot at each index of each policy's ring.

    Empty it before each checkpoint: a replay from there would not cut them again.
    """

    def __init__(self) -> None:
        self._held: dict[tuple[str, int], _Held] = {}
        """The snapshots, by policy and ring index."""
        self._since_s = 0.0

    def add(self, snapshots: list[tuple[Snapshot, int]], now_s: float) -> None:
        if not self._held:
            self._since_s = now_s
        for snapshot, ring_index in snapshots:
            self._held.pop((snapshot.policy, ring_index), None)  # they go out in the order of their cuts
            self._held[snapshot.policy, ring_index] = _Held(
                snapshot=snapshot, ring_index=ring_index, size_bytes=array_bytes(snapshot)
            )

    def is_due(self, now_s: float, now_ms: int) -> bool:
        """Returns whether the snapshots must be sent now. One that can still reach the servers in time never waits."""
        in_time = any(each.snapshot.effective_ms >= now_ms for each in self._held.values())
        full = sum(each.size_bytes for each in self._held.values()) >= _MAX_BYTES
        return in_time or full or now_s - self._since_s >= _MAX_HELD_S

    def pop(self) -> list[tuple[Snapshot, int]]:
        """Empties the cache, and returns each snapshot with its ring index."""
        held = self._held
        self._held = {}
        return [(each.snapshot, each.ring_index) for each in held.values()]
