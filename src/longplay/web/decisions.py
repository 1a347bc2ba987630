"""`POST /v1/decide`, and what the server measures of it."""

import asyncio
import time

import msgspec
from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from longplay.agents.decider import Decisions, now_ms
from longplay.schemas.events import MAX_REQUEST_BYTES
from longplay.stages.decide import Decision
from longplay.stages.rejected import Rejected

_BUCKETS_S = 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1


def refusal(status: int, message: str, field: str | None = None) -> web.Response:
    body = msgspec.json.encode({"field": field, "message": message})
    return web.Response(status=status, body=body, content_type="application/json")


class DecisionRoute:
    """Requests that arrive in one turn of the event loop are scored as one batch."""

    def __init__(self, decisions: Decisions) -> None:
        self._decisions = decisions
        self._waiting: list[tuple[Decision, asyncio.Future[None]]] = []
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._duration = Histogram(
            "longplay_decision_duration_seconds", "From a request to its answer.", buckets=_BUCKETS_S, registry=registry
        )
        self._refused = Counter("longplay_refused_requests", "Requests that were wrong.", registry=registry)
        self._unlogged = Counter(
            "longplay_unlogged_impressions", "Served while the buffer was full, and so lost.", registry=registry
        )
        for name, meaning, read in (
            ("buffered_bytes", "Of impressions that wait for Kafka.", lambda: decisions.outbox.size),
            ("broker_up", "Whether Kafka answers.", lambda: not decisions.link.problems),
            ("snapshot_age_seconds", "Since the cut of the snapshot being served.", self._snapshot_age_s),
            ("snapshot_stale", "Whether a snapshot came late, or is overdue.", lambda: decisions.stale),
        ):
            Gauge(f"longplay_{name}", meaning, registry=registry).set_function(read)

    async def decide(self, request: web.Request) -> web.Response:
        started_s = time.perf_counter()
        try:
            decision = self._decisions.read(await request.read())
        except web.HTTPRequestEntityTooLarge:
            self._refused.inc()
            return refusal(413, f"The request has over {MAX_REQUEST_BYTES} bytes. Send fewer candidates or features.")
        except Rejected as rejected:
            self._refused.inc()
            return refusal(413 if rejected.cause == "too_large" else 400, str(rejected), rejected.field)
        loop, wanted_log = asyncio.get_running_loop(), decision.request.log
        if not self._waiting:
            loop.call_soon(self._answer)
        self._waiting.append((decision, answered := loop.create_future()))
        await answered
        if wanted_log and not decision.request.log:
            self._unlogged.inc(len(decision.served))
        logged = b"true" if decision.request.log else b"false"
        body = b'{"impressions":[%b],"logged":%b}' % (b",".join(decision.impressions), logged)
        self._duration.observe(time.perf_counter() - started_s)
        return web.Response(body=body, content_type="application/json")

    def not_ready(self) -> str | None:
        """Once it has its snapshots, a server stays ready when Kafka goes down: it can still decide."""
        if self._decisions.caught_up.is_set():
            return None
        return next(iter(self._decisions.link.problems.copy().values()), "reading the snapshots")

    def _answer(self) -> None:
        waiting, self._waiting, failure = self._waiting, [], None
        try:
            self._decisions.answer([decision for decision, _ in waiting])
        except Exception as error:
            failure = error
        for _, answered in waiting:
            if not answered.cancelled():
                answered.set_exception(failure) if failure else answered.set_result(None)

    def _snapshot_age_s(self) -> float:
        snapshot = self._decisions.serving.at(now_ms())
        return (now_ms() - snapshot.cut_ms) / 1000 if snapshot.number else float("nan")
