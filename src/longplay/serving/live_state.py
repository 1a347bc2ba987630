"""The state of a checkpoint log that the agent `reward` publishes, as a deciding process follows it."""

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from longplay.schemas.errors import FormatError
from longplay.schemas.times import NEVER_MS
from longplay.state.checkpoint_follower import CheckpointFollower
from longplay.streams.sending.kafka_thread import KafkaThread

log = logging.getLogger(__name__)

State = TypeVar("State")


class LatestState(NamedTuple, Generic[State]):
    state: State | None
    """The state is None until a worker has published one."""
    complete_until_ms: int


class LiveState(Generic[State]):
    """Kafka's thread takes the records, and any thread may read `latest`, which is replaced whole.

    `name` says what the state is, in the plural, for the log. `prepare` turns each stored value into the state that
    readers get, so that none of them has that work.
    """

    def __init__(self, topic: str, kind: type[Any], name: str, prepare: Callable[[Any], State]) -> None:
        self.topic = topic
        self._name = name
        self._prepare = prepare
        self._follower = CheckpointFollower(topic, kind)
        self.latest: LatestState[State] = LatestState(state=None, complete_until_ms=NEVER_MS)
        self.damage: str | None = None
        """Why the topic's last state cannot be read."""
        self.caught_up = threading.Event()
        self.records = 0
        """How many records have been read."""

    def follow(self, kafka_thread: KafkaThread, needed: bool) -> None:
        kafka_thread.follow(self.topic, self.take, needed=needed, made_again=self._follower.start_afresh)

    def take(self, records: Sequence[Any], caught_up: bool) -> None:
        for record in records:
            self._follower.add(record.key, record.value)
        self.records += len(records)
        if caught_up:
            self._renew()
            self.caught_up.set()

    def _renew(self) -> None:
        try:
            changed = self._follower.changed()
        except FormatError as error:
            if str(error) != self.damage:
                log.error("The %s are not renewed. %s", self._name, error)
            self.damage = str(error)
            return
        if changed is not None:
            self.damage = None
        state = self.latest.state if changed is None else self._prepare(changed)
        self.latest = LatestState(state=state, complete_until_ms=self._follower.complete_until_ms)
