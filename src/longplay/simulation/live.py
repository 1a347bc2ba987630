"""Simulated traffic in real time, to Kafka. A running `longplay serve` may make its decisions."""

import asyncio
import math
import secrets
import time
from collections import defaultdict
from collections.abc import Callable
from http import HTTPStatus
from typing import NamedTuple, TypeVar

import aiohttp
import msgspec
import numpy as np

from longplay.bandit.exploration import Rule
from longplay.bandit.snapshot import Snapshot
from longplay.config.plan import Plan
from longplay.schemas.errors import LongplayError
from longplay.schemas.pages import PageAnswer
from longplay.schemas.records import CATALOGUE_FORMS, Form
from longplay.schemas.rollout import Assignment, share_text
from longplay.schemas.times import LAST_MS
from longplay.serving.decide import Decision, decide
from longplay.simulation.home.traffic import HomeTraffic
from longplay.simulation.home.world import CARDS
from longplay.simulation.traffic import Events, Playing, Traffic
from longplay.streams.commands.catalogue_records import key_of
from longplay.streams.namespace.topic_checks import inspect_topics, raise_errors
from longplay.streams.namespace.topics import Topics
from longplay.streams.sending.outbox import OutgoingRecord, form_headers
from longplay.streams.sending.partitioner import partitions_of
from longplay.streams.sending.producer import Producer, command_producer
from longplay.validation.requests import validate_request

_TICK_S = 0.05
_MAX_IMPRESSIONS_PER_TICK = 2000
_RETRY_S = 0.5
_CATALOGUE_TRANSIT_S = 120
"""This is ample for a worker to pass a record of the catalogue on to the servers."""

_Answer = TypeVar("_Answer")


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


class _RefusalBody(msgspec.Struct):
    message: str


class _Refused(LongplayError):
    """The server found fault with a request."""


