"""The records that a deciding process has yet to get into one topic."""

import itertools
import math
import threading
from collections import deque
from collections.abc import Sequence


class Outbox:
    """Records that wait for their acknowledgement, up to `limit` bytes. Any thread may add."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.size = 0
        self.waiting: deque[tuple[bytes | None, bytes]] = deque()
        self.overflowed = 0
        """How many records did not fit the outbox."""
        self.refused = 0
        """How many records the topic did not take, or was known not to."""
        self.refusal = ""
        """The cause and the cure of the latest of those."""
        self.topic_checked = threading.Event()
        """Set once Kafka has been asked how large a record may be."""
        self.longest_value: float = math.inf
        self._too_long = ""
        self._lock = threading.Lock()

    def add(self, values: Sequence[bytes], key: bytes | None = None) -> bool:
        """Adds all the values, or none if the outbox is too full or one is known to be too large for the topic."""
        size = sum(map(len, values))
        with self._lock:
            if size > self.longest_value and max(map(len, values)) > self.longest_value:
                self.refused = self.refused + len(values)
                self.refusal = self._too_long
                return False
            if self.size + size > self.limit:
                self.overflowed += len(values)
                return False
            self.size += size
            self.waiting.extend([(key, value) for value in values])
        return True

    def refuse_over(self, length: float, refusal: str) -> None:
        with self._lock:
            self.longest_value = length
            self._too_long = refusal

    def oldest(self, count: int) -> list[tuple[bytes | None, bytes]]:
        with self._lock:
            return list(itertools.islice(self.waiting, count))

    def acknowledge(self, count: int) -> None:
        with self._lock:
            self.size -= sum(len(self.waiting.popleft()[1]) for _ in range(count))

    def drop_oldest(self, refusal: str) -> None:
        with self._lock:
            self.refused = self.refused + 1
            self.refusal = refusal
            self.size -= len(self.waiting.popleft()[1])
