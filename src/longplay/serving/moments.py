"""Look-ups of the moments, from the clusters that the agent `reward` publishes."""

import logging
import threading
from collections.abc import Sequence
from typing import Any

from longplay.groups.lookup import FrozenMoments
from longplay.schemas.errors import FormatError, LongplayError
from longplay.schemas.moments import MomentsAnswer
from longplay.state.checkpoint_log import CheckpointFollower
from longplay.streams.sending.kafka_thread import KafkaThread

log = logging.getLogger(__name__)


class LiveMoments:
    """The latest clusters and moments that `reward` has published.

    Kafka's thread takes the records, and any thread may look up: what they share is replaced whole.
    """

    def __init__(self, topic: str, kafka_thread: KafkaThread) -> None:
        self._topic = topic
        self._kafka_thread = kafka_thread
        self._follower = CheckpointFollower(topic, FrozenMoments)
        self._moments: FrozenMoments | None = None
        self._damage: str | None = None
        self._following = False
        self._lock = threading.Lock()
        self._caught_up = threading.Event()

    def follow(self, wait_s: float) -> None:
        """Starts to read, and waits until that has caught up or failed. Only the first call does anything."""
        with self._lock:
            if not self._following:
                self._following = True
                self._kafka_thread.follow(self._topic, self._take, needed=False, made_again=self._start_afresh)
                for _ in range(int(wait_s * 20)):
                    if self._caught_up.wait(0.05) or self._topic in self._kafka_thread.other_problems:
                        break

    def look_up(self, user: str, item: str) -> MomentsAnswer:
        """Returns the moments of a user and an item, even while Kafka is down.

        It raises `LongplayError` until the first moments have been read.
        """
        if self._moments is None:
            waits_for = "Start `longplay worker`." if self._caught_up.is_set() else "They are still being read."
            cause = self._damage or self._kafka_thread.other_problems.get(self._topic) or waits_for
            raise LongplayError(f"There are no moments yet. {cause}")
        return self._moments.look_up(user, item)

    def _start_afresh(self) -> None:
        """Forgets a topic that was made again. The new one's epochs begin at 0, and the old would outrank them."""
        self._follower = CheckpointFollower(self._topic, FrozenMoments)

    def _take(self, records: Sequence[Any], caught_up: bool) -> None:
        for record in records:
            self._follower.add(record.key, record.value)
        if caught_up:
            try:
                self._moments = self._follower.changed() or self._moments
            except FormatError as error:
                self._damage = str(error)
                log.error("The moments are not renewed. %s", error)
            self._caught_up.set()
