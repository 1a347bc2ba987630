"""`POST /v1/page` and `POST /v1/decide`, and what the server measures of them."""

import asyncio
import gzip
import io
import logging
import time
import zlib
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from longplay.schemas.events import MAX_REQUEST_BYTES
from longplay.serving.decide import Decision
from longplay.serving.decision_service import DecisionService, now_ms
from longplay.serving.http.log_limit import OncePerMinute
from longplay.serving.http.server import read_body, streamed
from longplay.serving.rollout_metrics import RolloutMetrics
from longplay.validation.page_requests import CheckedPageRequest
from longplay.validation.rejected import Rejected, quoted

T = TypeVar("T")
_Respond = Callable[[web.Request, bytes], Awaitable[web.Response]]

log = logging.getLogger(__name__)
log.addFilter(OncePerMinute())

_SMALL_BODY_BYTES = 32 * 1024
_SMALL_ANSWER_BYTES = 256 * 1024
_SMALL_SCORED = 2000
_SMALL_CARDS = 200
"""A request within these limits is decided on the event loop, which it holds for some milliseconds at most."""
_LONG_ANSWER_BYTES = 2**20
_LONG_SCORED = 10_000
"""A slate over either of these two limits runs on its own thread, where it delays only other long slates."""
_LARGE_IN_PROGRESS_BYTES = 32 * 2**20
_SLATES_IN_PROGRESS = 4
_READING_S = 1.0
"""A long slate is in progress until its answer has been read, or has had this long to be."""
_BACKLOG_BYTES = 32 * 2**20
_BACKLOG_WAIT_S = 2.0
_CANDIDATE_BYTES = 100
"""The size of the Python objects that a slate holds for each of its candidates."""
_JSON = {"Content-Type": "application/json"}
_ANSWER_START = b'{"impressions":['
_ANSWER_ENDS = {True: b'],"logged":true}', False: b'],"logged":false}'}
_BUCKETS_S = 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1


def refusal(status: int, message: str, field: str | None = None) -> web.Response:
    """Makes an error response, whose JSON body names the field at fault."""
    body = msgspec.json.encode({"field": field, "message": message})
    return web.Response(status=status, body=body, content_type="application/json")


class _Busy(Exception):
    """Too many large requests are in progress."""


class _DecisionCounts(Collector):
    """Reads the service's own counts at each scrape. Some impressions are lost after their answer has gone."""

    def __init__(self, decisions: DecisionService) -> None:
        self._decisions = decisions

    def collect(self) -> Iterator[CounterMetricFamily]:
        meaning = "Served, and lost to a full buffer or refused by their topic."
        yield CounterMetricFamily("longplay_unlogged_impressions", meaning, self._decisions.unlogged)
        meaning = "Made from a catalogue and history that were not complete."
        yield CounterMetricFamily("longplay_behind_decisions", meaning, self._decisions.features.behind_decisions)


