"""Detects a stalled feed of stream ends, as opposed to listeners who play nothing.

A watermark cannot: either way the impressions close at 0. But at the usual rate, a run of zeros in which
100 streams were due has a probability of e⁻¹⁰⁰, and even at a quarter of that rate one of e⁻²⁵.
"""

import numpy as np
from msgspec import Struct

from longplay.kernels.compiling import kernel
from longplay.schemas.alerts import STREAM_ENDS_STALLED
from longplay.schemas.columns import Array, Ints
from longplay.schemas.packed import Outcomes
from longplay.schemas.times import rfc3339
from longplay.stages.processor import Output

_DUE = 100
_FEWEST_STREAMS = 30
_STREAMS_REMEMBERED = 1000
_SHORTEST_MS = 60_000
"""One crawler can be shown a thousand items in a second."""


class StallDetector(Struct):
    streams: int = 0
    gap: float = 0.0
    """The recent number of impressions to a stream."""
    zeros: int = 0
    """The impressions since the last stream, without those that were skipped."""
    last_stream_ms: int = 0
    unconvinced: int = 0
    """How many more streams must come before the alert is over. A feed that only trickles raises no second one."""

    @property
    def standing(self) -> bool:
        return self.unconvinced > 0

    def observe(self, outcomes: Outcomes, window_ms: int, output: Output) -> Array:
        """Returns which of the outcomes to keep from learners and estimates."""
        time_ms = outcomes.impressions.time_ms
        heard = (outcomes.listen_s > 0) | outcomes.signals.astype(bool)  # a signal, too, shows that the feed works
        state = self.streams, self.gap, self.zeros, self.last_stream_ms, self.unconvinced
        skipped = np.zeros(len(heard), bool)
        onsets = np.empty((len(heard), 3), np.int64)
        count, state = _scan(heard, time_ms, min(_SHORTEST_MS, window_ms // 4), state, skipped, onsets)
        self.streams, self.gap, self.zeros, self.last_stream_ms, self.unconvinced = state
        for row, zeros, since_ms in onsets[:count].tolist():
            closed_ms = int(time_ms[row]) + window_ms
            message = (
                f"None of the {zeros + 1:,} impressions shown since {rfc3339(since_ms)} was played, where over {_DUE}"
                " streams were due. The feed of stream ends has probably stalled: check what sends them. Until streams"
                " return, rewards of 0 still go out, but no policy learns and no estimate moves."
            )
            output.alerts.append(STREAM_ENDS_STALLED.alert(closed_ms, message))
        return skipped


_State = tuple[int, float, int, int, int]


@kernel
def _scan(
    heard: Array, time_ms: Ints, shortest_ms: int, state: _State, skipped: Array, onsets: Ints
) -> tuple[int, _State]:
    """Returns the number of onsets, and the new state."""
    streams, gap, zeros, last_ms, unconvinced = state
    count = 0
    for n in range(len(heard)):
        if heard[n]:
            streams = min(streams + 1, _STREAMS_REMEMBERED)
            gap += (zeros + 1 - gap) / streams
            zeros = 0
            last_ms = time_ms[n]
            unconvinced = max(unconvinced - 1, 0)
        elif streams >= _FEWEST_STREAMS and zeros >= _DUE * gap and time_ms[n] - last_ms >= shortest_ms:
            if not unconvinced:
                onsets[count, 0] = n
                onsets[count, 1] = zeros
                onsets[count, 2] = last_ms
                count += 1
            skipped[n] = True
            unconvinced = _DUE
        else:
            zeros += 1
    return count, (streams, gap, zeros, last_ms, unconvinced)
