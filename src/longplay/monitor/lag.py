"""The alerts on an agent that has fallen behind: a shard of the join, or the one that publishes the rewards."""

from collections import deque
from collections.abc import Sequence
from operator import ge
from typing import NamedTuple

from longplay.schemas.alerts import REWARDS_BEHIND, SHARD_BEHIND, Alert
from longplay.schemas.standing import Latch

PATIENCE_S = 60
"""How long an agent may trail. It is longer than a standby takes to step in."""
_REMEMBERED = 100


class _Target(NamedTuple):
    positions: Sequence[int]
    checked_s: float


class Lag:
    """Detects that something has trailed its target for too long.

    It counts real seconds, since in a replay a healthy shard may trail another by days of event time.
    """

    def __init__(self) -> None:
        self._latch = Latch()
        self._unreached: deque[_Target] = deque()
        """The earlier targets that have not been reached yet, oldest first."""

    def begins(self, reached: Sequence[int], target: Sequence[int], now_s: float) -> bool:
        """Returns whether the alert begins: some part of `reached` is still below the target of `PATIENCE_S` ago."""
        if len(self._unreached) < _REMEMBERED:
            self._unreached.append(_Target(positions=target, checked_s=now_s))
        while self._unreached and all(map(ge, reached, self._unreached[0].positions)):
            self._unreached.popleft()
        return self._latch.update(bool(self._unreached) and now_s - self._unreached[0].checked_s >= PATIENCE_S)

    @property
    def standing(self) -> bool:
        return self._latch.standing


def shard_behind(shard: int, time_ms: int) -> Alert:
    message = (
        f"Shard {shard} holds the watermark back: it is over {PATIENCE_S} s behind another. Rewards and learning wait"
        " for it, and nothing is lost. Check that a `longplay worker match` has it, and that worker's log and lag."
        " `longplay status` shows every shard."
    )
    return SHARD_BEHIND.alert(time_ms, message, about=shard)


def rewards_behind(time_ms: int) -> Alert:
    message = (
        f"Rewards have waited over {PATIENCE_S} s to be published. Learning goes on, and they are kept for [topics]"
        " retention. Check that `longplay worker emit` runs, and its lag."
    )
    return REWARDS_BEHIND.alert(time_ms, message)