def simulate_live(
    plan: Plan,
    traffic: Traffic | HomeTraffic,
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
        traffic: Traffic | HomeTraffic,
        producer: Producer,
        server: str | None,
        say: Callable[[str], None],
    ) -> None:
        self._topics = topics
        self._traffic = traffic
        self._producer = producer
        self._server = server
        self._token = plan.settings.serve.token
        self._catalogue_wait_s = (plan.settings.join.grace + plan.settings.learn.delay) / 1000 + _CATALOGUE_TRANSIT_S
        self._has_waited = False
        self._playing = Playing()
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
            while not pace.impressions or done < pace.impressions:
                await asyncio.sleep(_TICK_S)
                passed_s = time.monotonic() - started_s
                now_ms = int(time.time() * 1000)
                due = min(int(passed_s * pace.rate), done + _MAX_IMPRESSIONS_PER_TICK)
                if pace.impressions:
                    due = min(due, pace.impressions)
                if due > done:
                    done += await self._show(session, due - done, now_ms, passed_s / pace.life_s)
                for form, value in self._playing.ends_before(now_ms + 1):
                    self._send(form, value)
                await self._flush()
                progress(done)
        for form, value in self._playing.ends_before(LAST_MS):
            early = msgspec.json.decode(value) | {"time": int(time.time() * 1000)}
            self._send(form, msgspec.json.encode(early))
        await self._flush()
        return done

    async def _show(self, session: aiohttp.ClientSession, impressions: int, now_ms: int, age: float) -> int:
        """Shows at least so many impressions, and returns how many. A page is shown whole."""
        if isinstance(self._traffic, HomeTraffic):
            pages = math.ceil(impressions / CARDS)
            await self._show_pages(session, self._traffic, pages, now_ms, age)
            return pages * CARDS
        visits = self._traffic.visits(np.full(impressions, now_ms), np.full(impressions, age))
        requests = self._traffic.requests(visits)
        if self._server:
            shown = await asyncio.gather(*(self._ask_for_decision(session, request) for request in requests))
            self._follow_rollout(shown[-1])
        else:
            shown = self._decide_uniformly(requests, now_ms)
        ids = [each.id for each in shown]
        self._playing.start(self._traffic.stream_ends(visits, ids, [each.item for each in shown]))
        return impressions

    async def _show_pages(
        self, session: aiohttp.ClientSession, traffic: HomeTraffic, count: int, now_ms: int, age: float
    ) -> None:
        """Sends what is new in the catalogue. Then the server fills the pages or, with none, the team's ranker."""
        await self._send_catalogue(traffic.catalogue(now_ms, age))
        offers = traffic.offers(np.full(count, now_ms), age)
        if not self._server:
            pages = traffic.by_ranker(offers)
            for form, value in traffic.events(pages, traffic.records(pages), self._playing):
                self._send(form, value)
            return
        answers = await asyncio.gather(*(self._ask_for_page(session, request) for request in traffic.requests(offers)))
        self._follow_rollout(answers[-1])
        shown_ms = int(time.time() * 1000)
        pages = traffic.show(offers, traffic.places(offers, answers))
        for row in range(count):
            self._playing.start(traffic.reports(pages, row, shown_ms))

    async def _send_catalogue(self, events: Events) -> None:
        """Writes each record under its id, and to that key's partition, since these topics are compacted."""
        for form in CATALOGUE_FORMS:
            values = [value for each, value in events if each is form]
            if not values:
                continue
            topic = self._topics.input_for(form)
            keys = [key_of(form, value) for value in values]
            partitions = partitions_of(keys, len(await self._producer.partition_numbers(topic)))
            by_partition = defaultdict(list)
            for partition, key, value in zip(partitions, keys, values, strict=True):
                by_partition[partition].append(OutgoingRecord(key=key, value=value, headers=form_headers(form)))
            for partition, records in by_partition.items():
                await self._producer.append(topic, partition, records)

    def _decide_uniformly(self, requests: list[bytes], now_ms: int) -> list[_ShownItem]:
        """Makes the decisions in place of a server, and sends their impressions."""
        decisions = [Decision(validate_request(request), now_ms) for request in requests]
        decide(decisions, Snapshot("uniform", Rule()), b"")
        impressions = [decision.impressions[0] for decision in decisions]
        for impression in impressions:
            self._send(Form.IMPRESSION, impression)
        return [msgspec.json.decode(impression, type=_ShownItem) for impression in impressions]

    def _follow_rollout(self, shown: _ShownItem | PageAnswer) -> None:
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

    async def _ask_for_decision(self, session: aiohttp.ClientSession, request: bytes) -> _ShownItem:
        reply = await self._ask(session, "/v1/decide", request, _ServerReply)
        return reply.impressions[0]

    async def _ask_for_page(self, session: aiohttp.ClientSession, request: bytes) -> PageAnswer:
        """A server refuses a limit on the artist until the catalogue has reached it, so this waits for that."""
        until_s = time.monotonic() + self._catalogue_wait_s
        while True:
            try:
                return await self._ask(session, "/v1/page", request, PageAnswer)
            except _Refused as refused:
                if "max_per" not in str(refused) or time.monotonic() > until_s:
                    raise
            if not self._has_waited:
                self._has_waited = True
                self._say("Waiting for the catalogue to reach the server.")
            await asyncio.sleep(_RETRY_S)

    async def _ask(self, session: aiohttp.ClientSession, route: str, request: bytes, answer: type[_Answer]) -> _Answer:
        url = f"{self._server}".rstrip("/") + route
        try:
            async with session.post(url, data=request, allow_redirects=False) as response:
                if response.status == HTTPStatus.BAD_REQUEST:
                    refusal = msgspec.json.decode(await response.read(), type=_RefusalBody)
                    raise _Refused(f"The server refused a request to {route}. {refusal.message}")
                response.raise_for_status()
                return msgspec.json.decode(await response.read(), type=answer)
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            cause = f"status {error.status}" if isinstance(error, aiohttp.ClientResponseError) else type(error).__name__
            raise LongplayError(
                f"The server gave no decision ({cause}). Check --server and [serve] token, and that it is running."
            ) from None

    def _send(self, form: Form, value: bytes) -> None:
        topic = self._topics.input_for(form)
        self._unsent[topic].append(OutgoingRecord(key=None, value=value, headers=form_headers(form)))

    async def _flush(self) -> None:
        """Writes what `_send` has collected. Each topic's partitions that have a leader take turns."""
        self._flushes += 1
        for topic, records in self._unsent.items():
            partitions = await self._producer.available_partitions(topic)
            await self._producer.append(topic, partitions[self._flushes % len(partitions)], records)
            records.clear()
