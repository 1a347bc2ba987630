"""This module runs aiohttp, and keeps its connections within limits."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import suppress
from typing import cast

from aiohttp import web
from aiohttp.typedefs import Handler

from longplay.serving.http.connections import READ_BYTES, Connection, Connections, Limits
from longplay.serving.http.log_limit import OncePerMinute

log = logging.getLogger(__name__)
log.addFilter(OncePerMinute())

_ACCEPTS_PER_TURN = 64
_UNSENT_BYTES = 64 * 1024
"""How much of an answer the kernel may hold. It would otherwise take megabytes for each client that does not read."""


class HttpServer:
    """This server gives handlers each body as it was sent, since aiohttp would decompress one however large it got."""

    def __init__(self, routes: Iterable[web.RouteDef], listener: socket.socket, limits: Limits) -> None:
        app = web.Application(middlewares=[_watch])
        app.add_routes(routes)
        self._listener = listener
        self._connections = Connections(limits)
        self._runner = web.AppRunner(
            app,
            access_log=None,
            logger=log,
            auto_decompress=False,
            read_bufsize=READ_BYTES // 3,  # at twice this, one read, aiohttp waits for a handler to take the body
            shutdown_timeout=5,
        )

    async def start(self) -> None:
        await self._runner.setup()
        self._loop = asyncio.get_running_loop()
        self._listener.setblocking(False)
        with suppress(AttributeError, OSError):  # not every system has it
            self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        self._tick()

    async def stop(self) -> None:
        """Stops the server. Requests in progress get a few seconds to finish."""
        self._timer.cancel()
        self._loop.remove_reader(self._listener)
        self._listener.close()
        await self._runner.cleanup()
        self._connections.close_all()

    def _tick(self) -> None:
        self._connections.close_overdue()
        self._connections.report()
        self._loop.add_reader(self._listener, self._accept)
        self._timer = self._loop.call_later(0.25, self._tick)

    def _accept(self) -> None:
        """Accepts some clients. asyncio would accept the whole backlog before any could be closed to make room."""
        assert self._runner.server
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                client, _ = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:
                log.warning("A connection could not be accepted: %s. Raise `ulimit -n`.", error.strerror)
                if not self._connections.close_longest_waiting():
                    self._loop.remove_reader(self._listener)  # until the next tick
                return
            Connection(client, self._runner.server, self._connections).start()


async def read_body(request: web.Request, limit: int) -> bytes:
    """Returns the body as it was sent. Reading stops once it is over `limit` bytes."""
    content = request.content
    if content.is_eof():
        return content.read_nowait()
    connection = _connection_of(request)
    body = bytearray()
    try:
        while len(body) <= limit and not content.at_eof():
            if len(body) > READ_BYTES or (request.content_length or 0) > 2 * READ_BYTES:
                async with connection.transferring():
                    # Only for as long as the bytes are there already, so that a slow client delays no other.
                    while len(body) <= limit and (piece := content.read_nowait()):
                        body += piece
                        await asyncio.sleep(0)  # the socket is read in the next turn, but after this task
                        await asyncio.sleep(0)
            body += await content.readany()
        return bytes(body)
    finally:
        del body  # a lost connection's error refers to this frame, in a cycle that is collected late


def streamed(
    request: web.Request, pieces: Iterable[bytes], length: int, headers: Mapping[str, str], kept_bytes: int
) -> web.Response:
    """Returns a long answer that is made only as fast as it is read. It ties up `kept_bytes` of memory until then."""
    connection = _connection_of(request)

    async def body() -> AsyncIterator[bytes]:
        try:
            connection.keep(kept_bytes)
            for piece in pieces:
                async with connection.transferring():
                    await asyncio.sleep(0)
                yield piece
        finally:
            connection.keep(0)

    return web.Response(body=body(), headers={**headers, "Content-Length": str(length)})


def _connection_of(request: web.Request) -> Connection:
    """Returns a request's connection. If that is closed, it cancels the handler, since nobody waits for the answer."""
    connection = request.transport.get_protocol() if request.transport else None
    if connection is None:
        raise asyncio.CancelledError
    return cast(Connection, connection)


@web.middleware
async def _watch(request: web.Request, handler: Handler) -> web.StreamResponse:
    connection = _connection_of(request)
    connection.begin(request)
    try:
        return await handler(request)
    finally:
        connection.end()
