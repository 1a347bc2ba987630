"""The alert on a shard of the join that holds back the others."""

from collections import deque

from longplay.schemas.results import Alert
from longplay.schemas.times import rfc3339

PATIENCE_S = 60
"""Longer than a standby takes to step in."""
_REMEMBERED = 100


class ShardLag:
    """It counts real seconds, since in a replay a healthy shard may trail another by days of event time."""

    def __init__(self) -> None:
        self.standing = False
        self._unreached: deque[tuple[int, float]] = deque()
        """Watermarks that another shard has had and the slowest has not, each with the time of its check."""

    def check(self, shard: int, watermark_ms: int, lead_ms: int, now_s: float) -> list[Alert]:
        """Returns the alert when it begins: the shard is not yet where another was `PATIENCE_S` ago."""
        if len(self._unreached) < _REMEMBERED:
            self._unreached.append((lead_ms, now_s))
        while self._unreached and self._unreached[0][0] <= watermark_ms:
            self._unreached.popleft()
        stood, self.standing = self.standing, bool(self._unreached) and now_s - self._unreached[0][1] >= PATIENCE_S
        if stood or not self.standing:
            return []
        time_ms = self._unreached[0][0]
        message = (
            f"Shard {shard} holds the watermark back: it is over {PATIENCE_S} s behind another. Rewards and learning"
            " wait for it, and nothing is lost. Check that a `longplay worker match` has it, and that worker's log and"
            " lag. `longplay status` shows every shard."
        )
        return [Alert(f"shard_behind/{shard}/{time_ms}", rfc3339(time_ms), "shard_behind", "critical", message)]
