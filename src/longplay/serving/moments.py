"""Look-ups of the moments, from the clusters that the agent `reward` publishes."""

import threading

from longplay.groups.lookup import FrozenMoments
from longplay.schemas.errors import LongplayError
from longplay.schemas.moments import MomentsAnswer
from longplay.serving.live_state import LiveState
from longplay.streams.sending.kafka_thread import KafkaThread


class LiveMoments:
    """The latest clusters and moments that `reward` has published. Any thread may look up."""

    def __init__(self, topic: str, kafka_thread: KafkaThread) -> None:
        self._kafka_thread = kafka_thread
        self._live: LiveState[FrozenMoments] = LiveState(topic, FrozenMoments, "moments", lambda moments: moments)
        self._following = False
        self._lock = threading.Lock()

    def follow(self, wait_s: float) -> None:
        """Starts to read, and waits until that has caught up or failed. Only the first call does anything."""
        with self._lock:
            if not self._following:
                self._following = True
                self._live.follow(self._kafka_thread, needed=False)
                for _ in range(int(wait_s * 20)):
                    if self._live.caught_up.wait(0.05) or self._live.topic in self._kafka_thread.other_problems:
                        break

    def look_up(self, user: str, item: str) -> MomentsAnswer:
        """Returns the moments of a user and an item, even while Kafka is down.

        It raises `LongplayError` until the first moments have been read.
        """
        live = self._live
        moments = live.latest.state
        if moments is None:
            waits_for = "Start `longplay worker`." if live.caught_up.is_set() else "They are still being read."
            cause = live.damage or self._kafka_thread.other_problems.get(live.topic) or waits_for
            raise LongplayError(f"There are no moments yet. {cause}")
        return moments.look_up(user, item)
