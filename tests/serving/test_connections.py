"""The HTTP server's limits, made small enough to reach with a few connections."""

import asyncio
import http.client
import logging
import socket
import threading
from contextlib import ExitStack, closing

import pytest
from aiohttp import web
from plotly.offline import get_plotlyjs
from prometheus_client import CollectorRegistry

from harness.bad_clients import HALF_A_HEADER, BadClients, Load, get, post
from harness.broker import free_port
from harness.cluster import eventually
from harness.running import plan_of
from longplay.config.settings import ServeSettings, WorkerSettings
from longplay.dashboard.report import PLOTLY_PATH
from longplay.dashboard.state import Dashboard
from longplay.serving.http import log_limit
from longplay.serving.http.connections import Limits
from longplay.serving.http.probes import probe_routes, serve_health
from longplay.serving.http.server import HttpServer, read_body, streamed
from longplay.serving.server import start_dashboard

PIECE, PIECES = bytes(range(256)) * 256, 200


class Site:
    """A server on a thread of its own. `POST /v1/decide` echoes its body, once `open` is set."""

    def __init__(self, stack):
        self._stack, self.loop, self.open = stack, asyncio.new_event_loop(), asyncio.Event()
        self.port, self.bodies, self.pieces_made = free_port(), [], 0
        self.open.set()
        (thread := threading.Thread(target=self.loop.run_forever)).start()
        stack.callback(thread.join)
        stack.callback(self.loop.call_soon_threadsafe, self.loop.stop)

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

    def start(self, **limits):
        routes = [web.post("/v1/decide", self._echo), web.get("/long", self._long), *probe_routes(lambda: None, list)]
        server = HttpServer(routes, socket.create_server(("127.0.0.1", self.port)), Limits(**limits))
        self.run(server.start())
        self._stack.callback(lambda: self.run(server.stop()))

    def send(self, data):
        client = self._stack.enter_context(socket.create_connection(("127.0.0.1", self.port), timeout=60))
        client.sendall(data)
        return client

    async def _echo(self, request):
        self.bodies.append(body := await read_body(request, 2**20))
        await self.open.wait()
        return web.Response(body=body)

    async def _long(self, request):
        def pieces():
            for _ in range(PIECES):
                self.pieces_made += 1
                yield PIECE

        return streamed(request, pieces(), PIECES * len(PIECE), {}, kept_bytes=100_000)


@pytest.fixture
def site():
    with ExitStack() as stack:
        yield Site(stack)


def answer(client):
    with closing(http.client.HTTPResponse(client)) as response:
        response.begin()
        return response.status, response.read()


def ask(client, request):
    client.sendall(request)
    return answer(client)


def is_closed(client):
    """Waits for that, and reads what is in the way."""
    try:
        while client.recv(2**20):
            pass
    except ConnectionResetError:
        pass
    return True


@pytest.mark.parametrize(
    "stalling",
    [b"", HALF_A_HEADER, post(b"body")[:-1], post(PIECE)[:-1], get("/long"), get("/livez") * 10 + post(b"body")[:-1]],
    ids=["silent", "header", "body", "long body", "reader", "pipelined"],
)
def test_a_client_that_stalls_is_closed_and_one_that_is_idle_or_waits_for_its_answer_is_not(site, stalling):
    site.start(patience_s=0.5)
    site.open.clear()
    idle, waiting = site.send(get("/livez")), site.send(post(b"slow"))
    assert answer(idle) == (200, b"ok\n")
    with BadClients(site.port, Load(1, stalling), rounds=1) as bad:
        eventually(lambda: bad.closed, "the time-out", 30)
    site.loop.call_soon_threadsafe(site.open.set)
    assert (answer(waiting), ask(idle, get("/livez"))) == ((200, b"slow"), (200, b"ok\n"))


def test_a_new_connection_closes_the_oldest_unfinished_one_and_spares_those_in_good_use(site):
    site.start(connections=10)
    site.open.clear()
    idle, waiting = site.send(get("/livez")), site.send(post(b"slow"))
    answer(idle)
    eventually(lambda: site.bodies, "the request")
    stalled = [site.send(HALF_A_HEADER) for _ in range(20)]
    assert answer(site.send(get("/livez"))) == (200, b"ok\n")
    assert all(map(is_closed, stalled[:13]))
    site.loop.call_soon_threadsafe(site.open.set)
    assert (answer(waiting), ask(idle, get("/livez"))) == ((200, b"slow"), (200, b"ok\n"))
    assert [ask(each, b"ost\r\nContent-Length: 1\r\n\r\nx") for each in stalled[13:]] == [(200, b"x")] * 7


