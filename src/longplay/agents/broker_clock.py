"""The broker's time, which intake learns from the acknowledgement of each write."""

from longplay.agents.transport import Transport
from longplay.schemas.times import NEVER_MS


class BrokerClock:
    """It is never ahead of the broker's. Between writes it runs by this machine's clocks, for `longest_s` at most."""

    def __init__(self, transport: Transport, longest_s: float) -> None:
        self._transport = transport
        self._longest_s = longest_s
        self._stamp_ms = NEVER_MS
        self._told_ms = 0
        self._told_s = 0.0

    def set(self, stamp_ms: int) -> None:
        self._stamp_ms = stamp_ms
        self._told_ms = self._transport.now_ms()
        self._told_s = self._transport.seconds()

    def now_ms(self) -> int:
        """NEVER_MS until the first write."""
        if self._stamp_ms == NEVER_MS:
            return NEVER_MS
        passed_s = min(self._transport.seconds() - self._told_s, self._longest_s)
        passed_ms = min(self._transport.now_ms() - self._told_ms, int(1000 * passed_s))
        return self._stamp_ms + max(passed_ms, 0)
