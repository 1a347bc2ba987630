"""The client for programs that produce playback events. It loads no Faust, numba or river."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from typing import Any, NotRequired, Self, TypedDict

from kafka.errors import KafkaError

from longplay.schemas.errors import InvalidEvent, LongplayError
from longplay.schemas.events import as_json
from longplay.schemas.records import FORM_HEADER, Form
from longplay.streams.connection import explained_send, producing_client, require_topics, wait_for_delivery
from longplay.streams.program import Lifetime, settings_for_program
from longplay.validation.events import Validator
from longplay.validation.rejected import Rejected

FeatureValues = Mapping[str, str | bool | float | Sequence[str] | None]


class CandidateDict(TypedDict):
    id: str | int
    features: NotRequired[FeatureValues]
    scores: NotRequired[Mapping[str, float | None]]


class Client:
    """Checks each event as the workers will, and then sends it in the background.

    `config` is a settings file. `bootstrap_servers` and `namespace` override it, as do `LONGPLAY_` variables. An event
    that is wrong raises `InvalidEvent` at once. One that Kafka does not take raises `LongplayError` at `flush` or
    `close`. Threads may share a client. A process that forks must make its own afterwards.
    """

    def __init__(
        self, config: str | Path | None = None, *, bootstrap_servers: str | None = None, namespace: str | None = None
    ) -> None:
        self._settings = settings = settings_for_program(config, bootstrap_servers, namespace)
        self._topics = {Form.IMPRESSION: "impressions", Form.STREAM_END: "stream_ends"}
        self._topics = {form: settings.topics.public(key) for form, key in self._topics.items()}
        require_topics(settings.kafka, *dict.fromkeys(self._topics.values()))
        self._validator = Validator(settings.join.window, hashing=False)
        self._open = ExitStack()
        self._failed = 0
        self._last_failure = Exception()
        self._sends: deque[Any] = deque()
        self._lock = threading.Lock()
        self._producer = self._open.enter_context(producing_client(settings.kafka))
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
        candidates: Sequence[CandidateDict] | None = None,
        policy: str | None = None,
        snapshot: str | None = None,
        decision: str | None = None,
        rollout: Mapping[str, object] | None = None,
    ) -> None:
        """`time` is now by default. To send the answer to a decision, pass it as `**impression`."""
        shown = {"id": id, "user": user, "item": item, "time": time, "propensity": propensity, "position": position}
        rest = {"context": context, "candidates": candidates, "policy": policy, "snapshot": snapshot}
        self._send(
            Form.IMPRESSION, self._validator.impression, shown | rest | {"decision": decision, "rollout": rollout}
        )

    def send_stream_end(
        self,
        *,
        id: str | int,
        impression: str | int,
        ms_played: float,
        time: datetime | str | int | None = None,
        signals: Mapping[str, float | bool | None] | None = None,
    ) -> None:
        """`ms_played` is the time played since this impression's last stream end."""
        event = {"id": id, "impression": impression, "time": time, "ms_played": ms_played, "signals": signals}
        self._send(Form.STREAM_END, self._validator.stream_end, event)

    def flush(self) -> None:
        """Wait until Kafka has every event, or has failed to take it for two minutes."""
        with self._lock:
            sends = list(self._sends)
        try:
            wait_for_delivery(self._producer, sends)
        except KafkaError as error:
            raise self._explained(error) from None
        with self._lock:
            self._count_finished()
            failed = self._failed
            self._failed = 0
        if failed:
            cause = self._explained(self._last_failure)
            raise LongplayError(f"{failed:,} events were not delivered. {cause} Sending them again does no harm.")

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
            send = self._producer.send(self._topics[form], value, headers=[(FORM_HEADER, form.value)])
        except Rejected as rejected:
            raise InvalidEvent(str(rejected), rejected.field) from None
        except KafkaError as error:
            raise self._explained(error) from None
        with self._lock:
            self._sends.append(send)
            self._count_finished()

    def _explained(self, error: Exception) -> LongplayError:
        return explained_send(error, self._producer, self._settings.kafka)

    def _close(self) -> None:
        with self._open:
            self.flush()

    def _count_finished(self) -> None:
        while self._sends and self._sends[0].is_done:
            if (send := self._sends.popleft()).failed():
                self._failed = self._failed + 1
                self._last_failure = send.exception