def test_idle_connections_make_room_for_one_that_is_still_sending(site):
    site.start(connections=10)
    sending, idle = site.send(post(b"body")[:-1]), []
    for _ in range(20):
        answer(client := site.send(get("/livez")))
        idle.append(client)
    assert all(map(is_closed, idle[:11]))
    assert ask(sending, b"y") == (200, b"body")


@pytest.mark.parametrize(
    "stalling",
    [post(PIECE * 3)[:-1], get("/long"), b"GET / HTTP/1.1\r\n" + b"X-Long: %b\r\n" % (b"x" * 8000) * 25],
    ids=["body", "reader", "headers"],
)
def test_those_that_hold_too_much_memory_are_closed_and_a_long_request_still_gets_through(site, stalling):
    site.start(held_bytes=1_000_000, patience_s=3600)
    with BadClients(site.port, Load(30, stalling), rounds=1) as bad:
        eventually(lambda: bad.closed >= 20, "all but ten to be closed", 30)
        eventually(lambda: bad.sent >= 20, "the requests")
        assert answer(site.send(post(PIECE))) == (200, PIECE)
        assert bad.closed < 30


def test_a_connection_in_long_use_is_not_charged_for_its_finished_requests(site):
    site.start(held_bytes=400_000)
    client = site.send(b"")
    for _ in range(20):
        assert ask(client, post(PIECE * 2)) == (200, PIECE * 2)


def test_a_long_answer_is_made_only_as_it_is_read_and_arrives_whole(site):
    site.start()
    stalled = site.send(get("/long"))
    eventually(lambda: site.pieces_made, "the first piece")
    assert answer(site.send(get("/long"))) == (200, PIECE * PIECES)
    assert site.pieces_made - PIECES < PIECES / 4
    assert answer(stalled) == (200, PIECE * PIECES)


def test_pipelined_requests_of_every_form_are_answered_in_order(site):
    site.start()
    bodies = [b"%d" % n * size for n, size in enumerate([1, 40_000, 3, 12_000, 0, 200_000] * 8)]
    chunked = b"POST /v1/decide HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n%b0\r\n\r\n"
    client, requests = site.send(b""), b"".join(map(post, bodies)) + chunked % (b"3\r\nabc\r\n" * 20_000)
    (sender := threading.Thread(target=client.sendall, args=[requests])).start()
    with client.makefile("rb") as stream:
        for body in [*bodies, b"abc" * 20_000]:
            assert stream.readline() == b"HTTP/1.1 200 OK\r\n"
            assert stream.read(int(http.client.parse_headers(stream)["Content-Length"])) == body
    sender.join()


def test_malformed_requests_get_400_and_one_line_a_minute_that_does_not_quote_them(site, caplog, monkeypatch):
    def send_malformed(count):
        for _ in range(count):
            assert answer(site.send(b"GET / HTTP/1.1\r\nAuthorization Bearer secret\r\n\r\n"))[0] == 400

    class Clock:
        now_s = 0

        def monotonic(self):
            return self.now_s

    monkeypatch.setattr(log_limit, "time", clock := Clock())
    monkeypatch.setattr(logging.getLogger("longplay.serving.http.server"), "filters", [log_limit.OncePerMinute()])
    site.start()
    send_malformed(50)
    clock.now_s = 61
    send_malformed(1)
    line = "A client sent something that is not valid HTTP."
    assert caplog.messages == [line, f"{line} (49 more since the last such line.)"]
    assert "secret" not in caplog.text


def test_a_worker_answers_its_probes_and_keeps_few_connections(site):
    site.run(serve_health(WorkerSettings(port=site.port), CollectorRegistry(), lambda: None, list))
    with BadClients(site.port, Load(200, HALF_A_HEADER), rounds=1) as bad:
        eventually(lambda: bad.closed >= 200 - 64, "all but 64 to be closed", 20)
        assert answer(site.send(get("/readyz"))) == (200, b"ok\n")


def test_the_demo_s_dashboard_sends_plotly_whole_beside_stalled_downloads(site):
    start_dashboard(Dashboard(plan_of()), ServeSettings(port=site.port))
    with BadClients(site.port, Load(20, get(f"/{PLOTLY_PATH}")), rounds=1) as bad:
        eventually(lambda: bad.sent == 20, "the requests")
        assert answer(site.send(get(f"/{PLOTLY_PATH}"))) == (200, get_plotlyjs().encode())
