"""The client for programs that produce playback events. It loads no Faust, numba or river."""

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NotRequired, Self, TypedDict, TypeVar

from longplay.schemas.errors import InvalidEvent, LongplayError
from longplay.schemas.events import as_json
from longplay.schemas.records import Form
from longplay.streams.connecting.connection import GIVE_UP_AFTER_S, TopicGone, require_topics
from longplay.streams.program import Lifetime, settings_for_program
from longplay.streams.sending.outbox import Outbox
from longplay.validation.events import CheckedChange, Validator
from longplay.validation.rejected import Rejected

T = TypeVar("T")

_BACKLOG_BYTES = 2**22
_EVENT_FORMS = Form.IMPRESSION, Form.STREAM_END
_TOPIC_KEYS = {Form.IMPRESSION: "impressions", Form.STREAM_END: "stream_ends", Form.ITEM: "items", Form.USER: "users"}

FeatureValues = Mapping[str, str | bool | float | Sequence[str] | Sequence[float] | None]


class CandidateDict(TypedDict):
    id: str | int
    features: NotRequired[FeatureValues]
    scores: NotRequired[Mapping[str, float | None]]


class ShelfRequestDict(TypedDict):
    name: str
    slots: int
    candidates: Sequence[CandidateDict | str | int]
    pin: NotRequired[Mapping[str, int] | Mapping[int, int]]
    max_per: NotRequired[Mapping[str, int]]


class ShelfDict(TypedDict):
    name: str
    items: Sequence[str | int]
    propensities: NotRequired[Sequence[float]]
    candidates: NotRequired[Sequence[CandidateDict | str | int]]
    impressions: NotRequired[Sequence[str | int]]
    slots: NotRequired[int]
    pin: NotRequired[Mapping[str, int] | Mapping[int, int]]
    max_per: NotRequired[Mapping[str, int]]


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
        self._topics = {form: self._settings.topics.public(key) for form, key in _TOPIC_KEYS.items()}
        self._open = set(_EVENT_FORMS)
        """The forms whose outboxes are being sent. A program that writes no catalogue needs no right to its topics."""
        require_topics(self._settings.kafka, *dict.fromkeys(self._topics[form] for form in _EVENT_FORMS))
        self._validator = Validator(self._settings.join.window, hashing=False)
        self._outboxes = {form: Outbox(math.inf, form, GIVE_UP_AFTER_S) for form in self._topics}
        self._reported = dict.fromkeys(self._topics, 0)
        """How many of each outbox's refused events `flush` has raised."""
        self._lock = threading.Lock()
        self._kafka_thread = KafkaThread(self._settings.kafka, "Events wait for up to two minutes.")
        for form in _EVENT_FORMS:
            self._kafka_thread.send(self._topics[form], self._outboxes[form])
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
        mixture: Sequence[Mapping[str, object]] | None = None,
        behind: bool | None = None,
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
            "mixture": mixture,
            "behind": behind,
        }
        self._send(Form.IMPRESSION, self._validator.impression, event)

    def send_page(
        self,
        *,
        id: str | int,
        user: str | int,
        shelves: Sequence[ShelfDict],
        time: datetime | str | int | None = None,
        context: FeatureValues | None = None,
        policy: str | None = None,
        snapshot: str | None = None,
        rollout: Mapping[str, object] | None = None,
        mixture: Sequence[Mapping[str, object]] | None = None,
        behind: bool | None = None,
    ) -> None:
        """Sends a page that was shown. To send one that was decided with `log=False`, pass `**answer["record"]`."""
        event = {
            "id": id,
            "user": user,
            "time": time,
            "context": context,
            "shelves": shelves,
            "policy": policy,
            "snapshot": snapshot,
            "rollout": rollout,
            "mixture": mixture,
            "behind": behind,
        }
        self._send(Form.IMPRESSION, self._validator.page, event)

    def send_unseen(self, *, unseen: Sequence[str | int], time: datetime | str | int | None = None) -> None:
        """Says that these impressions were never scrolled to. They then earn 0, and train nothing."""
        self._send(Form.STREAM_END, self._validator.unseen, {"time": time, "unseen": unseen})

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

    def send_item(
        self, *, item: str | int, features: FeatureValues | None, time: datetime | str | int | None = None
    ) -> None:
        """Gives an item these features, in place of all that it had. With `features=None` it is removed."""
        self._send_change(Form.ITEM, self._validator.item, {"time": time, "item": item, "features": features})

    def send_user(
        self, *, user: str | int, features: FeatureValues | None, time: datetime | str | int | None = None
    ) -> None:
        """Gives a user these features, in place of all that the user had. With `features=None` the user is removed."""
        self._send_change(Form.USER, self._validator.user, {"time": time, "user": user, "features": features})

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
        value, _ = self._checked(check, event)
        self._add(form, value)

    def _send_change(self, form: Form, check: Callable[[bytes, int], CheckedChange], record: dict[str, Any]) -> None:
        value, change = self._checked(check, record)
        with self._lock:
            if form not in self._open:
                require_topics(self._settings.kafka, self._topics[form])
                self._kafka_thread.send(self._topics[form], self._outboxes[form])
                self._open.add(form)
        self._add(form, value, key=change.id.encode())

    def _checked(self, check: Callable[[bytes, int], T], event: dict[str, Any]) -> tuple[bytes, T]:
        """Returns the event as JSON, and what `check` makes of that. A field that is None is left out."""
        self._lifetime.check()
        now_ms = int(time.time() * 1000)
        given = {field: each for field, each in event.items() if each is not None or field == "features"}
        value = as_json({"time": now_ms} | given)
        try:
            return value, check(value, now_ms)
        except Rejected as rejected:
            raise InvalidEvent(str(rejected), rejected.field) from None

    def _add(self, form: Form, value: bytes, key: bytes | None = None) -> None:
        outbox = self._outboxes[form]
        if isinstance(outbox.problem, TopicGone):
            require_topics(self._settings.kafka, self._topics[form])
        outbox.add([value], key)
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