class DecisionRoute:
    """Answers requests for decisions.

    Small requests that arrive in one turn of the event loop are scored as one batch. Large ones take turns on another
    thread, and long slates on a third, so that neither holds up the loop.
    """

    def __init__(self, decisions: DecisionService) -> None:
        self._decisions = decisions
        self._waiting: list[tuple[Decision, asyncio.Future[None]]] = []
        self._large_thread = ThreadPoolExecutor(1, "longplay-large")
        self._slate_thread = ThreadPoolExecutor(1, "longplay-slates")
        self._large_bytes = 0
        self._slates = asyncio.Semaphore(_SLATES_IN_PROGRESS)
        registry = CollectorRegistry()
        self.registry = registry
        ProcessCollector(registry=registry)
        self._duration = Histogram(
            "longplay_decision_duration_seconds", "From a request to its answer.", buckets=_BUCKETS_S, registry=registry
        )
        self._refused = Counter("longplay_refused_requests", "Wrong, or one too many.", registry=registry)
        registry.register(_DecisionCounts(decisions))
        registry.register(RolloutMetrics(decisions.serving))

        def gauge(name: str, meaning: str, read: Callable[[], float]) -> None:
            Gauge(f"longplay_{name}", meaning, registry=registry).set_function(read)

        gauge("buffered_bytes", "Of impressions that wait for Kafka.", lambda: decisions.outbox.size)
        gauge("broker_up", "Whether Kafka answers.", lambda: not decisions.kafka_thread.problems)
        gauge("snapshot_age_seconds", "Since the cut of the snapshot being served.", self._snapshot_age_s)
        gauge("policies_not_served", "That should be served, and cannot.", lambda: len(decisions.serving.problems))
        gauge("snapshot_stale", "Whether a snapshot came late, or is overdue.", lambda: decisions.stale)
        gauge("features_behind", "Whether decisions are being stamped as behind.", lambda: decisions.features_behind)

    async def decide(self, request: web.Request) -> web.Response:
        return await self._measured(request, self._respond)

    async def page(self, request: web.Request) -> web.Response:
        return await self._measured(request, self._respond_with_page)

    async def _measured(self, request: web.Request, respond: _Respond) -> web.Response:
        started_s = time.perf_counter()
        try:
            response = await respond(request, await self._body(request))
        except Rejected as rejected:
            self._refused.inc()
            return refusal(413 if rejected.cause == "too_large" else 400, str(rejected), rejected.field)
        except _Busy:
            self._refused.inc()
            log.warning("Too many large requests are in progress, so some get status 503. Run more servers.")
            response = refusal(503, "Too many large requests are in progress. Try again, or send fewer at a time.")
            response.headers["Retry-After"] = "1"
            return response
        except Exception as error:
            if request.transport is None and isinstance(error, ConnectionError):
                return refusal(400, "The connection was closed.")
            log.exception("A request could not be decided, and got status 500.")
            return refusal(500, "The request could not be decided. The server's log says why.")
        self._duration.observe(time.perf_counter() - started_s)
        return response

    def close(self) -> None:
        """Stops the threads. Once this returns, no more impressions are logged."""
        for thread in self._large_thread, self._slate_thread:
            thread.shutdown(cancel_futures=True)

    def not_ready(self) -> str | None:
        """Returns why the server is not ready. Once it has read its topics, it can decide while Kafka is down."""
        decisions = self._decisions
        live = decisions.features.live
        if not (decisions.caught_up.is_set() and live.caught_up.is_set()):
            unread = "the catalogue and history" if decisions.caught_up.is_set() else "the snapshots"
            return next(iter(decisions.kafka_thread.problems.copy().values()), f"reading {unread}")
        if live.latest.state is None and live.damage:
            return live.damage
        if decisions.serving.is_at_random_by_fault:
            return "choosing at random, since no snapshot can be loaded"
        return None

    async def _body(self, request: web.Request) -> bytes:
        body = await _received(request)
        encoding = request.headers.get("Content-Encoding")
        if not encoding:
            return body
        if len(body) <= _SMALL_BODY_BYTES:
            return _decompressed(body, encoding)
        with self._admitted(len(body)):
            return await _on(self._large_thread, request, lambda: _decompressed(body, encoding))

    async def _respond_with_page(self, request: web.Request, body: bytes) -> web.Response:
        decisions = self._decisions
        page = decisions.read_page(body) if len(body) <= _SMALL_BODY_BYTES else None

        def answer() -> bytes:
            return msgspec.json.encode(decisions.answer_page(page or decisions.read_page(body)))

        if page and _is_small(page):
            return web.Response(body=answer(), content_type="application/json")
        with self._admitted(max(len(body), _SMALL_BODY_BYTES)):
            return web.Response(body=await _on(self._large_thread, request, answer), content_type="application/json")

    async def _respond(self, request: web.Request, body: bytes) -> web.Response:
        if len(body) > _SMALL_BODY_BYTES:
            with self._admitted(len(body)):
                decision = await _on(self._large_thread, request, lambda: self._decisions.read(body))
                return await self._respond_to_large(request, decision, len(body))
        decision = self._decisions.read(body)
        if _exceeds(decision, len(body), _SMALL_ANSWER_BYTES, _SMALL_SCORED):
            with self._admitted(_SMALL_BODY_BYTES):
                return await self._respond_to_large(request, decision, len(body))
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._answer_waiting)
        answered: asyncio.Future[None] = loop.create_future()
        self._waiting.append((decision, answered))
        await answered
        return _whole_answer(decision)

    @contextmanager
    def _admitted(self, size: int) -> Iterator[None]:
        """Counts a large request as in progress, or raises `_Busy` if too many bytes already are."""
        if self._large_bytes + size > _LARGE_IN_PROGRESS_BYTES:
            raise _Busy
        self._large_bytes += size
        try:
            yield
        finally:
            self._large_bytes -= size

    async def _respond_to_large(self, request: web.Request, decision: Decision, size: int) -> web.Response:
        if not _exceeds(decision, size, _LONG_ANSWER_BYTES, _LONG_SCORED):
            await _on(self._large_thread, request, lambda: self._decisions.answer([decision]))
            return _whole_answer(decision)
        await self._slates.acquire()
        with ExitStack() as on_failure:
            on_failure.callback(self._slates.release)
            length = await _on(self._slate_thread, request, lambda: self._answer_slate(decision))
            in_progress = on_failure.pop_all()
        asyncio.get_running_loop().call_later(_READING_S, in_progress.close)

        def pieces() -> Iterator[bytes]:
            yield from _answer_pieces(decision)
            in_progress.close()

        candidates = len(decision.request.candidate_set.ids)
        kept_bytes = 3 * size + candidates * (_CANDIDATE_BYTES + 8 * decision.request.slots)
        return streamed(request, pieces(), length, _JSON, kept_bytes)

    def _answer_slate(self, decision: Decision) -> int:
        """Decides a long slate, and returns the length of its answer.

        It first waits for the buffer to drain, since slates are made faster than Kafka takes them.
        """
        outbox = self._decisions.outbox
        deadline = time.monotonic() + _BACKLOG_WAIT_S
        while decision.request.log and outbox.size > min(_BACKLOG_BYTES, outbox.limit / 4):
            if self._decisions.kafka_thread.problems or time.monotonic() > deadline:
                break
            time.sleep(0.01)
        self._decisions.answer([decision])
        return sum(map(len, _answer_pieces(decision)))

    def _answer_waiting(self) -> None:
        waiting = self._waiting
        self._waiting = []
        self._answer(waiting)

    def _answer(self, waiting: list[tuple[Decision, asyncio.Future[None]]]) -> None:
        """Decides a batch. If that fails, each request is tried alone, so that only the one at fault fails."""
        failure = None
        try:
            self._decisions.answer([decision for decision, _ in waiting])
        except Exception as error:
            failure = error
        for decision, answered in waiting:
            if answered.cancelled():
                continue
            if failure is None:
                answered.set_result(None)
            elif len(waiting) == 1:
                answered.set_exception(failure)
            else:
                self._answer([(decision, answered)])

    def _snapshot_age_s(self) -> float:
        snapshot = self._decisions.serving.at(now_ms())
        return (now_ms() - snapshot.cut_ms) / 1000 if snapshot.number else float("nan")


