"""The order in which the route answers, with a policy that the test can hold up or break."""

import asyncio
import json
import socket
import threading
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web

from harness.bad_clients import GOOD, largest_slate
from harness.events import encoded, offered
from harness.running import plan_of
from longplay.bandit.exploration import Rule
from longplay.serving.decision_route import DecisionRoute
from longplay.serving.decision_service import DecisionService
from longplay.serving.http.connections import Limits
from longplay.serving.http.server import HttpServer


@pytest.fixture
def decisions(monkeypatch):
    monkeypatch.setattr("longplay.serving.decision_service._FLUSH_WITHIN_S", 0)
    with socket.socket() as no_broker:
        no_broker.bind(("127.0.0.1", 0))
        made = DecisionService(plan_of(f'kafka."bootstrap.servers" = "127.0.0.1:{no_broker.getsockname()[1]}"'))
        yield made
        made.close()


@asynccontextmanager
async def asking(decisions):
    async def ask(body):
        async with session.post(f"http://127.0.0.1:{port}/", data=body) as response:
            return response.status, json.loads(await response.read()), response.headers

    route, listener = DecisionRoute(decisions), socket.create_server(("127.0.0.1", 0))
    server, port = HttpServer([web.post("/", route.decide)], listener, Limits()), listener.getsockname()[1]
    await server.start()
    try:
        async with aiohttp.ClientSession() as session:
            yield ask
    finally:
        await server.stop()
        route.close()


def before_scoring(monkeypatch, call):
    """For each slot, `call` gets the number of candidates that each request has left."""
    probabilities = Rule.__call__

    def scored(rule, choices):
        call((choices.first[1:] - choices.first[:-1]).tolist())
        return probabilities(rule, choices)

    monkeypatch.setattr(Rule, "__call__", scored)


@pytest.mark.slow
def test_others_are_answered_in_the_middle_of_a_slate_and_too_many_slates_get_503(decisions, monkeypatch):
    halfway, go_on, slots_scored = threading.Event(), threading.Event(), []

    def hold(sizes):
        slots_scored.extend(size for size in sizes if size > 1900)
        if sizes == [1998]:
            halfway.set()
            assert go_on.wait(60)

    async def story():
        async with asking(decisions) as ask:
            slate = largest_slate(slots=3, log=False)
            slates = [asyncio.create_task(ask(slate)) for _ in range(80)]
            status, _, headers = await next(asyncio.as_completed(slates))
            assert (status, headers["Retry-After"]) == (503, "1")
            assert await asyncio.to_thread(halfway.wait, 60)
            wide = encoded({"user": 1, "candidates": offered(*range(1000)), "slots": 3})
            assert [(await ask(body))[0] for body in (GOOD, wide)] == [200, 200]
            assert slots_scored == [2000, 1999, 1998], "one slate at a time"
            go_on.set()
            statuses = [status for status, _, _ in await asyncio.gather(*slates)]
            assert (set(statuses), statuses.count(200) > 64) == ({200, 503}, True)
            assert (await ask(slate))[0] == 200

    before_scoring(monkeypatch, hold)
    asyncio.run(story())


def test_a_request_that_breaks_scoring_fails_alone(decisions, monkeypatch, caplog):
    batches = []

    def fail_on_six(sizes):
        batches.append(sizes)
        if 6 in sizes:
            raise FloatingPointError

    async def story():
        async with asking(decisions) as ask:
            bodies = [
                {"id": n, "user": 1, "candidates": offered(*range(7 if n == 5 else 3)), "slots": 2} for n in range(9)
            ]
            await asyncio.gather(*(ask(b"") for _ in bodies))  # with the connections open, all arrive in one turn
            return await asyncio.gather(*(ask(encoded(body)) for body in bodies))

    before_scoring(monkeypatch, fail_on_six)
    answers = asyncio.run(story())
    assert any(6 in sizes and len(sizes) > 1 for sizes in batches)
    assert [status for status, _, _ in answers] == [200] * 5 + [500] + [200] * 3
    shown = [each for _, answer, _ in answers for each in answer.get("impressions", [])]
    assert [each["id"] for each in shown] == [f"{n}-{slot}" for n in range(9) if n != 5 for slot in (1, 2)]
    assert sorted(map(encoded, shown)) == sorted(encoded(json.loads(each.value)) for each in decisions.outbox.waiting)
    assert "FloatingPointError" in caplog.text
