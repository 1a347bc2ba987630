"""The client for programs that produce playback events. It loads no Faust, numba or river."""

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NotRequired, Self, TypedDict

from longplay.schemas.errors import InvalidEvent, LongplayError
from longplay.schemas.events import as_json
from longplay.schemas.records import Form
from longplay.streams.connecting.connection import GIVE_UP_AFTER_S, TopicGone, require_topics
from longplay.streams.program import Lifetime, settings_for_program
from longplay.streams.sending.outbox import Outbox
from longplay.validation.events import Validator
from longplay.validation.rejected import Rejected

_BACKLOG_BYTES = 2**22

FeatureValues = Mapping[str, str | bool | float | Sequence[str] | None]


class CandidateDict(TypedDict):
    id: str | int
    features: NotRequired[FeatureValues]
    scores: NotRequired[Mapping[str, float | None]]


class Client:
    """A client checks each event as the workers will, and then sends it in the background.

    `config` is a settings file. `bootstrap_servers` and `namespace` override it, as do `LONGPLAY_` variables. An event
    that is wrong raises `InvalidEvent` at once. One that Kafka does not take raises `LongplayError` at `flush` or
    `close`. Threads may share a client. A process that forks must make its own afterwards.
    """

    def __init__(
        self, config: str | Path | None = None, *, bootstrap_servers: str | None = None, namespace: str | None = None
    ) -> None:
        from longplay.streams.sending.kafka_thread import KafkaThread  # importing this module does not load aiokafka

        self._settings = settings_for_program(config, bootstrap_servers, namespace)
        self._topics = {
            Form.IMPRESSION: self._settings.topics.public("impressions"),
            Form.STREAM_END: self._settings.topics.public("stream_ends"),
        }
        require_topics(self._settings.kafka, *dict.fromkeys(self._topics.values()))
        self._validator = Validator(self._settings.join.window, hashing=False)
        self._outboxes = {form: Outbox(math.inf, form, GIVE_UP_AFTER_S) for form in self._topics}
        self._reported = dict.fromkeys(self._topics, 0)
        """How many of each outbox's refused events `flush` has raised."""
        self._lock = threading.Lock()
        self._kafka_thread = KafkaThread(self._settings.kafka, "Events wait for up to two minutes.")
        for form, topic in self._topics.items():
            self._kafka_thread.send(topic, self._outboxes[form])
        self._lifetime = Lifetime("Client", self._close)

    def send_impression(
        self,
        *,
        id: str | int,
        user: str | int,
        item: str | int,
        time: datetime | str | int | None = None,
        propensity: float | None = None,
        position: int | None = None,
        context: FeatureValues | None = None,
        candidates: Sequence[CandidateDict | str | int] | None = None,
        policy: str | None = None,
        snapshot: str | None = None,
        decision: str | None = None,
        rollout: Mapping[str, object] | None = None,
    ) -> None:
        """Sends an impression. `time` is now by default. To send a decision's answer, pass it as `**impression`."""
        event = {
            "id": id,
            "user": user,
            "item": item,
            "time": time,
            "propensity": propensity,
            "position": position,
            "context": context,
            "candidates": candidates,
            "policy": policy,
            "snapshot": snapshot,
            "decision": decision,
            "rollout": rollout,
        }
        self._send(Form.IMPRESSION, self._validator.impression, event)

    def send_stream_end(
        self,
        *,
        id: str | int,
        impression: str | int,
        ms_played: float,
        time: datetime | str | int | None = None,
        signals: Mapping[str, float | bool | None] | None = None,
    ) -> None:
        """Sends a stream end. `ms_played` is the time played since this impression's last stream end."""
        event = {"id": id, "impression": impression, "time": time, "ms_played": ms_played, "signals": signals}
        self._send(Form.STREAM_END, self._validator.stream_end, event)

    def flush(self) -> None:
        """Waits until Kafka has every event, or has failed to take it for two minutes."""
        if any(outbox.waiting for outbox in self._outboxes.values()):
            self._lifetime.check()  # after a fork no thread would send them
        self._flush()

    def close(self) -> None:
        self._lifetime.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, form: Form, check: Callable[[bytes, int], object], event: dict[str, Any]) -> None:
        self._lifetime.check()
        now_ms = int(time.time() * 1000)
        value = as_json({"time": now_ms} | {field: each for field, each in event.items() if each is not None})
        try:
            check(value, now_ms)
        except Rejected as rejected:
            raise InvalidEvent(str(rejected), rejected.field) from None
        outbox = self._outboxes[form]
        if isinstance(outbox.problem, TopicGone):
            require_topics(self._settings.kafka, self._topics[form])
        outbox.add([value])
        self._lifetime.check()  # another thread may have closed the client meanwhile, and flushed without this event
        if outbox.size > _BACKLOG_BYTES and not outbox.problem:
            time.sleep(1e-5)  # a caller that sends without a pause can keep Python's lock from Kafka's thread

    def _flush(self) -> None:
        for outbox in self._outboxes.values():
            if outbox.waiting:
                self._kafka_thread.hurry()
                outbox.wait_until_sent()
        failed = 0
        with self._lock:
            for form, outbox in self._outboxes.items():
                if count := outbox.refused - self._reported[form]:
                    self._reported[form] += count
                    failed += count
                    cause = outbox.refusal
        if failed:
            raise LongplayError(f"{failed:,} events were not delivered. {cause} Sending them again does no harm.")

    def _close(self) -> None:
        try:
            self._flush()
        finally:
            self._kafka_thread.close()
