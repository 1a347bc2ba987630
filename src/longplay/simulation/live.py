"""Simulated traffic in real time, to Kafka. A running `longplay serve` may make its decisions."""

import asyncio
import heapq
import secrets
import time
from collections.abc import Callable
from typing import NamedTuple

import aiohttp
import msgspec
import numpy as np

from longplay.bandit.exploration import Rule
from longplay.bandit.snapshot import Snapshot
from longplay.config.plan import Plan
from longplay.schemas.errors import LongplayError
from longplay.schemas.records import Form
from longplay.schemas.rollout import Assignment, share_text
from longplay.serving.decide import Decision, decide
from longplay.simulation.traffic import PendingEnd, Traffic
from longplay.streams.namespace.topic_checks import inspect_topics, raise_errors
from longplay.streams.namespace.topics import Topics
from longplay.streams.sending.outbox import OutgoingRecord, form_headers
from longplay.streams.sending.producer import Producer, command_producer
from longplay.validation.requests import validate_request

_TICK_S = 0.05
_MAX_VISITS_PER_TICK = 2000


class Pace(NamedTuple):
    """The speed and the length of a live simulation."""

    rate: float
    """The number of impressions a second."""
    impressions: int | None
    """The number of impressions after which it stops, or None if it never does."""
    life_s: float
    """The time that the world takes to grow old."""


class _ShownItem(msgspec.Struct):
    id: str
    item: str
    policy: str
    rollout: Assignment | None = None


class _ServerReply(msgspec.Struct):
    impressions: list[_ShownItem]


def simulate_live(
    plan: Plan,
    traffic: Traffic,
    pace: Pace,
    server: str | None,
    progress: Callable[[int], None],
    say: Callable[[str], None],
) -> int:
    """Runs the simulation, and returns how many impressions were shown.

    Plays that are still going on at the end are reported at once.
    """
    topics = Topics(plan)
    raise_errors(inspect_topics(topics))
    traffic.prefix = secrets.token_hex(4)  # a second run must not be a duplicate of the first

    async def run() -> int:
        async with command_producer(plan.settings.kafka) as producer:
            return await _LiveTraffic(plan, topics, traffic, producer, server, say).run(pace, progress)

    return asyncio.run(run())


class _LiveTraffic:
    """One run of a live simulation. In each tick it serves the visits that are due, and ends the plays that are."""

    def __init__(
        self,
        plan: Plan,
        topics: Topics,
        traffic: Traffic,
        producer: Producer,
        server: str | None,
        say: Callable[[str], None],
    ) -> None:
        self._topics = topics
        self._traffic = traffic
        self._producer = producer
        self._server = server
        self._token = plan.settings.serve.token
        self._playing: list[PendingEnd] = []
        self._unsent: dict[str, list[OutgoingRecord]] = {topic: [] for topic in topics.inputs}
        self._flushes = 0
        self._say = say
        self._rollout_step: tuple[str, int] | None = None
        """The id and the step of the rollout that the server's answers last showed."""

    async def run(self, pace: Pace, progress: Callable[[int], None]) -> int:
        started_s = time.monotonic()
        done = 0
        headers = {"Authorization": f"Bearer {self._token}"} if self._token else {}
        async with aiohttp.ClientSession(headers=headers, connector=aiohttp.TCPConnector(limit=16)) as session:
            while done != pace.impressions:
                await asyncio.sleep(_TICK_S)
                passed_s = time.monotonic() - started_s
                now_ms = int(time.time() * 1000)
                due = min(int(passed_s * pace.rate), done + _MAX_VISITS_PER_TICK)
                if pace.impressions:
                    due = min(due, pace.impressions)
                if due > done:
                    await self._visit(session, due - done, now_ms, passed_s / pace.life_s)
                while self._playing and self._playing[0].time_ms <= now_ms:
                    self._send(Form.STREAM_END, heapq.heappop(self._playing).value)
                await self._flush()
                done = due
                progress(done)
        for end in self._playing:
            early = msgspec.json.decode(end.value) | {"time": int(time.time() * 1000)}
            self._send(Form.STREAM_END, msgspec.json.encode(early))
        await self._flush()
        return done

    async def _visit(self, session: aiohttp.ClientSession, count: int, now_ms: int, age: float) -> None:
        visits = self._traffic.visits(np.full(count, now_ms), np.full(count, age))
        requests = self._traffic.requests(visits)
        if self._server:
            shown = await asyncio.gather(*(self._ask(session, request) for request in requests))
            self._follow_rollout(shown[-1])
        else:
            shown = self._decide_uniformly(requests, now_ms)
        for end in self._traffic.stream_ends(visits, [each.id for each in shown], [each.item for each in shown]):
            heapq.heappush(self._playing, end)

    def _decide_uniformly(self, requests: list[bytes], now_ms: int) -> list[_ShownItem]:
        """Makes the decisions in place of a server, and sends their impressions."""
        decisions = [Decision(validate_request(request), now_ms) for request in requests]
        decide(decisions, Snapshot("uniform", Rule()), b"")
        impressions = [decision.impressions[0] for decision in decisions]
        for impression in impressions:
            self._send(Form.IMPRESSION, impression)
        return [msgspec.json.decode(impression, type=_ShownItem) for impression in impressions]

    def _follow_rollout(self, shown: _ShownItem) -> None:
        """Tells the user when an answer shows that a rollout has started, taken a step or ended."""
        rollout = shown.rollout
        step = (rollout.id, rollout.step) if rollout else None
        if step == self._rollout_step:
            return
        self._rollout_step = step
        if rollout:
            self._say(
                f"{rollout.policy} now gets {share_text(rollout.share)} of users, and {rollout.control} the rest."
            )
        else:
            self._say(f"The rollout is over, and every user gets {shown.policy}. `longplay status` has its results.")

    async def _ask(self, session: aiohttp.ClientSession, request: bytes) -> _ShownItem:
        url = f"{self._server}".rstrip("/") + "/v1/decide"
        try:
            async with session.post(url, data=request, raise_for_status=True, allow_redirects=False) as response:
                return msgspec.json.decode(await response.read(), type=_ServerReply).impressions[0]
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            cause = f"status {error.status}" if isinstance(error, aiohttp.ClientResponseError) else type(error).__name__
            raise LongplayError(
                f"The server gave no decision ({cause}). Check --server and [serve] token, and that it is running."
            ) from None

    def _send(self, form: Form, value: bytes) -> None:
        inputs = self._topics.inputs
        topic = inputs[-1] if form is Form.STREAM_END else inputs[0]
        self._unsent[topic].append(OutgoingRecord(key=None, value=value, headers=form_headers(form)))

    async def _flush(self) -> None:
        """Writes what `_send` has collected. Each topic's partitions that have a leader take turns."""
        self._flushes += 1
        for topic, records in self._unsent.items():
            partitions = await self._producer.available_partitions(topic)
            await self._producer.append(topic, partitions[self._flushes % len(partitions)], records)
            records.clear()