async def _received(request: web.Request) -> bytes:
    """Returns the body as it was sent, still compressed. Raises `Rejected`."""
    try:
        body = await read_body(request, MAX_REQUEST_BYTES)
    except (web.RequestPayloadError, HttpProcessingError):
        raise Rejected(
            "invalid_json", None, "The body's chunks are malformed. Send it with a Content-Length."
        ) from None
    _check_length(len(body))
    return body


def _decompressed(body: bytes, encoding: str) -> bytes:
    """Decompresses no further than the limit, or raises `Rejected`. As in aiohttp, an unknown encoding is ignored."""
    encoding = encoding.lower()
    try:
        if encoding == "gzip":
            body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_REQUEST_BYTES + 1)
        elif encoding == "deflate":
            has_header = len(body) > 0 and body[0] & 0xF == zlib.DEFLATED  # some clients leave it out
            stream = zlib.decompressobj(zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS)
            body = stream.decompress(body, MAX_REQUEST_BYTES + 1)
        elif encoding in ("br", "zstd"):
            raise Rejected("invalid_json", None, f"Content-Encoding is {quoted(encoding)}. Use gzip, deflate or none.")
    except (OSError, EOFError, zlib.error):
        message = f"The body is not valid {encoding}. Compress it so, or leave out Content-Encoding."
        raise Rejected("invalid_json", None, message) from None
    _check_length(len(body))
    return body


def _check_length(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        message = f"The request has over {MAX_REQUEST_BYTES} bytes. Send fewer candidates or features."
        raise Rejected("too_large", None, message)


def _exceeds(decision: Decision, body_bytes: int, answer_bytes: int, scored: int) -> bool:
    """Returns whether a request is over either limit. Each slot draws from the candidates left, and repeats them."""
    slots = decision.request.slots
    return slots * body_bytes > answer_bytes or slots * len(decision.request.candidate_set.ids) > scored


def _is_small(page: CheckedPageRequest) -> bool:
    cards = sum(shelf.slots for shelf in page.shelves)
    return cards <= _SMALL_CARDS and sum(len(shelf.ids) for shelf in page.shelves) <= _SMALL_SCORED and not page.explain


async def _on(thread: ThreadPoolExecutor, request: web.Request, work: Callable[[], T]) -> T:
    """Runs `work` on a thread, unless the client has hung up by the time its turn comes."""

    def unless_closed() -> T:
        if request.transport is None:
            raise ConnectionResetError
        return work()

    return await asyncio.get_running_loop().run_in_executor(thread, unless_closed)


def _whole_answer(decision: Decision) -> web.Response:
    body = _ANSWER_START + b",".join(decision.impressions) + _ANSWER_ENDS[decision.request.log]
    return web.Response(body=body, content_type="application/json")


def _answer_pieces(decision: Decision) -> Iterator[bytes]:
    for slot, served in enumerate(decision.served):
        yield (b"," if slot else _ANSWER_START) + msgspec.json.encode(served)
    yield _ANSWER_ENDS[decision.request.log]
