"""`longplay.Decider`: decisions in the caller's own process."""

import time
from collections.abc import Iterable, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import msgspec

from longplay.config.plan import Plan
from longplay.schemas.errors import InvalidEvent
from longplay.schemas.events import as_json
from longplay.serving.decision_service import START_WITHIN_S, DecisionService
from longplay.streams.client import CandidateDict, FeatureValues, ShelfRequestDict
from longplay.streams.program import Lifetime, settings_for_program
from longplay.validation.rejected import Rejected

_BACKLOG_BYTES = 2**22


class Decider:
    """Makes decisions in this process, as `longplay serve` does, from the same snapshots and promotions.

    The arguments are those of `Client`. It waits up to 10 s for the newest snapshot, and up to 5 minutes while the
    catalogue and history keep coming. After that it never waits for Kafka. Threads may share a decider. A process that
    forks must make its own afterwards.
    """

    def __init__(
        self, config: str | Path | None = None, *, bootstrap_servers: str | None = None, namespace: str | None = None
    ) -> None:
        self._decisions = DecisionService(Plan(settings_for_program(config, bootstrap_servers, namespace)))
        self._lifetime = Lifetime("Decider", self._decisions.close)
        self._decisions.wait_for_start()
        self._decisions.wait_for_features()

    def page(
        self,
        *,
        user: str | int,
        shelves: Sequence[ShelfRequestDict],
        context: FeatureValues | None = None,
        explain: bool = False,
        log: bool = True,
        id: str | int | None = None,
    ) -> dict[str, Any]:
        """Returns the answer that `POST /v1/page` would give. A bad request raises `InvalidEvent`."""
        self._lifetime.check()
        request = {"user": user, "shelves": shelves, "context": context, "explain": explain, "log": log, "id": id}
        try:
            answer = self._decisions.answer_page(self._decisions.read_page(as_json(request)))
        except Rejected as rejected:
            raise InvalidEvent(str(rejected), rejected.field) from None
        self._let_outbox_drain()
        if answer.record is not None:
            answer.record = msgspec.json.decode(answer.record)
        found: dict[str, Any] = msgspec.to_builtins(answer)
        return found

    def decide(
        self,
        *,
        user: str | int,
        candidates: Sequence[CandidateDict | str | int],
        context: FeatureValues | None = None,
        slots: int = 1,
        log: bool = True,
        id: str | int | None = None,
    ) -> list[dict[str, Any]]:
        """Returns an impression for each slot, holding the objects that were given.

        A bad request raises `InvalidEvent`.
        """
        self._lifetime.check()
        if type(candidates) is list or isinstance(candidates, Iterable):  # validation refuses anything else
            candidates = list(candidates)
        request = {"user": user, "candidates": candidates, "context": context, "slots": slots, "log": log, "id": id}
        try:
            decision = self._decisions.read(as_json(request))
            self._decisions.answer([decision])
        except Rejected as rejected:
            raise InvalidEvent(str(rejected), rejected.field) from None
        self._let_outbox_drain()
        impressions = []
        left = candidates
        for served, place in zip(decision.served, decision.places, strict=True):
            impression = msgspec.structs.asdict(served) | {"context": context, "candidates": left}
            if impression.pop("rollout"):
                impression["rollout"] = msgspec.to_builtins(served.rollout)
            if impression.pop("mixture"):
                impression["mixture"] = [msgspec.structs.asdict(each) for each in served.mixture]
            if not served.behind:
                del impression["behind"]
            impressions.append(impression)
            left = left[:place] + left[place + 1 :]
        return impressions

    def moments(self, *, user: str | int | None = None, item: str | int | None = None) -> dict[str, Any]:
        """Returns the `groups` and `overall` that a reward of this user and item would have now, and their `time`.

        The first call waits up to 10 s for the clusters. It raises `LongplayError` while no worker has published any.
        """
        self._lifetime.check()
        self._decisions.moments.follow(START_WITHIN_S)
        answer = self._decisions.moments.look_up(_id_text(user, "user"), _id_text(item, "item"))
        found: dict[str, Any] = msgspec.to_builtins(answer)
        return found

    @property
    def unlogged(self) -> int:
        """How many impressions were dropped: Kafka was down and the buffer full, or their topic refused them."""
        return self._decisions.unlogged

    def close(self) -> None:
        """Waits up to 10 s for the buffered impressions to be logged. Any that are not count as `unlogged`."""
        self._lifetime.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _let_outbox_drain(self) -> None:
        if self._decisions.outbox.size > min(_BACKLOG_BYTES, self._decisions.outbox.limit / 4):
            time.sleep(1e-5)  # a caller that decides without a pause can keep Python's lock from the thread that sends


def _id_text(id: object, field: str) -> str:
    if isinstance(id, bool) or not isinstance(id, str | Integral | None):
        raise InvalidEvent(f"{field} is a {type(id).__name__}. It must be a string or a whole number.", field)
    return "" if id is None else str(id)
