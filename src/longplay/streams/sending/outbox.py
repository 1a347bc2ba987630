"""The records that a process has yet to get into one topic."""

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Sequence

from msgspec import Struct

from longplay.schemas.errors import LongplayError
from longplay.schemas.records import CATALOGUE_FORMS, FORM_HEADER, Form

Headers = list[tuple[str, bytes]]


class OutgoingRecord(Struct, gc=False):
    key: bytes | None
    value: bytes | None
    headers: Headers = []


class WaitingRecord(OutgoingRecord):
    value: bytes
    added_s: float = 0.0


def form_headers(form: Form | None) -> Headers:
    return [(FORM_HEADER, form.value)] if form else []


class Outbox:
    """An outbox holds records until Kafka has acknowledged them, up to `limit` bytes. Any thread may add to it.

    A record that has waited for `give_up_after_s` is dropped, and counts as refused.
    """

    def __init__(self, limit: float, form: Form | None = None, give_up_after_s: float = math.inf) -> None:
        self.limit = limit
        self.headers = form_headers(form)
        self.is_keyed = form in CATALOGUE_FORMS
        """Whether each record must go to the partition of its key, as in a compacted topic."""
        self.give_up_after_s = give_up_after_s
        self.size = 0
        self.waiting: deque[WaitingRecord] = deque()
        self.overflowed = 0
        """How many records did not fit the outbox."""
        self.refused = 0
        """How many records the topic did not take, or was known not to."""
        self.refusal = ""
        """The cause and the cure of the latest of those."""
        self.problem: LongplayError | None = None
        """Why the records cannot be sent just now."""
        self.topic_checked = threading.Event()
        """This event is set once Kafka has been asked how large a record may be."""
        self.longest_value: float = math.inf
        self._too_long = ""
        self._removed = 0
        self._lock = threading.Lock()
        self._removal = threading.Condition(self._lock)

    def add(self, values: Sequence[bytes], key: bytes | None = None) -> bool:
        """Adds all the values, or none if the outbox is too full or one is known to be too large for the topic."""
        size = sum(map(len, values))
        now_s = time.monotonic()
        with self._lock:
            if size > self.longest_value and max(map(len, values)) > self.longest_value:
                self.refused += len(values)
                self.refusal = self._too_long
                return False
            if self.size + size > self.limit:
                self.overflowed += len(values)
                return False
            self.size += size
            for value in values:
                self.waiting.append(WaitingRecord(key, value, self.headers, now_s))
        return True

    def wait_until_sent(self) -> None:
        """Waits until each record that is here now has been acknowledged or dropped."""
        with self._lock:
            added = self._removed + len(self.waiting)
            self._removal.wait_for(lambda: self._removed >= added)

    def refuse_over(self, length: float, refusal: str) -> None:
        with self._lock:
            self.longest_value = length
            self._too_long = refusal

    def oldest(self, count: int) -> list[WaitingRecord]:
        with self._lock:
            return list(itertools.islice(self.waiting, count))

    def acknowledge(self, count: int) -> None:
        with self._lock:
            self._remove(count)

    def drop_oldest(self, count: int, refusal: str) -> None:
        with self._lock:
            self.refused += count
            self.refusal = refusal
            self._remove(count)

    def count_waiting_for(self, seconds: float) -> int:
        """Returns how many records have waited that long or longer."""
        cutoff_s = time.monotonic() - seconds
        with self._lock:
            return sum(1 for _ in itertools.takewhile(lambda record: record.added_s <= cutoff_s, self.waiting))

    def _remove(self, count: int) -> None:
        self.size -= sum(len(self.waiting.popleft().value) for _ in range(count))
        self._removed += count
        self._removal.notify_all()
