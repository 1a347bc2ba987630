"""Tracks which agents are at work. Each writes a heartbeat every few seconds, whether or not any event comes."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec

from longplay.schemas.alerts import AlertKind
from longplay.schemas.monitor import Heartbeat
from longplay.schemas.times import rfc3339

BEAT_EVERY_S = 5
SILENT_AFTER_MS = 20_000
RECENT_BEATS = 5000
"""How many records before the end of the topic a reader starts."""


class _ActiveAlerts(NamedTuple):
    """The kinds of alert that one agent of one worker reported as active, and when."""

    time_ms: int
    kinds: list[AlertKind]


class Heartbeats:
    """The latest heartbeats of the agents. One thread calls `add`, and any may read."""

    def __init__(self, agents: Sequence[str]) -> None:
        self._heard_ms: dict[str, int | None] = dict.fromkeys(agents)
        self._standing: dict[tuple[str, str], _ActiveAlerts] = {}
        """The active alerts by agent and worker, for those that have any."""

    def add(self, time_ms: int, value: bytes | None) -> None:
        """Takes the next record of the topic. One that cannot be read, such as a newer release's, is ignored."""
        with suppress(ValueError):
            beat = msgspec.json.decode(value or b"", type=Heartbeat)
            if beat.agent in self._heard_ms:
                self._heard_ms[beat.agent] = time_ms
            latest = self._standing | {(beat.agent, beat.worker): _ActiveAlerts(time_ms=time_ms, kinds=beat.standing)}
            self._standing = {
                key: own for key, own in latest.items() if own.kinds and time_ms - own.time_ms < SILENT_AFTER_MS
            }

    def standing(self, now_ms: int) -> list[AlertKind]:
        """Returns the kinds of alert that recent heartbeats report as active."""
        kinds = []
        for own in self._standing.values():
            if now_ms - own.time_ms < SILENT_AFTER_MS:
                kinds += own.kinds
        return kinds

    def heard_within(self, span_ms: int) -> list[str]:
        """Returns the agents whose last heartbeat is within `span_ms` of the latest, or all if there has been none."""
        latest_ms = max(filter(None, self._heard_ms.values()), default=0)
        return [agent for agent, at in self._heard_ms.items() if latest_ms - (at or 0) <= span_ms]

    def silence(self, now_ms: int) -> str | None:
        """Says which agents have not been heard of lately, if any."""
        silent = {agent: at for agent, at in self._heard_ms.items() if at is None or now_ms - at >= SILENT_AFTER_MS}
        if not silent:
            return None
        last_ms = max(filter(None, silent.values()), default=None)
        since = f" since {rfc3339(last_ms // 1000 * 1000)}" if last_ms else ""
        if len(silent) == len(self._heard_ms):
            return f"No worker has reported{since}. Start `longplay worker`, or read its log."
        return (
            f"No worker has reported for {', '.join(silent)}{since}. Start `longplay worker {' '.join(silent)}`, or"
            " read its log."
        )
