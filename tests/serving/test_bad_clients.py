"""A real server beside bad clients. It has no broker, and needs none to decide."""

import gzip
import json
import socket
import sys
import zlib

import pytest

from harness.bad_clients import GOOD, GOOD_PAGE, BadClients, gzip_of_a_gigabyte, loads, peak_mb, start_server
from harness.cluster import Namespace, eventually
from harness.events import encoded
from longplay.schemas.events import MAX_REQUEST_BYTES

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")]

UNLOGGED_PAGE = encoded(json.loads(GOOD_PAGE) | {"log": False})
"""With no broker, logged pages would fill the small buffer, if a test ran for long enough."""


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Gives the server that has so many descriptors."""
    with socket.socket() as no_broker:
        no_broker.bind(("127.0.0.1", 0))
        address, started = f"127.0.0.1:{no_broker.getsockname()[1]}", {}
        with Namespace(address, tmp_path_factory.mktemp("bad"), "serve.buffer_mb = 1", {}) as space:

            def server(descriptors=8192):
                if descriptors not in started:
                    started[descriptors] = start_server(space, descriptors)
                return started[descriptors]

            yield server


@pytest.mark.parametrize(
    ("name", "sent", "closed", "statuses"),
    [
        ("half-sent headers", 1100, 1100, set()),
        ("idle connections", 1100, 1100, set()),
        ("stalled downloads", 200, 0, set()),
        ("stalled uploads", 0, 2000, set()),
        ("gzip of 1 GB", 0, 20, {413}),
        ("invalid gzip", 0, 200, {400}),
        ("malformed requests", 0, 200, {400}),
        ("largest slates", 0, 16, {200}),
        ("largest pages", 0, 16, {200}),
        ("unread slates", 0, 10, set()),
    ],
)
def test_good_decisions_go_on_while_memory_and_the_log_stay_small(servers, name, sent, closed, statuses):
    load = loads()[name]
    server = servers(load.descriptors)
    log_before = server.log

    def decided_until_the_end():
        status, answer = server.get("/v1/decide", GOOD)
        assert (status, json.loads(answer)["logged"]) == (200, True)
        status, answer = server.get("/v1/page", UNLOGGED_PAGE)
        assert (status, sum(len(shelf["items"]) for shelf in json.loads(answer)["shelves"])) == (200, 80)
        return bad.sent >= sent and bad.closed >= closed

    with BadClients(server.port, load) as bad:
        eventually(decided_until_the_end, lambda: f"the load: {bad.sent} sent, {bad.closed} closed", 120)
        assert decided_until_the_end()
    assert set(bad.statuses) == statuses
    assert peak_mb(server) < 600
    assert len(server.log.splitlines()) - len(log_before.splitlines()) <= 4
    assert "Traceback" not in server.log


def raw_deflate(body):
    return zlib.compress(body)[2:-4]


LONGEST = GOOD.ljust(MAX_REQUEST_BYTES)


@pytest.mark.parametrize(
    ("encoding", "body", "status"),
    [
        ("gzip", gzip.compress(GOOD), 200),
        ("GZIP", gzip.compress(GOOD[:9]) + gzip.compress(GOOD[9:]), 200),
        ("gzip", gzip.compress(LONGEST), 200),
        ("gzip", gzip.compress(GOOD.ljust(100_000), compresslevel=0), 200),
        ("deflate", zlib.compress(GOOD), 200),
        ("deflate", raw_deflate(GOOD), 200),
        ("identity", GOOD, 200),
        ("gzip", gzip.compress(LONGEST + b" "), 413),
        ("gzip", gzip_of_a_gigabyte()[:MAX_REQUEST_BYTES], 413),
        ("deflate", gzip_of_a_gigabyte()[10:20_000], 413),
        ("gzip", GOOD, 400),
        ("gzip", b"", 400),
        ("gzip", gzip.compress(GOOD)[:30], 400),
        ("gzip", gzip.compress(GOOD)[:-8] + bytes(8), 400),
        ("deflate", b"\xff" + GOOD, 400),
        ("br", GOOD, 400),
    ],
    ids=lambda value: str(len(value) if isinstance(value, bytes) else value),
)
def test_a_compressed_body_is_taken_up_to_the_limit_of_a_plain_one(servers, encoding, body, status):
    got, answer = servers().get("/v1/decide", body, {"Content-Encoding": encoding})
    assert (got, set(json.loads(answer))) == (
        status,
        {"impressions", "logged"} if status == 200 else {"field", "message"},
    )
