"""Which agents are at work just now. Each says so every few seconds, whether or not any event comes."""

from collections.abc import Sequence
from contextlib import suppress

import msgspec

from longplay.schemas.alerts import AlertKind
from longplay.schemas.monitor import Heartbeat
from longplay.schemas.times import rfc3339

BEAT_EVERY_S = 5
SILENT_AFTER_MS = 20_000
RECENT_BEATS = 5000
"""How far back a reader starts."""


class Heartbeats:
    """One thread calls `add`, and any may read."""

    def __init__(self, agents: Sequence[str]) -> None:
        self._heard_ms: dict[str, int | None] = dict.fromkeys(agents)
        self._standing: dict[tuple[str, str], tuple[int, list[AlertKind]]] = {}
        """By agent and worker, for those with an active alert."""

    def add(self, time_ms: int, value: bytes | None) -> None:
        """Records come oldest first. What cannot be read, such as a newer release's, is ignored."""
        with suppress(ValueError):
            beat = msgspec.json.decode(value or b"", type=Heartbeat)
            if beat.agent in self._heard_ms:
                self._heard_ms[beat.agent] = time_ms
            latest = self._standing | {(beat.agent, beat.worker): (time_ms, beat.standing)}
            self._standing = {key: own for key, own in latest.items() if own[1] and time_ms - own[0] < SILENT_AFTER_MS}

    def standing(self, now_ms: int) -> list[AlertKind]:
        current = (kinds for time_ms, kinds in self._standing.values() if now_ms - time_ms < SILENT_AFTER_MS)
        return [kind for kinds in current for kind in kinds]

    def heard_within(self, span_ms: int) -> list[str]:
        """The agents whose last beat is at most so much older than the last of all. With no beat at all, every one."""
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
