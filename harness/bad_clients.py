"""Clients that stall or send too much, for a server that the caller has started on this machine."""

import gzip
import resource
import select
import socket
import sys
import threading
import time
import zlib
from collections import Counter
from functools import cache
from pathlib import Path
from typing import NamedTuple

from harness.broker import free_port
from harness.cluster import Process
from harness.events import encoded, offered
from longplay.dashboard.report import PLOTLY_PATH
from longplay.schemas.events import MAX_CANDIDATES, MAX_CARDS, MAX_REQUEST_BYTES, MAX_SHELVES, MAX_SLOTS
from longplay.schemas.pages import MAX_PAGE_CANDIDATES

GOOD = encoded({"user": "good", "candidates": offered("a", "b")})
GOOD_PAGE = encoded(
    {
        "user": "good",
        "shelves": [{"name": f"s{n}", "slots": 8, "candidates": list(range(20 * n, 20 * n + 30))} for n in range(10)],
    }
)
HALF_A_HEADER = b"POST /v1/decide HTTP/1.1\r\nHost: localh"
_CLOSED = select.POLLHUP | select.POLLERR | getattr(select, "POLLRDHUP", 0)


def get(path):
    return b"GET %b HTTP/1.1\r\nHost: localhost\r\n\r\n" % path.encode()


def post(body, *headers, path="/v1/decide"):
    lines = [f"POST {path} HTTP/1.1", "Host: localhost", f"Content-Length: {len(body)}", *headers, "", ""]
    return "\r\n".join(lines).encode() + body


def largest_slate(**fields):
    features = [{f"f{k}": f"v{n % 97}abc" for k in range(12)} for n in range(MAX_CANDIDATES)]
    candidates = [{"id": f"item-{n}", "features": each} for n, each in enumerate(features)]
    return encoded({"user": "large", "candidates": candidates, "slots": MAX_SLOTS} | fields)


def largest_page():
    candidates = [[f"item-{n}-{k}" for k in range(MAX_PAGE_CANDIDATES // MAX_SHELVES)] for n in range(MAX_SHELVES)]
    shelves = [{"name": "s", "slots": MAX_CARDS // MAX_SHELVES, "candidates": each} for each in candidates]
    return encoded({"user": "large", "shelves": shelves, "explain": True, "log": False})


@cache
def gzip_of_a_gigabyte():
    """Each flushed block stands alone, so one is repeated. The checksum is never reached, and is left out."""
    packer = zlib.compressobj(wbits=-zlib.MAX_WBITS)
    block = packer.compress(b" " * 2**20) + packer.flush(zlib.Z_FULL_FLUSH)
    return gzip.compress(b"")[:10] + block * 1024 + packer.flush()


class Load(NamedTuple):
    connections: int
    request: bytes
    reads: bool = False
    descriptors: int = 8192
    """The server's limit."""


def loads():
    gzipped = "Content-Encoding: gzip", "Connection: close"
    padded = encoded({"user": "large", "candidates": offered("a"), "context": {"pad": "x" * 400_000}, "log": False})
    return {
        "half-sent headers": Load(1100, HALF_A_HEADER, descriptors=1024),
        "stalled downloads": Load(200, get(f"/{PLOTLY_PATH}")),
        "stalled uploads": Load(2000, post(b" " * MAX_REQUEST_BYTES)[:-1]),
        "gzip of 1 GB": Load(4, post(gzip_of_a_gigabyte(), *gzipped), reads=True),
        "invalid gzip": Load(4, post(GOOD, *gzipped), reads=True),
        "largest slates": Load(16, post(largest_slate(), "Connection: close"), reads=True),
        "largest pages": Load(16, post(largest_page(), "Connection: close", path="/v1/page"), reads=True),
        "idle connections": Load(1100, get("/livez"), descriptors=1024),
        "unread slates": Load(40, post(largest_slate(log=False))),
        "pipelined and unread": Load(50, post(padded) * 40),
        "malformed requests": Load(4, b"GET / HTTP/1.1\r\nno colon\r\n\r\n", reads=True),
    }


def start_server(space, descriptors):
    port = free_port()
    script = f'ulimit -n {descriptors} && exec "$@"'
    command = ["sh", "-c", script, "sh", sys.executable, "-m", "longplay", "serve", "--config", space.config]
    space.processes.append(Process([*command, "--port", str(port)], space.variables, space.folder / "servers", port))
    space.processes[-1].wait_for_log("Listening at")
    return space.processes[-1]


def peak_mb(server):
    """On Linux."""
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


class BadClients(threading.Thread):
    """Each sends its request, and connects again as soon as the server closes, `rounds` times in all at most."""

    def __init__(self, port, load, rounds=1000, seconds=120):
        super().__init__()
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 10_000), most))
        self._port = port
        self._load = load
        self._deadline = time.monotonic() + seconds
        self._left = rounds * load.connections
        self._clients = {}
        self._poll = select.poll()
        self._ending = threading.Event()
        self._answering = set()
        self.sent = 0
        self.closed = 0
        """How many requests were sent as far as they go, and how many connections the server has closed."""
        self.statuses = Counter()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._ending.set()
        self.join()

    def run(self):
        while not self._ending.is_set() and time.monotonic() < self._deadline:
            for _ in range(min(self._load.connections - len(self._clients), self._left, 50)):
                self._connect()
            for number, events in self._poll.poll(10):
                try:
                    still_open = self._step(number, events)
                except OSError:
                    still_open = False
                if not still_open:
                    self._poll.unregister(number)
                    self._clients.pop(number)[0].close()
                    self._answering.discard(number)
                    self.closed += 1
        for client, _ in self._clients.values():
            client.close()

    def _connect(self):
        client = socket.socket()
        client.setblocking(False)
        client.connect_ex(("127.0.0.1", self._port))
        self._clients[client.fileno()] = (client, memoryview(self._load.request))
        self._left = self._left - 1
        self._poll.register(client, select.POLLOUT | (select.POLLIN if self._load.reads else _CLOSED))

    def _step(self, number, events):
        client, unsent = self._clients[number]
        if events & select.POLLIN:
            data = client.recv(2**20)
            if data and number not in self._answering:
                self._answering.add(number)
                self.statuses[int(data.split()[1])] += 1
            return bool(data)
        if events & _CLOSED:
            return False
        self._clients[number] = client, (unsent := unsent[client.send(unsent) :])
        if not unsent:
            self.sent += 1
            self._poll.modify(number, select.POLLIN if self._load.reads else _CLOSED)
        return True
